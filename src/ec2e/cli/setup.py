"""`ec2e setup`."""

import sys

import click

from ec2e import settings as knobs
from ec2e.admin import credentials, setup
from ec2e.cli.account import broker_option, explained, read_configuration, region_option
from ec2e.cli.display import say
from ec2e.protocol.failures import Fault
from ec2e.settings.knobs import ROUTE_KNOBS

_ADMINS_FILE = "/etc/condor/config.d/50-ec2e.conf"


def _subnets(text: str | None) -> tuple[str, ...] | None:
    try:
        return None if text is None else tuple(ROUTE_KNOBS["SUBNETS"].parse(text))
    except ValueError as error:
        raise click.BadParameter(f"{text}: {error}", param_hint="--subnets") from None


@click.command("setup")
@region_option
@broker_option
@click.option("--subnets", metavar="ID,...", help="Where instances run. The default is the default VPC.")
@click.option(
    "--instance-role", metavar="NAME", help="An existing role for instances, in place of a new one."
)
@click.option(
    "--broker-role", metavar="NAME", help="The role that the broker runs with, in place of a new user."
)
@click.option("--permissions-boundary", metavar="ARN", help="A policy that bounds the new role and user.")
@click.option("--dry-run", is_flag=True, help="Show what would be made, and stop.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first, even at a terminal.")
def setup_command(
    region: str | None,
    broker_id: str | None,
    subnets: str | None,
    dry_run: bool,
    yes: bool,
    **iam: str | None,
) -> None:
    """Make what EC2E needs in your AWS account, as one CloudFormation stack, and print its configuration.

    Run it with an AWS administrator's credentials. Run again, it brings the stack up to date and keeps the
    earlier choices; an empty value undoes one.
    """
    with explained():
        config = read_configuration(region, broker_id)
        chosen_subnets = _subnets(config.get("EC2E_SUBNETS") or None if subnets is None else subnets)
        plan = setup.plan(knobs.load(config), setup.Choices(chosen_subnets, **iam))
        _show_plan(plan)
        if dry_run:
            return
        if not plan.current:
            if not yes and sys.stdin.isatty():
                click.confirm("Go ahead?", default=True, abort=True)
            say("Waiting for CloudFormation, which can take a few minutes.")
        deployed = plan.stack.deploy(plan.parameters)
    try:
        plan.stack.allow_spot()
    except Fault as error:
        say(
            f"Spot launches will fail unless the account has AWSServiceRoleForEC2Spot: {error.failure.detail}"
        )
    _show_next_steps(plan, setup.configuration(plan, deployed))


def _show_plan(plan: setup.SetupPlan) -> None:
    state = "is up to date. It holds" if plan.current else f"will {'be changed to ' * plan.exists}hold"
    say(f"The stack {plan.stack.name}, in {plan.region} of AWS account {plan.who.account}, {state}:")
    click.echo()
    for part, description in plan.parts().items():
        say(description, f"  {part:<18}")
    click.echo()
    say("The account also gets AWSServiceRoleForEC2Spot if it has none. You pay only for what jobs use.")


def _show_next_steps(plan: setup.SetupPlan, configuration: dict[str, str]) -> None:
    click.echo(f"\n1. Put these lines in {_ADMINS_FILE}:\n")
    for knob, value in configuration.items():
        click.echo(f"{knob} = {value}")
    click.echo()
    say(
        "If jobs rely on a shared file system, also name its directories: EC2E_SHARED_PATHS = /home /data",
        "   ",
    )
    click.echo()
    if role := plan.parameters["BrokerRoleName"]:
        say(
            f"The broker needs the role {role}. If that is not this host's instance role, put a profile that "
            f"assumes it in a file that only root can read, and name both in the same configuration:",
            "2. ",
        )
        click.echo(f'\n{credentials.KNOB} = "AWS_CONFIG_FILE=PATH AWS_PROFILE=NAME"\n')
    else:
        say(f"Make the broker's key, and keep it in {credentials.FILE}, which only root may read:", "2. ")
        click.echo(
            f"\ninstall -m 600 /dev/null {credentials.FILE}\n"
            f"aws iam create-access-key --user-name {setup.broker_user(plan.parameters)} \\\n"
            f"  --query 'AccessKey.[AccessKeyId,SecretAccessKey]' --output text |\n"
            """  awk '{ print "[default]"; print "aws_access_key_id =", $1\n"""
            f"""         print "aws_secret_access_key =", $2 }}' > {credentials.FILE}\n"""
        )
    click.echo("3. As root, check it all, and start the broker afresh with its credentials:\n")
    click.echo("ec2e check && condor_reconfig")
    click.echo("condor_off -daemon EC2E_BROKER && condor_on -daemon EC2E_BROKER")
