"""Gets each event into its job's logs once, and in order."""

import logging
from collections import Counter
from collections.abc import Iterable

from ec2e.broker import timings
from ec2e.broker.actions import WriteEvents
from ec2e.broker.context import Context
from ec2e.broker.records import Claim, Entry
from ec2e.broker.schedd.link import ScheddLink
from ec2e.loop import Done
from ec2e.protocol.events import LogEvent, Terminated
from ec2e.protocol.failures import Failure
from ec2e.protocol.source import SourceJob
from ec2e.protocol.work import JobId

log = logging.getLogger(__name__)


class EventWriter:
    def __init__(self, context: Context, link: ScheddLink) -> None:
        self._c = context
        self._link = link
        self._entries = context.records.journal
        self._by_owner: dict[str, dict[int, Entry]] = {}
        for entry in sorted(self._entries.values(), key=lambda entry: entry.number):
            self._by_owner.setdefault(entry.owner, {})[entry.number] = entry
        self._owed = Counter(entry.job for entry in self._entries.values())
        self._number = max((entry.number for entry in self._entries.values()), default=0)
        # These may have been written just before a crash or a failure.
        self._retry_at = {entry.number: 0.0 for entry in self._entries.values()}
        self._writing: set[str] = set()
        self.failures: dict[JobId, Failure] = {}  # of claimed jobs whose log cannot be written

    def add(self, job: JobId, source: Claim | SourceJob, events: Iterable[LogEvent]) -> None:
        if not source.logs and not source.notify:
            return
        for event in events:
            hold_back = 0.0
            if isinstance(event, Terminated) and not source.stays:
                hold_back = self._c.now + (timings.HOLD_BACK_NODE if source.dag_node else timings.HOLD_BACK)
            self._number += 1
            entry = Entry(self._number, job, source.owner, source.logs, source.notify, event, hold_back)
            self._entries.put(str(entry.number), entry)
            self._by_owner.setdefault(entry.owner, {})[entry.number] = entry
            self._owed[job] += 1

    def owes(self, job: JobId) -> bool:
        return job in self._owed

    def flush(self) -> None:
        # One write at a time for each owner keeps the order, and a dead file system stops only its users.
        for owner, entries in self._by_owner.items():
            if owner not in self._writing and (due := tuple(filter(self._is_due, entries.values()))):
                self._writing.add(owner)
                doubtful = any(entry.number in self._retry_at for entry in due)
                self._c.do(WriteEvents(owner, due, doubtful), self._written)

    def _is_due(self, entry: Entry) -> bool:
        c = self._c
        gone = self._link.synced and entry.job not in c.jobs
        return (gone or c.now >= entry.hold_back_until) and c.now >= self._retry_at.get(entry.number, 0)

    def _written(self, done: Done) -> None:
        c = self._c
        self._writing.remove(done.action.owner)
        for entry in done.action.entries:
            failure = done.failure or done.result.get(entry.number)
            if failure:
                log.warning("job %s: %s", entry.job, failure.reason)
                # Whoever waits for a job's end waits for ever without this one.
                if isinstance(entry.event, Terminated) and c.now < entry.event.time + timings.LOG_PATIENCE:
                    self._retry_at[entry.number] = c.now + timings.RETRY
                    continue
                if entry.job in c.records.claims:
                    self.failures[entry.job] = failure
            self._settle(entry)

    def _settle(self, entry: Entry) -> None:
        self._entries.drop(str(entry.number))
        self._retry_at.pop(entry.number, None)
        del self._by_owner[entry.owner][entry.number]
        if not self._by_owner[entry.owner]:
            del self._by_owner[entry.owner]
        self._owed[entry.job] -= 1
        if not self._owed[entry.job]:
            del self._owed[entry.job]
            self._c.touch(entry.job)
