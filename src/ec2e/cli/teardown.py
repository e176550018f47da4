"""`ec2e teardown`."""

import click

from ec2e import settings as knobs
from ec2e.admin.teardown import Teardown
from ec2e.cli.account import broker_option, explained, failure, read_configuration, region_option
from ec2e.cli.display import say


@click.command("teardown")
@region_option
@broker_option
@click.option("--discard-job-files", is_flag=True, help="Go ahead even if the bucket holds files of jobs.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def teardown_command(region: str | None, broker_id: str | None, discard_job_files: bool, yes: bool) -> None:
    """Remove this broker's stack, bucket, queues and launch templates. It refuses while jobs are out.

    Run it with an AWS administrator's credentials.
    """
    with explained():
        settings = knobs.load(read_configuration(region, broker_id))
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
        raise failure(
            f"Jobs may be out: instances are still up ({len(instances)}, such as {instances[0]}). "
            "Run ec2e drain and wait for them, or end them with ec2e drain --now."
        )
    if not discard_job_files and (files := teardown.job_files()):
        raise failure(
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
