"""Aborts an ended attempt's multipart uploads to S3 URLs. A dead instance's parts would be billed for ever.

Each part needs a signature, so the broker knows of an upload before it has any. It cannot know that one was
completed, so it aborts them all. That leaves a completed object as it is.
"""

import logging
from collections.abc import Iterable
from functools import partial

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.records import OpenUpload
from ec2e.broker.storage.actions import AbortUpload
from ec2e.protocol.ports import AskingJob, Progress
from ec2e.protocol.s3_urls import S3Call
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Files
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

MAX_PER_ATTEMPT = 1000  # The oldest is then forgotten. Uploads go one at a time, so it is long over.


class OpenUploads:
    def __init__(self, context: Context) -> None:
        self._c = context
        self._uploads = context.records.open_uploads
        self._aborting: set[str] = set()

    def note(self, attempt: str, asker: AskingJob, calls: Iterable[S3Call]) -> None:
        """Call it once they have been signed, and before the instance is told."""
        files = asker.files
        for call in calls:
            key = f"{attempt} {call.upload} {call.url}"
            if call.verb != "part" or not call.upload or key in self._uploads:
                continue
            needed = Files(
                files.iwd, account=files.account, group=files.group, s3=files.s3, output_destination=call.url
            )
            abort = replace(call, verb="abort", part=0)
            self._uploads.put(key, OpenUpload(attempt, replace(asker, files=needed), abort))
            its_keys = [each for each, upload in self._uploads.items() if upload.attempt == attempt]
            if len(its_keys) > MAX_PER_ATTEMPT:
                self._uploads.drop(its_keys[0])

    def tick(self) -> None:
        c = self._c
        for key, upload in self._uploads.items():
            is_due = c.now >= upload.not_before and not c.records.attempts.live(upload.attempt)
            if is_due and key not in self._aborting:
                self._aborting.add(key)
                action = AbortUpload(upload.abort, upload.asker, Progress(patience=c.settings.stall_timeout))
                c.do(action, partial(self._tried, key))

    def _tried(self, key: str, done: Done[None]) -> None:
        self._aborting.remove(key)
        if not (upload := self._uploads.get(key)):
            return
        if done.failure and upload.tries < len(timings.ABORT_RESTS):
            not_before = self._c.now + timings.ABORT_RESTS[upload.tries]
            self._uploads.put(key, replace(upload, tries=upload.tries + 1, not_before=not_before))
            return
        if done.failure:
            log.warning(
                "job %s: parts of its upload may be left in the bucket. %s",
                upload.asker.job,
                done.failure.detail,
            )
        self._uploads.drop(key)
