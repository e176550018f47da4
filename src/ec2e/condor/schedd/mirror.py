"""The jobs that concern EC2E, kept up to date, and what has not yet been reported of them."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import TypeVar

from ec2e.condor.expressions import Ad
from ec2e.condor.job_ad.reader import MANAGER, Reader, is_claimed, stamp_of, status_of
from ec2e.condor.schedd.connection import Connection, among, batches, ordered
from ec2e.condor.schedd.isolation import Isolation
from ec2e.condor.schedd.queue_log import QueueLog
from ec2e.protocol.failures import Failure
from ec2e.protocol.source import SourceJob, Status, hold_for
from ec2e.protocol.structs import replace
from ec2e.protocol.work import JobId

T = TypeVar("T")

POLICY_INTERVAL = 1
# The queue log of a dead schedd looks like that of an idle one.
PROBE_INTERVAL = 5
# Admission may depend on the time, and a review repairs whatever the queue log did not tell.
REVIEW_INTERVAL = 900
REVIEW_JOBS = 100
# A query's ads are all in memory at once.
BATCH_JOBS = 400
BATCH_BYTES = 4 << 20

_OURS = f'(EC2Route =!= undefined || EC2Edit =!= undefined || ManagedManager =?= "{MANAGER}")'


class Mirror:
    def __init__(
        self, schedd: Connection, queue_log: QueueLog, reader: Reader, isolation: Isolation | None = None
    ) -> None:
        self._schedd = schedd
        self._isolation = isolation or Isolation()
        self._queue_log = queue_log
        self.reader = reader
        self.jobs: dict[JobId, SourceJob] = {}
        self.claimed: dict[JobId, Ad] = {}
        self._timed: set[JobId] = set()  # claimed jobs whose policy time alone may fire
        self._unreported: set[JobId] = set()
        self._next_policy = 0.0
        self._batch = BATCH_JOBS // 10
        self._unreviewed: list[JobId] = []  # the last is next
        self._next_review = time.monotonic() + REVIEW_INTERVAL
        self._refresh(schedd.ids(_OURS), ())

    def read_with(self, reader: Reader) -> None:
        self.reader, self._next_review = reader, 0.0

    def review(self) -> None:
        """Reads every ad again from time to time, a few at each call, so that no edit waits for a long queue.

        A job that has not had its turn is still safe to claim, since the claim reads its ad.
        """
        if self._queue_log.replaced():
            self._queue_log, self._next_review = QueueLog(self._queue_log.path), 0.0
        if time.monotonic() >= self._next_review:
            self._next_review = time.monotonic() + REVIEW_INTERVAL
            listed = set(self._schedd.ids(_OURS))
            self._refresh({*self.claimed, *listed.symmetric_difference(self.jobs)}, ())
            self._unreviewed = _in_turns(
                self.jobs[job] for job in ordered(self.jobs) if job not in self.claimed
            )
        self._refresh(self._unreviewed[-REVIEW_JOBS:], ())
        del self._unreviewed[-REVIEW_JOBS:]

    def update(self, edited: Collection[JobId] = ()) -> dict[JobId, str]:
        """Catches up with the schedd. Returns the EC2Edit of each edited job that is still in the queue."""
        changed = self._queue_log.changes(self.jobs)
        # These are often many, and seldom ours: their ids are cheap to ask for.
        unknown = changed.difference(self.jobs, edited)
        changed -= unknown
        for batch in batches(unknown):
            changed.update(self._schedd.ids(f"{among(batch)} && {_OURS}"))
        if clusters := {job.removesuffix("-1") for job in unknown if job.endswith(".-1")}:
            changed.update(job for job in self.jobs if job[: job.index(".") + 1] in clusters)
        stamps = self._refresh({*changed, *edited}, edited)
        self._unreported.update(edited)
        if time.monotonic() >= self._next_policy:
            self._apply_policy()
            self._next_policy = time.monotonic() + POLICY_INTERVAL
        return stamps

    def take_shadow_news(self) -> bool:
        """Whether a local job has started or stopped since the last call."""
        news, self._queue_log.shadow_news = self._queue_log.shadow_news, False
        return news

    def ads(self, jobs: Iterable[JobId]) -> Iterator[tuple[JobId, Ad]]:
        """The live ads of those that are in the queue."""
        missing = []
        for job in jobs:
            if job in self.claimed:
                yield job, self.claimed[job]
            else:
                missing.append(job)
        yield from self._fetch(missing)

    def examine(self, job: JobId, ad: Ad, reading: Callable[[], T]) -> T | Failure:
        """Whatever evaluates a job's ad goes through here, so that no ad can stop the other jobs."""
        self._schedd.account_of(job, ad)  # The reading may be made in a fork, where it must ask nothing.
        return self._isolation.read(job, ad, reading)

    def report(self) -> tuple[tuple[SourceJob, ...], tuple[JobId, ...]]:
        """What has changed, and what has gone, since the last report."""
        jobs = ordered(self._unreported)
        self._unreported.clear()
        return tuple(self.jobs[j] for j in jobs if j in self.jobs), tuple(
            j for j in jobs if j not in self.jobs
        )

    def _fetch(self, jobs: Iterable[JobId]) -> Iterator[tuple[JobId, Ad]]:
        pending = ordered(jobs)
        while pending:
            batch, pending = pending[: self._batch], pending[self._batch :]
            ads = self._schedd.ads(among(batch))
            largest = max((ad.size for ad in ads.values()), default=1)
            self._batch = max(1, min(BATCH_JOBS, BATCH_BYTES // largest))
            while ads:
                yield ads.popitem()

    def _refresh(self, jobs: Collection[JobId], edited: Collection[JobId]) -> dict[JobId, str]:
        stamps, absent, edited = {}, set(jobs), set(edited)
        for job, ad in self._fetch(jobs):
            absent.discard(job)
            if job in edited:
                stamps[job] = stamp_of(ad)
            self._record(job, source := self._read(job, ad))
            if source and source.claimed:
                self.claimed[job] = ad
                if self.reader.policy.may_fire(ad):
                    self._timed.add(job)
        for job in absent:
            self._record(job, None)
        return stamps

    def _read(self, job: JobId, ad: Ad) -> SourceJob | None:
        source = self.examine(job, ad, partial(self.reader.source_job, job, ad, time.time()))
        if not isinstance(source, Failure):
            return source
        # By now the ad has only literals left, and these few are enough to hold the job or let it go.
        claimed, status = is_claimed(ad), status_of(ad)
        return SourceJob(
            id=job,
            owner=ad.text("Owner"),
            route=ad.text("EC2Route"),
            status=status,
            claimed=claimed,
            claimable=not claimed and status is Status.IDLE,
            refusal=source,
            policy=hold_for(source) if claimed else None,
        )

    def _record(self, job: JobId, source: SourceJob | None) -> None:
        self.claimed.pop(job, None)
        self._timed.discard(job)
        if source != self.jobs.get(job):
            self._unreported.add(job)
        if source:
            self.jobs[job] = source
        else:
            self.jobs.pop(job, None)

    def _apply_policy(self) -> None:
        for job in self._timed:
            ad = self.claimed[job]
            verdict = self.examine(job, ad, partial(self.reader.policy.periodic, ad, time.time()))
            if isinstance(verdict, Failure):
                verdict = hold_for(verdict)
            if verdict != self.jobs[job].policy:
                self.jobs[job] = replace(self.jobs[job], policy=verdict)
                self._unreported.add(job)


def _in_turns(jobs: Iterable[SourceJob]) -> list[JobId]:
    """Orders the jobs so that those which the broker would start first come last.

    Owners take turns, and each owner's jobs go by priority.
    """
    by_owner = defaultdict(list)
    for job in sorted(jobs, key=lambda job: -job.priority):
        by_owner[job.owner].append(job.id)
    return [job for turn in itertools.zip_longest(*by_owner.values()) for job in turn if job][::-1]
