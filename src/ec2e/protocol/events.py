"""The events that the broker writes to a job's logs, in place of the shadow."""

from msgspec import Struct

from ec2e.protocol.messages import Exit, Usage
from ec2e.protocol.source import Totals
from ec2e.protocol.work import Resources


class _Event(Struct, frozen=True, tag=True):
    time: float


class Executed(_Event, frozen=True):
    instance: str
    instance_type: str
    slot: int
    need: Resources


class Evicted(_Event, frozen=True):
    reason: str
    usage: Usage
    need: Resources
    exit: Exit | None = None  # set when it ended by itself, and policy requeues it


class Terminated(_Event, frozen=True):
    exit: Exit
    need: Resources
    totals: Totals  # with this attempt


class Held(_Event, frozen=True):
    reason: str
    code: int
    subcode: int


class ResourceDown(_Event, frozen=True):
    resource: str


class ResourceUp(_Event, frozen=True):
    resource: str


LogEvent = Executed | Evicted | Terminated | Held | ResourceDown | ResourceUp
