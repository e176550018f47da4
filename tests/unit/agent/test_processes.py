import os
import signal
import subprocess
from unittest import mock

import pytest

from ec2e.agent import processes
from ec2e.agent.accounts import JobAccount
from ec2e.protocol.failures import Fault

JOB = JobAccount("job1", os.getuid() + 1, 1)
DONE = subprocess.CompletedProcess([], 0)
KILLED = subprocess.CompletedProcess([], -signal.SIGKILL)
STOPPED = subprocess.TimeoutExpired([], 1)


def test_a_killer_that_the_job_kills_or_stops_is_sent_again():
    with mock.patch.object(JobAccount, "run", side_effect=[KILLED, STOPPED, DONE]) as run:
        processes.kill_account(JOB)
    assert run.call_count == 3


def test_an_account_that_cannot_be_cleared_is_a_fault():
    with (
        mock.patch.object(JobAccount, "run", return_value=KILLED),
        pytest.raises(Fault, match="job1 cannot be"),
    ):
        processes.kill_account(JOB)
