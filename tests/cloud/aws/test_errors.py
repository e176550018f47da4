import pytest
from botocore.exceptions import EndpointConnectionError
from botocore.parsers import ResponseParserError

from ec2e.aws.errors import Stated
from ec2e.aws.session import AwsAccount
from ec2e.protocol.failures import Cause, Fault
from tests.cloud.aws.cloud import REGION, refusal


def failure_of(cloud, sqs, reply, times=1):
    cloud.answer("ListQueues", *[reply] * times)
    with pytest.raises(Fault) as raised:
        sqs.call("list_queues")
    return raised.value.failure


@pytest.mark.parametrize(
    ("code", "status", "at_first", "after_working"),
    [
        ("AccessDenied", 403, Cause.SETTING, Cause.CREDENTIALS),
        ("InvalidClientTokenId", 403, Cause.SETTING, Cause.CREDENTIALS),
        ("ExpiredToken", 400, Cause.CREDENTIALS, Cause.CREDENTIALS),
        ("RequestLimitExceeded", 503, Cause.THROTTLED, Cause.THROTTLED),
        ("InsufficientInstanceCapacity", 500, Cause.CAPACITY, Cause.CAPACITY),
        ("VcpuLimitExceeded", 400, Cause.QUOTA, Cause.QUOTA),
        ("NeverSeenBefore", 502, Cause.OUTAGE, Cause.OUTAGE),
        ("NeverSeenBefore", 400, Cause.SETTING, Cause.SETTING),
    ],
)
def test_the_cause_follows_from_the_code_and_from_what_has_worked(
    cloud, account, code, status, at_first, after_working
):
    sqs = account.service("sqs")
    first = failure_of(cloud, sqs, refusal(code, status=status))
    sqs.call("list_queues")
    later = failure_of(cloud, sqs, refusal(code, status=status))
    assert (first.cause, later.cause) == (at_first, after_working)
    assert f"sqs:ListQueues in {REGION} gave {code}" in first.detail


def test_a_permission_that_never_worked_is_a_setting_though_others_have(cloud, account):
    sqs = account.service("sqs")
    sqs.call("create_queue", QueueName="q")
    assert failure_of(cloud, sqs, refusal("AccessDenied")).cause is Cause.SETTING


@pytest.mark.parametrize("error", [EndpointConnectionError(endpoint_url="x"), ResponseParserError("<html>")])
def test_silence_is_an_outage_unless_the_region_does_not_exist(cloud, account, error):
    assert failure_of(cloud, account.service("sqs"), error).cause is Cause.OUTAGE
    mistyped = account.service("sqs", {"REGION": Stated("EC2E_ROUTE_far_REGION", "us-east-11")})
    failure = failure_of(cloud, mistyped, error)
    assert failure.cause is Cause.SETTING
    assert failure.detail.startswith("EC2E_ROUTE_far_REGION = us-east-11: there is no such region")


def test_a_region_newer_than_the_sdk_can_have_an_outage_once_it_has_answered(cloud):
    sqs = AwsAccount("eu-new-9").service("sqs")
    cloud.answer("ListQueues", {})
    sqs.call("list_queues")
    assert failure_of(cloud, sqs, EndpointConnectionError(endpoint_url="x")).cause is Cause.OUTAGE


@pytest.mark.parametrize(
    "reply",
    [
        refusal("SignatureDoesNotMatch", "The canonical string is x-amz-security-token:SECRET"),
        refusal("UnauthorizedOperation", "No. Encoded authorization failure message: SECRET"),
        refusal("InvalidParameterValue", "Key AKIASECRETSECRETSECR is odd"),
    ],
)
def test_no_secret_is_quoted(cloud, account, reply):
    assert "SECRET" not in failure_of(cloud, account.service("sqs"), reply).reason
