"""Instances' deadlines: the calls, the stack's role, and what check and teardown do."""

import json

from ec2e.aws.schedules import Schedules
from ec2e.protocol.names import Names
from tests.cloud.admin.commands import ec2e
from tests.cloud.aws.cloud import REGION, refusal

INSTANCE = "i-0123456789abcdef0"
DATE = 4102444800  # 2100 begins


def names(cloud, region=REGION):
    return [each["Name"] for each in cloud.client("scheduler", region).list_schedules()["Schedules"]]


def test_a_deadline_is_set_moved_and_cancelled_in_its_instances_region_with_the_stacks_role(cloud, account):
    ec2e("setup", "--yes")
    schedules = Schedules(account, "site")
    for date in (DATE, DATE + 59.5):
        schedules.terminate_at("eu-west-1", INSTANCE, date)

    (name,) = names(cloud, "eu-west-1")
    found = cloud.client("scheduler", "eu-west-1").get_schedule(Name=name)
    assert found["ScheduleExpression"] == "at(2100-01-01T00:01:00)"
    assert cloud.params("UpdateSchedule")[0]["ActionAfterCompletion"] == "DELETE"
    assert json.loads(found["Target"]["Input"]) == {"InstanceIds": [INSTANCE]}
    assert found["Target"]["RoleArn"] in [role["Arn"] for role in cloud.client("iam").list_roles()["Roles"]]
    for _ in range(2):
        schedules.cancel("eu-west-1", INSTANCE)
    assert not names(cloud, "eu-west-1")


def test_the_longest_id_of_a_broker_gives_names_that_aws_takes():
    longest = Names("b" * 40)
    assert len(longest.schedule(INSTANCE)) <= 64 >= len(longest.deadline_role("ap-southeast-7"))


def test_teardown_removes_only_its_own_brokers_schedules(cloud, account):
    ec2e("setup", "--yes")
    for broker in ("site", "site-2"):
        Schedules(account, broker).terminate_at(REGION, INSTANCE, DATE)
    assert ec2e("teardown", "--yes").exit_code == 0
    assert names(cloud) == [Names("site-2").schedule(INSTANCE)]


def test_check_finds_a_fault_in_a_stack_that_allows_no_deadlines(cloud, image):
    before = json.loads(ec2e("check", "--json").stdout)
    assert "deadline" not in str(before["faults"]) and not names(cloud)
    cloud.answer("CreateSchedule", refusal("AccessDeniedException", status=403))
    after = json.loads(ec2e("check", "--json").stdout)
    (fault,) = (each for each in after["faults"] if each not in before["faults"])
    assert "no deadline" in fault["message"] and "ec2e setup again" in fault["message"]
