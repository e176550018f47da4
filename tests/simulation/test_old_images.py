"""Instances whose agent is of another release than the broker."""

import pytest
from msgspec.structs import replace

from ec2e.protocol.abilities import FIRST_RELEASE, MOUNT_UNDER_SCRATCH
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.source import Status
from ec2e.protocol.work import Resources
from tests.fakes.machine import Script
from tests.simulation.steps import run_to, settle, submit
from tests.simulation.world import World, configured

NEW = frozenset([MOUNT_UNDER_SCRATCH])


def test_jobs_that_an_old_image_cannot_honour_are_held_after_one_launch_and_others_run():
    world = World()
    world.ec2.old_images = {"ami-1"}
    jobs = [submit(world, abilities=NEW, need=Resources(8, 100, 1)) for _ in range(10)]
    world.run_until(lambda: all(job.status is Status.HELD for job in jobs))
    assert {(job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"]) for job in jobs} == {(39, 3)}
    assert all(word in jobs[0].ad["HoldReason"] for word in ("ami-1", FIRST_RELEASE, MOUNT_UNDER_SCRATCH))
    run_to(world, submit(world), Status.COMPLETED)
    world.run_until(lambda: not world.ec2.alive)
    run_to(world, submit(world, abilities=NEW), Status.HELD)
    assert len(world.ec2.all) == 1


@pytest.mark.parametrize("max_instances", [1, 2])
def test_what_one_route_learns_of_an_image_holds_the_jobs_of_another_that_uses_it(max_instances):
    world = World(routes=("ec2", "far"), MAX_INSTANCES=max_instances)
    world.ec2.old_images, world.ec2.boot_seconds = {"ami-1"}, 20
    plain = submit(world, route="far")
    world.run_until(lambda: world.ec2.all)
    world.run_for(15)
    needy = submit(world, abilities=NEW, need=Resources(8, 100, 1))
    world.run_until(lambda: needy.status is Status.HELD and plain.completions, limit=15)
    assert len(world.ec2.all) <= max_instances


def test_a_new_image_runs_the_job_that_the_old_one_could_not():
    world = World()
    world.ec2.old_images = {"ami-1"}
    job = submit(world, abilities=NEW)
    run_to(world, job, Status.HELD)
    world.ec2.image = "ami-2"
    world.reconfigure(configured(IMAGE="ami-2"))
    world.run_for(5)
    world.schedd.release(job)
    settle(world)
    assert job.completions == 1


def test_a_stock_image_is_not_judged_by_an_instance_that_the_last_release_launched():
    world = World(IDLE_TIMEOUT=300)
    world.ec2.old_images = {"ami-1"}
    old = run_to(world, submit(world, 100), Status.RUNNING)
    world.kill_broker(down_for=1)
    key = ("instances", old.info.id)
    record = replace(world.records.instances[old.info.id], launched_by=FIRST_RELEASE)
    world.records.instances.put(old.info.id, record)
    ((_, world.disk[key]),) = world.records.instances.take_changes()
    world.ec2.old_images = set()
    assert run_to(world, submit(world, 5, abilities=NEW), Status.RUNNING) is not old


def test_a_cause_from_a_later_release_does_not_void_its_report():
    world = World(MAX_ATTEMPTS=1)
    report = world.queues.report
    world.queues.report = lambda body: report(body.replace('"cannot-start"', '"not-invented-yet"'))
    job = submit(world, script=Script(run_failure=Failure(Cause.CANNOT_START, "the detail")))
    world.run_until(lambda: job.status is Status.HELD, limit=30)
    assert job.ad["HoldReasonCode"] == 38 and "the detail" in job.ad["HoldReason"]
