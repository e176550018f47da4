"""Ways in which a job could be stranded, a limit passed or money wasted, each on the simulation."""

import pytest
from msgspec.structs import replace

from ec2e.broker import actions as act
from ec2e.broker import timings
from ec2e.broker.jobs.wait_reasons import Reasons
from ec2e.protocol import messages
from ec2e.protocol.commands import AskStatus
from ec2e.protocol.failures import Cause, Failure, Fault
from ec2e.protocol.source import Act, Status, Verdict
from ec2e.protocol.work import Resources
from tests.fakes.machine import Script
from tests.simulation.scenario import check_promises
from tests.simulation.steps import EVER, alter_reports, billed, run_to, settle, submit
from tests.simulation.world import OUTAGE, World, configured

DENIED = Failure(Cause.SETTING, "the AWS credentials lack a permission")
NO_CAPACITY = Failure(Cause.CAPACITY, "none")


def booked(world):
    return sum(row.dollars for row in world.ask(EVER).rows)


def test_attempts_that_end_in_a_passing_fault_are_not_bought_for_ever():
    world = World()
    job = submit(world)
    alter_reports(world, lambda r: replace(r, attempts=tuple(map(with_an_outage, r.attempts))))
    world.run_until(lambda: job.status is Status.HELD, limit=300)
    assert "EC2E_MAX_ATTEMPTS" in job.ad["HoldReason"] and OUTAGE.detail in job.ad["HoldReason"]


def with_an_outage(status):
    return replace(status, stage=messages.Stage.ENDED, has_result=False, failure=OUTAGE)


def test_instances_that_die_before_they_report_a_job_are_not_bought_for_ever(monkeypatch):
    world = World(MAX_ATTEMPTS=1)
    monkeypatch.setattr(world.queues, "_deliver", lambda instance, body: world.ec2.end(instance))
    job = submit(world)
    world.run_until(lambda: job.status is Status.HELD, limit=300)
    assert (job.ad["HoldReasonCode"], job.ad["EC2RunAttempts"], len(world.ec2.all)) == (42, 0, 3)


def test_a_broker_that_may_not_send_orders_holds_the_job_with_the_cause():
    world = World(IDLE_TIMEOUT=300)
    world.refused[act.Send] = DENIED
    job = submit(world)
    world.run_until(lambda: job.status is Status.HELD, limit=30)
    assert DENIED.detail in job.ad["HoldReason"]


def test_a_broker_that_may_not_read_results_holds_the_job_and_keeps_its_result():
    world = World()
    world.refused[act.Collect] = DENIED
    job = submit(world, 5)
    world.run_until(lambda: job.status is Status.HELD, limit=30)
    assert DENIED.detail in job.ad["HoldReason"]
    world.run_for(60)
    world.refused.clear()
    world.schedd.release(job)
    settle(world)
    assert (job.completions, job.ad["EC2RunAttempts"], len(world.ec2.all)) == (1, 1, 1)


@pytest.mark.parametrize(("released", "story"), [(False, [1, 4, 12]), (True, [13, 1, 4])])
def test_a_hold_stops_the_job_at_once_but_is_logged_only_after_a_late_execute_event(released, story):
    world = World()
    job = submit(world, 600)
    world.refused[act.WriteEvents] = OUTAGE
    world.run_until(lambda: job.status is Status.RUNNING)
    world.schedd.hold(job)
    world.run_for(1)
    assert all(attempt.cancelled for attempt in world.records.attempts.values())
    if released:
        world.schedd.release(job)
    world.refused.clear()
    world.run_for(timings.RETRY + 5)
    told = [number for number in job.events if number in (1, 4, 12, 13)]
    assert told[:3] == story and told.count(12) == (not released)


def test_an_instance_that_cannot_be_terminated_frees_its_place_once_it_has_ended():
    world = World(MAX_INSTANCES=1)
    world.refused[act.Terminate] = DENIED
    job = submit(world, 20)
    instance = run_to(world, job, Status.RUNNING)
    instance.machine = None
    run_to(world, job, Status.IDLE)
    world.ec2.end(instance)
    world.run_until(lambda: job.completions, limit=120)


def test_an_instance_that_ec2_has_forgotten_is_not_billed_for_the_brokers_absence():
    world = World()
    instance = run_to(world, submit(world, 100), Status.RUNNING)
    world.kill_broker(down_for=4000)
    world.ec2.end(instance)
    world.run_for(4001)
    settle(world)
    assert booked(world) < billed(world) + 3 * timings.UNSEEN_BILLING * instance.price / 3600


def test_a_backlog_of_reports_is_read_before_an_instance_is_taken_for_dead():
    world = World(MAX_ATTEMPTS=1)
    job = submit(world, 1000)
    run_to(world, job, Status.RUNNING)
    world.kill_broker(down_for=1100)
    world.queues.receive_seconds = 1
    settle(world)
    assert job.completions == 1
    assert booked(world) == pytest.approx(billed(world), rel=0.1)


def test_a_launch_whose_instances_were_all_found_is_not_repeated(monkeypatch):
    world = World()
    launch = world.ec2.launch
    monkeypatch.setattr(world.ec2, "launch", lambda *call: launch(*call) and world.kill_broker(down_for=1))
    job = submit(world, 5)
    world.run_until(lambda: job.completions, limit=60)
    assert (len(world.ec2.asked), len(world.records.launches)) == (1, 0)


def test_a_job_behind_a_doubtful_launch_is_not_told_that_ec2_lacks_capacity():
    world = World()
    world.refused[act.CreateFleet] = OUTAGE
    job = submit(world)
    world.run_until(lambda: "CreateFleet" in world.calls)
    world.run_for(2)
    world.reconfigure(configured(IDLE_TIMEOUT=20))
    world.run_for(30)
    assert "earlier launch" in job.ad["EC2WaitReason"]


def test_after_a_lost_database_a_slow_regions_instances_count_against_the_sites_limit():
    world = World(routes=("ec2", "far"), ROUTE_FAR_REGION="eu-west-1", MAX_INSTANCES=1)
    world.checks.append(lambda world: len(world.ec2.alive) <= 1 or pytest.fail("too many instances"))
    run_to(world, submit(world, 100, route="far"), Status.RUNNING)
    world.kill_broker(down_for=1)
    world.disk.clear()
    world.ec2.describe_seconds["eu-west-1"] = 10
    submit(world)
    settle(world)


def test_with_a_new_database_a_region_that_never_answers_delays_the_others_only_for_a_while(monkeypatch):
    world = World(routes=("ec2", "far"), ROUTE_FAR_REGION="eu-west-1")
    instances = world.ec2.instances

    def describe(region):
        if region == "eu-west-1":
            raise Fault(OUTAGE)
        return instances(region)

    monkeypatch.setattr(world.ec2, "instances", describe)
    job = submit(world)
    world.run_for(timings.CENSUS_WAIT)
    assert not world.ec2.all
    world.run_until(lambda: job.completions, limit=timings.MAX_BACK_OFF)


def test_a_release_straight_after_the_longest_wait_gets_a_whole_new_wait():
    world = World(MAX_WAIT=20)
    world.ec2.refusal = NO_CAPACITY
    job = submit(world)
    world.run_until(lambda: job.status is Status.HELD and not job.claimed)
    world.schedd.release(job)
    world.schedd.periodic()
    world.run_for(15)
    assert job.ad["NumHolds"] == 1


def test_a_wait_that_is_dated_in_the_future_still_ends():
    world = World(MAX_WAIT=20)
    world.ec2.refusal = NO_CAPACITY
    job = submit(world)
    world.run_until(lambda: job.ad.get("GridResourceUnavailableTime"))
    world.schedd.set(job, GridResourceUnavailableTime=2**62)
    world.run_until(lambda: job.status is Status.HELD, limit=90)


def test_blocked_jobs_are_not_looked_at_every_second(monkeypatch):
    world, looks, of = World(), [], Reasons.of
    world.refused[act.Inspect] = OUTAGE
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


def test_a_job_that_cannot_be_claimed_says_so():
    world = World()
    job = submit(world)
    job.ad["CurrentHosts"] = 1
    world.run_for(10)
    assert "CurrentHosts" in job.ad["EC2WaitReason"]


def test_a_forged_claim_gets_no_second_attempt_beside_one_that_is_stopping():
    world = World()
    world.checks.append(check_promises)
    job = submit(world, script=Script(100, ignores_signal=True))
    instance = run_to(world, job, Status.RUNNING)
    machine, instance.machine = instance.machine, None
    world.schedd.set(job, Managed="Schedd")
    world.run_until(lambda: not world.records.claims)
    world.run_for(1)
    world.schedd.set(job, Managed="External", JobStatus=2)
    world.run_until(lambda: world.records.claims)
    world.schedd.set(job, JobStatus=1)
    world.run_for(10)
    assert len(world.records.attempts) == 1
    instance.machine = machine
    settle(world)


def test_a_removal_that_the_schedd_keeps_refusing_is_not_sent_in_a_tight_loop(monkeypatch):
    world, removals = World(), []
    monkeypatch.setattr(world.schedd, "remove", removals.append)
    run_to(world, submit(world, 100, policy=Verdict(Act.REMOVE, "too long")), Status.RUNNING)
    world.run_for(30)
    assert 1 < len(removals) <= 11


@pytest.mark.parametrize(
    "capacity", [Resources(0, 7000, 10**6), Resources(2, -1, 10**6), Resources(2, 10**400, 10**6)], ids="abc"
)
def test_an_absurd_hello_fails_that_boot_and_says_nothing_of_its_type(capacity):
    world = World()
    alter_reports(world, lambda r: replace(r, capacity=capacity) if r.instance == "i-0" else r)
    job = submit(world)
    world.run_until(lambda: job.completions, limit=100)
    assert job.ad["EC2InstanceId"] == "i-1"
    assert all(row.cpus > 0 for row in world.ask(AskStatus()).instances)
    assert {pool.type for pool in world.ec2.asked[-1].pools} == {"m.large"}


def test_an_instances_errno_is_one_that_the_schedd_can_store():
    world = World()
    job = submit(world, script=Script(run_failure=Failure(Cause.CANNOT_START, "no", 10**30)))
    run_to(world, job, Status.HELD)
    assert (job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"]) == (6, 0)
