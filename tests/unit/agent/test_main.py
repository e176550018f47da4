"""The agent as a program, where it cannot get as far as AWS."""

import os
import socket
import subprocess
import sys

import pytest

from ec2e import shipped


@pytest.fixture
def boot(tmp_path):
    def run(config):
        with socket.socket() as silent:
            silent.bind(("127.0.0.1", 0))
            (tmp_path / "config").write_text(
                f"{config}\nLOG = {tmp_path}\nSTARTD = /bin/true\nEC2E_AGENT_DIR = {tmp_path}\n"
                f"EC2E_METADATA_URL = http://127.0.0.1:{silent.getsockname()[1]}\n"
                f"EC2E_POWEROFF_COMMAND = touch {tmp_path}/off\n"
            )
            environment = os.environ | {"CONDOR_CONFIG": str(tmp_path / "config")}
            command = [sys.executable, "-m", "ec2e.agent"]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1
        return done.stderr, (tmp_path / "off").exists()

    return run


def test_a_fatal_error_goes_to_the_console_and_powers_off(boot):
    console, off = boot(f"EC2E_HOOKS = {shipped.HOOKS}\ninclude : $(EC2E_HOOKS)/50-ec2e-worker.conf")
    assert console.startswith("ec2e agent: the metadata service at http://127.0.0.1")
    assert off


def test_a_machine_that_is_no_worker_is_never_powered_off(boot):
    console, off = boot("")
    assert "lacks 50-ec2e-worker.conf" in console
    assert not off
