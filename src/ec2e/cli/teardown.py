"""`ec2e teardown`."""

import click

from ec2e import settings as knobs
from ec2e.admin.teardown import RegionTeardown, Teardown
from ec2e.cli.account import broker_option, explained, failure, read_site, region_option
from ec2e.cli.display import say


@click.command("teardown")
@region_option
@broker_option
@click.option("--discard-job-files", is_flag=True, help="Go ahead even if the bucket holds files of jobs.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def teardown_command(region: str | None, broker_id: str | None, discard_job_files: bool, yes: bool) -> None:
    """Remove this broker's stack, bucket, queues and launch templates. It refuses while jobs are out.

    Run it with an AWS administrator's credentials. With the --region of a region that was added to the site,
    it removes only that region.
    """
    with explained():
        config, further = read_site(region, broker_id)
        settings = knobs.load(config)
        if further:
            _remove_region(RegionTeardown(settings, further), further, yes)
            return
        teardown = Teardown(settings)
        _refuse_while_busy(teardown, discard_job_files)
        if teardown.deployed or teardown.queues:
            _show_losses(teardown, settings.region)
            if not yes:
                click.confirm("Go ahead?", abort=True)
                _refuse_while_busy(teardown, discard_job_files)
        teardown.remove()
    say(f"The broker {settings.broker_id} has nothing left in {settings.region}.")


def _remove_region(teardown: RegionTeardown, region: str, yes: bool) -> None:
    _refuse_instances(teardown.instances())
    if not yes:
        click.confirm(f"Delete this broker's security group and launch templates in {region}?", abort=True)
        _refuse_instances(teardown.instances())
    teardown.remove()
    say(f"The broker has nothing left in {region}. Remove its routes there, then run ec2e setup.")


def _refuse_instances(instances: list[str]) -> None:
    if instances:
        raise failure(
            f"Jobs may be out: instances are still up ({len(instances)}, such as {instances[0]}). "
            "Run ec2e drain and wait for them, or end them with ec2e drain --now."
        )


def _refuse_while_busy(teardown: Teardown, discard_job_files: bool) -> None:
    _refuse_instances(teardown.instances())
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
