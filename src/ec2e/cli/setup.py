"""ec2e setup and ec2e teardown."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator

import click

from ec2e import settings as knobs
from ec2e.admin import credentials, setup
from ec2e.admin.teardown import Teardown
from ec2e.aws.errors import ABOUT_CREDENTIALS, AwsFault
from ec2e.aws.identity import default_region
from ec2e.cli.prose import hanging, say
from ec2e.condor import config as condor_config
from ec2e.protocol.failures import Cause, Fault
from ec2e.settings.knobs import ROUTE_KNOBS

_ADMINS_FILE = "/etc/condor/config.d/50-ec2e.conf"

_region_option = click.option(
    "--region", metavar="NAME", help="The default is EC2E_REGION, or else your AWS configuration's."
)
_broker_option = click.option(
    "--broker-id", metavar="ID", help="The default is EC2E_BROKER_ID, or else made from the schedd's name."
)


def _error(text: str) -> click.ClickException:
    return click.ClickException(hanging(text, "Error: "))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Fault as error:
        if isinstance(error, AwsFault) and error.code in ABOUT_CREDENTIALS:
            raise _error(
                f"{error.failure.detail}. This command needs an AWS administrator's credentials."
            ) from None
        raise _error(error.failure.detail if error.failure.cause is Cause.SETTING else str(error)) from None


def _configuration(region: str | None, broker_id: str | None) -> dict[str, str]:
    """HTCondor's, with the options laid over it. Given a broker's id, any machine will do."""
    config = {} if broker_id and not shutil.which("condor_config_val") else condor_config.read()
    config["EC2E_BROKER_ID"] = broker_id or config.get("EC2E_BROKER_ID", "")
    config["EC2E_REGION"] = (
        region or config.get("EC2E_REGION") or os.environ.get("AWS_REGION") or default_region()
    )
    if not config["EC2E_REGION"]:
        raise click.UsageError("Name a region, like --region us-east-1")
    for problem in knobs.load(config).problems:
        if problem.knob in ("EC2E_REGION", "EC2E_BROKER_ID"):
            raise _error(problem.message)
    return config


def _subnets(text: str | None) -> tuple[str, ...] | None:
    try:
        return None if text is None else tuple(ROUTE_KNOBS["SUBNETS"].parse(text))
    except ValueError as error:
        raise click.BadParameter(f"{text}: {error}", param_hint="--subnets") from None


@click.command("setup")
@_region_option
@_broker_option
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
    with _explained():
        config = _configuration(region, broker_id)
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


def _show_plan(plan: setup.Plan) -> None:
    state = "is up to date. It holds" if plan.current else f"will {'be changed to ' * plan.exists}hold"
    say(f"The stack {plan.stack.name}, in {plan.region} of AWS account {plan.who.account}, {state}:")
    click.echo()
    for part, description in plan.parts().items():
        say(description, f"  {part:<18}")
    click.echo()
    say("The account also gets AWSServiceRoleForEC2Spot if it has none. You pay only for what jobs use.")


def _show_next_steps(plan: setup.Plan, configuration: dict[str, str]) -> None:
    click.echo(f"\n1. Put these lines in {_ADMINS_FILE}:\n")
    for knob, value in configuration.items():
        click.echo(f"{knob} = {value}")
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


@click.command("teardown")
@_region_option
@_broker_option
@click.option("--discard-job-files", is_flag=True, help="Go ahead even if the bucket holds files of jobs.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def teardown_command(region: str | None, broker_id: str | None, discard_job_files: bool, yes: bool) -> None:
    """Remove this broker's stack, bucket, queues and launch templates. It refuses while jobs are out.

    Run it with an AWS administrator's credentials.
    """
    with _explained():
        settings = knobs.load(_configuration(region, broker_id))
        teardown = Teardown(settings)
        _refuse_while_busy(teardown, discard_job_files)
        if teardown.deployed or teardown.queues:
            _show_losses(teardown, settings.region)
            if not yes:
                click.confirm("Go ahead?", abort=True)
                _refuse_while_busy(teardown, discard_job_files)
        teardown.remove()
    say(f"The broker {settings.broker_id} has nothing left in {settings.region}.")


def _refuse_while_busy(teardown: Teardown, discard_job_files: bool) -> None:
    if instances := teardown.instances():
        raise _error(
            f"Jobs may be out: instances are still up ({len(instances)}, such as {instances[0]}). "
            "Run ec2e drain and wait for them, or end them with ec2e drain --now."
        )
    if not discard_job_files and (files := teardown.job_files()):
        raise _error(
            f"Jobs are out: the bucket holds inputs, results or checkpoints ({len(files)}). "
            "Let those jobs finish or remove them, or pass --discard-job-files."
        )


def _show_losses(teardown: Teardown, region: str) -> None:
    say(f"This deletes for good, in {region}:")
    if teardown.deployed:
        say(f"the stack {teardown.stack.name}, with its policies and any role, user and keys it made", "  - ")
    if teardown.bucket:
        say(f"the bucket {teardown.bucket}, with instances' logs and the copy of the cost ledger", "  - ")
    say("the broker's queues and launch templates", "  - ")
