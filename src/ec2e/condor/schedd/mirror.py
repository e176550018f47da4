"""The jobs that concern EC2E, kept up to date, and what has not yet been reported of them."""

import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import TypeVar

from ec2e.condor.expressions import Ad
from ec2e.condor.job_ad import key_files
from ec2e.condor.job_ad.reader import MANAGER, Reader, is_claimed, stamp_of, status_of
from ec2e.condor.routes.plain import PlainRoutes
from ec2e.condor.schedd.ad_copies import AdCopies, concerns_its_jobs
from ec2e.condor.schedd.connection import ScheddConnection, among, ordered
from ec2e.condor.schedd.earlier_key_files import EarlierJobs
from ec2e.condor.schedd.isolation import Isolation
from ec2e.condor.schedd.newcomers import OURS, Newcomers
from ec2e.condor.schedd.queue_log import AdChange, QueueLog, cluster_key, is_cluster
from ec2e.protocol.failures import Failure
from ec2e.protocol.source import SourceJob, Status, hold_for
from ec2e.protocol.structs import replace
from ec2e.protocol.work import JobId, cluster_of

T = TypeVar("T")

POLICY_INTERVAL = 1
POLICY_SECONDS = 0.02  # at a time, so with thousands of running jobs a round takes up to a minute
# The queue log of a dead schedd looks like that of an idle one.
PROBE_INTERVAL = 5
# Admission may depend on the time.
REVIEW_INTERVAL = 900
REVIEW_JOBS = 100
_STOPS = {b"%d" % status: status for status in (Status.HELD, Status.REMOVED)}
NEW_JOBS = 250  # read at a time
# A query's ads are all in memory at once.
BATCH_JOBS = 400
BATCH_BYTES = 4 << 20
PARSED_ADS = 500  # of claimed jobs; the rest are kept only as text
_KEY_FILE_LINES = frozenset(name.lower().encode() for name in key_files.ATTRIBUTES)


class Mirror:
    def __init__(
        self, schedd: ScheddConnection, queue_log: QueueLog, reader: Reader, isolation: Isolation
    ) -> None:
        self._schedd = schedd
        self._isolation = isolation
        self._queue_log = queue_log
        self.reader = reader
        self.jobs: dict[JobId, SourceJob] = {}
        # The plain route that each of these jobs is about to get. The caller clears it.
        self.routable: dict[JobId, str] = {}
        self._secrets: dict[tuple[str, str], None] = {}  # accounts and paths
        self._naming_secrets: dict[JobId, None] = {}  # jobs to read for those, local ones too
        self._earlier_jobs = EarlierJobs()
        self._copies = AdCopies()
        self._parsed: OrderedDict[JobId, Ad] = OrderedDict()
        self._newcomers = Newcomers(schedd, PlainRoutes(reader.config))
        self._changed: set[JobId] = set()
        self._destroyed: set[JobId] = set()  # of those
        self._stopped: dict[JobId, None] = {}  # held or removed among many, and not read since
        self._timed: set[JobId] = set()  # claimed jobs whose policy may fire just because time passes
        self._unjudged: list[JobId] = []  # of those, in this round
        self._unreported: set[JobId] = set()
        self._next_policy = 0.0
        self._batch = BATCH_JOBS // 10
        self._unreviewed: list[JobId] = []  # the last is next
        self._next_review = time.monotonic() + REVIEW_INTERVAL
        # The broker is told that these exist, and then of each as it is read. Claimed ones come first.
        self._unread_claims = dict.fromkeys(ordered(schedd.ids(f'ManagedManager =?= "{MANAGER}"')))
        self._announced = {*self._unread_claims, *schedd.ids(OURS)}
        self._newcomers.add(ordered(self._announced.difference(self._unread_claims)))
        self._newcomers.add_routable()

    @property
    def not_yet_read(self) -> tuple[JobId, ...]:
        """Gives the jobs that were in the queue at the start, and have not been read since."""
        return tuple(self._announced)

    @property
    def is_behind(self) -> bool:
        return bool(self._unread_claims or self._newcomers)

    def read_with(self, reader: Reader) -> None:
        self.reader, self._next_review = reader, 0.0
        self._newcomers.routes = PlainRoutes(reader.config)

    def review(self) -> None:
        """Reads every ad again from time to time, a few at each call, so that no edit waits for a long queue.

        A job that has not had its turn is still safe to claim, since the claim reads its ad.
        """
        if self._queue_log.replaced():  # What was written since the last call is lost.
            self._queue_log, self._next_review = QueueLog(self._queue_log.path), 0.0
            self._copies, self._parsed = AdCopies(), OrderedDict()
            self._earlier_jobs.search_again()
        if time.monotonic() >= self._next_review:
            self._next_review = time.monotonic() + REVIEW_INTERVAL
            listed = set(self._schedd.ids(OURS))
            self.forget(gone := self.jobs.keys() - listed)
            self._refresh(gone, ())
            self._newcomers.add(
                job for job in ordered(listed - self.jobs.keys()) if job not in self._unread_claims
            )
            self._newcomers.add_routable()
            known = [self.jobs[job] for job in ordered(self.jobs)]
            self._unreviewed = _in_turns(job for job in known if not job.claimed)
            self._unreviewed += (job.id for job in known if job.claimed)
        self._changed.update(job for job in self._unreviewed[-REVIEW_JOBS:] if job in self.jobs)
        del self._unreviewed[-REVIEW_JOBS:]
        self._changed.update(itertools.islice(self._stopped, BATCH_JOBS))

    def read_newcomers(self, needed: Iterable[JobId]) -> None:
        """Catches up with the schedd. Of the waiting jobs, it reads the needed and a few more."""
        self._follow_log()
        self._newcomers.sift(self._copies.has, self.jobs)
        self._changed.update(job for job in needed if job in self._announced or job in self._newcomers)
        # Half of the turns go to the others, so that a new job does not wait for every claimed one.
        others = self._newcomers.next(NEW_JOBS // 2 if self._unread_claims else NEW_JOBS)
        self._changed.update(others, itertools.islice(self._unread_claims, NEW_JOBS - len(others)))
        self.update()

    def update(self, edited: Collection[JobId] = ()) -> dict[JobId, str]:
        """Catches up with the known jobs. Gives the EC2Edit of each edited job that is still in the queue."""
        self._follow_log()
        changed, self._changed = self._changed, set()
        stamps = self._refresh({*changed, *edited}, edited)
        self._destroyed.clear()
        self._unreported.update(edited)
        self._apply_policy()
        return stamps

    def forget(self, jobs: Collection[JobId]) -> None:
        """Has their ads read from the schedd next time, for changes that the queue log may not show yet."""
        self._copies.drop(jobs)
        for job in jobs:
            self._parsed.pop(job, None)

    def take_shadow_news(self) -> bool:
        """Whether a local job has started or stopped since the last call."""
        news, self._queue_log.shadow_news = self._queue_log.shadow_news, False
        return news

    def take_secrets(self) -> tuple[tuple[str, str], ...]:
        """Gives each account and key file that jobs have been seen to name since the last call."""
        for job, ad in self._earlier_jobs.take():
            self._note_secrets(job, ad)
        if not self._queue_log.in_transaction:
            jobs = list(itertools.islice(self._naming_secrets, NEW_JOBS))
            for job, ad in self.ads(jobs):
                self._note_secrets(job, ad)
            for job in jobs:
                del self._naming_secrets[job]
        secrets, self._secrets = self._secrets, {}
        return tuple(secrets)

    def ads(self, jobs: Iterable[JobId]) -> Iterator[tuple[JobId, Ad]]:
        """The live ads of those that are in the queue."""
        missing = []
        for job in jobs:
            if ad := self._parsed.get(job) or self._copies.read(job):
                yield job, ad
            elif job not in self._destroyed:
                missing.append(job)
        yield from self._fetch(missing)

    def claimed_ads(self, jobs: Iterable[JobId]) -> dict[JobId, Ad]:
        return dict(self.ads(job for job in jobs if job in self.jobs and self.jobs[job].claimed))

    def examine(self, job: JobId, ad: Ad, reading: Callable[[], T]) -> T | Failure:
        """Whatever evaluates a job's ad goes through here, so that no ad can stop the other jobs."""
        self._schedd.account_of(job, ad)  # The reading may be made in a fork, where it must ask nothing.
        return self._isolation.read(job, ad, reading)

    def report(self) -> tuple[tuple[SourceJob, ...], tuple[JobId, ...]]:
        """What has changed, and what has gone, since the last report."""
        jobs = ordered(self._unreported)
        self._unreported.clear()
        changed = tuple(self.jobs[job] for job in jobs if job in self.jobs)
        return changed, tuple(job for job in jobs if job not in self.jobs)

    def _follow_log(self) -> None:
        clusters, stopped = set(), {}
        for changes in self._queue_log.read():
            self._copies.follow(changes, self._queue_log.in_transaction)
            self._schedd.forget_users()
            for key, change in changes.items():
                if key in self.jobs and not self.jobs[key].claimed and (status := _stop_in(change)):
                    stopped[key] = status
                elif key in self.jobs or key in self._announced:
                    self._changed.add(key)
                    if change.destroyed:
                        self._destroyed.add(key)
                elif change.destroyed:
                    self._newcomers.discard(key)
                else:
                    self._newcomers.note(key, change)
                if is_cluster(key) and not change.created and concerns_its_jobs(change):
                    clusters.add(key)
                if not _KEY_FILE_LINES.isdisjoint(change.lines):
                    self._naming_secrets[f"{cluster_of(key)}.0" if is_cluster(key) else key] = None
        if clusters:
            self._changed.update(job for job in self.jobs if cluster_key(job) in clusters)
        self._note_stopped(stopped)

    def _note_stopped(self, statuses: dict[JobId, Status]) -> None:
        """Of many unclaimed jobs that are held or removed, only the status is reported at once.

        That keeps them from starting. They are read later, so the cluster's running jobs do not wait for it.
        """
        if len(statuses) <= NEW_JOBS:
            self._changed.update(statuses)
            return
        for job, status in statuses.items():
            self._record(job, replace(self.jobs[job], status=status, claimable=False, stranded=False))
            self._stopped[job] = None

    def _fetch(self, jobs: Iterable[JobId]) -> Iterator[tuple[JobId, Ad]]:
        pending = ordered(jobs)
        while pending:
            batch, pending = pending[: self._batch], pending[self._batch :]
            ads = self._schedd.ads(among(batch))
            largest = max((ad.size for ad in ads.values()), default=1)
            self._batch = max(1, min(BATCH_JOBS, BATCH_BYTES // largest))
            while ads:
                job, ad = ads.popitem()
                self._copies.keep(job, ad)
                self._copies.pin(job, job in self.jobs and self.jobs[job].claimed)
                yield job, ad

    def _refresh(self, jobs: Collection[JobId], edited: Collection[JobId]) -> dict[JobId, str]:
        stamps, absent, edited = {}, set(jobs), set(edited)
        for job in jobs:
            self._parsed.pop(job, None)
        for job, ad in self.ads(jobs):
            absent.discard(job)
            if job in edited:
                stamps[job] = stamp_of(ad)
            self._record(job, source := self._read(job, ad))
            if source:
                self._note_secrets(job, ad)
            if source and source.claimed:
                self._keep_parsed(job, ad)
                if self.reader.policy.may_fire(ad):
                    self._timed.add(job)
            elif not ad.has("EC2Route"):
                self._choose_route(job, ad)
        for job in absent:
            self._record(job, None)
        return stamps

    def _note_secrets(self, job: JobId, ad: Ad) -> None:
        if any(map(ad.has, key_files.ATTRIBUTES)):
            paths = self.examine(
                job, ad, partial(key_files.named_by, ad, self.reader.config.get("SPOOL", ""))
            )
            if not isinstance(paths, Failure) and (account := self._schedd.account_of(job, ad)):
                self._secrets |= dict.fromkeys((account, path) for path in paths)

    def _keep_parsed(self, job: JobId, ad: Ad) -> None:
        self._parsed[job] = ad
        if len(self._parsed) > PARSED_ADS:
            self._parsed.popitem(last=False)

    def _choose_route(self, job: JobId, ad: Ad) -> None:
        route = self.examine(job, ad, partial(self._newcomers.routes.choose, ad))
        if isinstance(route, str) and route and not ad.unusable:
            self.routable[job] = route

    def _read(self, job: JobId, ad: Ad) -> SourceJob | None:
        source = self.examine(job, ad, partial(self.reader.source_job, job, ad, time.time(), admit_any=False))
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
        self._timed.discard(job)
        self._stopped.pop(job, None)
        self._copies.pin(job, bool(source and source.claimed))
        if source != self.jobs.get(job) or job in self._announced:
            self._unreported.add(job)
        self._announced.discard(job)
        self._newcomers.discard(job)
        self._unread_claims.pop(job, None)
        if source:
            self.jobs[job] = source
        else:
            self.jobs.pop(job, None)

    def _apply_policy(self) -> None:
        began = time.monotonic()
        if not self._unjudged and began >= self._next_policy:
            self._unjudged, self._next_policy = list(self._timed), began + POLICY_INTERVAL
        while self._unjudged and time.monotonic() < began + POLICY_SECONDS:
            jobs = [job for job in self._unjudged[-20:] if job in self._timed]
            del self._unjudged[-20:]
            for job, ad in self.ads(jobs):
                verdict = self.examine(job, ad, partial(self.reader.policy.periodic, ad, time.time()))
                if isinstance(verdict, Failure):
                    verdict = hold_for(verdict)
                if verdict != self.jobs[job].policy:
                    self.jobs[job] = replace(self.jobs[job], policy=verdict)
                    self._unreported.add(job)


def _stop_in(change: AdChange) -> Status | None:
    """Gives the new status, if the change holds or removes a job and is none of the broker's edits."""
    line = change.lines.get(b"jobstatus")
    return _STOPS.get(line.partition(b" = ")[2]) if line and b"ec2edit" not in change.lines else None


def _in_turns(jobs: Iterable[SourceJob]) -> list[JobId]:
    """Orders the jobs so that those which the broker would start first come last.

    Owners take turns, and each owner's jobs go by priority.
    """
    by_owner = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.precedence):
        by_owner[job.owner].append(job.id)
    return [job for turn in itertools.zip_longest(*by_owner.values()) for job in turn if job][::-1]
