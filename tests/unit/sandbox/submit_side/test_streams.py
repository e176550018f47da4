import pytest

from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.manifest import MAX_CHUNK_BYTES
from ec2e.protocol.messages import MAX_TAIL_BYTES
from tests.unit.sandbox.rig import NAMES, failure_of, tree


@pytest.fixture
def job(rig):
    return rig.job(stdout="out", stream_stdout=True, stderr="err").start()


def follow(job):
    pushed = job.sandbox.push_streams()
    job.pull()
    assert not job.rig.store.keys(NAMES.streams(job.attempt))
    return pushed, tree(job.rig.iwd)


def test_a_streamed_file_starts_afresh_and_grows(rig, job):
    rig.setup("echo from an earlier attempt >out")
    assert follow(job) == (True, {"out": ""})
    assert follow(job) == (False, {"out": ""})
    job.run("echo one; echo not streamed >&2").sandbox.push_streams()
    assert follow(job.run("echo two")) == (True, {"out": "one\ntwo\n"})
    assert follow(job.run("printf x >_condor_stdout")) == (True, {"out": "x"})


def test_much_output_goes_in_several_chunks(job):
    _, files = follow(job.run(f"yes | head -c {MAX_CHUNK_BYTES + 2}"))
    assert files == {"out": "y\n" * (MAX_CHUNK_BYTES // 2 + 1)}


def test_a_failed_push_or_a_repeated_pull_loses_and_doubles_nothing(rig, job):
    follow(job.run("echo one"))
    rig.store.fault = fault(Cause.OUTAGE, "S3")
    assert failure_of(job.run("echo two").sandbox.push_streams).cause is Cause.OUTAGE
    rig.store.fault = None
    job.sandbox.push_streams()
    objects = dict(rig.store.objects)
    job.pull()
    rig.store.objects = objects
    assert follow(job) == (False, {"out": "one\ntwo\n"})


def test_the_result_completes_the_same_file_and_a_late_pull_changes_nothing(rig, job):
    follow(job)
    with (rig.iwd / "out").open() as followed:
        job.run("echo one").sandbox.push_streams()
        job.run("echo two").finish()
        job.pull()
        assert followed.read() == "one\ntwo\n"


def test_tail_reads_a_bounded_range_from_either_end(job):
    assert job.sandbox.tail("stderr", -10) == (0, b"")
    job.run("printf abcdef >&2; head -c 100000 /dev/zero")
    ranges = [job.sandbox.tail("stderr", offset) for offset in (-2, -99, 1, 6)]
    assert ranges == [(4, b"ef"), (0, b"abcdef"), (1, b"bcdef"), (6, b"")]
    assert job.sandbox.tail("stdout", 0) == (0, bytes(MAX_TAIL_BYTES))
