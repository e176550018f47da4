"""Copies of ads, kept current from the queue log.

The schedd tries a query on every job in its queue, so reading one ad takes longer the more there are. Reading
a copy does not. Whenever a copy might be wrong it is dropped, and the schedd is asked after all.
"""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ec2e.condor.expressions import Ad
from ec2e.condor.schedd.queue_log import AdChange, cluster_key, is_cluster
from ec2e.protocol.work import JobId

# Of the copies that are not pinned, the oldest go beyond this size.
SPARE_BYTES = 24 << 20
_BYTES_EACH = 400  # beside its text
_LARGEST = 1 << 20
# The log has these secrets, and a query leaves them out.
_PRIVATE = re.compile(rb"(child|paired)?claimid(s|list)?|capability|transferkey|_condor_priv.*")
_TYPES = b'MyType = "Job"\nTargetType = "Machine"'


@dataclass(slots=True)
class _Copy:
    text: bytes
    # A copy that came from a query includes its cluster's attributes, and cannot tell them from its own.
    is_whole: bool


def _by_name(text: bytes) -> dict[bytes, bytes | None]:
    return {line.partition(b" ")[0].lower(): line for line in text.split(b"\n") if line}


def _joined(lines: Mapping[bytes, bytes | None]) -> bytes:
    return b"\n".join(filter(None, lines.values()))


class AdCopies:
    def __init__(self) -> None:
        self._copies: dict[JobId, _Copy] = {}
        self._jobs_of: defaultdict[JobId, set[JobId]] = defaultdict(set)  # by cluster, those with a copy
        self._spare: OrderedDict[JobId, int] = OrderedDict()  # sizes, oldest first
        self._spare_bytes = 0
        self._unfinished: set[JobId] = set()  # the log has only a part of their last transaction

    def has(self, job: JobId) -> bool:
        copy, cluster = self._copies.get(job), cluster_key(job)
        whole = copy is not None and (copy.is_whole or cluster in self._copies)
        return whole and job not in self._unfinished and cluster not in self._unfinished

    def read(self, job: JobId) -> Ad | None:
        if not self.has(job):
            return None
        copy = self._copies[job]
        lines = {} if copy.is_whole else _by_name(self._copies[cluster_key(job)].text)
        lines |= _by_name(copy.text)
        return Ad.parsed(filter(None, lines.values()))

    def keep(self, job: JobId, ad: Ad) -> None:
        """Makes a copy of an ad that the schedd has just given."""
        self.drop([job])
        if text := ad.exact_text():
            self._put(job, _Copy(text, is_whole=True))
            self._make_room()

    def pin(self, job: JobId, pinned: bool) -> None:
        """A pinned copy is not dropped to make room."""
        self._spare_bytes -= self._spare.pop(job, 0)
        if not pinned and job in self._copies:
            self._spare[job] = len(self._copies[job].text) + _BYTES_EACH
            self._spare_bytes += self._spare[job]

    def drop(self, keys: Iterable[JobId]) -> None:
        for key in keys:
            if self._copies.pop(key, None):
                self._spare_bytes -= self._spare.pop(key, 0)
                if not is_cluster(key):
                    self._leave_cluster(key)

    def follow(self, changes: Mapping[JobId, AdChange], unfinished: bool) -> None:
        for key, change in changes.items():
            if is_cluster(key) and concerns_its_jobs(change):
                self.drop([job for job in self._jobs_of.get(key, ()) if self._copies[job].is_whole])
            if change.created:
                self._put(key, _Copy(_TYPES if is_cluster(key) else b"", is_whole=False))
            if key in self._copies and not self._changed(key, change):
                self.drop([key])
        if unfinished:
            self._unfinished.update(changes)
        else:
            self._unfinished.clear()
        self._make_room()

    def _changed(self, key: JobId, change: AdChange) -> bool:
        """False if the copy cannot follow. After a deletion, the cluster's value may show through."""
        copy = self._copies[key]
        if change.destroyed or (copy.is_whole and None in change.lines.values()):
            return False
        public = {name: line for name, line in change.lines.items() if not _PRIVATE.fullmatch(name)}
        copy.text = _joined(_by_name(copy.text) | public)
        self.pin(key, key not in self._spare)
        return len(copy.text) <= _LARGEST

    def _put(self, key: JobId, copy: _Copy) -> None:
        self._copies[key] = copy
        if not is_cluster(key):
            self._jobs_of[cluster_key(key)].add(key)
        self.pin(key, False)

    def _leave_cluster(self, job: JobId) -> None:
        cluster = cluster_key(job)
        self._jobs_of[cluster].discard(job)
        if not self._jobs_of[cluster]:
            del self._jobs_of[cluster]
            self.pin(cluster, False)

    def _make_room(self) -> None:
        while self._spare_bytes > SPARE_BYTES:
            oldest = next(iter(self._spare))
            if oldest in self._jobs_of:
                self.pin(oldest, True)  # a cluster stays for as long as its jobs do
            else:
                self.drop([oldest])


def concerns_its_jobs(change: AdChange) -> bool:
    """A factory notes its progress in its cluster's ad, with each job that it makes."""
    return any(not name.startswith(b"jobmaterialize") for name in change.lines)
