import pytest

from ec2e.admin.stop import terminate_everything
from ec2e.protocol.failures import Fault
from tests.cloud.admin.commands import launch
from tests.cloud.aws.cloud import configured, refusal

SETTINGS = configured(ROUTE_MAIN_REGION="eu-west-1")


def test_this_brokers_instances_end_in_every_region(cloud, image):
    own = [launch(cloud, image), launch(cloud, image, region="eu-west-1")]
    launch(cloud, image, broker="other")
    cloud.client("ec2").stop_instances(InstanceIds=own[:1])
    assert terminate_everything(SETTINGS) == own
    assert terminate_everything(SETTINGS) == []


def test_a_region_that_fails_does_not_spare_the_next(cloud, image):
    far = launch(cloud, image, region="eu-west-1")
    cloud.answer("DescribeInstances", refusal("Unavailable", status=503))
    with pytest.raises(Fault, match="others may remain"):
        terminate_everything(SETTINGS)
    assert cloud.params("TerminateInstances") == [{"InstanceIds": [far]}]
