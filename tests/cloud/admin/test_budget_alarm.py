import pytest

from tests.cloud.admin.commands import ec2e, parameters, prose


def alarm(cloud):
    return parameters(cloud)["AlarmAddress"], parameters(cloud)["AlarmDollars"]


def test_the_alarm_follows_the_budget_until_it_is_undone(cloud):
    result = ec2e("setup", "--budget-alarm", "hpc@example.edu")
    assert result.exit_code == 0 and "AWS mails hpc@example.edu" in prose(result)
    assert alarm(cloud) == ("hpc@example.edu", "200.00")
    assert ec2e("setup", MONTHLY_BUDGET="1500").exit_code == 0
    assert alarm(cloud) == ("hpc@example.edu", "1500.00")
    assert ec2e("setup", "--budget-alarm", "").exit_code == 0
    assert alarm(cloud) == ("", "0")


@pytest.mark.parametrize(
    ("address", "budget", "named"),
    [("hpc", "200", "mail address"), ("a@example.edu", "none", "MONTHLY_BUDGET")],
)
def test_an_alarm_that_cannot_work_changes_nothing(cloud, address, budget, named):
    result = ec2e("setup", "--budget-alarm", address, MONTHLY_BUDGET=budget)
    assert result.exit_code and named in prose(result)
    assert "CreateStack" not in cloud.operations()
