"""The conversation with the schedd: one batch of requests at a time, so that its news comes in order."""

import logging
from collections.abc import Callable

from ec2e.broker import timings
from ec2e.broker.actions import Sync
from ec2e.broker.context import Context
from ec2e.loop import Done
from ec2e.protocol.fleet import Catalog
from ec2e.protocol.source import Answer, Request, Synced

log = logging.getLogger(__name__)

MAX_BATCH = 500  # so that holding 10,000 jobs does not keep a finished one waiting


class ScheddLink:
    def __init__(self, context: Context) -> None:
        self._c = context
        self.synced = False  # the context's jobs are all that there are
        self.problem = ""
        self.catalogs: dict[str, Catalog] = {}
        self._rules_changed = True
        self._pending: list[tuple[Request, Callable[[Answer], None] | None]] = []
        self._busy = False
        self._polled = 0.0

    def ask(self, request: Request, then: Callable[[Answer], None] | None = None) -> None:
        """The request is repeated until the schedd answers. `then` sees the jobs as they are afterwards."""
        self._pending.append((request, then))

    def rules_changed(self) -> None:
        self._rules_changed = True

    def flush(self) -> None:
        c = self._c
        if self._busy or not (
            self._pending or self._rules_changed or c.now >= self._polled + timings.SCHEDD_POLL
        ):
            return
        self._busy = True
        requests = tuple(request for request, _ in self._pending[:MAX_BATCH])
        routes = c.settings.routes if self._rules_changed else None
        self._rules_changed = False
        c.do(Sync(requests, routes, dict(self.catalogs)), self._answered)

    def _answered(self, done: Done) -> None:
        c = self._c
        if done.failure:
            if not self.problem:
                log.warning("cannot reach the schedd: %s", done.failure.detail)
            self.problem = f"The schedd is not answering: {done.failure.detail}"
            self._rules_changed |= done.action.routes is not None
            c.later(timings.TICK, self._rest_over)
            return
        self._busy, self._polled, self.problem = False, c.now, ""
        c.later(timings.SCHEDD_POLL, lambda: None)
        synced: Synced = done.result
        self._take_news(synced)
        count = len(done.action.requests)
        asked, self._pending = self._pending[:count], self._pending[count:]
        for (_, then), answer in zip(asked, synced.answers, strict=True):
            if then:
                then(answer)

    def _rest_over(self) -> None:
        self._busy = False

    def _take_news(self, synced: Synced) -> None:
        c = self._c
        if synced.complete:
            self.synced = True
            c.touched.update(dict.fromkeys([*c.jobs, *c.records.claims, *c.records.pasts]))
            c.jobs.clear()
        for job in synced.changed:
            c.jobs[job.id] = job
            c.touch(job.id)
        for gone in synced.gone:
            c.jobs.pop(gone, None)
            c.touch(gone)
