"""Runs the user data, with stand-ins for the commands that would change this machine."""

import hashlib
import io
import shutil
import subprocess
import sys
import tarfile

import pytest

from ec2e.aws.bundle import agent_bundle
from ec2e.aws.template import user_data
from tests.cloud.aws.cloud import configured


@pytest.fixture
def boot(tmp_path):
    def boot(baked=False, sha256=None, provision_status=0):
        commands = tmp_path / "bin"
        commands.mkdir()
        (tmp_path / "bundle").write_bytes(agent_bundle().data)
        for name in ("mktemp", "sha256sum", "tar", "gzip", "cp"):
            (commands / name).symlink_to(shutil.which(name))
        stand_ins = {
            "systemctl": f'[ "$1" != cat ] || exit {int(not baked)}',
            "systemd-run": "",
            "poweroff": "",
            "python3": f'[ "$1" = -c ] || cp {tmp_path}/bundle agent.tar.gz',
            "sh": f'[ -x "$1" ] && exit {provision_status}',
        }
        for name, body in stand_ins.items():
            (commands / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/log\n{body}\n')
            (commands / name).chmod(0o755)
        settings = configured()
        script = user_data(settings, settings.routes["main"], sha256 or agent_bundle().sha256)
        environment = {"PATH": str(commands), "TMPDIR": str(tmp_path)}
        subprocess.run(["/bin/sh", "-c", script], env=environment, capture_output=True)
        return [line.strip() for line in (tmp_path / "log").read_text().splitlines()]

    return boot


def test_a_baked_image_does_nothing(boot):
    assert boot(baked=True) == ["systemctl cat ec2e-agent.service"]


def test_a_stock_image_is_provisioned_from_the_bundle(boot):
    assert boot()[-2:] == [
        "sh ec2e/data/ami/provision.sh --start",
        "systemctl stop ec2e-provision-limit.timer",
    ]


def test_a_bundle_with_the_wrong_checksum_is_not_run(boot):
    ran = boot(sha256=hashlib.sha256(b"other").hexdigest())
    assert ran[-1] == "poweroff"
    assert not [line for line in ran if "provision.sh" in line]


def test_failed_provisioning_powers_off(boot):
    assert boot(provision_status=1)[-2:] == ["sh ec2e/data/ami/provision.sh --start", "poweroff"]


def test_the_bundle_is_a_package_that_finds_its_own_hooks(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(agent_bundle().data)) as tar:
        tar.extractall(tmp_path, filter="data")
    code = "from ec2e import shipped; print(shipped.HOOKS)"
    found = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert found.stdout.strip() == str(tmp_path / "ec2e/data/hooks")
    assert (tmp_path / "ec2e/data/hooks/relay.pl").stat().st_mode & 0o100
