"""The running jobs' ads in the collector, through its outages and the broker's restarts."""

from ec2e.protocol.source import Status
from tests.simulation.steps import run_to, submit
from tests.simulation.world import World


def advertised(world):
    return [slot.job for slot in world.schedd.slot_ads.values()]


def test_a_slot_is_advertised_while_its_job_runs_and_a_restarted_broker_withdraws_it():
    world = World()
    job = submit(world, 60)
    world.run_until(lambda: advertised(world) == [job.id], limit=30)
    world.kill_broker(down_for=1)
    run_to(world, job, Status.COMPLETED)
    world.run_until(lambda: not advertised(world), limit=10)


def test_no_job_waits_for_a_collector_that_is_down_and_its_ad_follows_later():
    world = World()
    world.schedd.free_slots = None
    short, long = submit(world, 5), submit(world, 500)
    run_to(world, short, Status.COMPLETED)
    assert (long.status, advertised(world)) == (Status.RUNNING, [])
    world.schedd.free_slots = 0
    world.run_until(lambda: advertised(world) == [long.id], limit=60)
