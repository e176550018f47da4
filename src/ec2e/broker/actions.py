"""All that the broker's core can ask of the world, and the events that come unasked."""

from collections.abc import Callable
from typing import ClassVar

from msgspec import Struct

from ec2e.broker.records import Entry, Launching, Spend
from ec2e.protocol.commands import Answer, Question
from ec2e.protocol.fleet import Catalog
from ec2e.protocol.messages import Orders
from ec2e.protocol.ports import Progress
from ec2e.protocol.source import Request
from ec2e.protocol.work import Files, Work
from ec2e.settings import Route, Settings

# Workers for each lane.
LANES = {"schedd": 1, "status": 1, "queues": 6, "ec2": 4, "store": 2, "stage": 32, "collect": 32, "logs": 4}


class Sync(Struct, frozen=True):
    """Gives Synced."""

    lane: ClassVar[str] = "schedd"
    requests: tuple[Request, ...]
    routes: dict[str, Route] | None  # None while these and the catalogs are as they were last sent
    catalogs: dict[str, Catalog]


class Receive(Struct, frozen=True):
    """Gives the status queue's Received messages."""

    lane: ClassVar[str] = "status"
    wait: int


class Acknowledge(Struct, frozen=True):
    lane: ClassVar[str] = "queues"
    receipts: tuple[str, ...]


class Send(Struct, frozen=True):
    lane: ClassVar[str] = "queues"
    instance: str
    orders: tuple[Orders, ...]


class CreateInbox(Struct, frozen=True):
    lane: ClassVar[str] = "queues"
    instance: str


class DeleteInbox(Struct, frozen=True):
    lane: ClassVar[str] = "queues"
    instance: str


class ListInboxes(Struct, frozen=True):
    """Gives the ids of the instances that have one."""

    lane: ClassVar[str] = "queues"


class Inspect(Struct, frozen=True):
    """Gives the route's Catalog."""

    lane: ClassVar[str] = "ec2"
    route: Route


class CreateFleet(Struct, frozen=True):
    """Gives Launched. A failure means that the outcome is unknown."""

    lane: ClassVar[str] = "ec2"
    launching: Launching


class ListInstances(Struct, frozen=True):
    """Gives this broker's CloudInstances."""

    lane: ClassVar[str] = "ec2"
    region: str


class Terminate(Struct, frozen=True):
    lane: ClassVar[str] = "ec2"
    region: str
    instances: tuple[str, ...]


class ReadConsole(Struct, frozen=True):
    lane: ClassVar[str] = "ec2"
    region: str
    instance: str


class DeleteTemplates(Struct, frozen=True):
    lane: ClassVar[str] = "ec2"
    region: str


class StageInput(Struct, frozen=True):
    """Gives Staged, or None if it was cancelled."""

    lane: ClassVar[str] = "stage"
    attempt: str
    work: Work
    progress: Progress


class Collect(Struct, frozen=True):
    """Gives Collected, or None if there is no result or it was cancelled."""

    lane: ClassVar[str] = "collect"
    attempt: str
    owner: str
    files: Files
    progress: Progress


class PullStreams(Struct, frozen=True):
    lane: ClassVar[str] = "collect"
    attempt: str
    owner: str
    files: Files


class WriteEvents(Struct, frozen=True):
    """Writes one owner's events and sends their mail. Gives each failed entry's Failure, by number."""

    lane: ClassVar[str] = "logs"
    owner: str
    entries: tuple[Entry, ...]
    unless_present: bool


class ListObjects(Struct, frozen=True):
    """Gives the keys of all jobs' objects."""

    lane: ClassVar[str] = "store"


class DeleteObjects(Struct, frozen=True):
    lane: ClassVar[str] = "store"
    keys: tuple[str, ...]
    shared: tuple[str, ...]


class LoadLedger(Struct, frozen=True):
    """Gives every Spend that S3 has a copy of."""

    lane: ClassVar[str] = "store"


class SaveLedger(Struct, frozen=True):
    lane: ClassVar[str] = "store"
    month: str
    rows: tuple[Spend, ...]


class ReadLogs(Struct, frozen=True):
    """Gives the text that an instance put in S3, or None."""

    lane: ClassVar[str] = "store"
    instance: str


class SaveLogs(Struct, frozen=True):
    """Keeps the console output of an instance that sent no logs itself."""

    lane: ClassVar[str] = "store"
    instance: str
    text: str


class Command(Struct, frozen=True):
    """An event: a question from the command socket."""

    question: Question
    user: str
    admin: bool
    reply: Callable[[Answer], None]  # does not block


class Reconfigured(Struct, frozen=True):
    """An event: the configuration as it reads now."""

    settings: Settings


class Stop(Struct, frozen=True):
    """An event. Jobs and instances carry on, and the next broker picks them up."""
