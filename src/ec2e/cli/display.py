"""How commands print."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence

import click
import msgspec

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class JobArgument(click.ParamType):  # type: ignore[type-arg]
    name = "job"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,9})?", value):
            self.fail(f"{value!r} is not a job id, like 12.0 or 12", param, ctx)
        return ".".join(str(int(part)) for part in value.split(".") if part)


def echo_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def wrapped(text: str, indent: str = "") -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    return textwrap.fill(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numbers_from: int) -> str:
    """Columns from `numbers_from` on are aligned to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        (cell.ljust(widths[n]) if n < numbers_from else cell.rjust(widths[n]) for n, cell in enumerate(row))
        for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"


def hanging(text: str, label: str) -> str:
    """Wrapped clear of a label, which is left out."""
    return wrapped(text, " " * len(label)).lstrip()


def say(text: str, label: str = "", err: bool = False) -> None:
    click.echo(label + hanging(text, label), err=err)
