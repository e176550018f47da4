"""Labelled paragraphs, for the commands that explain at length."""

import click

from ec2e.cli.display import wrapped


def hanging(text: str, label: str) -> str:
    """Wrapped clear of a label, which is left out."""
    return wrapped(text, " " * len(label)).lstrip()


def say(text: str, label: str = "", err: bool = False) -> None:
    click.echo(label + hanging(text, label), err=err)
