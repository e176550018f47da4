"""`ec2e drain`."""

import time

import click

from ec2e.cli.client import BrokerDown, Client
from ec2e.cli.display import echo_json, json_option, wrapped
from ec2e.protocol.commands import AskDrain, AskStatus, Overview


def _covers(asked: str, route: str) -> bool:
    return not asked or route.lower() == asked.lower()


def _left(overview: Overview, route: str) -> int:
    return sum(_covers(route, instance.route) for instance in overview.instances)


def _wait(client: Client, overview: Overview, route: str) -> Overview:
    said = ""
    while left := ", ".join(dict.fromkeys(u.what for u in overview.unfinished if _covers(route, u.route))):
        if left != said:
            click.echo(f"Waiting for: {left}", err=True)
            said = left
        time.sleep(0.5)
        overview = client.ask(AskStatus(), Overview)
    return overview


def _terminate_now(client: Client, as_json: bool) -> None:
    from ec2e.admin.credentials import KNOB, adopt_brokers
    from ec2e.admin.stop import terminate_everything  # boto3 is slow to load

    note = "Nothing more starts until ec2e drain --undo. Their jobs return to the queue."
    try:
        client.ask(AskDrain(), Overview)
    except BrokerDown:
        note = (
            "The broker is down, so it was not told: run ec2e drain when it is back, or it will launch again."
        )
    try:
        adopt_brokers(client.config)
    except ValueError as error:  # An emergency stop goes on.
        click.echo(wrapped(f"{KNOB} cannot be read ({error}), so your own credentials are used."), err=True)
    terminated = terminate_everything(client.settings)
    if as_json:
        echo_json({"terminated": terminated})
    else:
        click.echo(wrapped(f"Instances terminated: {' '.join(terminated) or 'none'}. {note}"))


@click.command("drain")
@click.argument("route", default="")
@click.option("--undo", is_flag=True, help="Let jobs start again.")
@click.option("--wait", is_flag=True, help="Return once the jobs are back and the instances have gone.")
@click.option("--now", is_flag=True, help="Terminate every instance at once, even with the broker down.")
@json_option
def drain_command(route: str, undo: bool, wait: bool, now: bool, as_json: bool) -> None:
    """Let running jobs finish and start no more, on ROUTE or on every route. For admins.

    It lasts, across restarts, until --undo. Waiting jobs stay idle, and can run locally. --now calls AWS
    itself, so it needs the broker's credentials. Exits 3 when the broker is down.
    """
    if undo and (now or wait):
        raise click.UsageError("--undo goes with neither --now nor --wait")
    if now and route:
        raise click.UsageError("--now stops every route, so it takes no ROUTE")
    client = Client()
    if now:
        _terminate_now(client, as_json)
        return
    overview = client.ask(AskDrain(route, undo), Overview)
    if wait:
        overview = _wait(client, overview, route)
    what = f"route {route}" if route else "every route"
    if as_json:
        echo_json(
            {
                "drained": [r.name for r in overview.routes if r.state == "drained"],
                "instances": _left(overview, route),
            }
        )
    elif undo:
        click.echo(f"Jobs can start again on {what}.")
    else:
        click.echo(f"Drained {what}: nothing more starts. Instances left: {_left(overview, route)}.")
        click.echo(f"To undo: ec2e drain --undo {route}".rstrip())
