"""Limits hold against requests, shared writes, connections and traffic between regions."""

import pytest

from ec2e.agent.actions import Terms
from ec2e.broker.fleet.actions import Receive
from ec2e.broker.records.costs import OVERHEAD
from ec2e.broker.site.shares import VIEW
from ec2e.protocol.charges import GB, MONTH_HOURS
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.path_steps import MAX_WRITE_BYTES
from ec2e.protocol.source import Status
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from tests.simulation.billed_calls import BusyScript, bill_calls
from tests.simulation.meter import check_ceilings
from tests.simulation.spending import DEFAULT_TIMES, FOR_EVER, GBIT, judged_site, judged_world
from tests.simulation.steps import run_to, submit
from tests.simulation.world import OUTAGE, run_together, site_of

SHARES = Terms(shared_paths=True)
SMALL_WRITES = BusyScript(FOR_EVER, terms=SHARES, write_sizes=(150_000,), write_pause=0.25)
LARGE_WRITES = BusyScript(FOR_EVER, terms=SHARES, write_sizes=(MAX_WRITE_BYTES,) * 8, write_pause=0.5)


def run_to_its_cap(script, cap, **knobs):
    world = judged_world(**knobs)
    bill_calls(world)
    job = submit(world, script=script, max_cost=cap, features=ImageFeatures(fuse=script.terms.shared_paths))
    world.run_until(lambda: job.status is Status.HELD, 300)
    world.run_for(20)
    check_ceilings(world)
    metered = sum(each.dollars for each in world.meter.items() if each.job is job)
    assert metered > 0.9 * cap and job.ad["EC2Cost"] == pytest.approx(metered, rel=0.05)


@pytest.mark.parametrize(
    ("script", "cap"),
    [
        (SMALL_WRITES, 0.005),
        (LARGE_WRITES, 1),
        (BusyScript(FOR_EVER, connection_rate=GBIT), 1),
        (BusyScript(FOR_EVER, request_rate=3000), 1),
    ],
    ids=["small writes", "large writes", "a connection", "requests"],
)
@pytest.mark.parametrize("region", ["us-east-1", "us-west-2"])
def test_a_busy_job_is_held_at_its_cap_and_billed_for_what_it_caused(script, cap, region):
    run_to_its_cap(script, cap, ROUTE_EC2_REGION=region)


def test_a_project_pays_for_the_requests_of_the_instance_that_runs_its_job():
    world = judged_world(PROJECT_LAB_MONTHLY_BUDGET=1)
    bill_calls(world)
    submit(world, script=BusyScript(FOR_EVER), project="lab")
    world.run_for(200)
    overhead = [row for row in world.records.spend.values() if row.group == OVERHEAD and row.route]
    assert overhead and {row.project for row in overhead} == {"lab"}


def test_streamed_output_and_requests_do_not_both_spend_what_is_left_for_stopping():
    world = judged_world(OWNER_MONTHLY_BUDGET=5)
    bill_calls(world)
    script = BusyScript(
        FOR_EVER, terms=Terms(streams=True), ignores_signal=True, stream_rate=GBIT, request_rate=3000
    )
    job = submit(world, script=script)
    world.run_for(300)
    check_ceilings(world)
    assert job.status is Status.IDLE and world.meter.dollars > 5.25


def test_a_stopping_jobs_connection_leaves_room_for_what_it_may_send_unheard():
    world = judged_world(MONTHLY_BUDGET=2)
    bill_calls(world)
    job = submit(world, script=BusyScript(FOR_EVER, ignores_signal=True, connection_rate=GBIT))
    world.run_until(lambda: job.ran and job.status is Status.IDLE and not world.records.attempts, 400)
    assert 1.075 < world.meter.dollars / 2 < 1.081  # the margin of 5%, and 3% more


def test_a_connection_waits_while_the_broker_cannot_hear_what_other_jobs_send():
    world = judged_world(MONTHLY_BUDGET=1)
    bill_calls(world)
    scripts = BusyScript(FOR_EVER, connection_rate=GBIT), BusyScript(FOR_EVER, internet_rate=GBIT)
    jobs = [submit(world, script=script, need=Resources(8, 1000, 100)) for script in scripts]
    for job in jobs:
        run_to(world, job, Status.RUNNING)
    world.refused = {Receive: OUTAGE}
    world.run_for(120)
    check_ceilings(world)
    assert all(sum(each.dollars for each in world.meter.items() if each.job is job) > 0.1 for job in jobs)


def test_the_meter_catches_calls_that_are_booked_as_overhead(monkeypatch):
    monkeypatch.setattr("ec2e.aws.meter.Meter.recharge", lambda *_: None)
    with pytest.raises(AssertionError, match="past its limit"):
        run_to_its_cap(SMALL_WRITES, 0.005)


def test_brokers_at_a_spent_budget_cost_a_cent_or_two_a_month_and_wake_when_it_is_raised():
    worlds = site_of(2, **DEFAULT_TIMES, MONTHLY_BUDGET=0.005)
    for world in worlds:
        bill_calls(world)
    jobs = [submit(world, script=BusyScript(FOR_EVER, request_rate=10)) for world in worlds]
    run_together(worlds, 900)
    before = sum(world.meter.dollars for world in worlds)
    run_together(worlds, 1800)
    hourly = 2 * (sum(world.meter.dollars for world in worlds) - before) / len(worlds)
    assert before > 0.005 and 0 < hourly * MONTH_HOURS < 0.02
    assert not any(m.is_silent for w in worlds for m in w.records.site[VIEW].members.values())
    for world in worlds:
        world.reconfigure(replace(world.settings, limits=replace(world.settings.limits, monthly_budget=100)))
    run_together(worlds, 120)
    assert [job.status for job in jobs] == [Status.RUNNING] * 2


def test_requests_stop_within_the_cap_while_the_broker_is_down():
    world = judged_world()
    bill_calls(world)
    job = submit(world, script=BusyScript(FOR_EVER, request_rate=3000, ignores_signal=True), max_cost=0.5)
    world.run_until(lambda: job.status is Status.RUNNING)
    world.kill_broker()
    world.run_for(60)
    check_ceilings(world)
    assert world.meter.dollars > 0.45


def test_requests_are_not_spent_again_when_their_broker_and_then_their_instance_die():
    dead, living = worlds = judged_site(2, MONTHLY_BUDGET=5)
    for world in worlds:
        bill_calls(world)
    submit(dead, script=BusyScript(FOR_EVER, request_rate=1000))
    run_together(worlds, 40)
    dead.kill_broker()
    run_together(worlds, 180)
    (instance,) = dead.ec2.alive.values()
    dead.ec2.end(instance)
    submit(living, script=BusyScript(FOR_EVER, request_rate=2000))
    run_together(worlds, 900)
    check_ceilings(*worlds)
    assert dead.meter.dollars > 0.9 and living.meter.dollars > 3


@pytest.mark.parametrize("has_broker", [True, False])
def test_a_result_from_another_region_is_not_uploaded_past_a_cap(has_broker):
    world = judged_world(ROUTE_EC2_REGION="us-west-2")
    bill_calls(world)
    job = submit(world, script=BusyScript(20, output_bytes=500 * GB), max_cost=1)
    world.run_until(lambda: job.status is Status.RUNNING)
    if not has_broker:
        world.kill_broker()
    world.run_for(200)
    check_ceilings(world)
    assert job.ran and not job.delivered
