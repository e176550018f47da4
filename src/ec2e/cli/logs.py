"""`ec2e logs`."""

import re

import click

from ec2e.cli.client import Client
from ec2e.cli.display import echo_json, json_option
from ec2e.protocol.commands import AskLogs, Text
from ec2e.protocol.failures import one_line


@click.command("logs")
@click.argument("instance")
@json_option
def logs_command(instance: str, as_json: bool) -> None:
    """Show the agent's and the startd's logs of INSTANCE. For admins.

    A running instance is asked for them. They are kept in S3 after a failure; for an instance that never
    booted, its console is. Exits 1 when there are none, and 3 when the broker is down.
    """
    if not re.fullmatch(r"i-[0-9a-f]{1,40}", instance):
        raise click.BadParameter(
            f"{instance!r} is not an instance id, like i-0123abcd", param_hint="INSTANCE"
        )
    text = Client().ask(AskLogs(instance), Text).text
    if as_json:
        echo_json({"instance": instance, "text": text})
    else:
        # An instance is not trusted with the admin's terminal.
        click.echo("\n".join(one_line(line) for line in text.splitlines()))
