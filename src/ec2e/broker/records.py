"""What the broker remembers across a restart. Each record is saved before the act that it describes.

Stored databases must keep opening, so a new field needs a default.
"""

import enum
from collections.abc import Iterator, Mapping, ValuesView
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from ec2e.protocol.events import LogEvent
from ec2e.protocol.failures import Failure
from ec2e.protocol.fleet import Catalog, Launch, Pool
from ec2e.protocol.messages import Usage
from ec2e.protocol.source import Edit, Log, Notify, Shape, Totals
from ec2e.protocol.work import Files, JobId, Resources
from ec2e.settings import Route


class Phase(enum.Enum):
    CLAIMING = "claiming"
    STAGING = "staging"
    READY = "ready"
    PLACED = "placed"
    REDELIVERING = "redelivering"  # an earlier attempt's result is still in S3
    YIELDING = "yielding"  # closed: the claim goes back once its events are written


class Change(Struct, frozen=True):
    """An intent: if the edit wins, the events are written and the claim moves on."""

    edit: Edit
    then: Phase | None  # None: the claim is over
    events: tuple[LogEvent, ...] = ()
    starts: float = 0.0  # the time of the start that the edit records
    past: "JobHistory | None" = None  # what the job's JobHistory becomes


class Claim(Struct, frozen=True, omit_defaults=True):
    """One stretch of the broker's control over a source job. It has one attempt at most."""

    job: JobId
    owner: str
    route: str
    attempt: str
    phase: Phase
    holds: int  # NumHolds, as far as the job's log has been told
    totals: Totals  # before this attempt
    logs: tuple[Log, ...] = ()
    notify: Notify | None = None
    dag_node: bool = False
    stays: bool = False
    shape: Shape | None = None
    fingerprint: str = ""
    change: Change | None = None
    failure: Failure | None = None  # it was claimed only to be held for this
    files: Files | None = None
    checkpoints: bool = False
    shared: tuple[str, ...] = ()
    digest: str = ""  # of the job, its program and the image, once staged
    started: float = 0.0


class Attempt(Struct, frozen=True, omit_defaults=True):
    """A job's try on one instance. A cancelled one outlives its claim until the instance lets go."""

    id: str
    job: JobId
    owner: str
    group: str
    route: str
    instance: str
    instance_type: str
    need: Resources
    placed: float
    resume: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    streams: Files | None = None  # where streamed output goes
    behind_short: bool = False  # it was sent ahead of its room, to an instance whose jobs were short
    taken: bool = False
    slot: int = 0
    usage: Usage = Usage()
    checkpoints: int = 0
    cost: float = 0.0
    cancelled: bool = False
    ended: float = 0.0
    may_have_result: bool = False
    failure: Failure | None = None  # how it ended, unless there is a result


class JobHistory(Struct, frozen=True, omit_defaults=True):
    """What a job's earlier attempts mean for its next. Its owner cannot edit this, unlike the ad."""

    faults: int = 0  # attempts lost since it was last held
    untaken: int = 0  # placements in a row that no instance took
    reclaims: int = 0  # since its last checkpoint
    checkpoints: tuple[str, ...] = ()  # attempts that may have left one, newest first
    kept: str = ""  # the attempt whose result could not be delivered
    failed_starts: int = 0  # in a row, with this digest
    digest: str = ""
    start_failure: Failure | None = None
    barred: str = ""  # why an overflow route leaves it to the local pool
    barred_until: float = 0.0


class Entry(Struct, frozen=True):
    """An event that is owed to a job's logs."""

    number: int
    job: JobId
    owner: str
    logs: tuple[Log, ...]
    notify: Notify | None
    event: LogEvent
    hold_back_until: float = 0.0  # or until the job has left the queue


class Life(enum.Enum):
    BOOTING = "booting"
    UP = "up"
    CLOSED = "closed"  # takes no more jobs
    LEAVING = "leaving"  # powering itself off
    TERMINATING = "terminating"  # the broker has given up on it


class Instance(Struct, frozen=True, omit_defaults=True):
    id: str
    region: str
    route: str
    pool: Pool
    image: str
    token: str
    room: Resources
    price: float | None
    launched: float
    billed_until: float
    life: Life
    since: float  # of this life
    boot_timeout: int = 0
    heartbeat_timeout: int = 0
    sequence: int = -1
    draining: bool = False
    failure: Failure | None = None  # why it closed or is being terminated


class Launching(Struct, frozen=True):
    """A CreateFleet call with no definite answer yet. It counts against every limit."""

    token: str
    launch: Launch
    route: Route  # with the catalog, what is needed to repeat the call exactly
    catalog: Catalog
    last_try: float


class Boots(Struct, frozen=True):
    """A route's failed boots in a row."""

    image: str
    failures: int
    last: Failure
    time: float


class Spend(Struct, frozen=True):
    day: str  # UTC, like 2026-01-31
    route: str
    owner: str  # empty for time that no job used
    group: str  # the accounting group; with no owner, "boot" or "idle"
    dollars: float


R = TypeVar("R", bound=Struct)


class Table(Mapping[str, R], Generic[R]):
    """Records by key, and which of them have changed since they were last saved."""

    def __init__(self, kind: type[R]) -> None:
        self.kind = kind
        self._rows: dict[str, R] = {}
        self._changed: dict[str, None] = {}

    def __getitem__(self, key: str) -> R:
        return self._rows[key]

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def values(self) -> ValuesView[R]:
        return self._rows.values()

    def put(self, key: str, record: R) -> R:
        if self._rows.get(key) != record:
            self._rows[key] = record
            self._changed[key] = None
        return record

    def update(self, key: str, **changes: Any) -> R:
        return self.put(key, msgspec.structs.replace(self._rows[key], **changes))

    def drop(self, key: str) -> None:
        if self._rows.pop(key, None) is not None:
            self._changed[key] = None

    def load(self, key: str, stored: bytes) -> None:
        self._rows[key] = msgspec.json.decode(stored, type=self.kind)

    def take_changes(self) -> list[tuple[str, bytes | None]]:
        changed, self._changed = self._changed, {}
        return [(key, msgspec.json.encode(self._rows[key]) if key in self else None) for key in changed]


class Flag(Struct, frozen=True):
    time: float


class Records:
    def __init__(self) -> None:
        self.claims = Table(Claim)  # by job
        self.attempts = Table(Attempt)
        self.pasts = Table(JobHistory)  # by job
        self.journal = Table(Entry)
        self.instances = Table(Instance)
        self.launches = Table(Launching)
        self.boots = Table(Boots)  # by route
        self.spend = Table(Spend)
        self.drained = Table(Flag)  # by route; "" is every route
        self.flags = Table(Flag)

    @property
    def tables(self) -> dict[str, Table[Any]]:
        return vars(self)

    def past(self, job: JobId) -> JobHistory:
        return self.pasts.get(job, JobHistory())

    def update_past(self, job: JobId, **changes: Any) -> None:
        self.set_past(job, msgspec.structs.replace(self.past(job), **changes))

    def set_past(self, job: JobId, past: JobHistory) -> None:
        if past == JobHistory():
            self.pasts.drop(job)
        else:
            self.pasts.put(job, past)

    def take_changes(self) -> list[tuple[str, str, bytes | None]]:
        """Table, key and stored form, which is None for a deletion."""
        return [(name, *change) for name, table in self.tables.items() for change in table.take_changes()]
