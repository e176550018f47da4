"""With shared paths, each case ends on EC2 as it does on a local slot of the same file system."""

import pytest

from tests.pool import parity
from tests.pool.rig import SHARE_ALL

CASES = parity.load("shared_paths")
CONFIG = f"EC2E_MAX_INSTANCES = 1\n{SHARE_ALL}{parity.SLOT_PER_JOB}"
RIG = {"slots": 8}


@pytest.fixture(scope="module")
def runs(rig):
    return parity.submit_all(rig, CASES)


@pytest.fixture(scope="module")
def ads(rig, runs):
    return parity.settle(rig, [job for pair in runs.values() for jobs in pair for job in jobs])


@pytest.mark.parametrize("name", CASES)
def test_a_job_ends_as_on_a_local_slot(runs, ads, name):
    local, on_ec2 = runs[name]
    assert parity.outcome(CASES[name], on_ec2, ads) == parity.outcome(CASES[name], local, ads)
    assert not any("EC2Route" in ads[job.id] for job in local)
    assert all(ads[job.id]["EC2JobSuccessful"] for job in on_ec2)
