"""The emergency stop. It asks AWS alone, so it works with the broker and the schedd dead."""

from ec2e.aws.ec2 import Ec2Fleets
from ec2e.aws.session import AwsAccount
from ec2e.protocol.failures import Fault, fault
from ec2e.settings import Settings


def regions_of(settings: Settings) -> list[str]:
    """Gives the broker's own region, which may be empty, and then its routes'."""
    return list(dict.fromkeys([settings.region, *(r.region for r in settings.routes.values() if r.region)]))


def remaining_instances(ec2: Ec2Fleets, region: str) -> list[str]:
    """Gives the ids of this broker's instances that are not terminated, with those that are only stopped."""
    return [instance.id for instance in ec2.instances(region) if instance.alive or instance.stopped]


def terminate_everything(settings: Settings) -> list[str]:
    """Terminates this broker's instances, and returns their ids.

    A region that fails raises Fault, once the others have been dealt with.
    """
    ec2 = Ec2Fleets(AwsAccount(settings.region), settings)
    terminated: list[str] = []
    failures = []
    for region in regions_of(settings):
        try:
            ids = remaining_instances(ec2, region)
            ec2.terminate(region, ids)
            terminated += ids
        except Fault as error:
            failures.append(error.failure)
    if failures:
        details = "; ".join(failure.detail for failure in failures)
        raise fault(
            failures[0].cause, f"{details}. Terminated {len(terminated)} instances; others may remain"
        )
    return terminated
