"""Commands that the broker passes on to an instance: a job's tail, and the instance's logs."""

from ec2e.agent.actions import SendLogs
from ec2e.protocol.commands import AskLogs, AskTail, TailChunk
from ec2e.protocol.source import Status
from tests.fakes.machine import FakeMachine
from tests.simulation.steps import run_to, submit
from tests.simulation.world import World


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
