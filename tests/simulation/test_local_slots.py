"""A job belongs to the local pool until an instance can really start it."""

from ec2e.protocol.commands import AskStatus, AskWhy
from ec2e.protocol.source import Status
from tests.simulation.steps import run_to, settle, submit
from tests.simulation.world import World


def booting(world):
    world.ec2.boot_seconds = 50
    world.run_until(lambda: world.ec2.alive)
    world.run_for(10)


def test_a_local_slot_can_take_a_job_whose_instance_is_booting():
    world = World()
    job = submit(world, 5)
    booting(world)
    assert (job.ad.get("Managed"), job.ad["EC2WaitReason"]) == (None, "Waiting for an instance to boot")
    assert world.ask(AskStatus()).jobs[0].state == "ready"
    world.schedd.start_locally(job)
    world.run_for(60)
    world.schedd.finish_locally(job)
    settle(world)
    assert (job.events, job.delivered) == ([1, 5], ["local"])


def test_input_that_was_sent_during_the_boot_is_not_sent_again_even_after_a_restart():
    world = World()
    job = submit(world, 5)
    booting(world)
    world.kill_broker(down_for=1)
    settle(world)
    assert (job.completions, world.calls.count("StageInput")) == (1, 1)


def test_a_job_that_is_held_and_released_during_the_boot_has_its_input_read_again():
    world = World()
    job = submit(world, 5)
    booting(world)
    world.schedd.hold(job)
    world.schedd.release(job)
    settle(world)
    assert (job.events, world.calls.count("StageInput")) == ([12, 13, 1, 5], 2)


def test_a_claimed_job_whose_instance_goes_is_free_again_while_the_next_one_boots():
    world = World(IDLE_TIMEOUT=300)
    instance = run_to(world, submit(world, 2), Status.RUNNING)
    world.run_for(10)
    job = submit(world, stage_seconds=40)
    world.run_until(lambda: job.claimed)
    world.ec2.end(instance)
    world.run_until(lambda: not world.records.instances)
    booting(world)
    assert not job.claimed
    run_to(world, job, Status.COMPLETED)
    assert world.calls.count("StageInput") == 2


def test_nothing_is_sent_or_launched_for_the_jobs_that_free_slots_are_about_to_take():
    world = World()
    world.schedd.free_slots = 2
    jobs = [submit(world, 100) for _ in range(3)]
    world.run_until(lambda: world.ec2.asked)
    world.run_for(2)
    whys = world.ask(AskWhy(tuple(job.id for job in jobs))).jobs
    assert [whys[job.id].state for job in jobs] == ["local slot", "local slot", "booting"]
    assert (world.calls.count("StageInput"), len(world.ec2.all)) == (1, 1)


def test_a_job_that_the_negotiator_never_matches_goes_to_ec2_after_the_wait():
    world = World(LOCAL_WAIT=30)
    world.schedd.free_slots = 1
    job = submit(world)
    world.run_for(30)
    assert not world.ec2.all
    world.run_until(lambda: job.completions, limit=30)


def test_a_warm_instance_takes_a_job_with_no_look_at_the_local_pool():
    world = World(IDLE_TIMEOUT=300)
    run_to(world, submit(world), Status.COMPLETED)
    world.schedd.free_slots = 8
    world.calls.clear()
    job = submit(world)
    world.run_until(lambda: job.completions, limit=6)
    assert "MatchLocally" not in world.calls


def test_a_collector_that_is_down_stops_no_launch():
    world = World()
    world.schedd.free_slots = None
    job = submit(world)
    world.run_until(lambda: job.completions, limit=30)
    assert world.calls.count("MatchLocally") == 1
