"""The expected trees and codes are those of a local HTCondor pool."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.messages import Exit, Usage
from tests.unit.sandbox.rig import NAMES, failure_of, mode, tree
from tests.waiting import wait_for

TREE = "mkdir -p d/e; printf x >d/x; printf y >d/e/y; printf a >a"
ALL_OF_D = {"d": "/", "d/e": "/", "d/x": "x", "d/e/y": "y"}


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ({}, {"a": "a"}),
        ({"outputs": ()}, {}),
        ({"outputs": ("d",)}, ALL_OF_D),
        ({"outputs": (".",)}, ALL_OF_D | {"a": "a"}),
        ({"outputs": ("d/",)}, {"e": "/", "x": "x", "e/y": "y"}),
        ({"outputs": ("d/e/y",)}, {"y": "y"}),
        ({"outputs": ("d/e/y",), "preserve_relative_paths": True}, {"d": "/", "d/e": "/", "d/e/y": "y"}),
        ({"outputs": ("d/e/y", "d/x"), "remaps": "d/e/y=p; x=q"}, {"y": "y", "q": "x"}),
        ({"outputs": ("d",), "remaps": "d=r; d/x=xx"}, {"r": "/", "r/e": "/", "r/e/y": "y", "xx": "x"}),
        ({"remaps": "a = new/deep/b"}, {"new": "/", "new/deep": "/", "new/deep/b": "a"}),
        ({"remaps": "a=b;b=c"}, {"c": "a"}),
        ({"remaps": r"a = x\;y=z"}, {"x;y=z": "a"}),
        ({"remaps": "a=/dev/null"}, {}),
    ],
)
def test_outputs_land_where_htcondor_puts_them(rig, commands, expected):
    assert rig.job(**commands).start().run(TREE).finish().failure is None
    assert tree(rig.iwd) == expected


def test_only_new_and_changed_files_return(rig):
    rig.setup("mkdir in; cd in; for name in same changed job x509; do echo old >$name; done")
    job = rig.job(inputs=("in/same", "in/changed"), executable="in/job", proxy="in/x509").start()
    job.run("for name in changed new job x509 .job.ad .starter.log; do echo more >>$name; done")
    job.run("ln -s new link; ln -s gone dangling; ln -s . loop").finish()
    returned = {name: text for name, text in tree(rig.iwd).items() if not name.startswith("in")}
    assert returned == {"changed": "old\nmore\n", "new": "more\n", "link": "more\n"}


def test_stdout_and_stderr_may_share_a_file_or_a_base_name(rig):
    script = "echo one; echo two >&2; echo three"
    rig.job(stdout="both", stderr="both").start().run(script).finish()
    rig.job(stdout="o/j", stderr=f"{rig.iwd}/j").start().run(script).finish()
    assert tree(rig.iwd) == {"both": "one\ntwo\nthree\n", "o": "/", "o/j": "one\nthree\n", "j": "two\n"}


def test_a_missing_output_holds_the_job_and_the_rest_arrive(rig):
    collected = rig.job(outputs=("r.dat", "a"), stdout="out").start().run("printf why; printf a >a").finish()
    assert (collected.failure.code, collected.failure.subcode, collected.retry_delivery) == (12, 2, False)
    assert "r.dat" in collected.failure.reason
    assert tree(rig.iwd) == {"a": "a", "out": "why"}


@pytest.mark.parametrize(
    ("exit", "expected"),
    [
        (Exit(False, 9, Usage()), {"out": "o", "a": "a"}),
        (Exit(False, 0, Usage()), {"out": "o"}),
        (Exit(True, 9, Usage()), {"out": "o"}),
    ],
)
def test_on_success_returns_only_the_streams_after_any_other_end(rig, exit, expected):
    job = rig.job(success_exit_code=9, outputs=("a",), stdout="out").start()
    collected = job.run("printf o; printf a >a").finish(exit)
    assert (collected.exit.value, collected.exit.by_signal) == (exit.value, exit.by_signal)
    assert collected.exit.usage.output_bytes == len(expected)
    assert tree(rig.iwd) == expected


def test_existing_links_are_written_through(rig):
    rig.setup(
        "echo old >t; ln -s t soft; echo older >h; ln h hard; ln -s /dev/null null; touch m; chmod 600 m"
    )
    job = rig.job().start().run("for name in soft hard null m; do printf new >$name; done; chmod 4755 m")
    assert job.finish().failure is None
    assert tree(rig.iwd) == {"t": "new", "soft": "->", "h": "new", "hard": "new", "null": "->", "m": "new"}
    assert mode(rig.iwd / "m") == 0o755


def test_a_writable_file_in_a_locked_directory_is_written(rig):
    rig.setup("mkdir locked; echo older >locked/a; chmod 555 locked")
    assert rig.job(remaps="a=locked/a").start().run("printf new >a").finish().failure is None
    assert tree(rig.iwd) == {"locked": "/", "locked/a": "new"}


@pytest.mark.parametrize(
    ("setup", "remaps", "subcode"),
    [
        ("mkdir locked; chmod 555 locked", "a=locked/a", errno.EACCES),
        ("touch a; chmod 444 a", "", errno.EACCES),
        ("mkdir a", "", errno.EISDIR),
        ("mkdir r", "a=r/", errno.EISDIR),
        ("ln -s gone a", "", errno.ENOENT),
        ("", "a=/dev/full", errno.ENOSPC),
        ("", "a={iwd}/gone/a", errno.ENOENT),
        ("", "a=a", errno.EPERM),
    ],
)
def test_output_that_cannot_be_written_is_held_with_its_errno_and_kept(rig, setup, remaps, subcode):
    rig.setup(setup)
    collected = rig.job(remaps=remaps.format(iwd=rig.iwd)).start().run("echo a >a; printf z >z").finish()
    assert (collected.failure.code, collected.failure.subcode, collected.retry_delivery) == (
        12,
        subcode,
        True,
    )
    assert tree(rig.iwd)["z"] == "z"
    assert not list(rig.iwd.rglob(".ec2e-*"))


def test_a_kept_result_arrives_once_the_fault_is_mended(rig):
    job = rig.job().start().run("printf a >a")
    rig.iwd.rename(rig.top / "away")
    assert job.finish().retry_delivery
    (rig.top / "away").rename(rig.iwd)
    assert job.collect().failure is None
    assert tree(rig.iwd) == {"a": "a"}


def test_output_over_the_jobs_limit_is_held_and_what_fits_arrives(rig):
    collected = rig.job(max_output_mb=1, stdout="out").start().run("printf o; truncate -s 2M big").finish()
    assert collected.failure.code == 33
    assert tree(rig.iwd) == {"out": "o"}


def test_many_files_arrive(rig):
    rig.job().start().run("for n in $(seq 100); do printf $n >$n; done").finish()
    assert tree(rig.iwd) == {str(n): str(n) for n in range(1, 101)}


def test_jobs_that_deliver_one_new_directory_at_once_fill_it_together(rig):
    rig.setup("mkfifo z")
    slow = rig.job(outputs=("d", "z")).start().run("mkdir -p d/e; printf 1 >d/e/one; printf 1 >d/both; >z")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(slow.upload().collect)
        wait_for(lambda: list(rig.iwd.glob(".ec2e-*/e/one")))
        assert not (rig.iwd / "d").exists()
        rig.job(outputs=("d",)).start().run("mkdir -p d/e; printf 2 >d/e/two; printf 2 >d/both").finish()
        (rig.iwd / "z").read_bytes()
        assert waiting.result().failure is None
    (rig.iwd / "z").unlink()
    assert tree(rig.iwd) == {"d": "/", "d/e": "/", "d/e/one": "1", "d/e/two": "2", "d/both": "1"}


def test_a_remap_can_lead_into_a_directory_that_the_same_result_brings(rig):
    job = rig.job(outputs=("d", "a"), remaps=f"a={rig.iwd}/d/a").start().run(TREE)
    assert job.finish().failure is None
    assert tree(rig.iwd) == ALL_OF_D | {"d/a": "a"}


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ({}, {"o/p/a"}),
        ({"outputs": ()}, set()),
        ({"outputs": ("d",)}, {"o/p/d/x", "o/p/d/e/y"}),
        ({"outputs": ("d/e/y",), "preserve_relative_paths": True}, {"o/p/d/e/y"}),
        ({"remaps": "a=new/b"}, {"o/p/new/b"}),
        ({"remaps": "a={iwd}/b"}, {"b"}),
        ({"stdout": "out", "stderr": "logs/err"}, {"o/p/a", "o/p/out", "o/p/logs/err"}),
        ({"stdout": "{iwd}/out", "stderr": "err", "stream_stderr": True}, {"o/p/a", "out", "err"}),
    ],
)
@pytest.mark.parametrize("directory", ["o/p", "{iwd}/o/p/"])
def test_an_output_directory_is_made_and_takes_the_place_of_the_jobs_own(rig, directory, commands, expected):
    commands = commands | {"output_directory": directory}
    commands = {k: v.format(iwd=rig.iwd) if isinstance(v, str) else v for k, v in commands.items()}
    assert rig.job(**commands).start().run(TREE).finish().failure is None
    assert {name for name, text in tree(rig.iwd).items() if text != "/"} == expected
    assert mode(rig.iwd / "o") == mode(rig.iwd / "o/p") == 0o700


def test_an_output_directory_that_cannot_be_made_holds_the_job_and_keeps_the_result(rig):
    rig.setup("mkdir -m 555 locked")
    collected = rig.job(output_directory="locked/o").start().run(TREE).finish()
    assert (collected.failure.code, collected.failure.subcode) == (12, errno.EACCES)
    assert collected.retry_delivery and "locked/o" in collected.failure.reason


def test_a_newer_htcondor_makes_the_directories_of_an_absolute_remap(rig):
    job = rig.job(remaps=f"a={rig.iwd}/x/y/a", make_remap_directories=True).start().run(TREE)
    assert job.finish().failure is None
    assert tree(rig.iwd) == {"x": "/", "x/y": "/", "x/y/a": "a"}


def test_a_spooled_job_learns_the_names_that_condor_transfer_data_needs(rig):
    job = rig.job(spooled=True, stdout="_condor_stdout", outputs=("d/x", "d/e")).start()
    assert job.run(TREE).finish().spooled == ("x", "e")
    assert tree(rig.iwd) == {"_condor_stdout": "", "x": "x", "e": "/", "e/y": "y"}


def test_a_spooled_jobs_output_directory_can_be_fetched_whole(rig):
    job = rig.job(spooled=True, stdout="out", output_directory="o/p").start()
    assert job.run(TREE).finish().spooled == ("o",)
    assert tree(rig.iwd) == {"out": "", "o": "/", "o/p": "/", "o/p/a": "a"}


def test_an_outage_passes_through_and_both_sides_can_try_again(rig):
    job = rig.job().start().run("printf a >a")
    assert job.collect() is None
    rig.store.fault = fault(Cause.OUTAGE, "S3")
    assert {failure_of(call).cause for call in (job.stage, job.upload, job.collect)} == {Cause.OUTAGE}
    assert NAMES.result(job.attempt) not in rig.store.objects
    rig.store.fault = None
    job.finish()
    assert tree(rig.iwd) == {"a": "a"}
