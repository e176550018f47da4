import errno

import pytest

from ec2e.protocol.failures import MAX_DETAIL, Cause, Failure
from ec2e.protocol.missing_share import NO_SHARE, explain
from ec2e.protocol.work import Container, Files, Resources, Work


def work(command="/home/ann/job", container=None, **files):
    return Work("1.0", "ann", Resources(1), Files("/home/ann", **files), command, container=container)


def cannot_start(interpreter="", number=errno.ENOENT):
    blame = interpreter and f"invalid interpreter ({interpreter}) specified on first line of script "
    return Failure(Cause.CANNOT_START, f"Failed to execute 'job': {blame}(errno={number})", number)


def cannot_open(cause, word):
    return Failure(cause, f"Failed to open 'x' as standard {word}: No such file", errno.ENOENT)


def missing(path, doing="reading from"):
    return Failure(Cause.OUTPUT, f"{doing} file {path}: (errno 2) No such file", errno.ENOENT)


NO_IMAGE = Failure(Cause.CONTAINER, "could not open image: no such file or directory")


@pytest.mark.parametrize(
    ("failure", "job", "words"),
    [
        (cannot_start(), work(), "/home/ann/job is not there"),
        (cannot_start(number=errno.EACCES), work("/nfs/sw/fit"), "/nfs/sw/fit is not there"),
        (cannot_start("/home/ann/env/bin/python -u"), work(executable="job"), "bin/python is not there"),
        (
            cannot_open(Cause.CANNOT_OPEN_INPUT, "input"),
            work(untransferred={"stdin": "in"}),
            "transfer_input",
        ),
        (
            cannot_open(Cause.CANNOT_OPEN_OUTPUT, "error"),
            work(untransferred={"stdout": "/a/out", "stderr": "/b/err"}),
            "/b/err is not there",
        ),
        (missing("/scratch/r.dat"), work(outputs=("r.dat",), keep_unsent=True), "transfer_input_files"),
        (missing("/data/r.dat"), work(outputs=("/data/r.dat",)), "its own directory"),
        (NO_IMAGE, work(container=Container("/cvmfs/x.sif")), "transfer_container"),
    ],
)
def test_the_reason_names_the_missing_share_and_keeps_its_codes(failure, job, words):
    explained = explain(failure, job)
    assert explained.reason.startswith(failure.reason)
    assert NO_SHARE in explained.reason and words in explained.reason
    assert (explained.code, explained.subcode) == (failure.code, failure.subcode)
    assert explain(explained, job) == explained


@pytest.mark.parametrize(
    ("failure", "job"),
    [
        (cannot_start(), work("/usr/bin/fit")),
        (cannot_start(), work(executable="job")),
        (cannot_start(number=errno.ENOEXEC), work()),
        (cannot_start("/bin/sh?"), work(executable="job")),
        (cannot_start("/usr/bin/python2"), work()),
        (cannot_open(Cause.CANNOT_OPEN_OUTPUT, "output"), work(stdout="out")),
        (missing("/scratch/r.dat"), work(outputs=("r.dat",))),
        (missing("/home/ann/gone/r.dat", "writing to"), work(keep_unsent=True)),
        (NO_IMAGE, work(container=Container("docker://x"))),
        (Failure(Cause.LOST, "it vanished"), work()),
    ],
)
def test_a_failure_with_another_likely_cause_is_left_alone(failure, job):
    assert explain(failure, job) == failure


def test_a_long_detail_does_not_crowd_out_the_hint():
    failure = Failure(Cause.CANNOT_START, "x" * MAX_DETAIL, errno.ENOENT)
    assert explain(failure, work()).reason.endswith("use container_image")
