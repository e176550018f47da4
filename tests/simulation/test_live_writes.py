"""Jobs that write to the shared paths as they run: their locks, leases and fences."""

import errno

import pytest

from ec2e.agent.actions import StartdDied, Terms
from ec2e.broker import timings
from ec2e.broker.records import Attempt, Life
from ec2e.broker.shared_paths.actions import ApplySteps
from ec2e.channel.frames import MAX_INLINE_BYTES
from ec2e.protocol.commands import AskWhy
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.messages import VERSION, Orders, encode
from ec2e.protocol.path_steps import Batch, Mkdir, Upload, Write
from ec2e.protocol.shared_paths import Find, PathQuestion
from ec2e.protocol.source import Status
from ec2e.shared_paths import uploads
from tests.fakes.machine import Script
from tests.simulation.scenario import check_promises
from tests.simulation.shared_paths import FILE
from tests.simulation.steps import run_to, settle, submit
from tests.simulation.world import World

TREE = b"/home/tree"


@pytest.fixture
def world():
    world = World()
    world.checks.append(check_promises)
    return world


def writing(world, seconds=0.0, **script):
    script = Script(seconds, terms=Terms(shared_paths=True, checkpoint_exit_code=85), **script)
    return submit(world, script=script, features=ImageFeatures(fuse=True))


def journal_of(world, job):
    world.run_until(lambda: job.ran)
    return world.shared_files.journals[job.ran[-1]]


def landed(world, attempt):
    return world.shared_files.all_sessions[attempt].landed


def holding_the_lock(world, seconds):
    job = writing(world, seconds, locks=True)
    journal = journal_of(world, job)
    world.run_until(lambda: journal.holds_lock and job.status is Status.RUNNING)
    return job


def holding_a_lease(world, tree=TREE):
    job = writing(world, 900, tree=tree)
    journal = journal_of(world, job)
    world.run_until(lambda: journal.lease and job.status is Status.RUNNING, limit=60)
    return job


def machine_of(world, job):
    return run_to(world, job, Status.RUNNING).machine


@pytest.mark.parametrize("steps", range(0, 24, 4))
def test_writes_land_once_whenever_the_broker_is_killed(world, steps):
    world.queues.duplicates = world.queues.delays = 0.3
    job = writing(world, 3, codes=(85, 0), locks=True)
    journal = journal_of(world, job)
    world.run_for(steps / 2)
    world.kill_broker(down_for=1)
    settle(world)
    assert (job.completions, len(set(job.ran)), landed(world, job.ran[0])) == (1, 1, journal.writes)


def test_a_job_that_waits_for_a_lock_names_the_file_and_the_holder_through_a_restart(world):
    holder, waiter = holding_the_lock(world, 200), writing(world, 30, locks=True)
    said = f"Waiting for a lock on {FILE}, which job {holder.id} holds"
    world.run_until(lambda: waiter.ad.get("EC2WaitReason") == said, limit=30)
    world.kill_broker(down_for=1)
    world.run_for(30)
    assert world.ask(AskWhy((waiter.id,))).jobs[waiter.id].text == said
    world.run_until(lambda: world.shared_files.lock == waiter.ran)
    world.run_until(lambda: journal_of(world, waiter).holds_lock, limit=0.5)
    world.run_until(lambda: not waiter.ad["EC2WaitReason"], limit=3)


@pytest.mark.parametrize("loss", ["instance", "startd", "database"])
def test_a_lost_attempt_keeps_what_had_landed_and_frees_its_lock(world, loss):
    job = holding_the_lock(world, 60)
    world.run_for(10)
    instance, before = run_to(world, job, Status.RUNNING), list(landed(world, job.ran[0]))
    if loss == "instance":
        world.ec2.end(instance)
    elif loss == "startd":
        instance.machine.post(StartdDied("was killed"))
    else:
        world.kill_broker(down_for=1)
        world.disk, world.is_restored = {}, True
    settle(world)
    assert (job.completions, len(job.ran), world.shared_files.sessions()) == (1, 2, {})
    assert before and landed(world, job.ran[0])[: len(before)] == before


def test_an_instance_that_is_first_heard_when_it_has_closed_gets_answers_to_its_last_writes(world):
    job = writing(world, 200)
    world.run_until(lambda: world.records.instances)
    backup, machine = dict(world.disk), machine_of(world, job)
    world.run_for(10)
    machine.deliver(encode(Orders(version=VERSION, drain=True)))
    world.run_until(lambda: world.records.instances[machine.instance].life is Life.CLOSED)
    world.run_for(2)  # Its earlier reports leave SQS.
    world.kill_broker(down_for=1)
    world.disk, world.is_restored = backup, True
    world.run_until(lambda: machine.powered_off, limit=120)
    assert not world.shared_files.journals[job.ran[0]].calls
    settle(world)
    assert (job.completions, job.delivered) == (1, job.ran[1:])


@pytest.mark.parametrize("locks", [False, True])
def test_a_job_that_began_after_a_restored_backup_does_not_wait_for_ever_to_write(world, locks):
    run_to(world, writing(world, 2), Status.COMPLETED)
    world.run_for(2)
    backup, job = dict(world.disk), writing(world, 200, locks=locks)
    machine = machine_of(world, job)
    world.run_for(70)
    world.kill_broker(down_for=20)
    world.disk, world.is_restored = backup, True
    world.run_until(lambda: world.broker and job.ran[0] in world.records.attempts, limit=30)
    world.run_until(lambda: job.ran[0] not in world.records.attempts, limit=60)
    assert machine.is_alive and not world.shared_files.journals[job.ran[0]].calls
    settle(world)
    assert (job.completions, job.delivered, world.shared_files.sessions()) == (1, job.ran[1:], {})


@pytest.mark.parametrize("power_cut", [False, True])
def test_a_job_whose_lock_is_lost_is_stopped_at_once_and_runs_again(world, power_cut):
    job = writing(world, 100, locks=True, tree=TREE)  # With a tree it is silent, so no step tells it.
    machine = machine_of(world, job)
    world.run_for(5)
    if power_cut:
        world.kill_broker(down_for=1)
    world.shared_files.kill_keeper(power_cut=power_cut)
    world.run_until(lambda: job.ran[0] not in machine.running, limit=5)
    settle(world)
    assert (job.completions, len(job.ran)) == (1, 2)


def test_a_job_whose_sessions_are_all_lost_is_held_after_five(world):
    job = writing(world, 100)
    while job.status is not Status.HELD:
        world.run_for(20)
        world.shared_files.kill_keeper()
    assert (len(job.ran), job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"]) == (5, 42, 6)


def test_a_result_is_dropped_if_a_power_cut_took_its_last_writes(world):
    job = writing(world, 5, upload_seconds=10)
    journal = journal_of(world, job)
    world.run_until(lambda: job.ran[0] not in machine_of(world, job).running and not journal.calls)
    world.kill_broker(down_for=30)
    world.shared_files.kill_keeper(power_cut=True)
    settle(world)
    assert job.delivered == job.ran[1:] != []


@pytest.mark.parametrize(("verb", "event"), [("hold", 12), ("remove", 9)])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_hold_or_removal_is_logged_only_after_the_last_write(world, verb, event, hangs):
    job = writing(world, 600, ignores_signal=True)
    instance, journal = run_to(world, job, Status.RUNNING), journal_of(world, job)
    world.run_for(2)
    if hangs:
        instance.machine = None
    getattr(world.schedd, verb)(job)
    world.run_until(lambda: event in job.events, limit=timings.LAST_WRITES + 3 if hangs else 6)
    assert job.ran[0] in world.shared_files.fenced and landed(world, job.ran[0]) == journal.writes


def test_the_simulation_catches_a_hold_that_does_not_wait_for_the_fence(world, monkeypatch):
    job = holding_the_lock(world, 600)
    monkeypatch.setattr(Attempt, "may_write", False)
    world.schedd.hold(job)
    with pytest.raises(AssertionError, match="can write after its end was announced"):
        world.run_for(5)


def test_a_write_that_failed_untold_holds_the_job_and_a_release_runs_it_again(world):
    world.files.disk_full = True
    job = writing(world)
    run_to(world, job, Status.HELD)
    assert (job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"], job.delivered) == (12, errno.ENOSPC, [])
    assert FILE in job.ad["HoldReason"] and "runs the job again" in job.ad["HoldReason"]
    world.files.disk_full = False
    world.schedd.release(job)
    settle(world)
    assert (job.completions, job.delivered) == (1, job.ran[1:])


def test_steps_that_can_never_be_made_end_the_attempt(world):
    job = writing(world, 60)
    run_to(world, job, Status.RUNNING)
    world.refused[ApplySteps] = Failure(Cause.LOST, "a write is no longer in S3")
    run_to(world, job, Status.HELD)
    assert len(job.ran) == 3 and "no longer in S3" in job.ad["HoldReason"]


def test_a_finished_job_whose_last_writes_meet_a_hung_mount_says_so(world):
    job = writing(world, 3)
    run_to(world, job, Status.RUNNING)
    world.run_for(1)
    world.files.hung.add(job.owner)
    world.run_until(lambda: "submit host to write" in (job.ad.get("EC2WaitReason") or ""), limit=15)
    world.run_for(600)
    world.files.hung.clear()
    settle(world)
    assert (job.completions, len(job.ran)) == (1, 1)


def test_a_fence_that_meets_a_hung_mount_says_so(world):
    job = writing(world, 600)
    instance = run_to(world, job, Status.RUNNING)
    world.run_for(2)
    world.files.hung.add(job.owner)
    world.ec2.end(instance)
    world.run_until(lambda: "cannot be completed yet" in (job.ad.get("EC2WaitReason") or ""))
    world.files.hung.clear()
    settle(world)
    assert job.completions == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_a_lease_is_recalled_before_another_job_changes_its_tree(world, restarts):
    holder = holding_a_lease(world)
    if restarts:
        world.kill_broker(down_for=1)
    other = writing(world, 60, tree=TREE)
    world.run_until(lambda: len(world.shared_files.made) == 3, limit=60)
    assert [attempt for _, attempt in world.shared_files.made] == [*holder.ran, *holder.ran, *other.ran]
    world.run_for(5)
    assert not journal_of(world, holder).lease


def test_only_a_look_into_its_tree_recalls_a_lease_and_then_no_new_one_is_given(world):
    holder, other = holding_a_lease(world), writing(world, 900, tree=b"/home/elsewhere")
    machine = machine_of(world, other)
    world.run_for(5)
    for path, recalls in [(b"/home", False), (TREE + b"s", False), (TREE + b"/behind", True)]:
        machine.send(call := machine.call_of(other.ran[0], PathQuestion(Find(path))))
        world.run_until(lambda call=call: call.id in machine.replies, limit=2)
        assert ((TREE + b"/behind", holder.ran[0]) in world.shared_files.made) == recalls
    third = writing(world, 60, tree=TREE)
    world.run_for(15)
    assert (TREE + b"/first", third.ran[0]) in world.shared_files.made and not journal_of(world, third).lease


def test_a_holder_that_does_not_answer_is_named_and_delays_others_only_for_a_while(world):
    holder = holding_a_lease(world)
    machine_of(world, holder).answer_seconds = 1000
    other = writing(world, 600, tree=TREE)
    world.run_until(lambda: f"job {holder.id} to send" in (other.ad.get("EC2WaitReason") or ""), limit=60)
    world.run_until(lambda: len(world.shared_files.made) == 2, limit=timings.RECALL_PATIENCE + 15)


def test_two_holders_that_each_change_the_others_tree_do_not_wait_for_each_other(world):
    trees = [TREE, b"/home/other"]
    jobs = [holding_a_lease(world, tree) for tree in trees]
    for job, tree in zip(jobs, reversed(trees), strict=True):
        journal_of(world, job).send([Mkdir(tree + b"/crossed")])
    world.run_until(lambda: len(world.shared_files.made) == 6, limit=5)


def test_a_large_write_leaves_s3_once_it_is_settled(world):
    job = writing(world, 600, tree=TREE)
    machine, attempt = machine_of(world, job), job.ran[0]
    world.run_for(5)
    upload, first = Upload(0, 1, bytes(32)), len(world.shared_files.all_sessions[attempt].outcomes)
    world.store.objects[key := uploads.key_of(world.names, attempt, upload)] = b""
    for batch in [Batch(first, (Write(0, 0, upload),), first), Batch(first + 1, (), first + 1)]:
        assert key in world.store.objects
        machine.send(machine.call_of(attempt, batch))
        world.run_for(5)
    assert key not in world.store.objects


def test_a_large_answer_leaves_s3_once_its_call_is_over(world):
    job = writing(world, 600, tree=TREE)
    machine, attempt = machine_of(world, job), job.ran[0]
    for size, stored in [(MAX_INLINE_BYTES, 1), (1, 0)]:
        world.shared_files.answer = lambda *_, size=size: bytes(size)
        world.run_for(5)
        machine.send(machine.call_of(attempt, PathQuestion(Find(TREE))))
        world.run_for(5)
        assert len(world.store.keys(world.names.bodies_for_instance(attempt))) == stored
