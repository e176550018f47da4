"""The broker's conduct over hours and days, on the simulation."""

import pytest

from ec2e.agent.actions import Notices, SendLogs, Terms
from ec2e.broker.actions import LANES, DeleteObjects, ListObjects, Reconfigured, SaveLedger, StageInput
from ec2e.protocol.commands import AskDrain, AskLogs, AskStatus, AskTail, AskWhy, Refused, TailChunk
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.fleet import Market
from ec2e.protocol.source import Status
from ec2e.protocol.work import Resources
from tests.fakes.machine import FakeMachine, Script
from tests.simulation.scenario import RESOURCE_DOWN, RESOURCE_UP
from tests.simulation.schedd import Job
from tests.simulation.steps import EVER, billed, run_to, settle, submit
from tests.simulation.world import OUTAGE, World, configured


def test_a_silent_job_outlasts_the_claim_lease_and_sqs_s_twelve_hours(monkeypatch):
    for name in ("broker.timings.TICK", "broker.timings.SCHEDD_POLL", "agent.timings.MEMORY_INTERVAL"):
        monkeypatch.setattr(f"ec2e.{name}", 20)
    monkeypatch.setattr("ec2e.agent.timings.NOTICE_INTERVAL", 60)
    monkeypatch.setattr("ec2e.broker.timings.STALL", 60)
    world = World(HEARTBEAT_TIMEOUT=300)
    job = submit(world, 26 * 3600)
    world.run_until(lambda: 5 in job.events, limit=27 * 3600)
    assert (job.events, job.ad["EC2RunAttempts"], len(world.ec2.all)) == ([1, 5], 1, 1)


def test_the_ledger_adds_up_to_instance_time_times_price():
    world = World()
    jobs = [submit(world, seconds, owner=owner) for seconds, owner in ((100, "alice"), (300, "bob"))]
    settle(world)
    rows = world.ask(EVER).rows
    assert sum(row.dollars for row in rows) == pytest.approx(billed(world), rel=0.01)
    assert {row.group for row in rows if not row.owner} == {"boot", "idle"}
    for job in jobs:
        assert job.ad["EC2Cost"] == pytest.approx(
            sum(r.dollars for r in rows if r.owner == job.owner), abs=1e-7
        )
    assert {row.owner for row in world.ask(EVER, "bob", admin=False).rows} == {"bob"}


def test_an_instance_that_ended_while_the_broker_was_down_is_not_billed_for_that_time():
    world = World()
    instance = run_to(world, submit(world, 100), Status.RUNNING)
    world.kill_broker(down_for=1500)
    settle(world)
    assert sum(row.dollars for row in world.ask(EVER).rows) < 200 * instance.price / 3600


def test_a_spent_budget_outlives_the_database_and_lets_the_running_job_finish():
    world = World(MONTHLY_BUDGET=0.0005)
    first = submit(world, 200)
    settle(world)
    assert first.completions == 1
    world.kill_broker(down_for=1)
    world.disk.clear()
    second = submit(world)
    world.run_for(60)
    assert "EC2E_MONTHLY_BUDGET" in second.ad["EC2WaitReason"]
    assert (second.claimed, len(world.ec2.all)) == (False, 1)


@pytest.mark.parametrize(("checkpoints", "market"), [(False, Market.ON_DEMAND), (True, Market.SPOT)])
def test_three_reclaims_with_no_checkpoint_move_a_job_to_on_demand(checkpoints, market):
    world = World()
    job = submit(world, script=Script(500, terms=Terms(checkpoint_on_evict=checkpoints), on_signal=0))
    for _ in range(3):
        instance = run_to(world, job, Status.RUNNING)
        assert instance.info.pool.market is Market.SPOT
        instance.machine.notices = Notices(reclaim="terminate")
        run_to(world, job, Status.IDLE)
    assert run_to(world, job, Status.RUNNING).info.pool.market is market
    assert len([key for key in world.store.objects if "/checkpoint/" in key]) == checkpoints


def test_a_spot_instance_that_goes_without_notice_uses_up_no_attempt():
    world = World(MAX_ATTEMPTS=1, HEARTBEAT_TIMEOUT=8)
    job = submit(world, 100)
    world.ec2.end(run_to(world, job, Status.RUNNING), reclaimed=True)
    settle(world)
    assert (job.completions, job.ad["EC2RunAttempts"]) == (1, 2)


def test_a_hung_instance_is_noticed_within_the_heartbeat_timeout_and_its_late_result_is_ignored():
    world = World()
    job = submit(world, 100)
    instance = run_to(world, job, Status.RUNNING)
    (old,) = instance.machine.running
    machine, instance.machine, hung = instance.machine, None, world.now
    run_to(world, job, Status.IDLE)
    assert world.now - hung <= 40
    run_to(world, job, Status.RUNNING)
    assert instance.ended
    machine.advance(world.now + 100)
    assert world.names.result(old) in world.store.objects
    settle(world)
    assert len(job.delivered) == 1 and old not in job.delivered


def test_an_outage_leaves_a_running_job_alone():
    world = World()
    job = submit(world, 100)
    run_to(world, job, Status.RUNNING)
    world.outage = True
    world.run_for(400)
    assert job.status is Status.RUNNING
    world.outage = False
    settle(world)
    assert (job.events, job.ad["EC2RunAttempts"]) == ([1, 5], 1)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("seconds", [0.01, 5])
def test_a_job_is_told_that_an_outage_is_over_before_it_starts(seconds, seed):
    world = World(seed, IDLE_TIMEOUT=600)
    run_to(world, submit(world), Status.COMPLETED)
    world.refused[StageInput] = OUTAGE
    job = submit(world, seconds)
    world.run_until(lambda: RESOURCE_DOWN in job.events)
    world.refused.clear()
    world.run_until(lambda: 5 in job.events)
    assert job.events == [RESOURCE_DOWN, RESOURCE_UP, 1, 5]
    assert not job.ad.get("GridResourceUnavailableTime")


def test_with_no_capacity_a_small_job_waits_rather_than_take_a_far_dearer_instance():
    world = World(MARKET="on-demand")
    world.ec2.refusal = Failure(Cause.CAPACITY, "none")
    job = submit(world)
    world.run_until(lambda: job.ad.get("GridResourceUnavailableTime"))
    world.run_for(60)
    assert "no capacity" in job.ad["EC2WaitReason"]
    assert {pool.type for launch in world.ec2.asked for pool in launch.pools} == {"m.large", "m.xlarge"}


def test_a_small_quota_is_met_with_smaller_instances():
    world = World(MAX_INSTANCES=1)
    world.ec2.quotas = dict.fromkeys(world.ec2.quotas, 2)
    jobs = [submit(world, 5) for _ in range(8)]
    settle(world)
    assert all(job.completions for job in jobs)


def test_a_new_image_drains_the_old_instances_and_restarts_no_job():
    world = World(IDLE_TIMEOUT=3000)
    running = submit(world, 60)
    old = run_to(world, running, Status.RUNNING)
    world.ec2.image = "ami-2"
    world.reconfigure(configured(IDLE_TIMEOUT=3000, IMAGE="ami-2"))
    world.run_for(3)
    assert run_to(world, submit(world, 5), Status.RUNNING).info.image == "ami-2"
    world.run_until(lambda: old.ended and running.completions, limit=100)
    assert running.ad["EC2RunAttempts"] == 1


def test_a_bad_reconfiguration_keeps_the_old_settings_and_is_reported():
    world = World()
    world.post(Reconfigured(configured(MAX_JOBS="lots", MAX_INSTANCES=0)))
    assert "EC2E_MAX_JOBS = lots" in world.ask(AskStatus()).problems[0]
    run_to(world, submit(world), Status.COMPLETED)


def test_a_new_bucket_waits_until_nothing_is_out():
    world = World()
    job = submit(world, 30)
    run_to(world, job, Status.RUNNING)
    world.post(Reconfigured(configured(BUCKET="another")))
    world.run_until(lambda: world.broker.finished)
    assert job.completions and not world.ec2.alive


def test_a_drain_lets_running_jobs_finish_and_lasts_across_a_restart_until_it_is_undone():
    world = World(IDLE_TIMEOUT=3000)
    running = submit(world, 30)
    run_to(world, running, Status.RUNNING)
    assert isinstance(world.ask(AskDrain(), "bob", admin=False), Refused)
    world.ask(AskDrain())
    waiting = submit(world)
    world.kill_broker(down_for=1)
    world.run_until(lambda: running.completions and not world.ec2.alive, limit=100)
    assert world.ask(AskWhy((waiting.id,))).jobs[waiting.id].state == "drained"
    world.ask(AskDrain("EC2", undo=True))
    run_to(world, waiting, Status.COMPLETED)


def drain(world):
    world.ask(AskDrain())
    world.run_until(lambda: not world.ask(AskStatus()).unfinished, limit=200)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("status", [Status.IDLE, Status.RUNNING])
def test_a_drained_broker_with_nothing_unfinished_has_nothing_more_to_do(status, seed):
    world = World(seed)
    job = submit(world, 10)
    world.run_until(lambda: "CreateFleet" in world.calls and job.status is status)
    drain(world)
    cached = [world.names.shared("alice", "big")] if status is Status.IDLE else []  # for the job that waits
    assert world.leftovers == cached and not job.claimed
    assert (5 in job.events) == (status is Status.RUNNING)
    stored = dict(world.store.objects)
    world.run_for(60)
    assert world.store.objects == stored and world.leftovers == cached


@pytest.mark.parametrize("call", [ListObjects, DeleteObjects, SaveLedger])
def test_a_drain_does_not_wait_for_a_chore_that_s3_refuses(call):
    world = World()
    job = submit(world, 10)
    run_to(world, job, Status.RUNNING)
    world.refused[call] = Failure(Cause.SETTING, "access denied")
    drain(world)
    assert job.completions and not world.ec2.alive


def test_only_its_owner_may_tail_a_job_and_only_admins_read_logs():
    world = World()
    job = submit(world, 100)
    instance = run_to(world, job, Status.RUNNING)
    assert isinstance(world.ask(AskTail(job.id, "stdout", 0), "alice", admin=False), TailChunk)
    assert "only its owner" in world.ask(AskTail(job.id, "stdout", 0), "root").message
    assert "EC2E_ADMINS" in world.ask(AskLogs(instance.info.id), "alice", admin=False).message


def test_a_restarted_broker_waits_for_new_logs_and_does_not_take_old_ones_for_them(monkeypatch):
    usual = FakeMachine._duration
    monkeypatch.setattr(
        FakeMachine, "_duration", lambda m, action: 8 if action == SendLogs() else usual(m, action)
    )
    world = World(HEARTBEAT_TIMEOUT=15)
    question = AskLogs(run_to(world, submit(world, 600), Status.RUNNING).info.id)
    world.ask(question)
    world.kill_broker(down_for=1)
    world.run_for(30)
    asked = world.now
    world.ask(question)
    assert 8 <= world.now - asked < 10


@pytest.mark.parametrize(
    "body", ["", "[1]", '{"version": 1, "type": "report"}', "x" * 300_000, "[" * 100_000], ids=len
)
def test_a_malformed_status_message_harms_no_job(body):
    world = World()
    job = submit(world, 20)
    run_to(world, job, Status.RUNNING)
    world.queues.report(body)
    settle(world)
    assert (job.events, world.queues.status) == ([1, 5], {})


def test_a_missing_input_launches_nothing():
    world = World()
    job = submit(world, input_failure=Failure(Cause.INPUT, "gone.dat", 2), need=Resources(4, 100, 1))
    world.run_for(60)
    assert (job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"], job.events) == (13, 2, [12])
    assert not world.ec2.all


def test_one_clusters_slow_inputs_delay_no_other_job():
    world = World()
    for proc in range(50):
        world.schedd.submit(Job(f"1.{proc}", stage_seconds=600))
    world.run_for(10)
    assert world.calls.count("StageInput") < LANES["stage"] / 2
    other = submit(world)
    world.run_until(lambda: other.completions, limit=60)


def test_an_edit_that_the_schedd_keeps_refusing_is_not_sent_in_a_tight_loop(monkeypatch):
    world, edits = World(), []
    monkeypatch.setattr(world.schedd, "_edit", lambda job, edit: bool(edits.append(edit)))
    submit(world)
    world.run_for(30)
    assert 1 < len(edits) <= 11


@pytest.mark.parametrize(
    ("copy", "words"), [(b"{", "damaged"), (b'{"version": 99, "rows": []}', "later release")]
)
def test_an_unreadable_copy_of_the_ledger_is_named_and_nothing_is_spent(copy, words):
    world = World()
    world.store.objects[world.names.ledger("2026-01")] = copy
    job = submit(world)
    run_to(world, job, Status.HELD)
    assert "ledger/2026-01" in job.ad["HoldReason"] and words in job.ad["HoldReason"] and not world.ec2.all


def test_an_upload_under_way_is_not_broken_off_when_an_earlier_job_takes_the_room():
    world = World(MAX_JOBS=1)
    uploading = Job("2.0", stage_seconds=60)
    world.schedd.submit(uploading)
    world.run_until(lambda: "StageInput" in world.calls)
    world.schedd.submit(Job("1.0", script=Script(500)))
    world.run_for(30)
    assert uploading.id in world.records.claims
    world.run_for(50)
    assert uploading.id not in world.records.claims


def test_with_no_jobs_the_broker_makes_few_requests():
    world = World(HEARTBEAT_TIMEOUT=300)
    submit(world)
    settle(world)
    world.calls.clear()
    world.run_for(600)
    assert len([call for call in world.calls if call != "Sync"]) <= 50
