"""The conversation with the schedd: one batch of requests at a time, so that its news comes in order."""

import logging
from collections.abc import Callable
from functools import partial

from ec2e.broker import timings
from ec2e.broker.actions import Sync
from ec2e.broker.context import Context
from ec2e.loop import Done
from ec2e.protocol.fleet import Catalog
from ec2e.protocol.source import Answer, Capacity, Describe, EventAttributes, Judge, Request, Synced
from ec2e.protocol.work import JobId

log = logging.getLogger(__name__)

MAX_BATCH = 500  # so that holding 10,000 jobs does not keep a finished one waiting

Asked = tuple[Request, Callable[[Answer], None] | None]


class ScheddLink:
    def __init__(self, context: Context) -> None:
        self._c = context
        self.synced = False  # the context's jobs are all that there are
        self.problem = ""
        self.capacity = Capacity()
        self.extras: dict[JobId, EventAttributes] = {}  # as the edits that are being answered left them
        self.catalogs: dict[str, Catalog] = {}
        self._rules_changed = True
        self._reads: list[Asked] = []
        self._writes: list[Asked] = []
        self._sent: list[Asked] = []
        self._write_at = 0.0
        self._busy = False
        self._polled = 0.0

    def ask(self, request: Request, then: Callable[[Answer], None] | None = None) -> None:
        """The request is repeated until the schedd answers. `then` sees the jobs as they are afterwards."""
        (self._reads if isinstance(request, Describe | Judge) else self._writes).append((request, then))

    @property
    def backlog(self) -> int:
        return len(self._reads) + len(self._writes) + len(self._sent)

    def rules_changed(self) -> None:
        self._rules_changed = True

    def flush(self) -> None:
        c = self._c
        if self._busy:
            return
        self._sent = self._sent or self._next_batch()
        if not (self._sent or self._rules_changed or c.now >= self._polled + timings.SCHEDD_POLL):
            return
        self._busy = True
        requests = tuple(request for request, _ in self._sent)
        routes = c.settings.routes if self._rules_changed else None
        self._rules_changed = False
        sync = Sync(requests, routes, dict(self.catalogs), c.settings.projects, c.settings.require_project)
        c.do(sync, partial(self._answered, routes is not None))

    def _next_batch(self) -> list[Asked]:
        """Takes the next batch of requests.

        Equal edits of many jobs cost little more than one, so under load they are held back to go together.
        """
        c = self._c
        batch, self._reads = self._reads[:MAX_BATCH], self._reads[MAX_BATCH:]
        if self._writes and (c.now >= self._write_at or len(self._writes) >= MAX_BATCH):
            batch, self._writes = self._writes[:MAX_BATCH] + batch, self._writes[MAX_BATCH:]
            c.stamp = c.new_id()
            # Batches follow the clock's whole seconds, since edits with different dates cannot share a call.
            earliest = c.clock.time_of(int(c.date)) - timings.WRITE_BURST
            self._write_at = min(max(self._write_at, earliest), c.now) + timings.WRITE_PACE
            c.later(max(0.0, self._write_at - c.now), lambda: None)
        return batch

    def _answered(self, had_rules: bool, done: Done[Synced]) -> None:
        c = self._c
        if done.failure:
            if not self.problem:
                log.warning("cannot reach the schedd: %s", done.failure.detail)
            self.problem = f"The schedd is not answering: {done.failure.detail}"
            self._rules_changed |= had_rules
            c.later(timings.TICK, self._rest_over)
            return
        self._busy, self._polled, self.problem = False, c.now, ""
        c.later(timings.SCHEDD_POLL, lambda: None)
        synced = done.value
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
            self.synced = True
            c.touched.update(dict.fromkeys([*c.jobs, *c.records.claims, *c.records.histories]))
            c.jobs.clear()
        for job in synced.changed:
            c.jobs[job.id] = job
            c.touch(job.id)
        for gone in synced.gone:
            c.jobs.pop(gone, None)
            c.touch(gone)
