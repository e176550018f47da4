import configparser
import subprocess
from pathlib import Path

import pytest

from ec2e import shipped
from ec2e.admin import boot
from ec2e.aws.template import user_data
from tests.cloud.aws.cloud import configured


def test_an_instance_that_no_broker_launched_is_left_alone():
    assert boot.commands("#cloud-config\n", "ec2e-job", 2) == []


def test_the_agent_starts_last_behind_the_backstop_the_firewall_and_three_accounts_for_each_cpu():
    settings = configured(MAX_LIFETIME="1000000", MAX_RUNTIME="2000000")
    backstop, firewall, accounts, agent = boot.commands(
        user_data(settings, settings.routes["main"], "0"), "job", 3
    )
    assert 3_000_900 < int(backstop[2].removeprefix("--on-boot=")) < 3_100_000
    assert Path(firewall[-1]).is_file()
    assert [line.split()[1] for line in accounts[2:]] == [f"job{n}" for n in range(1, 10)]
    assert (shipped.AMI / agent[-1]).is_file()


def test_the_agents_end_powers_off_but_it_never_starts_by_itself():
    unit = configparser.ConfigParser()
    unit.read(shipped.AMI / "ec2e-agent.service")
    assert unit["Unit"]["SuccessAction"] == unit["Unit"]["FailureAction"] == "poweroff"
    assert "Install" not in unit


@pytest.mark.parametrize("script", ["configure.sh", "provision.sh", "user-data.sh"])
def test_the_scripts_parse(script):
    assert subprocess.run(["sh", "-n", shipped.AMI / script]).returncode == 0
