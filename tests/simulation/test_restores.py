"""The broker's database is lost, or an older one is put back."""

import pytest

from ec2e.agent.actions import Terms
from ec2e.broker.fleet.actions import Receive
from ec2e.broker.recovery.actions import LoadLedger, LoadSummary, SaveLedger, SaveSummary
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.source import Status
from tests.fakes.machine import Script
from tests.simulation.spending import FOR_EVER, GBIT, judged_world
from tests.simulation.steps import billed, booked, run_to, settle, submit
from tests.simulation.world import OUTAGE, World


def restore(world, backup, gently=True):
    if gently:
        world.stop_broker()
    world.kill_broker(down_for=1)
    world.disk = dict(backup)
    world.run_for(1.5)


def backup_when(world, condition):
    world.run_until(condition)
    return dict(world.disk)


def held_with_checkpoint(world):
    job = submit(world, script=Script(100, terms=Terms(checkpoint_on_evict=True)))
    run_to(world, job, Status.RUNNING)
    world.schedd.hold(job)
    world.run_until(lambda: not job.claimed and not world.records.attempts)
    return job


def held_with_result(world, **details):
    world.files.disk_full = True
    job = submit(world, **details)
    run_to(world, job, Status.HELD)
    world.run_until(lambda: not job.claimed and not world.records.attempts)
    world.files.disk_full = False
    return job


@pytest.mark.parametrize("gently", [True, False])
@pytest.mark.parametrize("unreadable", [None, LoadSummary, LoadLedger])
def test_a_spent_budget_stays_spent_with_an_older_database(gently, unreadable):
    world = World(MONTHLY_BUDGET=0.003, BUDGET_MARGIN="unlimited")
    submit(world, 100)
    settle(world)
    backup, early = dict(world.disk), booked(world)
    submit(world, 300)
    settle(world)
    spent, launched = booked(world), len(world.ec2.all)
    assert early < 0.003 < spent
    world.refused[unreadable] = OUTAGE
    restore(world, backup, gently)
    job = submit(world)
    world.run_for(60)
    world.refused.clear()
    world.run_for(200)
    assert "EC2E_MONTHLY_BUDGET" in job.ad["EC2WaitReason"] and len(world.ec2.all) == launched
    assert booked(world) == pytest.approx(spent)
    restore(world, {})
    assert booked(world) == pytest.approx(spent)


def test_what_is_spent_while_the_copy_cannot_be_read_is_added_to_it():
    world = World()
    submit(world, 100)
    settle(world)
    submit(world, 300)
    backup = backup_when(world, lambda: any(a.slot for a in world.records.attempts.values()))
    world.refused[LoadLedger] = OUTAGE
    restore(world, {key: row for key, row in backup.items() if key[0] != "spend"})
    world.run_for(100)
    restore(world, world.disk)
    world.run_until(lambda: not world.records.instances)
    world.refused.clear()
    settle(world)
    assert booked(world) == pytest.approx(billed(world), rel=0.03)


@pytest.mark.parametrize("gently", [True, False])
def test_a_job_that_has_run_since_before_the_backup_carries_on_and_is_billed_once(gently):
    world = World()
    job = submit(world, 1000)
    run_to(world, job, Status.RUNNING)
    world.run_for(50)
    backup = dict(world.disk)
    world.run_for(500)
    restore(world, backup, gently)
    settle(world)
    assert (len(job.ran), job.events) == (1, [1, 5])
    assert booked(world) == pytest.approx(billed(world), rel=0.01)
    assert job.ad["EC2Cost"] == pytest.approx(1000 * world.ec2.all["i-0"].price / 3600 / 2, rel=0.02)


def test_a_job_that_began_after_the_backup_on_an_older_instance_pays_for_its_time_with_no_broker():
    world = judged_world()
    run_to(world, submit(world, 2, owner="bob"), Status.COMPLETED)
    world.run_for(10)
    backup = dict(world.disk)
    job = submit(world, script=Script(300, internet_rate=1e5))
    assert run_to(world, job, Status.RUNNING).info.id == "i-0"
    world.run_for(70)
    world.kill_broker(down_for=200)
    world.disk = backup
    world.run_until(lambda: job.status is Status.COMPLETED, 1000)
    spent = sum(each.dollars for each in world.meter.items() if each.job is job)
    assert len(job.ran) == 2 and job.ad["EC2Cost"] == pytest.approx(spent, rel=0.05)


def test_an_instance_that_only_s3_knows_is_billed_from_where_the_copy_ends():
    world = World()
    job = submit(world, 1000)
    run_to(world, job, Status.RUNNING)
    world.run_for(500)
    world.kill_broker(down_for=100)
    world.disk.clear()
    settle(world)
    assert booked(world) == pytest.approx(billed(world), rel=0.01)


@pytest.mark.parametrize("summaries_arrive", [True, False])
def test_no_backup_of_a_finished_job_repeats_its_run_its_events_or_its_delivery(summaries_arrive):
    def begin():
        world = World()
        if not summaries_arrive:
            world.refused[SaveSummary] = OUTAGE
        job, backups = submit(world, script=Script(3, codes=(1,)), max_retries=1), [{}]
        world.checks.append(lambda _: world.disk == backups[-1] or backups.append(dict(world.disk)))
        settle(world)
        world.checks.clear()
        return world, job, backups

    world, job, backups = begin()
    before, spent = (list(job.ran), list(job.events), list(job.delivered)), booked(world)
    assert len(job.ran) == 2 and len(backups) > 20
    for number in range(len(backups)):
        world, job, backups = begin()
        restore(world, backups[number])
        world.run_for(10)
        settle(world)
        assert (job.ran, job.events, job.delivered) == before, number
        assert booked(world) == pytest.approx(spent) if summaries_arrive else booked(world) > spent - 1e-9


@pytest.mark.parametrize("is_lost", [True, False])
def test_held_jobs_keep_their_checkpoints_and_results_and_use_them(is_lost):
    world = World()
    submit(world)
    settle(world)
    backup = {} if is_lost else dict(world.disk)
    checkpointed, undelivered = held_with_checkpoint(world), held_with_result(world)
    world.run_for(1)
    restore(world, backup, gently=False)
    world.run_for(1000)
    for job in (checkpointed, undelivered):
        world.schedd.release(job)
    run_to(world, checkpointed, Status.RUNNING)
    attempt = world.records.attempts[checkpointed.ran[-1]]
    assert attempt.resume == (checkpointed.ran[0],)
    assert world.names.checkpoint(checkpointed.ran[0]) in world.store.objects
    settle(world)
    assert undelivered.delivered == undelivered.ran and len(undelivered.ran) == 1


def test_kept_changes_are_applied_once_though_their_receipts_were_lost_too():
    world = World()
    terms = Terms(shared_paths=True, checkpoint_exit_code=85)
    script = Script(20, codes=(85, 0), terms=terms, leaves_change_sets=True)
    job = submit(world, script=script, features=ImageFeatures(fuse=True))
    world.run_until(lambda: job.applied)
    world.files.disk_full = True
    run_to(world, job, Status.HELD)
    world.run_for(5)
    world.files.disk_full = False
    world.stop_broker()
    world.shared_files.marks.clear()
    restore(world, {}, gently=False)
    world.schedd.release(job)
    settle(world)
    assert job.applied == [(job.ran[0], 0), (job.ran[0], 1)] and job.delivered == [job.ran[0]]


def test_with_no_summary_nothing_that_a_queued_job_could_own_is_deleted():
    world = World()
    world.refused[SaveSummary] = OUTAGE
    jobs = held_with_checkpoint(world), held_with_result(world)
    owned = {world.names.checkpoint(jobs[0].ran[0]), world.names.result(jobs[1].ran[0])}
    world.refused.clear()
    restore(world, {}, gently=False)
    world.run_for(1000)
    restore(world, world.disk)
    world.run_for(1000)
    assert set(world.leftovers) == owned
    for job in jobs:
        world.schedd.remove(job)
    settle(world)


def test_a_result_that_was_delivered_after_the_backup_is_not_delivered_again():
    world = World()
    job = held_with_result(world, script=Script(50, codes=(1,)), max_retries=1)
    world.run_for(5)
    backup, (first,) = dict(world.disk), job.ran
    result = world.store.objects[world.names.result(first)]
    world.refused[SaveSummary] = OUTAGE
    world.schedd.release(job)
    world.run_until(lambda: len(job.ran) == 2)
    world.store.objects[world.names.result(first)] = result  # as if the sweep had not reached it
    restore(world, backup)
    settle(world)
    assert job.delivered.count(first) == 1 and job.completions == 1


def test_a_new_job_with_an_old_jobs_id_inherits_nothing():
    world = World()
    old = held_with_result(world)
    world.stop_broker()
    world.schedd.queue.clear()
    world.schedd.all.clear()
    new = submit(world, owner="bob")
    assert new.id == old.id
    restore(world, {}, gently=False)
    settle(world)
    assert len(new.ran) == 1 and new.delivered == new.ran and not old.delivered


def test_a_clusters_cap_outlives_the_database():
    world = World()
    first = submit(world, 300)
    settle(world)
    restore(world, {})
    assert world.records.clusters["1"].dollars == pytest.approx(first.ad["EC2Cost"])


def test_a_launch_in_an_older_database_is_not_repeated_before_the_ledger_is_merged():
    world = World()
    submit(world, 300)
    backup = backup_when(world, lambda: world.records.launches)
    settle(world)
    world.refused[LoadLedger] = OUTAGE
    submit(world)
    world.kill_broker()
    world.ec2.describe_seconds["us-east-1"] = 30
    restore(world, backup, gently=False)
    world.run_for(60)
    assert world.calls.count("CreateFleet") == 1


@pytest.mark.parametrize("down_for", [pytest.param(60, marks=pytest.mark.slow), 200])
@pytest.mark.parametrize("is_lost_again", [False, True])
def test_a_restart_does_not_forget_the_lost_runs_whose_reports_are_unread(is_lost_again, down_for):
    world = judged_world()
    job = submit(world, script=Script(FOR_EVER, internet_rate=GBIT), max_cost=3)
    world.run_for(50)
    world.kill_broker(down_for)
    world.disk, world.refused = {}, {Receive: OUTAGE}
    world.run_for(down_for + 3)
    world.kill_broker(down_for=2)
    if is_lost_again:
        world.disk = {}
    world.refused = {}
    world.run_for(400)
    assert job.status is Status.HELD
    assert job.ad["EC2Cost"] == pytest.approx(world.meter.dollars, rel=0.05)


@pytest.mark.parametrize("down_for", [pytest.param(100, marks=pytest.mark.slow), 200])
@pytest.mark.parametrize("crashes", [False, True])
def test_reports_that_are_read_before_the_summary_are_booked(crashes, down_for):
    world = judged_world()
    submit(world, script=Script(FOR_EVER, internet_rate=GBIT), max_cost=2)
    world.run_for(50)
    world.kill_broker(down_for)
    world.disk, world.refused = {}, {LoadLedger: OUTAGE}
    world.run_for(down_for + 30)
    if crashes:
        world.kill_broker(down_for=2)
    world.refused = {}
    world.run_for(300)
    assert booked(world) == pytest.approx(world.meter.dollars, rel=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_an_orphan_that_the_summary_lacks_is_booked_for_its_minute(seed):
    world = World(seed, MARKET="on-demand")
    job = submit(world, 1)
    world.run_until(lambda: world.ec2.alive)
    world.kill_broker(down_for=2)
    world.disk = {}
    run_to(world, job, Status.COMPLETED)
    settle(world)
    assert len(world.ec2.all) == 2 and booked(world) == pytest.approx(world.meter.dollars, rel=0.1)


def backup_during_a_first_run(world, job):
    """The job is then held and released, so its next run is one that the backup lacks."""
    run_to(world, job, Status.RUNNING)
    backup = dict(world.disk)
    world.schedd.hold(job)
    world.run_until(lambda: not job.claimed and len(world.records.attempts) == 1)
    world.schedd.release(job)
    return backup


@pytest.mark.parametrize(("rate", "slow"), [(0, "reports"), (0, "survey"), (1e6, "reports")])
@pytest.mark.parametrize("ran_before", [False, True])
@pytest.mark.parametrize("summaries_arrive", [True, False])
def test_a_run_that_a_restored_backup_lacks_is_billed_to_its_owner(summaries_arrive, ran_before, rate, slow):
    world = judged_world(OWNER_MONTHLY_BUDGET=10)
    run_to(world, submit(world, 1e6, owner="bob"), Status.RUNNING)
    backup = dict(world.disk)
    job = submit(world, script=Script(1e6, internet_rate=rate))
    if ran_before:
        backup = backup_during_a_first_run(world, job)
    if not summaries_arrive:
        world.refused = {SaveLedger: OUTAGE, SaveSummary: OUTAGE}
    assert run_to(world, job, Status.RUNNING).info.id == "i-0"
    world.run_for(70)
    world.kill_broker(down_for=200)
    world.disk, world.refused = backup, {}
    if slow == "reports":
        world.queues.receive_seconds = 1
    else:
        world.ec2.describe_seconds["us-east-1"] = 10
    world.run_for(230)
    world.schedd.hold(job)
    world.run_for(30)
    spent = sum(each.dollars for each in world.meter.items() if each.job is job)
    own = sum(row.dollars for row in world.records.spend.values() if row.owner == "alice")
    assert own == pytest.approx(spent, rel=0.1)  # A report's run time is some seconds old.


@pytest.mark.parametrize("ran_before", [False, True])
def test_what_such_a_run_sent_unheard_is_booked_if_its_instance_then_died(ran_before):
    world = judged_world(OWNER_MONTHLY_BUDGET=10)
    run_to(world, submit(world, FOR_EVER, owner="bob"), Status.RUNNING)
    backup = dict(world.disk)
    job = submit(world, script=Script(FOR_EVER, internet_rate=1e7))
    if ran_before:
        backup = backup_during_a_first_run(world, job)
    instance = run_to(world, job, Status.RUNNING)
    world.run_for(70)
    world.kill_broker()
    world.disk, world.outage = backup, True
    world.run_for(200)
    world.ec2.end(instance)
    world.schedd.hold(job)
    world.outage = False
    world.start_broker()
    world.run_until(lambda: instance.info.id not in world.records.instances)
    spent = sum(each.dollars for each in world.meter.items() if each.job is job)
    own = sum(row.dollars for row in world.records.spend.values() if row.owner == "alice")
    assert instance.info.id == "i-0" and spent < own < 2 * spent  # With no count, it errs high.
