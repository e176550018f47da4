"""Users' files on the submit host: the SubmitFiles port."""

import hashlib
from collections.abc import Iterable

from ec2e.protocol import manifest
from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.manifest import MAX_MANIFEST_BYTES, MB, Input
from ec2e.protocol.names import Names
from ec2e.protocol.ports import Collected, Progress, Staged, Store
from ec2e.protocol.work import Files, Work
from ec2e.sandbox import rules
from ec2e.sandbox.helper import Helper
from ec2e.sandbox.locks import Locks
from ec2e.sandbox.owner_tasks import Append, Deliver, PackInput, Run, Survey, WriteChunk
from ec2e.sandbox.shared import SharedInputs


class SubmitSide:
    """Only moves bytes between S3 and the helper. What an instance wrote is parsed there, as the owner."""

    def __init__(self, helper: Helper, store: Store, names: Names) -> None:
        self._helper, self._store, self._names = helper, store, names
        self._shared = SharedInputs(helper, store, names)
        self._attempts = Locks()

    def stage(self, attempt: str, work: Work, progress: Progress) -> Staged:
        with (
            self._shared.staging(attempt),
            self._helper.start(work.owner, PackInput(work.files, rules.programs(work)), progress) as task,
        ):
            survey = task.receive(Survey)
            progress.total_bytes = survey.total_bytes
            shared = self._shared.share(attempt, work.owner, survey.large, progress)
            head = manifest.encode(Input(work, tuple(shared)))
            if len(head) > MAX_MANIFEST_BYTES:
                limit = MAX_MANIFEST_BYTES // MB
                raise fault(
                    Cause.UNSUPPORTED, f"its ad and its lists of files are over the limit of {limit} MB"
                )
            task.send([entry.file.name for entry in shared])
            self._store.put(self._names.input(attempt), task.reading(head))
            task.wait()
        progress.done_bytes = progress.total_bytes
        keys = {self._names.shared(work.owner, entry.digest) for entry in shared}
        return Staged(tuple(sorted(keys)), hashlib.sha256(repr(survey.programs).encode()).hexdigest()[:16])

    def collect(self, attempt: str, owner: str, files: Files, progress: Progress) -> Collected | None:
        with self._attempts.hold(attempt, progress):
            with self._helper.start(owner, Deliver(attempt, files), progress) as task:
                if not task.download(self._store, self._names.result(attempt)):
                    return None
                collected = task.answer(Collected)
            if rules.streamed(files):  # a late pull would write old pieces over the whole file
                self._store.delete(self._store.keys(self._names.streams(attempt)))
        return collected

    def pull_streams(self, attempt: str, owner: str, files: Files) -> None:
        with self._attempts.hold(attempt):
            for key in self._store.keys(self._names.streams(attempt)):
                with self._helper.start(owner, WriteChunk(files)) as task:
                    if task.download(self._store, key):
                        task.wait()
                self._store.delete([key])

    def delete_shared(self, keys: Iterable[str]) -> None:
        """It may race with `stage`. Delete the inputs of the attempts that used a key first, or it stays."""
        self._shared.delete(keys)

    def append(self, owner: str, path: str, records: list[bytes], unless_present: bool) -> None:
        try:
            with self._helper.start(owner, Append(path, records, unless_present)) as task:
                task.wait()
        except Fault as error:
            if error.failure.cause is Cause.USER_LOG:
                raise
            raise fault(Cause.USER_LOG, f"{path}: {error.failure.detail}", error.failure.errno) from None

    def run(self, owner: str, command: list[str], stdin: bytes) -> None:
        with self._helper.start(owner, Run(command, stdin)) as task:
            task.wait()
