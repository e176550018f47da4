"""A site's further regions. Each has a small stack of its own, and shares the site's bucket and queues."""

from collections.abc import Mapping
from typing import NamedTuple

from ec2e.admin.launch_scope import LaunchScope
from ec2e.aws.errors import Stated
from ec2e.aws.session import AwsAccount
from ec2e.aws.stack import Deployed, Stack


class RegionPlan(NamedTuple):
    region: str
    stack: Stack
    parameters: dict[str, str]
    deployed: Deployed | None
    current: bool


def stack_in(region: str, broker: str) -> Stack:
    return Stack(AwsAccount(region), broker, added_region=True)


def added_to(site: Deployed | None) -> list[str]:
    return site.parameters.get("AddedRegions", "").split() if site else []


def is_further(region: str, home: str, broker: str) -> bool:
    """Says whether the broker's site is in `home`, so that `region` can only be added to it.

    The first release built a whole site in each region that it was given, and those stay sites.
    """
    if not home or region == home:
        return False
    return bool(Stack(AwsAccount(home), broker).find() and not Stack(AwsAccount(region), broker).find())


def plan(
    region: str, broker: str, subnets: tuple[str, ...] | None, tags: Mapping[str, str], scope: LaunchScope
) -> RegionPlan:
    """Changes nothing in AWS, and widens the scope to the region. With no `subnets`, the stack's are kept."""
    stack = stack_in(region, broker)
    deployed = stack.find()
    if subnets is None:
        subnets = tuple(deployed.parameters["Subnets"].split()) if deployed and not deployed.stillborn else ()
    where = Stated("--region", region)
    ids = scope.allow_place(where, Stated("--subnets", " ".join(subnets)))
    scope.allow_disk_key(where, Stated("", ""))
    parameters = {"BrokerId": broker, "VpcId": stack.vpc_of(subnets), "Subnets": " ".join(ids)}
    current = deployed is not None and stack.is_current(deployed, parameters, tags)
    return RegionPlan(region, stack, parameters, deployed, current)


def route_configuration(region: str, deployed: Deployed) -> str:
    """A route that takes the jobs which name the region."""
    name = region.replace("-", "_")
    return f"""\
JOB_ROUTER_ROUTE_NAMES = {name} $(JOB_ROUTER_ROUTE_NAMES)
JOB_ROUTER_ROUTE_{name} @=end
  REQUIREMENTS WantAWS is true && WantRegion == "{region}" && JobUniverse == 5 && EC2Route is undefined
  UNIVERSE vanilla
  EditJobInPlace = true
  MaxJobs = 500
  MaxIdleJobs = 500
  SET EC2Route "{name}"
@end
EC2E_ROUTE_{name}_REGION = {region}
EC2E_ROUTE_{name}_SECURITY_GROUPS = {deployed.outputs["SecurityGroup"]}
EC2E_ROUTE_{name}_SUBNETS = {deployed.parameters["Subnets"]}
"""
