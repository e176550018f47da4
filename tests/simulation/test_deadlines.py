"""AWS ends an instance that has hung while no broker can, and never one whose jobs are running."""

import json

import pytest

from ec2e.agent.actions import Terms
from ec2e.broker.fleet.actions import ScheduleTermination
from ec2e.protocol.allowances import DEADLINE_NOTICE
from ec2e.protocol.commands import AskStatus
from ec2e.protocol.source import Status
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from tests.fakes.machine import Script
from tests.simulation.meter import check_ceilings
from tests.simulation.steps import DENIED, EVER, billed, booked, run_to, settle, submit, upgrade
from tests.simulation.world import OUTAGE, World

WHOLE = Resources(8, 1000, 100)
LAB = {"PROJECTS": "lab", "PROJECT_LAB_MEMBERS": "alice"}
DOLLARS = 0.1  # a quarter of an hour
TWO_HOURS = 0.8  # dollars


@pytest.mark.parametrize(
    "limit", ["MONTHLY_BUDGET", "OWNER_MONTHLY_BUDGET", "PROJECT_LAB_LIFETIME_BUDGET", "max_cost"]
)
def test_an_instance_that_hangs_with_no_broker_keeps_within_each_kind_of_limit(limit):
    knobs, cap = ({limit: DOLLARS}, None) if limit.isupper() else ({}, 12 * DOLLARS)
    world = World(MARKET="on-demand", **LAB, **knobs)
    instance = run_to(world, submit(world, 1e6, need=WHOLE, project="lab", max_cost=cap), Status.RUNNING)
    world.run_for(20)
    world.kill_broker()
    instance.machine = None
    world.run_until(lambda: instance.ended, limit=4 * 3600)
    assert billed(world) < 1.1 * (cap or DOLLARS) and not world.ec2.schedules.dates
    world.start_broker()
    world.run_until(lambda: instance.info.id not in world.records.instances)
    assert booked(world) == pytest.approx(world.meter.dollars, rel=0.05)


def test_instances_whose_kernels_die_at_boot_with_no_broker_keep_within_the_budget():
    world = World(MARKET="on-demand", MONTHLY_BUDGET=2 * DOLLARS)
    world.ec2.dead_boots = 3
    for _ in range(3):
        submit(world, 1e6, need=WHOLE)
    world.run_for(10)
    world.kill_broker()
    assert len(world.ec2.alive) > 1
    world.run_until(lambda: not world.ec2.alive)
    check_ceilings(world)


@pytest.mark.parametrize("loss", ["broker", "aws"])
@pytest.mark.parametrize("dollars", [0.004, 0.012])
@pytest.mark.parametrize(
    "limit", ["MONTHLY_BUDGET", "ROUTE_EC2_MONTHLY_BUDGET", "PROJECT_LAB_LIFETIME_BUDGET"]
)
def test_a_kernel_that_dies_at_boot_keeps_within_a_budget_that_pays_for_little_more(limit, dollars, loss):
    world = World(MARKET="on-demand", **LAB, **{limit: dollars})
    world.ec2.dead_boots = 1
    submit(world, 1e6, need=WHOLE, project="lab")
    world.run_until(lambda: world.ec2.schedules.dates)
    world.run_for(12)
    if loss == "broker":
        world.kill_broker()
    else:
        world.outage = True
    world.run_until(lambda: not world.ec2.alive)
    check_ceilings(world)


def test_an_instance_that_has_booted_under_such_a_budget_gets_its_notice_back():
    world = World(MARKET="on-demand", MONTHLY_BUDGET=0.004)
    instance = run_to(world, submit(world, 1e6, need=WHOLE), Status.RUNNING)
    world.run_for(12)
    told = world.records.instances[instance.info.id].credit.grant.deadline
    assert world.now + 30 < told <= world.ec2.schedules.dates[instance.info.id] - DEADLINE_NOTICE


def test_an_instance_with_no_limit_has_a_deadline_beyond_its_longest_life_and_it_goes_with_the_instance():
    world = World(MONTHLY_BUDGET="none", MAX_RUNTIME=30 * 86400)
    run_to(world, submit(world, 20), Status.RUNNING)
    (date,) = world.ec2.schedules.dates.values()
    assert 31 < (date - world.now) / 86400 < 38
    settle(world)
    assert not world.ec2.schedules.dates and world.calls.count("ScheduleTermination") == 1


def test_a_job_saves_its_checkpoint_before_a_deadline_that_cannot_be_moved_and_runs_again(caplog):
    world = World(MARKET="on-demand", MONTHLY_BUDGET=DOLLARS, MAX_ATTEMPTS=1)
    script = Script(1e6, terms=Terms(checkpoint_on_evict=True), on_signal=0)
    job = submit(world, script=script, need=WHOLE)
    instance = run_to(world, job, Status.RUNNING)
    world.run_for(20)
    world.refused[ScheduleTermination] = OUTAGE
    date = world.ec2.schedules.dates[instance.info.id]
    world.run_until(lambda: instance.ended)
    world.refused.clear()
    world.run_until(lambda: len(job.ran) == 2)
    assert date - 60 <= instance.ended < date and "deadline came" in caplog.text + str(job.ad)
    assert world.names.checkpoint(job.ran[0]) in world.store.objects


@pytest.mark.parametrize(("failure", "advice"), [(DENIED, "Run ec2e setup again"), (OUTAGE, "not answering")])
@pytest.mark.parametrize("idle", [10, 120])
def test_an_instance_that_gets_no_deadline_takes_no_job_and_no_other_is_launched(failure, advice, idle):
    world = World(IDLE_TIMEOUT=idle)
    world.refused[ScheduleTermination] = failure
    job = submit(world, 5)
    world.run_for(900)
    (instance,) = world.ec2.all.values()
    assert instance.ended < instance.info.launched + 45 and not job.ran
    assert job.status is Status.IDLE and advice in job.ad["EC2WaitReason"]
    (route,) = world.ask(AskStatus()).routes
    assert route.state == "blocked" and advice in route.reason
    assert world.outlets.subjects == ["Route ec2 is broken"] and world.calls.count("ScheduleTermination") < 25
    world.refused.clear()
    settle(world)
    assert job.completions == 1 and 12 not in job.events and not world.ec2.schedules.dates
    assert world.outlets.subjects[1:] == ["Route ec2 has recovered"]


def test_an_instance_outlasts_a_short_outage_of_scheduler_and_then_takes_its_job():
    world = World(IDLE_TIMEOUT=120)
    world.refused[ScheduleTermination] = OUTAGE
    job = submit(world, 5)
    world.run_for(20)
    assert not job.ran
    world.refused.clear()
    world.run_until(lambda: job.completions, limit=20)
    assert len(world.ec2.all) == 1


def test_an_earlier_releases_instance_finishes_its_job_where_no_deadline_can_be_set():
    world = World()
    job = submit(world, 200)
    instance = run_to(world, job, Status.RUNNING)
    upgrade(world)
    row = json.loads(world.disk["instances", instance.info.id])
    del row["credit"]
    world.disk["instances", instance.info.id] = json.dumps(row).encode()
    world.refused[ScheduleTermination] = DENIED
    settle(world)
    assert (job.completions, len(job.ran)) == (1, 1)


@pytest.mark.parametrize(
    "limit", ["MONTHLY_BUDGET", pytest.param("PROJECT_LAB_LIFETIME_BUDGET", marks=pytest.mark.slow)]
)
def test_an_instance_that_hangs_at_the_end_of_a_budget_of_two_hours_keeps_within_ten_percent(limit):
    world = World(MARKET="on-demand", HEARTBEAT_TIMEOUT=300, **LAB, **{limit: TWO_HOURS})
    job = submit(world, 1e6, need=WHOLE, project="lab")
    instance = run_to(world, job, Status.RUNNING)
    world.run_until(
        lambda: world.now > instance.info.launched + 1.04 * TWO_HOURS / instance.price * 3600, 8000
    )
    assert job.status is Status.RUNNING and len(job.ran) == 1
    world.kill_broker()
    instance.machine = None
    world.run_until(lambda: instance.ended)
    assert 1.09 * TWO_HOURS < billed(world) <= 1.1 * TWO_HOURS


@pytest.mark.parametrize("returns", [6000, 9000])  # before AWS has ended the instance, and after
@pytest.mark.parametrize("limit", ["max_cost", "PROJECT_LAB_LIFETIME_BUDGET"])
def test_a_job_on_a_hung_instance_pays_no_more_than_its_allowance_while_a_neighbour_has_more(limit, returns):
    small, large = DOLLARS, 4 * DOLLARS
    knobs, cap = ({limit: small}, None) if limit.isupper() else ({}, small)
    projects = LAB | {"PROJECTS": "lab other", "PROJECT_OTHER_MEMBERS": "bob"}
    world = World(MARKET="on-demand", **projects, **knobs)
    half = Resources(4, 1000, 100)
    poor = submit(world, 1e6, need=half, project="lab", max_cost=cap)
    rich = submit(world, 1e6, need=half, owner="bob", project="other", max_cost=large)
    instance = run_to(world, poor, Status.RUNNING)
    assert run_to(world, rich, Status.RUNNING) is instance
    world.run_for(20)
    world.kill_broker(down_for=returns)
    instance.machine = None
    world.run_until(lambda: world.broker and instance.info.id not in world.records.instances, limit=10_000)
    rows = world.ask(replace(EVER, detail=("project",))).rows
    assert sum(row.dollars for row in rows) > 0.95 * world.meter.dollars > 6 * small
    own = [row for row in rows if (row.owner == "alice" if cap else row.project == "lab")]
    assert 0.4 * small < sum(row.dollars for row in own) < 1.1 * small
    assert sum(row.dollars for row in rows if row.owner == "bob") < 1.1 * large
