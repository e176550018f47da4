"""Instances' allowances, and jobs' own traffic."""

import pytest

from ec2e.protocol.charges import GB, Charge
from ec2e.protocol.source import Status
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from tests.fakes.machine import Script
from tests.simulation.meter import check_ceilings
from tests.simulation.steps import booked, run_to, settle, submit
from tests.simulation.world import World

WHOLE = Resources(8, 1000, 100)
LAB = {"PROJECTS": "lab", "PROJECT_LAB_MEMBERS": "alice"}


def test_a_restart_and_a_nights_outage_stop_no_job_under_the_default_budget(monkeypatch):
    for name in ("MEMORY_INTERVAL", "NOTICE_INTERVAL", "TRAFFIC_INTERVAL"):
        monkeypatch.setattr(f"ec2e.agent.timings.{name}", 120)
    world = World(MARKET="on-demand", HEARTBEAT_TIMEOUT=1200, MONTHLY_BUDGET=200)
    jobs = [submit(world, 12 * 3600 + 100, need=WHOLE, max_cost=cap) for cap in (None, 6)]
    for job in jobs:
        run_to(world, job, Status.RUNNING)
    world.kill_broker(down_for=2)
    world.run_for(30)
    world.kill_broker(down_for=12 * 3600)
    world.run_until(lambda: not world.schedd.queue, limit=13 * 3600)
    assert [(job.status, len(job.ran)) for job in jobs] == [(Status.COMPLETED, 1)] * 2


@pytest.mark.parametrize("limit", ["MONTHLY_BUDGET", "OWNER_MONTHLY_BUDGET", "PROJECT_LAB_LIFETIME_BUDGET"])
def test_instances_that_come_one_by_one_share_a_limit_and_their_jobs_resume_after_the_outage(limit):
    world = World(MARKET="on-demand", MAX_ATTEMPTS=1, **LAB, **{limit: 0.1})
    jobs = []
    for _ in range(3):
        jobs.append(submit(world, 1e6, need=WHOLE, project="lab"))
        run_to(world, jobs[-1], Status.RUNNING)
    world.kill_broker(down_for=400)
    world.run_for(399)
    assert not world.ec2.alive and 0.05 < world.meter.dollars < 0.1
    world.run_until(lambda: any(len(job.ran) == 2 for job in jobs))
    assert all(job.status is not Status.HELD for job in jobs)
    check_ceilings(world)


def test_with_no_end_to_the_margin_a_budget_gives_no_allowance():
    world = World(MARKET="on-demand", MONTHLY_BUDGET=0.01, BUDGET_MARGIN="unlimited")
    job = submit(world, 200, need=WHOLE)
    run_to(world, job, Status.RUNNING)
    world.kill_broker(down_for=210)
    run_to(world, job, Status.COMPLETED)
    assert len(job.ran) == 1


def test_a_jobs_traffic_is_in_its_cost_and_may_use_most_of_a_budget_in_a_burst():
    world = World(MONTHLY_BUDGET=10)
    job = submit(world, script=Script(50, internet_rate=2 * GB))
    settle(world)
    (instance,) = world.ec2.all.values()
    gigabytes = instance.booted.sent_by(job.ran[0]) / GB
    booked = sum(row.amounts[Charge.INTERNET].quantity for row in world.records.spend.values() if row.owner)
    assert len(job.ran) == 1 and booked == pytest.approx(gigabytes) and gigabytes > 80
    assert job.ad["EC2Cost"] == pytest.approx(gigabytes * 0.09, rel=0.01)


def test_what_a_removed_job_sends_before_it_stops_counts_against_its_owner():
    world = World(MONTHLY_BUDGET=100)
    job = submit(world, script=Script(1000, internet_rate=GB / 2, ignores_signal=True))
    instance = run_to(world, job, Status.RUNNING)
    world.schedd.remove(job)
    settle(world)
    gigabytes = instance.booted.sent_by(job.ran[0]) / GB
    owned = sum(row.amounts[Charge.INTERNET].quantity for row in world.records.spend.values() if row.owner)
    assert owned == pytest.approx(gigabytes) and gigabytes > 1


def test_a_routes_cap_holds_the_job():
    world = World(MAX_INTERNET_GB=1)
    job = submit(world, script=Script(1000, internet_rate=GB / 10))
    run_to(world, job, Status.HELD)
    assert "EC2E_MAX_INTERNET_GB: 1 GB" in job.ad["HoldReason"]


def test_an_instance_that_never_hears_from_the_broker_waits_only_as_long_as_the_budget_pays_for():
    world = World(MARKET="on-demand", MONTHLY_BUDGET=0.02, BOOT_TIMEOUT=900)
    submit(world, 1e6, need=WHOLE)
    world.run_until(lambda: world.ec2.alive)
    world.outage = True
    world.run_for(200)
    assert not world.ec2.alive
    check_ceilings(world)


def sending_job(rate, **knobs):
    world = World(MONTHLY_BUDGET=5, HEARTBEAT_TIMEOUT=300, **knobs)
    job = submit(world, script=Script(1e6, internet_rate=rate), need=WHOLE)
    instance = run_to(world, job, Status.RUNNING)
    world.run_for(10)
    return world, job, instance


def run_until_settled(world, instance):
    world.run_until(lambda: instance.info.id not in world.records.instances, limit=600)


@pytest.mark.parametrize("rate", [0, GB / 2])
def test_an_instance_that_ends_in_an_outage_is_booked_within_4_percent_of_the_limit(rate):
    world, _, instance = sending_job(rate)
    world.outage = True
    world.run_for(100)
    world.ec2.end(instance)
    world.run_for(100)
    world.outage = False
    run_until_settled(world, instance)
    assert world.meter.dollars <= booked(world) <= world.meter.dollars + 0.04 * 5
    world.run_for(200)
    check_ceilings(world)


def test_an_instance_that_is_cut_off_unseen_and_then_ended_has_sent_little_unheard():
    world, _, instance = sending_job(GB / 2)
    before = world.meter.dollars
    world.kill_broker(down_for=110)
    world.outage = True
    world.run_for(100)
    world.ec2.end(instance)
    world.outage = False
    world.run_for(15)
    run_until_settled(world, instance)
    assert world.meter.dollars < before + 0.05 * 5
    assert booked(world) == pytest.approx(world.meter.dollars, abs=0.04 * 5)


def test_a_job_whose_traffic_waited_in_an_outage_goes_on_after_it():
    world, job, instance = sending_job(GB / 10)
    world.outage = True
    world.run_for(50)
    sent = instance.booted.sent_by(job.ran[0])
    world.run_for(20)
    assert instance.booted.sent_by(job.ran[0]) == sent
    world.outage = False
    world.run_for(40)
    assert instance.booted.sent_by(job.ran[0]) > sent + GB and len(job.ran) == 1


def test_an_instance_that_ran_out_in_an_outage_and_that_ec2_has_forgotten_is_booked_for_its_time(monkeypatch):
    monkeypatch.setattr("tests.simulation.cloud.LISTED_AFTER_END", 10)
    world = World(MARKET="on-demand", MONTHLY_BUDGET=0.1)
    instance = run_to(world, submit(world, 1e6, need=WHOLE), Status.RUNNING)
    world.outage = True
    world.run_for(600)
    world.outage = False
    run_until_settled(world, instance)
    assert world.meter.dollars > 0.05 and booked(world) == pytest.approx(world.meter.dollars, abs=0.01)


@pytest.mark.parametrize("evidence", ["an earlier broker saw the outage", "EC2 says that it powered off"])
def test_a_new_broker_books_the_time_of_an_instance_that_ran_out_in_an_outage(evidence):
    world = World(MARKET="on-demand", MONTHLY_BUDGET=0.1)
    instance = run_to(world, submit(world, 1e6, need=WHOLE), Status.RUNNING)
    world.outage = True
    if evidence == "an earlier broker saw the outage":
        world.run_for(60)
    world.kill_broker(down_for=610)
    world.run_for(600)
    instance.info = replace(instance.info, powered_off=evidence == "EC2 says that it powered off")
    world.outage = False
    world.run_for(15)
    run_until_settled(world, instance)
    assert world.meter.dollars > 0.05 and booked(world) == pytest.approx(world.meter.dollars, abs=0.01)


def test_an_instance_that_cannot_reach_sqs_is_booked_at_the_count_that_it_left_in_s3():
    world, _, instance = sending_job(GB / 2)
    world.outage = True
    world.run_for(10)
    world.ec2.end(instance)
    world.store.objects[world.names.spent(instance.info.id)] = str(world.meter.dollars).encode()
    world.run_for(100)
    world.outage = False
    run_until_settled(world, instance)
    assert booked(world) == pytest.approx(world.meter.dollars, rel=0.05)


@pytest.mark.parametrize("rate", [0, GB / 100])
def test_a_reclaim_with_no_notice_is_booked_at_the_jobs_pace_and_not_at_its_allowance(rate):
    world, _, instance = sending_job(rate)
    world.run_for(60)
    world.ec2.end(instance, reclaimed=True)
    run_until_settled(world, instance)
    assert booked(world) == pytest.approx(world.meter.dollars, abs=0.002 + 30 * rate / GB * 0.09)
