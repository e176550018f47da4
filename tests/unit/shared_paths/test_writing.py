"""When and how a job's writes reach the submit host: beside other writers, and through crashes."""

import errno
import io
import itertools

import pytest

from ec2e.protocol import shared_paths as limits
from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.ports import Progress
from ec2e.shared_paths.change_set import ChangeReader
from ec2e.shared_paths.home.receipts import Receipts
from tests.unit.sandbox.rig import NAMES, failure_of, tree

EDIT = "printf EDIT | dd of=table conv=notrunc status=none"


class Killed(Exception):
    pass


def die_at(monkeypatch, number, *, recorded):
    """The broker dies at a mark: just before it is on record, or just after."""
    record, marks = Receipts.record, itertools.count()

    def dying(self, attempt, mark, **options):
        dies = next(marks) == number
        if recorded or not dies:
            record(self, attempt, mark, **options)
        if dies:
            raise Killed

    monkeypatch.setattr(Receipts, "record", dying)


def test_nothing_changes_until_the_changes_are_delivered(site):
    run = site.start()
    run.shell("echo result > result")
    assert not tree(site.share)
    run.finish()
    assert tree(site.share) == {"result": "result\n"}
    assert run.usage.shared_written_bytes == 7


def test_files_are_applied_in_the_order_of_their_last_change_and_temporary_ones_never(site):
    site.at_home("touch .running")
    run = site.start()
    run.shell(": > .exitcode; seq 9 > tmp; mv tmp data; seq 9 > junk; rm junk .running; echo 0 > .exitcode")
    run.upload()
    (stored,) = site.store.objects.values()
    order = [change.path.rpartition(b"/")[2] for change, _ in ChangeReader(io.BytesIO(stored))]
    assert order == [b"data", b".running", b".exitcode"]


def test_changes_that_belong_to_a_result_count_only_with_it(site):
    run = site.start()
    run.shell("echo run >> log")
    run.paths.upload_changes(Progress(), with_result=True)
    run.deliver()
    assert not tree(site.share)
    site.store.objects[NAMES.result(run.attempt)] = b""
    run.upload()  # as when a hold overtakes the result
    run.deliver()
    assert tree(site.share) == {"log": "run\n"}


@pytest.mark.parametrize("before", ["", "old\n"])
def test_appends_from_several_jobs_all_survive(site, before):
    site.at_home("echo old > log" if before else "true")
    runs = [site.start() for _ in range(3)]
    for number, run in enumerate(runs):
        assert run.shell(f"echo {number} >> log; cat log") == f"{before}{number}\n"
    for run in runs:
        run.finish()
    assert tree(site.share) == {"log": f"{before}0\n1\n2\n"}


def test_a_file_that_is_replaced_whole_goes_to_the_last_writer(site):
    site.at_home("echo old > data; ln data twin")
    first, last = site.start(), site.start()
    first.shell("echo first > data")
    last.shell("echo last > data")
    first.finish()
    last.finish()
    assert tree(site.share) == {"data": "last\n", "twin": "last\n"}


def test_an_edit_of_a_file_that_changed_keeps_both_and_is_told_until_the_job_is_released(site):
    site.at_home("echo original > table")
    run = site.start()
    run.shell(f"{EDIT}; echo later > other")
    site.at_home("echo changed. > table")
    failure = failure_of(run.finish)
    assert failure.code == 12
    assert f"{site.share}/table changed while the job edited it" in failure.reason
    kept = f"table.ec2e-{run.attempt[:8]}"
    assert failure.reason.endswith(kept)
    site.restart()
    assert failure_of(run.deliver) == failure
    run.deliver(again=True)
    assert tree(site.share) == {"table": "changed.\n", kept: "EDITinal\n", "other": "later\n"}


def test_a_write_that_cannot_be_applied_is_kept_with_all_that_follows_it(site):
    site.at_home("mkdir out")
    run = site.start()
    run.shell("echo run >> log; echo data > out/data; echo 0 > .exitcode")
    site.at_home("chmod 555 out")
    failure = failure_of(run.finish)
    assert (failure.code, failure.subcode) == (12, errno.EACCES)
    assert f"{site.share}/out/data" in failure.reason
    assert tree(site.share) == {"log": "run\n", "out": "/"}
    site.at_home("chmod 755 out")
    run.deliver(again=True)
    assert tree(site.share) == {"log": "run\n", "out": "/", "out/data": "data\n", ".exitcode": "0\n"}


@pytest.mark.parametrize("recorded", [False, True])
def test_a_broker_that_dies_at_every_mark_in_turn_applies_each_change_once(site, monkeypatch, recorded):
    site.at_home("echo old > log; echo a > a; echo b > b; echo original > table; mkdir gone; ln table twin")
    run = site.start()
    script = (
        f"echo run >> log; mv a c; mv b a; mv c b; {EDIT}; rmdir gone; mkdir new; echo x >> new/x; ln a l"
    )
    run.shell(script)
    run.upload()
    for deaths in itertools.count():
        with monkeypatch.context() as patch:
            die_at(patch, deaths % 3, recorded=recorded)
            try:
                run.deliver()
                break
            except Killed:
                continue
    assert deaths > 9
    changed = {"log": "old\nrun\n", "a": "b\n", "b": "a\n", "l": "b\n", "new": "/", "new/x": "x\n"}
    assert tree(site.share) == changed | dict.fromkeys(["table", "twin"], "EDITinal\n")


@pytest.mark.parametrize(("mark", "recorded"), [(0, True), (1, False)], ids=["before", "after"])
def test_an_append_in_doubt_is_told_from_another_jobs_identical_one(site, monkeypatch, mark, recorded):
    killed, other = site.start(), site.start()
    for run in (killed, other):
        run.shell("echo run >> log")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        die_at(patch, mark, recorded=recorded)
        killed.finish()
    site.restart()
    other.finish()
    killed.deliver()
    assert tree(site.share) == {"log": "run\nrun\n"}


def test_an_append_that_was_cut_short_is_completed(site, monkeypatch):
    run = site.start()
    run.shell("echo whole line >> log")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        die_at(patch, 0, recorded=True)
        run.finish()
    site.at_home("printf whole >> log")
    run.deliver()
    assert tree(site.share) == {"log": "whole line\n"}


def test_a_checkpoints_changes_are_sent_again_before_the_job_goes_on(site):
    run = site.start()
    run.shell("echo one >> log")
    site.store.fault = fault(Cause.OUTAGE, "S3")
    assert failure_of(run.upload).cause is Cause.OUTAGE
    site.store.fault = None
    run.checkpoint()
    assert run.shell("echo two >> log; cat log") == "one\ntwo\n"
    run.finish()
    assert tree(site.share) == {"log": "one\ntwo\n"}


@pytest.mark.parametrize(("limit", "words"), [("MAX_WRITTEN_BYTES", "bytes"), ("MAX_CHANGES", "changes")])
def test_writing_past_a_limit_ends_the_attempt_by_name(site, monkeypatch, limit, words):
    monkeypatch.setattr(limits, limit, 5)
    run = site.start()
    run.shell("for n in $(seq 9); do echo $n > $n || exit 1; done", status=1)
    assert (run.paths.failure.code, run.paths.failure.subcode) == (37, 6)
    assert f"more than 5 {words}" in run.paths.failure.reason
