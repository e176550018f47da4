"""Man pages, made from the commands' own help."""

import inspect
from collections.abc import Iterable, Iterator

import click

from ec2e import __version__
from ec2e.cli.main import COMMANDS, main


def pages() -> Iterator[tuple[str, str]]:
    """Each page's name, and its roff."""
    top = main.make_context("ec2e", [], resilient_parsing=True)
    listed = [(f"ec2e-{name}(1)", summary) for name, (_, summary) in COMMANDS.items()]
    yield "ec2e", _page(top, main.get_short_help_str(80).rstrip("."), ".SH COMMANDS", *_terms(listed))
    for name, (_, summary) in COMMANDS.items():
        context = click.Context(main.get_command(top, name), top, name)
        yield f"ec2e-{name}", _page(context, summary, ".SH SEE ALSO", ".BR ec2e (1)")


def _page(context: click.Context, summary: str, *ending: str) -> str:
    command, name = context.command, context.command_path.replace(" ", "-")
    options = [each for each in command.get_params(context) if isinstance(each, click.Option)]
    lines = [
        f'.TH {name.upper()} 1 "" "EC2E {__version__}" "EC2E manual"',
        ".SH NAME",
        _text(f"{name} - {summary}"),
        ".SH SYNOPSIS",
        f".B {context.command_path}",
        _text(" ".join(command.collect_usage_pieces(context))),
        ".SH DESCRIPTION",
        *_paragraphs(command.help),
        ".SH OPTIONS",
        *_terms(filter(None, (option.get_help_record(context) for option in options))),
        *_paragraphs(command.epilog),
        *ending,
    ]
    return "\n".join(lines) + "\n"


def _paragraphs(text: str | None) -> Iterator[str]:
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        # click leaves a paragraph as it is written when its first line is a backspace.
        verbatim = paragraph.removeprefix("\b\n")
        yield f".PP\n{_text(paragraph)}" if verbatim == paragraph else f".PP\n.nf\n{_text(verbatim)}\n.fi"


def _terms(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (f".TP\n\\fB{_text(term)}\\fR\n{_text(meaning)}" for term, meaning in pairs)


def _text(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-")
    return "\n".join(rf"\&{line}" if line.startswith((".", "'")) else line for line in escaped.splitlines())
