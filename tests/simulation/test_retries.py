"""When a job runs again, and when it is held instead."""

import pytest
from msgspec.structs import replace

from ec2e.protocol import messages
from ec2e.protocol.source import Status
from tests.fakes.machine import Script
from tests.simulation.steps import alter_reports, run_to, submit
from tests.simulation.world import OUTAGE, World


def with_an_outage(status):
    return replace(status, stage=messages.Stage.ENDED, has_result=False, failure=OUTAGE)


def test_attempts_that_end_in_a_passing_fault_are_not_bought_for_ever():
    world = World()
    job = submit(world)
    alter_reports(world, lambda r: replace(r, attempts=tuple(map(with_an_outage, r.attempts))))
    world.run_until(lambda: job.status is Status.HELD, limit=300)
    assert "EC2E_MAX_ATTEMPTS" in job.ad["HoldReason"] and OUTAGE.detail in job.ad["HoldReason"]


@pytest.mark.parametrize(("version", "subcode"), [((23, 9), 0), ((24, 0), 102)])
def test_a_job_over_its_memory_runs_again_with_more_and_is_then_held(version, subcode):
    world = World()
    world.schedd.version = version
    fits, too_big = (
        submit(world, script=Script(20, memory_mb=mb), retry_memory_mb=2048) for mb in (1500, 3000)
    )
    run_to(world, too_big, Status.HELD)
    run_to(world, fits, Status.COMPLETED)
    assert (fits.ad["RequestMemory"], fits.ad["NumJobStarts"], fits.ad["NumHolds"]) == (2048, 2, 0)
    assert (too_big.ad["HoldReasonCode"], too_big.ad["HoldReasonSubCode"]) == (34, subcode)


def test_a_rerun_for_max_retries_is_no_vacate():
    world = World()
    job = submit(world, script=Script(3, codes=(1,)), max_retries=1)
    run_to(world, job, Status.COMPLETED)
    assert job.ad["NumJobStarts"] == 2 and not job.ad.get("VacateReasonCode")
