"""An append that is longer than one question is still one write on the submit host, as on a local slot."""

import errno
import os
import socket

import pytest

from ec2e.protocol.chirp import MAX_WRITE_BYTES, ChirpAnswer, FileCall
from ec2e.sandbox.submit_side.chirp_files import ChirpFile, LookForChirp
from ec2e.services import chirp_server
from tests.unit.services.test_chirp_server import job  # noqa: F401

DATA = os.urandom(2 * MAX_WRITE_BYTES + 1)


def append(server, path=b"log"):
    """As htchirp does. Gives the answer to the write."""
    host, port, cookie = server.config.split()
    with socket.create_connection((host, int(port)), 60) as client, client.makefile("rb") as answers:
        client.sendall(b"cookie %b\nopen %b wac 420\nwrite 3 %d\n%b" % (cookie, path, len(DATA), DATA))
        return int([answers.readline() for _ in range(4)][-1])


def test_nothing_comes_between_its_pieces(job):  # noqa: F811
    def append_another():
        with (job.home / "log").open("ab") as log:
            log.write(b"other\n")

    job.on_data = append_another
    job.takes_data.set()
    assert append(job.server) == len(DATA)
    assert (job.home / "log").read_bytes() == b"other\n" * 3 + DATA
    assert os.listdir(job.home) == ["log"]


@pytest.mark.parametrize("refusals", [1, 2, 3])
def test_it_is_gathered_elsewhere_if_it_must_be_and_else_refused(job, monkeypatch, refusals):  # noqa: F811
    (job.home / "logs").mkdir()
    (spare := job.home / "spare").mkdir()
    monkeypatch.setattr(chirp_server, "_OTHER_GATHERING_PLACES", (b"", bytes(spare)))
    run, errors = ChirpFile.run, [ChirpAnswer(errno.EACCES)] * refusals
    monkeypatch.setattr(
        ChirpFile,
        "run",
        lambda task, pipes: errors.pop() if task.call.creates and errors else run(task, pipes),
    )
    job.takes_data.set()
    answer, content = (-2, b"") if refusals == 3 else (len(DATA), DATA)
    assert append(job.server, b"logs/log") == answer
    assert sum(call.appends for call in job.asked) == bool(content)
    assert {path.name: path.read_bytes() for path in job.home.rglob("*") if path.is_file()} == {
        "log": content
    }


def test_one_that_fails_leaves_nothing(job):  # noqa: F811
    job.on_data = iter([None, ChirpAnswer(errno.ENOSPC)]).__next__
    job.takes_data.set()
    assert append(job.server) == -6
    assert [(path.name, path.read_bytes()) for path in job.home.iterdir()] == [("log", b"")]


@pytest.mark.parametrize("made", [0, 1000, len(DATA)])
def test_it_is_made_once_after_a_crash(job, made):  # noqa: F811
    (job.home / "gathered").write_bytes(DATA)
    (log := job.home / "log").write_bytes(b"old")
    call = FileCall("write", b"log", b"gathered", flags="wa", size=len(DATA))
    doubt = LookForChirp(job.files, call, None).run(None)
    log.write_bytes(b"old" + DATA[:made])
    look = LookForChirp(job.files, call, doubt).run(None)
    assert not ChirpFile(job.files, call, look.made).run(None).errno
    assert log.read_bytes() == b"old" + DATA
