"""`ec2e cost`."""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click

from ec2e.cli.client import Client
from ec2e.cli.display import dollars, echo_json, json_option, table, wrapped
from ec2e.protocol.commands import AskCost, CostRow, Costs

CAVEAT = (
    "Estimates, from instance time and the price at launch. They leave out disks, public addresses, S3, SQS, "
    "data transfer, the one-minute minimum, discounts and tax. (boot) and (idle) are time that no job used."
)
DAY = click.DateTime(["%Y-%m-%d"])


def _label(row: CostRow, key: str) -> str:
    if key in ("owner", "group") and not row.owner:
        return f"({row.group})"
    return getattr(row, key) or "(none)"


def totals(rows: Iterable[CostRow], keys: Sequence[str]) -> list[tuple[tuple[str, ...], float]]:
    sums: dict[tuple[str, ...], float] = defaultdict(float)
    for row in rows:
        sums[tuple(_label(row, key) for key in keys)] += row.dollars
    return sorted(sums.items())


def _as_text(cell: str) -> str:
    """An accounting group is the user's own text, and a spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell


@click.command("cost")
@click.option(
    "--by",
    "keys",
    type=click.Choice(["owner", "group", "route", "day"], case_sensitive=False),
    multiple=True,
    default=["owner"],
    help="What to total by; owner unless given. It can be repeated.",
)
@click.option(
    "--since", type=DAY, metavar="YYYY-MM-DD", help="The first day, in UTC. Default: this month's first."
)
@click.option("--until", type=DAY, metavar="YYYY-MM-DD", help="The last day. Default: today.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def cost_command(
    keys: Sequence[str], since: datetime | None, until: datetime | None, as_csv: bool, as_json: bool
) -> None:
    """Show estimated spend. Admins see everyone's, and users their own.

    Exits 3 when the broker is down.
    """
    until = until or datetime.now(UTC)
    first, last = f"{since or until.replace(day=1):%Y-%m-%d}", f"{until:%Y-%m-%d}"
    if first > last:
        raise click.UsageError(f"--since {first} is after the last day, {last}")
    rows = totals(Client().ask(AskCost(first, last), Costs).rows, keys)
    total = sum(amount for _, amount in rows)
    if as_json:
        listed = [dict(zip(keys, labels, strict=True), dollars=amount) for labels, amount in rows]
        echo_json({"since": first, "until": last, "rows": listed, "dollars": total})
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([*keys, "dollars"])
        writer.writerows([*map(_as_text, labels), f"{amount:.6f}"] for labels, amount in rows)
    else:
        lines = [(*labels, dollars(amount)) for labels, amount in rows]
        lines.append(("Total", *[""] * (len(keys) - 1), dollars(total)))
        click.echo(f"{first} to {last}, UTC\n")
        click.echo(table([*map(str.upper, keys), "ESTIMATE"], lines, len(keys)))
        click.echo(f"\n{wrapped(CAVEAT)}")
