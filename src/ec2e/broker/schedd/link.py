"""The conversation with the schedd: one batch of requests at a time, so that its news comes in order.

Of a running job's figures, only the latest are kept. They are written when there is nothing else to ask of
the schedd, and take at most half of the time.
"""

import itertools
import logging
from collections.abc import Callable
from functools import partial

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.schedd.actions import SyncSchedd
from ec2e.broker.schedd.pool_domains import PoolDomains
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.fleet import Catalog
from ec2e.protocol.source import (
    Annotate,
    Answer,
    Attributes,
    Capacity,
    Describe,
    Edit,
    EventAttributes,
    Judge,
    Read,
    ReadForJob,
    Request,
    Synced,
    WriteForJob,
)
from ec2e.protocol.work import JobId, Work
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

MAX_BATCH = 500  # so that holding 10,000 jobs does not keep a finished one waiting
USAGE_BATCH = 25  # jobs; whatever is asked meanwhile waits for them
USAGE_SHARE = 0.5  # of the link's time. Beyond it, running jobs' figures are just written less often.
USAGE_PAUSE = 0.1  # seconds after a job's step, since its next is likely to follow at once
LONGEST_USAGE_PAUSE = 0.5  # so that usage is still written while jobs start and end all the time

Asked = tuple[Request, Callable[[Answer], None] | None]


class ScheddLink:
    def __init__(self, context: Context) -> None:
        self._c = context
        self.connected = False  # the context's jobs, with its unread ones, are all that there are
        self.problem = ""
        self.capacity = Capacity()
        self.extras: dict[JobId, EventAttributes] = {}  # as the edits that are being answered left them
        self.catalogs: dict[str, Catalog] = {}
        self.domains = PoolDomains(context, self.rules_changed)
        self._rules_changed = True
        self._reads: list[Asked] = []
        self._writes: list[Asked] = []
        self._sent: list[Asked] = []
        self._usage: dict[JobId, Attributes] = {}  # each job's latest, longest waiting first
        self._hurried: set[JobId] = set()
        self._write_at = self._usage_at = self._stepped_at = 0.0
        self._busy = False
        self._poll_at = 0.0
        self._pause = timings.SCHEDD_POLL

    @property
    def synced(self) -> bool:
        """Whether the context's jobs are all that there are."""
        return self.connected and not self._c.unread

    def ask(self, request: Request, then: Callable[[Answer], None] | None = None) -> None:
        """The request is repeated until the schedd answers. `then` sees the jobs as they are afterwards."""
        (self._reads if isinstance(request, Describe | Judge) else self._writes).append((request, then))

    def describe(self, job: JobId, then: Callable[[Work | Failure], None]) -> None:
        """Reads the job's Work from its ad."""
        gone = Failure(Cause.INTERNAL, "the schedd gave no ad for the job")

        def ask() -> None:
            history = self._c.records.history(job)
            request = Describe(job, resumes=bool(history.kept or history.checkpoints))
            self.ask(request, lambda found: then(found if isinstance(found, Work | Failure) else gone))

        if (source := self._c.jobs.get(job)) and source.follows_pool:
            self.domains.when_fresh(ask)
        else:
            ask()

    def note_usage(self, job: JobId, figures: Attributes) -> None:
        """Keeps a job's figures to write when nothing else is asked. Newer ones replace them."""
        self._usage[job] = figures

    def forget_usage(self, job: JobId) -> None:
        self._usage.pop(job, None)

    def hurry(self, job: JobId) -> None:
        """Asks for an unread job to be read in the next batch."""
        if job not in self._hurried:
            self._hurried.add(job)
            self._reads.append((Read(job), lambda _: self._hurried.discard(job)))

    @property
    def backlog(self) -> int:
        """Counts the unanswered requests. Usage that waits to be sent is left out: it delays nothing."""
        return len(self._reads) + len(self._writes) + len(self._sent)

    def rules_changed(self) -> None:
        self._rules_changed = True

    def flush(self) -> None:
        c = self._c
        if self._busy:
            return
        self._sent = self._sent or self._next_batch() or self._next_usage()
        if not (self._sent or self._rules_changed or c.now >= self._poll_at):
            return
        self._busy = True
        requests = tuple(request for request, _ in self._sent)
        routes = c.settings.routes if self._rules_changed else None
        self._rules_changed = False
        projects = c.settings.projects, c.settings.require_project
        sync = SyncSchedd(requests, routes, dict(self.catalogs), *projects, self.domains.known)
        c.do(sync, partial(self._answered, routes is not None))

    def _next_batch(self) -> list[Asked]:
        """Takes the next batch of requests.

        Each batch of edits costs the schedd a sync to disk, so under load they are held back to go together.
        """
        c = self._c
        batch, self._reads = self._reads[:MAX_BATCH], self._reads[MAX_BATCH:]
        if self._writes and (c.now >= self._write_at or len(self._writes) >= MAX_BATCH):
            is_chirp = all(isinstance(request, ReadForJob | WriteForJob) for request, _ in self._writes)
            pace = timings.CHIRP_PACE if is_chirp else timings.WRITE_PACE
            batch, self._writes = self._writes[:MAX_BATCH] + batch, self._writes[MAX_BATCH:]
            c.stamp = c.new_id()
            earliest = c.now - timings.WRITE_BURST
            self._write_at = min(max(self._write_at, earliest), c.now) + pace
            c.later(max(0.0, self._write_at - c.now), lambda: None)
        return batch

    def _next_usage(self) -> list[Asked]:
        c, began = self._c, self._c.now
        paused_until = min(self._stepped_at + USAGE_PAUSE, self._usage_at + LONGEST_USAGE_PAUSE)
        if not self._usage or self._writes or c.now < max(self._usage_at, paused_until):
            return []

        def written(_: Answer) -> None:
            self._usage_at = began + min(c.now - began, timings.RESEND) / USAGE_SHARE

        jobs = list(itertools.islice(self._usage, USAGE_BATCH))
        return [(Annotate(job, self._usage.pop(job)), written) for job in jobs]

    def _answered(self, had_rules: bool, done: Done[Synced]) -> None:
        c = self._c
        if done.failure:
            if not self.problem:
                log.warning("cannot reach the schedd: %s", done.failure.detail)
            self.problem = f"The schedd is not answering: {done.failure.detail}"
            self._rules_changed |= had_rules
            c.later(timings.TICK, self._rest_over)
            return
        self._busy, self.problem = False, ""
        synced = done.value
        # An edit is often followed by news, such as that its job has left the queue.
        lively = synced.is_behind or any(isinstance(request, Edit) for request, _ in self._sent)
        self._pause = timings.QUICK_POLL if lively else min(2 * self._pause, timings.SCHEDD_POLL)
        self._poll_at = c.now + self._pause
        c.later(self._pause, lambda: None)
        is_new = any(job.id not in c.jobs for job in synced.changed)
        if is_new or any(not isinstance(request, Annotate) for request, _ in self._sent):
            self._stepped_at = c.now
        self._take_news(synced)
        asked, self._sent = self._sent, []
        for (_, then), answer in zip(asked, synced.answers, strict=True):
            if then:
                then(answer)

    def _rest_over(self) -> None:
        self._busy = False

    def _take_news(self, synced: Synced) -> None:
        c = self._c
        self.capacity, self.extras = synced.capacity or self.capacity, synced.extras
        if synced.complete:
            self.connected, c.unread = True, set(synced.unread)
            c.touched.update(dict.fromkeys([*c.jobs, *c.records.claims, *c.records.histories]))
            c.jobs.clear()
        for job in synced.changed:
            c.jobs[job.id] = job
            c.unread.discard(job.id)
            c.touch(job.id)
        for gone in synced.gone:
            c.jobs.pop(gone, None)
            c.unread.discard(gone)
            c.touch(gone)
