"""Each case ends on EC2 as it does on a local slot. All are submitted at once."""

import pytest

from tests.fakes import web
from tests.pool import parity
from tests.pool.rig import COMPLETED

CASES = parity.load("files") | parity.load("process")
CONFIG = """
EC2E_MAX_INSTANCES = 2
DELEGATE_JOB_GSI_CREDENTIALS = false
STARTER_INITIAL_UPDATE_INTERVAL = 1
STARTER_UPDATE_INTERVAL = 2
LONG_RUNNING = JobStatus == 2 && time() - JobCurrentStartExecutingDate > 2
SYSTEM_PERIODIC_HOLD = SiteWants is "hold" && $(LONG_RUNNING)
SYSTEM_PERIODIC_HOLD_SUBCODE = 8
SYSTEM_PERIODIC_REMOVE = SiteWants is "remove" && $(LONG_RUNNING)
"""
CONFIG += parity.SLOT_PER_JOB
RIG = {"slots": 32}


@pytest.fixture(scope="module")
def server():
    with web.serve() as started:
        yield started


@pytest.fixture(scope="module")
def runs(rig, server):
    return parity.submit_all(rig, CASES, server.url)


@pytest.fixture(scope="module")
def ads(rig, runs):
    return parity.settle(rig, [job for pair in runs.values() for jobs in pair for job in jobs])


@pytest.mark.parametrize("name", CASES)
def test_a_job_ends_as_on_a_local_slot(runs, ads, server, name):
    def outcome(jobs):
        uploads = server.uploads.items()
        top = f"{jobs[0].directory}/"
        sent = {path.removeprefix(top): data for path, data in uploads if path.startswith(top)}
        return parity.outcome(CASES[name], jobs, ads) | {"uploads": sent}

    local, on_ec2 = runs[name]
    assert outcome(on_ec2) == outcome(local)
    assert not any("EC2Route" in ads[job.id] for job in local)
    assert all(ads[job.id]["EC2JobSuccessful"] for job in on_ec2 if ads[job.id]["JobStatus"] == COMPLETED)
