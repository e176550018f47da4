"""The submit host's clock is set while jobs are out."""

import pytest

from ec2e.protocol.source import Status
from tests.simulation.steps import billed, booked, run_to, settle, submit
from tests.simulation.world import World


@pytest.mark.parametrize("seconds", [-3600, 3600])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_clock_step_changes_the_dates_and_nothing_else(seconds, restarts):
    world = World()
    job = submit(world, 100)
    run_to(world, job, Status.RUNNING)
    world.step_clock(seconds)
    world.run_for(5)
    if restarts:
        world.kill_broker(down_for=1)
    later = submit(world, 5)
    world.run_until(lambda: job.completions and later.completions, limit=110)
    assert job.ad["CompletionDate"] == pytest.approx(world.now + seconds, abs=5)
    assert job.ad["RemoteWallClockTime"] == pytest.approx(100, abs=2)
    settle(world)
    assert booked(world) == pytest.approx(billed(world), rel=0.05)


def test_a_clock_that_was_set_back_while_the_broker_was_down_delays_no_timeout():
    world = World()
    world.ec2.dead_boots = 1
    job = submit(world)
    world.run_until(lambda: world.records.instances)
    world.kill_broker(down_for=1)
    world.step_clock(-3600)
    world.run_until(lambda: job.completions, limit=120)


@pytest.mark.parametrize("answered", [False, True])
def test_a_clock_that_was_set_forward_while_the_broker_was_down_loses_no_instance_that_is_not_listed_yet(
    answered,
):
    world = World(MAX_INSTANCES=1, BOOT_TIMEOUT=300)
    world.ec2.describe_lag = world.ec2.boot_seconds = 60
    job = submit(world)
    world.run_until(lambda: world.records.instances if answered else "CreateFleet" in world.calls)
    world.kill_broker(down_for=2)
    world.step_clock(3600)
    world.run_until(lambda: job.completions)
    assert len(world.ec2.all) == 1
