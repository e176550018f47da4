"""What Service Quotas says that the account may run."""

from ec2e.aws.errors import Stated
from ec2e.aws.session import AwsAccount
from ec2e.protocol.quotas import Quota


def vcpus(account: AwsAccount, quota: Quota) -> int:
    service = account.service("service-quotas", {"REGION": Stated("EC2E_REGION", quota.region)})
    return int(service.call("get_service_quota", ServiceCode="ec2", QuotaCode=quota.code)["Quota"]["Value"])
