"""What `ec2e setup` will make, and the configuration that goes with it."""

import hashlib
import math
from typing import NamedTuple

from ec2e.admin import credentials
from ec2e.aws.identity import Identity, identity
from ec2e.aws.session import AwsAccount
from ec2e.aws.sqs import SqsQueues
from ec2e.aws.stack import Deployed, Stack
from ec2e.protocol.names import Names
from ec2e.settings import Settings

_LEAST_RETENTION_DAYS = 30


class Choices(NamedTuple):
    """None keeps what the stack has."""

    subnets: tuple[str, ...] | None = None
    instance_role: str | None = None
    broker_role: str | None = None
    permissions_boundary: str | None = None


class SetupPlan(NamedTuple):
    stack: Stack
    who: Identity
    region: str
    parameters: dict[str, str]
    exists: bool
    current: bool  # the stack is already as planned

    def parts(self) -> dict[str, str]:
        """What the stack will hold, in words."""
        p = self.parameters
        bounded = f", bounded by {p['PermissionsBoundary']}" if p["PermissionsBoundary"] else ""
        queue = Names(p["BrokerId"]).status_queue
        role = f"your role {p['InstanceRoleName']}" if p["InstanceRoleName"] else f"a new role{bounded}"
        user = f"a new user, {broker_user(p)}{bounded}"
        broker = f"your role {p['BrokerRoleName']}" if p["BrokerRoleName"] else user
        return {
            "S3 bucket": f"{p['BucketName']}: private and encrypted; job files and logs that are left behind "
            f"expire after {p['RetentionDays']} days",
            "SQS queue": queue if p["MakeStatusQueue"] == "Yes" else f"{queue} (the broker has made it)",
            "Security group": f"no inbound rule, in {p['VpcId']}",
            "Instance profile": f"{role}, with a policy for the bucket and the queues",
            "Broker's policy": f"for {broker}",
        }


def broker_user(parameters: dict[str, str]) -> str:
    return f"{parameters['BucketName']}-broker"


def retention_days(settings: Settings) -> int:
    """S3 must not expire the files of a job that waits, and then runs, for as long as it may."""
    longest = max((route.max_wait + route.max_runtime for route in settings.routes.values()), default=0)
    return max(_LEAST_RETENTION_DAYS, math.ceil(2 * longest / 86400))


def plan(settings: Settings, choices: Choices) -> SetupPlan:
    """Changes nothing."""
    account, broker = AwsAccount(settings.region), settings.broker_id
    stack = Stack(account, broker)
    who = identity(account)
    deployed = stack.find()
    kept = deployed.parameters if deployed and not deployed.stillborn else {}

    def chosen(choice: str | None, parameter: str) -> str:
        return kept.get(parameter, "") if choice is None else choice

    def role(choice: str | None, parameter: str) -> tuple[str, str]:
        return stack.role(name) if (name := chosen(choice, parameter)) else ("", "/")

    subnets = tuple(kept.get("Subnets", "").split()) if choices.subnets is None else choices.subnets
    vpc = stack.vpc_of(subnets)
    instance_role, instance_role_path = role(choices.instance_role, "InstanceRoleName")
    queue = Names(broker).status_queue
    # Bucket names are global, and user names are shared by an account's regions.
    unique = hashlib.sha256(f"{who.account} {settings.region}".encode()).hexdigest()[:10]
    parameters = {
        "BrokerId": broker,
        "BucketName": f"ec2e-{broker}-{unique}",
        "RetentionDays": str(retention_days(settings)),
        "VpcId": vpc,
        "Subnets": " ".join(subnets),
        "InstanceRoleName": instance_role,
        "InstanceRolePath": instance_role_path,
        "BrokerRoleName": role(choices.broker_role, "BrokerRoleName")[0],
        "PermissionsBoundary": chosen(choices.permissions_boundary, "PermissionsBoundary"),
        "MakeStatusQueue": kept.get("MakeStatusQueue")
        or ("No" if queue in SqsQueues(account).names(queue) else "Yes"),
    }
    current = deployed is not None and stack.is_current(deployed, parameters)
    return SetupPlan(stack, who, settings.region, parameters, exists=bool(kept), current=current)


def configuration(plan: SetupPlan, deployed: Deployed) -> dict[str, str]:
    """The broker's id is among the knobs, so that renaming the host does not part it from its stack."""
    knobs = {
        "EC2E_BROKER_ID": plan.parameters["BrokerId"],
        "EC2E_REGION": plan.region,
        "EC2E_BUCKET": deployed.outputs["Bucket"],
        "EC2E_INSTANCE_PROFILE": deployed.outputs["InstanceProfile"],
        "EC2E_SECURITY_GROUPS": deployed.outputs["SecurityGroup"],
        "EC2E_SUBNETS": plan.parameters["Subnets"],
    }
    if not plan.parameters["BrokerRoleName"]:
        knobs[credentials.KNOB] = f'"AWS_SHARED_CREDENTIALS_FILE={credentials.FILE}"'
    return {knob: value for knob, value in knobs.items() if value}
