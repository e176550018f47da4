"""While nothing changes, the broker makes few calls and keeps few timers."""

from collections import Counter

import pytest

from ec2e.broker.fleet import survey
from ec2e.broker.fleet.actions import Inspect, Send
from ec2e.broker.fleet.instances import Instances
from ec2e.broker.jobs.wait_reasons import Reasons
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.source import Act, Status, Verdict
from ec2e.protocol.work import Resources
from tests.simulation.steps import billed, booked, run_to, settle, submit
from tests.simulation.world import OUTAGE, World


def test_with_no_jobs_the_broker_makes_few_requests():
    world = World(HEARTBEAT_TIMEOUT=300)
    submit(world)
    settle(world)
    world.calls.clear()
    world.run_for(630)  # a whole number of both periods
    calls = Counter(call for call in world.calls if call != "SyncSchedd")
    assert calls.pop("ReadSite") == 42  # every 15 s, to see a broker that joins
    assert calls.pop("WriteSite") == 6  # three times in a heartbeat timeout, to show that it lives
    assert calls.total() <= 50


@pytest.mark.parametrize("jobs", [1, 5])
def test_an_instance_takes_four_messages_for_its_grants_and_one_for_each_job(monkeypatch, jobs):
    world, sent, perform = World(IDLE_TIMEOUT=600), [], Send.perform
    monkeypatch.setattr(Send, "perform", lambda self, ports: sent.extend(self.orders) or perform(self, ports))
    for _ in range(jobs):
        submit(world)
        world.run_for(30)
    settle(world)
    grants = sorted((orders.grant for orders in sent if not orders.place), key=lambda grant: grant.serial)
    assert [bool(grant.launched) for grant in grants] == [True, True, False, False]
    assert 0 == grants[0].deadline < grants[1].deadline == grants[2].deadline < grants[3].deadline
    assert [orders.grant in grants[2:] for orders in sent if orders.place] == [True] * jobs


def test_an_edit_that_the_schedd_keeps_refusing_is_not_sent_in_a_tight_loop(monkeypatch):
    world, edits = World(), []
    monkeypatch.setattr(world.schedd, "_edit", lambda job, edit: bool(edits.append(edit)))
    submit(world)
    world.run_for(30)
    assert 1 < len(edits) <= 11


def test_a_removal_that_the_schedd_keeps_refusing_is_not_sent_in_a_tight_loop(monkeypatch):
    world, removals = World(), []
    monkeypatch.setattr(world.schedd, "remove", removals.append)
    run_to(world, submit(world, 100, policy=Verdict(Act.REMOVE, "too long")), Status.RUNNING)
    world.run_for(30)
    assert 1 < len(removals) <= 11


def test_blocked_jobs_are_not_looked_at_every_second(monkeypatch):
    world, looks, of = World(), [], Reasons.of
    world.refused[Inspect] = OUTAGE
    submit(world)
    world.run_for(300)
    monkeypatch.setattr(Reasons, "of", lambda self, job: looks.append(job) or of(self, job))
    world.run_for(300)
    assert len(looks) < 10


def test_a_job_left_to_the_local_pool_keeps_one_timer_however_often_its_ad_changes():
    world = World(OVERFLOW=True)
    job = submit(world, input_failure=Failure(Cause.INPUT, "gone.dat", 2))
    for priority in range(60):
        world.schedd.set(job, JobPrio=priority)
        world.run_for(1)
    assert "Left to the local pool" in job.ad["EC2WaitReason"]
    assert len(world.broker._c._timers) < 10


def test_a_large_fleet_is_billed_in_parts_and_none_is_left_out(monkeypatch):
    monkeypatch.setattr(survey, "LEAST_PART_CPUS", 1)
    world, times, found_alive = World(HEARTBEAT_TIMEOUT=300), {}, Instances.found_alive
    for job in [submit(world, 200, need=Resources(8, 100, 1)) for _ in range(3)]:
        run_to(world, job, Status.RUNNING)

    def noted(self, instance, when):
        times[instance] = world.now
        found_alive(self, instance, when)

    monkeypatch.setattr(Instances, "found_alive", noted)
    world.run_for(45)
    assert times.keys() == world.records.instances.keys()
    assert len(set(times.values())) == 3
    settle(world)
    assert booked(world) == pytest.approx(billed(world), rel=0.05)
