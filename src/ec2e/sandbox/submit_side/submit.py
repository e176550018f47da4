"""Users' files on the submit host: the SubmitFiles port."""

import contextlib
import errno
import hashlib
import io
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from ec2e.as_user import helper
from ec2e.as_user.helper import Helper
from ec2e.as_user.pipes import Pipes, WorkerEnded
from ec2e.protocol import manifest
from ec2e.protocol.events import Guard
from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.manifest import MAX_MANIFEST_BYTES, MB, Input
from ec2e.protocol.messages import Exit
from ec2e.protocol.names import Names
from ec2e.protocol.ports import MAX_PULL_BYTES, Collected, Progress, Staged, Store, Unpaid, UnpaidInput
from ec2e.protocol.work import Files, MovedLog, Work
from ec2e.sandbox.format import rules
from ec2e.sandbox.submit_side.large_inputs import LargeInputs
from ec2e.sandbox.submit_side.owner_tasks import (
    Append,
    FindGone,
    InputSurvey,
    OwnerTask,
    PackInput,
    RunProgram,
    WriteChunk,
)
from ec2e.sandbox.submit_side.result_copies import ResultCopies
from ec2e.sandbox.submit_side.result_source import ResultSource
from ec2e.sandbox.submit_side.result_tasks import ClearAway, Deliver, TryObstacle
from ec2e.store import kept_outputs
from ec2e.store.pack_sealing import SiteSecret
from ec2e.system.locks import Locks
from ec2e.system.recent import Recent

TRIES = 3  # of a task whose worker is killed
_OBSTACLES_REMEMBERED = 4096
_MAX_COPY_BYTES = 24 * 1024  # of a manifest. SQS bills a message by the 64 KB.

T = TypeVar("T")


class SubmitSide:
    """Only moves bytes between S3 and the helper. What an instance wrote is parsed there, as the owner."""

    def __init__(
        self,
        helper: Helper,
        store: Store,
        names: Names,
        secret: SiteSecret,
        copies: ResultCopies,
        moved_logs: Callable[[str, str], MovedLog | None] = lambda user, log: None,
    ) -> None:
        """`moved_logs` gives the places to which a user's jobs may have moved an event log."""
        self._helper, self._store, self._names, self._moved_logs = helper, store, names, moved_logs
        self._large = LargeInputs(helper, store, names, secret)
        self._copies = copies
        self._attempts = Locks()
        self._obstructed: Recent[str, tuple[Files, Collected]] = Recent(_OBSTACLES_REMEMBERED)  # by attempt

    def stage(self, attempt: str, work: Work, progress: Progress) -> Staged:
        with self._large.staging(attempt):
            return _despite_kills(partial(self._stage, attempt, work, progress), progress)

    def _stage(self, attempt: str, work: Work, progress: Progress) -> Staged:
        files = work.files
        with self._start(
            work.owner, files, PackInput(files, rules.programs(work)), progress, attempt
        ) as task:
            survey = task.receive(InputSurvey)
            progress.total_bytes = survey.total_bytes
            if progress.paid_bytes is not None and survey.total_bytes > progress.paid_bytes:
                shared = {f"{work.owner} {each.version}": each.version.size for each in survey.large}
                rest = survey.total_bytes - sum(each.version.size for each in survey.large)
                raise UnpaidInput(shared | {attempt: rest})
            large = self._large.put(attempt, work.owner, survey.large, progress, files.account, files.group)
            head = manifest.encode(Input(work, tuple(large)))
            if len(head) > MAX_MANIFEST_BYTES:
                limit = MAX_MANIFEST_BYTES // MB
                raise fault(
                    Cause.UNSUPPORTED, f"its ad and its lists of files are over the limit of {limit} MB"
                )
            task.send([entry.file.name for entry in large])
            source, copy = task.reading(head), b""
            if rules.sends_nothing(files) and len(head) <= _MAX_COPY_BYTES:
                copy = source.read(2 * _MAX_COPY_BYTES)
                source = io.BytesIO(copy)
            self._store.put(self._names.input(attempt), source)
            task.wait()
        progress.done_bytes = progress.total_bytes
        keys = {key for entry in large for key in self._large.keys_of(work.owner, entry)}
        program = hashlib.sha256(repr(survey.programs).encode()).hexdigest()[:16]
        return Staged(tuple(sorted(keys)), program, survey.files, survey.total_bytes, copy)

    def collect(self, attempt: str, owner: str, files: Files, progress: Progress) -> Collected | None:
        with self._attempts.hold(attempt, progress):
            if earlier := self._still_obstructed(attempt, owner, files, progress):
                return earlier
            while True:
                if progress.kills >= TRIES:  # The count outlasts Unpaid, which may follow each kill.
                    return self._give_up_delivery(attempt, owner, files, progress)
                try:
                    collected = self._send_result(Deliver(attempt, files), Collected, owner, progress)
                    break
                except WorkerEnded:
                    progress.kills += 1
            if collected and collected.obstacle:
                self._obstructed.setdefault(attempt, (files, collected))
            if collected and rules.streamed(files):  # a late pull would write old pieces over the whole file
                self._store.delete(self._store.keys(self._names.streams(attempt)))
            if (
                collected
                and files.keeps_outputs
                and collected.exit.usage.output_bytes >= manifest.LARGE_BYTES
            ):
                kept_outputs.adopt(self._store, self._names, attempt, owner)
        return collected

    def _still_obstructed(
        self, attempt: str, owner: str, files: Files, progress: Progress
    ) -> Collected | None:
        """Gives the last outcome if another delivery would repeat it. A large result has no whole copy."""
        earlier_files, earlier = self._obstructed.get(attempt) or (None, None)
        if earlier and earlier.obstacle and earlier_files == files:
            with (
                contextlib.suppress(WorkerEnded),
                self._start(owner, files, TryObstacle(earlier.obstacle), progress, attempt) as task,
            ):
                if task.answer(bool):
                    return earlier
        self._obstructed.discard(attempt)
        return None

    def _send_result(
        self, order: Deliver | ClearAway, answer: type[T], owner: str, progress: Progress
    ) -> T | None:
        attempt, progress.done_bytes = order.attempt, 0
        source = ResultSource(self._store, self._names.result(attempt), self._copies, attempt, progress)
        if not source.may_exist():
            return None
        has_copy = self._copies.size(attempt) > 0
        try:
            with self._start(owner, order.files, order, progress, attempt) as task:
                return task.answer(answer) if task.relay(source.send) else None
        except Fault as error:
            if error.failure.cause is not Cause.BAD_RESULT:
                raise
            self._copies.drop([attempt])
            if not has_copy or self._copies.size(attempt):
                raise
        return self._send_result(order, answer, owner, progress)  # A power cut may have damaged the copy.

    def fetched_results(self) -> dict[str, int]:
        return self._copies.reached()

    def drop_copies(self, attempts: Iterable[str]) -> None:
        self._copies.drop(attempts)
        self._copies.give_way()

    def _give_up_delivery(
        self, attempt: str, owner: str, files: Files, progress: Progress
    ) -> Collected | None:
        """Clears away the partial files, and reports a delivery to retry. The job does not run again."""
        detail = f"the file helper was killed {TRIES} times while it wrote to {files.iwd}"
        try:
            exit = self._send_result(ClearAway(attempt, files), Exit, owner, progress)
        except WorkerEnded:
            raise fault(Cause.STALLED, detail, errno.EINTR) from None
        failure = fault(Cause.OUTPUT, detail, errno.EINTR).failure
        return Collected(exit, failure, retry_delivery=True) if exit else None

    def pull_streams(self, attempt: str, owner: str, files: Files, progress: Progress) -> None:
        def pull(key: str) -> None:
            with self._start(owner, files, WriteChunk(files), progress, attempt) as task:
                if task.download(self._store, key):
                    task.wait()

        with self._attempts.hold(attempt, progress):
            sizes = {k: v.size for k, v in self._store.objects_below(self._names.streams(attempt)).items()}
            for key, size in list(sizes.items()):
                if not progress.pay_for(size):
                    raise Unpaid(max(size, min(sum(sizes.values()), MAX_PULL_BYTES)))
                _despite_kills(partial(pull, key))
                self._store.delete([key])
                del sizes[key]

    def delete_large_inputs(self, keys: Iterable[str]) -> None:
        """It may race with `stage`. Delete the inputs of the attempts that used a key first, or it stays."""
        self._large.delete(keys)

    def append(
        self,
        owner: str,
        path: str,
        records: list[bytes],
        unless_present: bool,
        group: str | None,
        patience: float | None,
        guards: dict[bytes, Guard],
    ) -> None:
        def write() -> None:
            nonlocal unless_present
            order = Append(path, records, unless_present, guards, self._moved_logs(owner, path))
            unless_present = True  # a worker that is killed may have written some of them
            progress = Progress(patience=patience or helper.PATIENCE_SECONDS)
            with self._helper.start(owner, order, progress, group, subject=path) as task:
                task.wait()

        try:
            _despite_kills(write)
        except Fault as error:
            failure = error.failure
            if failure.cause is Cause.USER_LOG:
                raise
            number = errno.ETIMEDOUT if failure.cause is Cause.STALLED else failure.errno
            raise fault(Cause.USER_LOG, f"{path}: {failure.detail}", number) from None

    def run(
        self, owner: str, command: list[str], stdin: bytes, group: str | None, patience: float | None
    ) -> None:
        progress = Progress(patience=patience) if patience else None
        with self._helper.start(owner, RunProgram(command, stdin), progress, group) as task:
            task.wait()

    def _start(
        self, owner: str, files: Files, task: OwnerTask, progress: Progress, attempt: str
    ) -> AbstractContextManager[Pipes]:
        return self._helper.start(files.account or owner, task, progress, files.group, attempt)


def find_gone(workers: Helper, account: str, paths: tuple[str, ...]) -> list[str]:
    with workers.start(account, FindGone(paths), Progress(patience=helper.PATIENCE_SECONDS)) as task:
        return task.answer(list[str])


def _despite_kills(action: Callable[[], T], progress: Progress | None = None) -> T:
    """Repeats a task whose worker was killed, as by its user's `kill -9 -1` or for lack of memory."""
    for _ in range(TRIES - 1):
        with contextlib.suppress(WorkerEnded):
            return action()
        if progress:
            progress.done_bytes = 0
    return action()
