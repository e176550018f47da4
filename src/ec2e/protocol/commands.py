"""What commands ask the broker over its socket: one line of JSON each way."""

from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from ec2e.protocol.exec_steps import ExecState, ExecStep
from ec2e.protocol.messages import Name, Stream
from ec2e.protocol.work import JobId

VERSION = 1


class _Tagged(Struct, frozen=True, tag=True):
    pass


class AskStatus(_Tagged, frozen=True):
    pass


class AskWhy(_Tagged, frozen=True):
    jobs: tuple[JobId, ...]


class AskCost(_Tagged, frozen=True):
    first_day: str
    last_day: str


class AskLogs(_Tagged, frozen=True):
    instance: Name


class AskTail(_Tagged, frozen=True):
    job: JobId
    stream: Stream
    offset: int  # negative: from the end


class AskTailFile(_Tagged, frozen=True):
    job: JobId
    path: Annotated[bytes, Meta(min_length=1, max_length=4096)]
    offset: int  # negative: from the end


class AskExec(_Tagged, frozen=True):
    job: JobId
    step: ExecStep


class AskDrain(_Tagged, frozen=True):
    route: str = ""  # empty: every route
    undo: bool = False


class RouteRow(Struct, frozen=True):
    name: str
    state: str  # ready, starting, drained, blocked or broken
    reason: str
    waiting: int
    running: int
    instances: int
    dollars_per_hour: float


class InstanceRow(Struct, frozen=True):
    id: str
    route: str
    type: str
    market: str
    state: str
    jobs: int
    cpus: int
    used_cpus: int
    age: int
    dollars_per_hour: float | None


class JobRow(Struct, frozen=True):
    id: JobId
    owner: str
    route: str
    state: str
    instance: str


class TransferRow(Struct, frozen=True):
    job: JobId
    direction: str  # input or output
    done_bytes: int
    total_bytes: int


class Unfinished(Struct, frozen=True):
    """Work that stopping the broker now would leave undone."""

    route: str  # empty: of no one route
    what: str


class Budget(Struct, frozen=True):
    scope: str  # site, route, project or owner
    name: str  # empty for the site
    period: str  # month or lifetime
    knob: str
    spent: float
    limit: float | None
    route: str = ""  # the only route that it bounds, if it is a route's
    waiting: int = 0  # jobs that it stops

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and self.spent >= self.limit

    @property
    def title(self) -> str:
        whose = f"{self.scope} {self.name}" if self.name else "the site"
        where = f" on route {self.route}" if self.route and self.scope == "owner" else ""
        return f"{'monthly' if self.period == 'month' else self.period} budget of {whose}{where}"

    @property
    def setting(self) -> str:
        return f"{self.knob} = {'none' if self.limit is None else format(self.limit, '.10g')}"

    def covers(self, route: str, owner: str, project: str) -> bool:
        name = {"site": "", "route": route, "owner": owner, "project": project}[self.scope]
        return self.name == name and self.route in ("", route)


class Overview(_Tagged, frozen=True):
    broker: str
    routes: tuple[RouteRow, ...]
    instances: tuple[InstanceRow, ...]
    jobs: tuple[JobRow, ...]  # those that the broker has claimed
    transfers: tuple[TransferRow, ...]
    dollars_per_hour: float
    dollars_this_month: float
    monthly_budget: float | None
    problems: tuple[str, ...]
    unfinished: tuple[Unfinished, ...] = ()


class Why(Struct, frozen=True):
    state: str  # a word or two, for programs
    text: str
    next_step: str = ""


class Whys(_Tagged, frozen=True):
    jobs: dict[JobId, Why]  # only those that the broker has something to say about


class CostRow(Struct, frozen=True):
    day: str
    route: str
    owner: str
    group: str
    dollars: float


class Costs(_Tagged, frozen=True):
    rows: tuple[CostRow, ...]


class Text(_Tagged, frozen=True):
    text: str


class TailChunk(_Tagged, frozen=True, tag="Chunk"):
    attempt: str
    offset: int
    data: bytes
    errno: int = 0  # why a file cannot be read


class ExecNews(_Tagged, frozen=True):
    state: ExecState


class Refused(_Tagged, frozen=True):
    message: str
    not_running: bool = False  # for a tail: the job has not started, or has ended
    may_pass: bool = False  # the question is worth asking again


Question = AskTailFile | AskExec | AskStatus | AskWhy | AskCost | AskLogs | AskTail | AskDrain
Answer = ExecNews | Overview | Whys | Costs | Text | TailChunk | Refused
B = TypeVar("B")


class Envelope(Struct, Generic[B], frozen=True):
    version: int
    body: B
