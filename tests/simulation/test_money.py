"""The whole bill, projects and caps, in virtual time."""

import pytest

from ec2e.broker.actions import Metered
from ec2e.broker.plan.ledger import DAY, day_of
from ec2e.broker.records import Spend
from ec2e.protocol.charges import GB, Traffic
from ec2e.protocol.messages import Report
from ec2e.protocol.source import Status
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from tests.fakes.machine import Script
from tests.simulation.schedd import Job
from tests.simulation.steps import EVER, alter_reports, billed, run_to, settle, submit
from tests.simulation.world import START, World

HUGE_DISK = Resources(1, 1024, 8000 * 1024)
LAB = {"PROJECTS": "lab", "PROJECT_LAB_MEMBERS": "alice bob"}


def spent(world, charge):
    return sum(row.amounts[charge].dollars for row in world.records.spend.values() if charge in row.amounts)


def of_owner(world, owner):
    return sum(row.dollars for row in world.records.spend.values() if row.owner == owner)


def test_a_huge_disk_counts_against_the_hourly_limit():
    world = World(MAX_HOURLY_COST=0.5)
    job = submit(world, 10, need=HUGE_DISK)
    world.run_for(30)
    assert "costs more than EC2E_MAX_HOURLY_COST = 0.5" in job.ad["EC2WaitReason"] and not world.ec2.all


def test_jobs_with_huge_disks_run_no_more_at_once_than_the_hourly_limit_pays_for():
    world = World(MAX_HOURLY_COST=1.5)
    prices = []
    world.checks.append(lambda world: prices.append(sum(i.price for i in world.ec2.alive.values())))
    jobs = [submit(world, 20, need=replace(HUGE_DISK, disk_mb=4000 * 1024)) for _ in range(5)]
    settle(world)
    assert all(job.completions for job in jobs) and 0.9 < max(prices) <= 1.5


def test_a_job_pays_for_the_disk_that_it_asked_for_and_its_neighbour_does_not():
    world = World(MAX_INSTANCES=1)
    large, small = submit(world, 360, need=HUGE_DISK), submit(world, 360, owner="bob")
    settle(world)
    assert large.ad["EC2InstanceId"] == small.ad["EC2InstanceId"]
    assert large.ad["EC2Cost"] > 0.1 * 8000 * 0.08 / 730 > 20 * small.ad["EC2Cost"]
    assert sum(row.dollars for row in world.ask(EVER).rows) == pytest.approx(billed(world), rel=0.01)


def test_an_instance_that_lives_for_seconds_is_billed_for_a_minute():
    world = World()
    submit(world, 1)
    settle(world)
    (instance,) = world.ec2.all.values()
    assert sum(row.dollars for row in world.ask(EVER).rows) == pytest.approx(instance.price / 60, rel=0.01)
    assert spent(world, "minimum") > 0


def test_data_that_a_job_sends_home_is_in_its_cost_and_spends_the_budget():
    world = World(MONTHLY_BUDGET=0.5, RATES="data-out=0.1")
    job = submit(world, 30)
    run_to(world, job, Status.RUNNING)
    world.post(Metered({world.records.claims[job.id].attempt: Traffic(bytes_received=10 * GB)}))
    run_to(world, job, Status.COMPLETED)
    later = submit(world)
    world.run_for(20)
    assert job.ad["EC2Cost"] == pytest.approx(1, abs=0.001)
    assert "budget is spent" in later.ad["EC2WaitReason"]


@pytest.mark.parametrize(("region", "dollars"), [("us-east-1", 0), ("eu-west-1", 0.06)])
def test_an_instances_traffic_is_billed_once_however_often_it_is_reported(region, dollars):
    world = World(ROUTE_EC2_REGION=region)
    world.queues.duplicates = 0.5
    traffic = Traffic(s3_writes=1000, bytes_received=GB, bytes_sent=2 * GB)
    alter_reports(world, lambda report: replace(report, traffic=traffic))
    submit(world, 100)
    settle(world)
    assert (spent(world, "inter-region"), spent(world, "s3-requests")) == pytest.approx((dollars, 0.005))


def test_an_instance_cannot_spend_the_budget_by_its_word_alone():
    world = World()
    alter_reports(
        world, lambda r: replace(r, traffic=Traffic(s3_writes=2**50)) if isinstance(r, Report) else r
    )
    submit(world, 1)
    settle(world)
    assert 0 < spent(world, "s3-requests") < 2


def test_the_cost_of_an_attempt_that_no_instance_took_reaches_the_ad():
    world = World()
    instance = run_to(world, submit(world, 1, owner="bob"), Status.COMPLETED)
    instance.machine = None
    job = submit(world, 1)
    settle(world)
    assert job.ad["EC2RunAttempts"] == 1 and job.ad["EC2Cost"] > 30 * instance.price / 2 / 3600
    assert job.ad["EC2Cost"] == pytest.approx(of_owner(world, "alice"))


@pytest.mark.parametrize("verb", ["hold", "remove"])
def test_the_time_that_a_job_takes_to_stop_is_in_its_ad_or_else_not_its_own(verb):
    world = World()
    job = submit(world, script=Script(500, ignores_signal=True))
    run_to(world, job, Status.RUNNING).machine = None
    getattr(world.schedd, verb)(job)
    world.run_until(lambda: not world.records.instances)
    world.run_for(3)
    assert job.ad["EC2Cost"] == pytest.approx(of_owner(world, "alice"), rel=0.003)


@pytest.mark.parametrize("reachable", [True, False])
def test_a_job_that_runs_locally_in_the_end_pays_for_its_upload_and_its_ad_says_so_if_it_can(reachable):
    world = World()
    world.ec2.boot_seconds = 50
    job = submit(world)
    world.run_until(lambda: world.records.instances)
    world.post(Metered({world.records.claims[job.id].attempt: Traffic(s3_writes=1000)}))
    world.schedd.down = not reachable
    world.schedd.start_locally(job)
    world.run_for(10)
    world.schedd.finish_locally(job)
    world.run_until(lambda: not world.schedd.queue)
    world.schedd.down = False
    settle(world)
    assert of_owner(world, "alice") > 0
    assert job.ad.get("EC2Cost", 0) == pytest.approx(of_owner(world, "alice") if reachable else 0, rel=0.003)


@pytest.mark.parametrize("knob", ["MONTHLY_BUDGET", "LIFETIME_BUDGET"])
def test_a_spent_project_starts_nothing_on_any_route_even_with_a_new_database(knob):
    world = World(routes=("ec2", "far"), **LAB, **{f"PROJECT_LAB_{knob}": 0.0005})
    submit(world, 100, project="lab")
    settle(world)
    world.kill_broker(down_for=1)
    world.disk.clear()
    waiting = [submit(world, project="lab", owner="bob", route=route) for route in ("ec2", "far")]
    other = submit(world, 60, owner="carol")
    run_to(world, other, Status.COMPLETED)
    assert all(f"EC2E_PROJECT_lab_{knob} = 0.0005" in job.ad["EC2WaitReason"] for job in waiting)


@pytest.mark.parametrize(("knob", "runs"), [("MONTHLY_BUDGET", 1), ("LIFETIME_BUDGET", 0)])
def test_a_new_month_renews_only_a_monthly_budget(knob, runs):
    world = World(**LAB, **{f"PROJECT_LAB_{knob}": 0.0005})
    submit(world, 100, project="lab")
    settle(world)
    job = submit(world, project="lab")
    world.step_clock(31 * DAY)
    world.run_for(60)
    assert job.completions == runs


def test_a_job_whose_own_boot_spends_its_projects_budget_still_runs():
    world = World(**LAB, PROJECT_LAB_MONTHLY_BUDGET="0.000001")
    world.ec2.boot_seconds = 50
    run_to(world, submit(world, project="lab"), Status.COMPLETED)
    later = submit(world, project="lab")
    world.run_for(5)
    assert "budget of project lab is spent" in later.ad["EC2WaitReason"]


def test_boot_and_idle_time_count_against_the_projects_that_caused_them():
    world = World(**LAB)
    submit(world, 30, project="lab")
    submit(world, 30, owner="carol")
    settle(world)
    unowned = [row for row in world.records.spend.values() if not row.owner]
    assert {(row.group, row.cause.owner, row.project) for row in unowned} == {
        (group, *payer) for group in ("boot", "idle") for payer in (("alice", "lab"), ("carol", ""))
    }


def test_a_running_job_is_held_at_its_cap_and_goes_on_once_that_is_raised():
    world = World()
    job = submit(world, 600, max_cost=0.001)
    run_to(world, job, Status.HELD)
    assert (job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"]) == (37, 21)
    assert 0.001 <= job.ad["EC2Cost"] < 0.00105
    world.run_for(60)
    world.schedd.set(job, EC2Cost=0.0)
    world.schedd.release(job)
    run_to(world, job, Status.HELD)
    assert len(world.ec2.all) == 1
    job.max_cost = 1
    world.schedd.release(job)
    run_to(world, job, Status.COMPLETED)


def test_a_clusters_cap_counts_its_finished_jobs_across_a_restart():
    world = World(MAX_JOBS=1)
    jobs = [Job(f"7.{number}", script=Script(60), max_cluster_cost=0.001) for number in range(6)]
    for job in jobs:
        world.schedd.submit(job)
    world.run_until(lambda: sum(job.completions for job in jobs) == 2)
    world.kill_broker(down_for=1)
    run_to(world, jobs[-1], Status.HELD)
    world.run_for(5)
    assert sorted(job.status for job in jobs) == [Status.COMPLETED] * 2 + [Status.HELD] * 4
    assert "condor_qedit 7 EC2MaxClusterCost" in jobs[-1].ad["HoldReason"]
    assert sum(job.ad.get("EC2Cost", 0) for job in jobs) == pytest.approx(0.001, rel=0.05)


def test_old_rows_are_rolled_up_into_months_and_keep_their_sum():
    world = World()
    for age in range(400):
        row = Spend(day_of(START - age * DAY), "ec2", "alice", "", 1.0)
        world.records.spend.put(row.key, row)
    world.run_for(0.01)
    world.kill_broker(down_for=1)
    world.run_for(10)
    rows = world.ask(EVER).rows
    assert sum(row.dollars for row in rows) == 400 and 100 < len(rows) < 145
    world.kill_broker(down_for=1)
    world.disk.clear()
    world.run_for(10)
    assert sum(row.dollars for row in world.ask(EVER).rows if row.day < "2025-09") == 269


def test_finished_jobs_and_instances_leave_no_record_in_memory():
    world = World()
    submit(world, 5)
    settle(world)
    world.run_for(30)
    assert not world.records.bills


@pytest.mark.parametrize("seed", range(3))
def test_a_long_run_with_lost_instances_and_crashes_is_billed_within_two_percent(seed):
    world = World(seed, MAX_INSTANCES=3)
    world.crashes, world.lost_replies = 0.002, 0.02
    for number in range(9):
        submit(world, 200 + 50 * number, need=Resources(1 + number % 3, 1024, 10_000 * number))
    for reclaimed in (False, True):
        world.run_for(200)
        world.ec2.end(next(iter(world.ec2.alive.values())), reclaimed)
    world.kill_broker(down_for=500)
    world.run_for(501)
    settle(world)
    assert sum(row.dollars for row in world.ask(EVER).rows) == pytest.approx(billed(world), rel=0.02)
