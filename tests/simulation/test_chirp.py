"""What chirp confirms happens once, through crashes and repeated messages. The files are real."""

import errno

import pytest

from ec2e.broker import timings
from ec2e.protocol.chirp import ChirpQuestion, FileCall, LogText, SetJobAttributes
from ec2e.protocol.events import Remarked
from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.source import Status
from tests.fakes.machine import Script
from tests.simulation.scenario import check_promises
from tests.simulation.steps import run_to, settle, submit
from tests.simulation.test_job_services import ask, call_of
from tests.simulation.world import World

GENERIC = 8


@pytest.fixture
def world():
    world = World()
    world.checks.append(check_promises)
    return world


class Client:
    def __init__(self, world):
        self.world, self.job = world, submit(world, script=Script(400, ignores_signal=True))
        self.instance = run_to(world, self.job, Status.RUNNING)
        self.asked = []

    def begin(self, want):
        self.asked.append(call_of(self.instance, self.job, ChirpQuestion(len(self.asked) + 1, want)))
        self.repeat(self.asked[-1])

    def repeat(self, call):
        self.instance.machine.send(call)

    def errno(self):
        return ask(self.world, self.instance, self.asked[-1]).errno

    def do(self, want):
        self.begin(want)
        return self.errno()

    def crash_in(self, want, is_made):
        """The broker is killed just before or just after the change, and a new one starts."""
        world, crashed = self.world, []

        def crash(made):
            if made == is_made and not crashed:
                crashed.append(True)
                world.kill_broker(down_for=1)
                raise fault(Cause.INTERNAL, "killed")

        world.services.on_call = crash
        self.begin(want)
        world.run_until(lambda: crashed)
        world.run_until(lambda: world.broker)
        world.queues.calls.clear()


def append(path, data=b"x\n"):
    return FileCall("write", bytes(path), flags="wa", data=data)


@pytest.mark.parametrize("steps", range(8))
def test_each_verb_acts_once_however_often_it_is_sent_and_whenever_the_broker_is_killed(
    world, tmp_path, steps
):
    client, top = Client(world), bytes(tmp_path)
    wants = [
        SetJobAttributes({"Step": "1"}),
        LogText("once"),
        FileCall("mkdir", top + b"/a", mode=0o700),
        FileCall("write", top + b"/a/notes", flags="wctx", mode=0o600),
        *[append(tmp_path / "a/notes")] * 2,
        FileCall("rename", top + b"/a/notes", top + b"/notes"),
        FileCall("rmdir", top + b"/a"),
        FileCall("write", top + b"/gone", flags="wc", mode=0o600),
        FileCall("unlink", top + b"/gone"),
        SetJobAttributes({"Step": "2"}),
    ]
    for want in wants:
        client.begin(want)
        world.run_for(steps / 20)
        world.kill_broker(down_for=1)
        assert client.errno() == 0
        for call in client.asked:
            client.repeat(call)
        world.run_for(1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "x\nx\n"}
    assert client.job.ad["Step"] == "2"
    settle(world)
    assert [number for number in client.job.events if number in (1, GENERIC, 5)] == [1, GENERIC, 5]


@pytest.mark.parametrize("is_made", [False, True])
def test_a_job_does_not_take_anothers_append_of_the_same_bytes_for_its_own(world, tmp_path, is_made):
    first, second, notes = Client(world), Client(world), tmp_path / "notes"
    notes.write_text("x\n")
    first.crash_in(append(notes), is_made)
    assert (second.do(append(notes)), first.errno()) == (0, 0)
    assert notes.read_text() == "x\n" * 3


def test_an_append_that_was_cut_short_is_finished(world, tmp_path):
    client, notes = Client(world), tmp_path / "notes"
    notes.touch()
    client.crash_in(append(notes, b"one line\n"), is_made=False)
    notes.write_text("one l")
    assert (client.errno(), notes.read_text()) == (0, "one line\n")


@pytest.mark.parametrize("is_made", [False, True])
@pytest.mark.parametrize(("verb", "flags"), [("mkdir", ""), ("write", "wcx")])
def test_only_one_job_makes_a_lock(world, tmp_path, is_made, verb, flags):
    first, second = Client(world), Client(world)
    lock = FileCall(verb, bytes(tmp_path / "lock"), flags=flags, mode=0o700)
    first.crash_in(lock, is_made)
    assert (second.do(lock), first.errno()) == ((errno.EEXIST, 0) if is_made else (0, errno.EEXIST))


def test_a_removal_spares_the_file_that_another_job_has_made_since(world, tmp_path):
    first, second, path = Client(world), Client(world), tmp_path / "file"
    path.touch()
    first.crash_in(FileCall("unlink", bytes(path)), is_made=True)
    assert (second.do(FileCall("write", bytes(path), flags="wct", mode=0o600)), first.errno()) == (0, 0)
    assert path.exists()


def test_a_call_that_was_never_made_is_not_confirmed(world, tmp_path):
    client = Client(world)
    client.crash_in(FileCall("unlink", bytes(tmp_path / "absent")), is_made=False)
    assert client.errno() == errno.ENOENT


def test_a_remark_is_in_the_log_when_it_is_confirmed_and_differs_from_the_last(world):
    client, dates = Client(world), set()
    unwritten = world.records.unwritten_events
    world.checks.append(
        lambda _: dates.update(int(e.event.time) for e in unwritten.values() if isinstance(e.event, Remarked))
    )
    for count in range(1, 4):
        client.begin(LogText("the same"))
        while client.asked[-1].id not in client.instance.machine.replies:
            world.run_for(0.01)
        assert client.job.events.count(GENERIC) == len(dates) == count


def test_a_job_that_is_being_removed_can_finish_its_file(world, tmp_path):
    client, path = Client(world), tmp_path / "file"
    path.touch()
    world.schedd.remove(client.job)
    world.run_until(lambda: not world.records.claims)
    client.begin(FileCall("write", bytes(path), flags="w", data=b"the rest"))
    settle(world)
    assert path.read_text() == "the rest"


def test_attributes_that_a_job_sets_in_turn_are_not_paced_like_the_brokers_own_edits(world, monkeypatch):
    monkeypatch.setattr(timings, "WRITE_PACE", 20.0)
    client = Client(world)
    world.run_for(30)
    began = world.now
    assert [client.do(SetJobAttributes({"Step": str(n)})) for n in range(10)] == [0] * 10
    assert client.job.ad["Step"] == "9"
    assert world.now - began < 100
