"""Inputs that are missing, or slow to reach S3."""

from ec2e.broker.actions import LANES
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.work import Resources
from tests.fakes.machine import Script
from tests.simulation.schedd import Job
from tests.simulation.steps import submit
from tests.simulation.world import World


def test_a_missing_input_launches_nothing():
    world = World()
    job = submit(world, input_failure=Failure(Cause.INPUT, "gone.dat", 2), need=Resources(4, 100, 1))
    world.run_for(60)
    assert (job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"], job.events) == (13, 2, [12])
    assert not world.ec2.all


def test_one_clusters_slow_inputs_delay_no_other_job():
    world = World()
    for proc in range(50):
        world.schedd.submit(Job(f"1.{proc}", stage_seconds=600))
    world.run_for(10)
    assert world.calls.count("StageInput") < LANES["stage"] / 2
    other = submit(world)
    world.run_until(lambda: other.completions, limit=60)


def test_an_upload_under_way_is_not_broken_off_when_an_earlier_job_takes_the_room():
    world = World(MAX_JOBS=1)
    uploading = Job("2.0", stage_seconds=60)
    world.schedd.submit(uploading)
    world.run_until(lambda: "StageInput" in world.calls)
    world.schedd.submit(Job("1.0", script=Script(500)))
    world.run_for(30)
    assert uploading.id in world.records.claims
    world.run_for(50)
    assert uploading.id not in world.records.claims
