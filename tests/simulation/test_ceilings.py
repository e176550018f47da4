"""No job, fault or outage takes spend more than 10% past a limit, by the cloud's own meter."""

import pytest

from ec2e.agent.actions import Terms
from ec2e.protocol.charges import GB
from ec2e.protocol.source import Status
from ec2e.protocol.work import Resources
from tests.fakes.machine import Script
from tests.seeds import seeds
from tests.simulation.meter import check_ceilings
from tests.simulation.spending import (
    FOR_EVER,
    GBIT,
    Spending,
    hang_boots,
    judged_site,
    judged_world,
    release_periodically,
)
from tests.simulation.steps import booked, run_to, submit
from tests.simulation.world import run_together

WHOLE = Resources(8, 1000, 100)  # of an instance that costs about $0.007 a minute on demand


def size_of(dollars):
    return int(dollars / 0.09 * GB)


def finish(world, seconds):
    world.run_for(seconds)
    check_ceilings(world)


def long_jobs_outlast_a_budget():
    world = judged_world(MARKET="on-demand", PROJECT_LAB_LIFETIME_BUDGET=0.2)
    jobs = [submit(world, FOR_EVER, need=WHOLE, project="lab") for _ in range(3)]
    finish(world, 900)
    assert world.meter.dollars > 0.15 and not world.ec2.alive
    assert all(job.status is Status.IDLE and "LIFETIME_BUDGET" in job.ad["EC2WaitReason"] for job in jobs)


def a_result_costs_more_than_the_cap():
    world = judged_world()
    job = submit(world, script=Script(5, output_bytes=size_of(250)), max_cost=5)
    finish(world, 100)
    assert job.status is Status.HELD and not world.meter.downloaded
    job.max_cost = 1000
    world.schedd.release(job)
    world.reconfigure(judged_world(MONTHLY_BUDGET=1000).settings)
    run_to(world, job, Status.COMPLETED)
    assert len(job.ran) == 1


def an_unwritable_result_is_released_again_and_again():
    world = judged_world()
    world.files.disk_full, world.files.has_room_for_copies = True, False
    release_periodically(world)
    submit(world, script=Script(5, output_bytes=size_of(2)), max_cost=5)
    finish(world, 900)
    assert world.meter.downloaded


def a_delivery_stalls():
    world = judged_world(MONTHLY_BUDGET=5)
    run_to(world, submit(world, script=Script(5, output_bytes=size_of(2))), Status.RUNNING)
    world.files.hung.add("alice")
    world.files.has_room_for_copies = False
    finish(world, 900)
    assert world.meter.downloaded


def the_broker_stays_down():
    world = judged_world(MARKET="on-demand")
    run_to(world, submit(world, FOR_EVER, need=WHOLE, max_cost=0.07), Status.RUNNING)
    world.kill_broker()
    finish(world, 900)
    assert world.meter.dollars > 0.03 and not world.ec2.alive


def boots_hang_one_after_another_and_the_broker_goes():
    world = judged_world(MARKET="on-demand", MONTHLY_BUDGET=0.15)
    hang_boots(world, 99)
    for _ in range(5):
        submit(world, FOR_EVER, need=WHOLE)
        world.run_for(8)
    assert len(world.ec2.alive) == 5
    world.kill_broker()
    finish(world, 900)
    assert not world.ec2.alive


def the_database_is_lost_while_instances_spend_their_allowances(down_for=700):
    world = judged_world(MARKET="on-demand", OWNER_MONTHLY_BUDGET=0.1)
    run_to(world, submit(world, FOR_EVER, need=WHOLE), Status.RUNNING)
    world.run_for(70)
    world.kill_broker(down_for)
    world.disk = {}
    finish(world, 1600)
    assert booked(world) == pytest.approx(world.meter.dollars, rel=0.05)


def the_database_is_lost_and_its_instances_are_still_up():
    the_database_is_lost_while_instances_spend_their_allowances(down_for=250)


def the_database_is_lost_while_a_job_sends():
    world = judged_world()
    job = submit(world, script=Script(FOR_EVER, internet_rate=GBIT), max_cost=2)
    world.run_for(50)
    world.kill_broker(down_for=100)
    world.disk = {}
    finish(world, 400)
    assert job.status is Status.HELD and job.ad["EC2Cost"] == pytest.approx(world.meter.dollars, rel=0.05)


def every_download_ends_in_a_crash():
    world = judged_world(MONTHLY_BUDGET=5)
    world.files.has_room_for_copies = False
    download = world.meter.download

    def cut_short(attempt, size):
        download(attempt, size)
        if size:
            world.kill_broker(down_for=2)

    world.meter.download = cut_short
    submit(world, script=Script(5, output_bytes=size_of(2)))
    finish(world, 300)
    assert booked(world) > 0.95 * world.meter.dollars > 1


def every_short_pull_of_a_stream_ends_in_a_crash():
    world = judged_world(MONTHLY_BUDGET=1)
    download = world.meter.download

    def cut_short(attempt, size):
        download(attempt, size)
        if size and world.now < until:
            world.kill_broker(down_for=2)

    world.meter.download, until = cut_short, world.now + 60
    submit(world, script=Script(FOR_EVER, terms=Terms(streams=True), stream_rate=GBIT / 100))
    finish(world, 70)
    assert booked(world) > 0.95 * world.meter.dollars > 0.003


def a_job_sends_to_the_internet():
    world = judged_world()
    job = submit(world, script=Script(FOR_EVER, internet_rate=GBIT), max_cost=2)
    finish(world, 400)
    assert job.status is Status.HELD and job.ad["EC2Cost"] == pytest.approx(world.meter.dollars, rel=0.02)


def a_job_streams_without_end():
    world = judged_world(OWNER_MONTHLY_BUDGET=2)
    submit(world, script=Script(FOR_EVER, terms=Terms(streams=True), stream_rate=GBIT))
    finish(world, 400)
    assert world.meter.dollars > 1


def evicted_jobs_streams_are_fetched_while_other_instances_owe_their_minimum_charges():
    world = judged_world(MARKET="on-demand", MONTHLY_BUDGET=1)
    slow_to_stop = Script(FOR_EVER, ignores_signal=True, internet_rate=GBIT / 10)
    for script in 6 * [slow_to_stop] + 4 * [Script(FOR_EVER, terms=Terms(streams=True), stream_rate=GBIT)]:
        submit(world, script=script, need=WHOLE)
    finish(world, 60)
    assert world.meter.dollars > 1.05


def three_submit_hosts_share_a_grant_and_one_dies():
    worlds = judged_site(3, MARKET="on-demand", PROJECT_LAB_LIFETIME_BUDGET=0.2)
    for world in worlds:
        submit(world, FOR_EVER, need=WHOLE, project="lab")
    run_together(worlds, 100)
    assert all(world.ec2.alive for world in worlds)
    worlds[1].kill_broker()
    run_together(worlds, 1500)
    check_ceilings(*worlds)
    assert sum(world.meter.dollars for world in worlds) > 0.15


CASES = [
    long_jobs_outlast_a_budget,
    a_result_costs_more_than_the_cap,
    an_unwritable_result_is_released_again_and_again,
    a_delivery_stalls,
    the_broker_stays_down,
    boots_hang_one_after_another_and_the_broker_goes,
    the_database_is_lost_while_instances_spend_their_allowances,
    the_database_is_lost_and_its_instances_are_still_up,
    the_database_is_lost_while_a_job_sends,
    every_download_ends_in_a_crash,
    every_short_pull_of_a_stream_ends_in_a_crash,
    a_job_sends_to_the_internet,
    a_job_streams_without_end,
    evicted_jobs_streams_are_fetched_while_other_instances_owe_their_minimum_charges,
    three_submit_hosts_share_a_grant_and_one_dies,
]


@pytest.mark.parametrize("case", CASES)
def test_the_limit_holds_when(case):
    case()


def nothing(*_):
    return None


@pytest.mark.parametrize(
    ("case", "disabled"),
    [
        (long_jobs_outlast_a_budget, ["broker.costs.enforcement.Enforcer.tick", "agent.purse.Purse.take"]),
        (a_result_costs_more_than_the_cap, ["broker.costs.downloads.Downloads.refusal_at"]),
        (an_unwritable_result_is_released_again_and_again, ["broker.costs.downloads.Downloads.refusal_at"]),
        (the_broker_stays_down, ["agent.purse.Purse.advance"]),
        (boots_hang_one_after_another_and_the_broker_goes, ["broker.costs.allowances.Allowances.paid_wait"]),
        (every_download_ends_in_a_crash, ["broker.costs.traffic_billing.TrafficBilling.of_broker"]),
        (the_database_is_lost_while_a_job_sends, ["broker.costs.lost_runs.LostRuns.reported"]),
        (
            a_job_sends_to_the_internet,
            ["broker.costs.traffic_billing.TrafficBilling.reported", "agent.purse.Purse.take"],
        ),
    ],
)
def test_the_meter_catches_a_planted_bug(monkeypatch, case, disabled):
    monkeypatch.setattr("ec2e.broker.costs.deadlines.Deadlines._ask", nothing)  # They would hide some.
    monkeypatch.setattr("ec2e.broker.records.Instance.has_deadline", True)
    for name in disabled:
        monkeypatch.setattr(f"ec2e.{name}", nothing)
    with pytest.raises(AssertionError, match="past its limit"):
        case()


def test_the_meter_catches_brokers_that_share_no_bucket():
    worlds = [judged_world(MARKET="on-demand", MONTHLY_BUDGET=0.02) for _ in range(3)]
    for world in worlds:
        submit(world, FOR_EVER, need=WHOLE)
    run_together(worlds, 300)
    with pytest.raises(AssertionError, match="past its limit"):
        check_ceilings(*worlds)


@pytest.mark.parametrize("seed", seeds(60, usual=3))
def test_every_limit_holds_under_seeded_faults(seed):
    assert all(world.schedd.all for world in Spending(seed).run())
