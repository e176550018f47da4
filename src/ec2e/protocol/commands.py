"""What commands ask the broker over its socket: one line of JSON each way."""

from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from ec2e.protocol.charges import Payer
from ec2e.protocol.exec_frames import ExecRequest, Port
from ec2e.protocol.fleet import Catalog
from ec2e.protocol.messages import Name, Stream
from ec2e.protocol.numerals import plain
from ec2e.protocol.source import Shape, SlotDomains
from ec2e.protocol.work import JobId, Resources

VERSION = 1


class AskStatus(Struct, frozen=True, tag="AskStatus"):
    pass


class AskWhy(Struct, frozen=True, tag="AskWhy"):
    jobs: tuple[JobId, ...]


class AskCost(Struct, frozen=True, tag="AskCost"):
    first_day: str
    last_day: str
    detail: tuple[str, ...] = ()  # the fields of CostRow to fill in, beside the first four
    whole_site: bool = False
    summed_over: tuple[str, ...] = ()  # "day" and "route" may be, and are then left empty


class AskLogs(Struct, frozen=True, tag="AskLogs"):
    instance: Name


class AskTail(Struct, frozen=True, tag="AskTail"):
    job: JobId
    stream: Stream
    offset: int  # negative: from the end


class AskTailFile(Struct, frozen=True, tag="AskTailFile"):
    job: JobId
    path: Annotated[bytes, Meta(min_length=1, max_length=4096)]
    offset: int  # negative: from the end


class AskExec(Struct, frozen=True, tag="AskExec"):
    job: JobId
    request: ExecRequest


class AskForward(Struct, frozen=True, tag="AskForward"):
    job: JobId
    port: Port
    only_check: bool = False  # whether it would be allowed


class AskDrain(Struct, frozen=True, tag="AskDrain"):
    route: str = ""  # empty: every route
    undo: bool = False


class AskMetrics(Struct, frozen=True, tag="AskMetrics"):
    pass


class AskTimelines(Struct, frozen=True, tag="AskTimelines"):
    jobs: tuple[JobId, ...]


class AskCatalogs(Struct, frozen=True, tag="AskCatalogs"):
    pass


class AskPool(Struct, frozen=True, tag="AskPool"):
    pass


class AlikeJobs(Struct, frozen=True):
    """Jobs that are alike."""

    route: str
    owner: str
    shape: Shape
    count: int


class AskForecasts(Struct, frozen=True, tag="AskForecasts"):
    batches: Annotated[tuple[AlikeJobs, ...], Meta(max_length=16)]


class RouteRow(Struct, frozen=True):
    name: str
    state: str  # ready, starting, drained, blocked, broken or spent
    reason: str
    waiting: int
    running: int
    instances: int
    dollars_per_hour: float
    dollars_this_month: float = 0.0
    monthly_budget: float | None = None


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
    spent_elsewhere: float = 0.0  # the part of `spent` that is other brokers'
    set_by: str = ""  # another broker, whose setting is lower than this one's
    runs_out: str = ""  # the day, at the present rate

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
        where = f" at broker {self.set_by}" if self.set_by else ""
        return f"{self.knob} = {'none' if self.limit is None else plain(self.limit)}{where}"

    def covers(self, route: str, owner: str, project: str) -> bool:
        name = {"site": "", "route": route, "owner": owner, "project": project}[self.scope]
        return self.name == name and self.route in ("", route)


class BrokerRow(Struct, frozen=True):
    """One of a site's brokers, as it last wrote itself down."""

    id: str
    state: str  # up or silent
    age: int  # of its figures, in seconds
    instances: int
    dollars_per_hour: float
    dollars_this_month: float
    reserved: float  # of the site's monthly budget, beyond what it has spent


class Overview(Struct, frozen=True, tag="Overview"):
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
    budgets: tuple[Budget, ...] = ()
    brokers: tuple[BrokerRow, ...] = ()

    @property
    def is_healthy(self) -> bool:
        return not self.problems and not any(route.reason for route in self.routes)


class Why(Struct, frozen=True):
    state: str  # a word or two, for programs
    text: str
    next_step: str = ""
    never_fits: bool = False  # a limit or a quota is too small for it, however long it waits


class Whys(Struct, frozen=True, tag="Whys"):
    jobs: dict[JobId, Why]  # only those that the broker has something to say about
    warnings: dict[JobId, str] = {}  # for jobs that a limit will soon stop


class CostRow(Struct, frozen=True, omit_defaults=True, gc=False):
    day: str
    route: str
    owner: str
    group: str
    dollars: float
    hours: float = 0.0  # of instances, or a job's share of those
    project: str = ""
    kind: str = ""  # a Charge
    quantity: float = 0.0  # in that charge's unit
    job: str = ""
    instance: str = ""
    type: str = ""
    market: str = ""
    cause: Payer | None = None  # with no owner: whose jobs it was for
    broker: str = ""  # only for the whole site


class Costs(Struct, frozen=True, tag="Costs"):
    rows: tuple[CostRow, ...]
    # For a user who is no admin: the rows with no owner, such as idle time, that their jobs caused.
    caused: tuple[CostRow, ...] = ()
    user: str = ""  # who asked
    is_everyones: bool = False
    led: tuple[str, ...] = ()  # the projects whose every member is shown, since the user leads them


# The upper bounds of the buckets for the time to start, in seconds. One more bucket takes the rest.
START_BUCKETS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 4 * 3600, 86400)


class Histogram(Struct, frozen=True):
    counts: tuple[int, ...] = (0,) * (len(START_BUCKETS) + 1)
    total: float = 0.0


class Metrics(Struct, frozen=True, tag="Metrics"):
    """The metrics. Counts of events are since the broker started."""

    overview: Overview
    jobs: dict[str, dict[str, int]]  # by route, then status
    waiting: dict[str, dict[str, int]]  # by route, then reason
    launch_failures: dict[str, dict[str, int]]  # by route, then cause
    reclaims: dict[str, int]  # by route
    starts: dict[str, Histogram]  # by route
    aws_errors: dict[str, int]  # by cause
    schedd_backlog: int
    date: float


class Try(Struct, frozen=True):
    instance: str = ""  # empty until it is placed
    type: str = ""
    market: str = ""
    dollars_per_hour: float | None = None  # of the whole instance
    dollars: float = 0.0
    # Seconds, in this order.
    fleet: float = 0.0
    boot: float = 0.0
    input: float = 0.0
    ran: float = 0.0
    delivery: float = 0.0
    outcome: str = ""  # why it ended, unless its process exited
    under_way: bool = False


class Excess(Struct, frozen=True):
    """A job used far less than it asked for."""

    asked: Resources
    enough: Resources
    cpus: float  # these three are what it used
    memory_mb: int
    disk_mb: int
    dollars: float  # that the difference cost


class Timeline(Struct, frozen=True):
    submitted: float  # a date; 0 if the broker has no bill for the job yet
    routed: float  # a date
    tries: tuple[Try, ...]
    excess: Excess | None


class Timelines(Struct, frozen=True, tag="Timelines"):
    jobs: dict[JobId, Timeline]  # only those that the broker knows of


class Catalogs(Struct, frozen=True, tag="Catalogs"):
    by_route: dict[str, Catalog]


class PoolFacts(Struct, frozen=True, tag="PoolFacts"):
    domains: SlotDomains


class PlannedInstance(Struct, frozen=True):
    type: str
    market: str
    dollars_per_hour: float | None


class Forecast(Struct, frozen=True):
    instances: tuple[PlannedInstance, ...]
    at_once: int
    limit: str  # why no more of the batch run at once; empty if they all do


class Forecasts(Struct, frozen=True, tag="Forecasts"):
    batches: tuple[Forecast, ...]


class Text(Struct, frozen=True, tag="Text"):
    text: str


class TailChunk(Struct, frozen=True, tag="Chunk"):
    attempt: str
    offset: int
    data: bytes
    errno: int = 0  # why a file cannot be read


class StreamAllowed(Struct, frozen=True, tag="StreamAllowed"):
    """A socket comes with it, whose other end is in the job. A StreamOver follows, on the same connection."""

    attempt: str


class StreamOver(Struct, frozen=True, tag="StreamOver"):
    problem: str  # empty if it was not reset


class Refused(Struct, frozen=True, tag="Refused"):
    message: str
    not_running: bool = False  # for a tail: the job has not started, or has ended
    may_pass: bool = False  # the question is worth asking again
    is_mistake: bool = False  # it names something that does not exist


Question = (
    AskStatus
    | AskWhy
    | AskCost
    | AskLogs
    | AskTail
    | AskTailFile
    | AskExec
    | AskForward
    | AskDrain
    | AskMetrics
    | AskTimelines
    | AskCatalogs
    | AskForecasts
    | AskPool
)
Answer = (
    Overview
    | Whys
    | Costs
    | Text
    | TailChunk
    | StreamAllowed
    | StreamOver
    | Refused
    | Metrics
    | Timelines
    | Catalogs
    | Forecasts
    | PoolFacts
)
B = TypeVar("B")


class Envelope(Struct, Generic[B], frozen=True):
    version: int
    body: B
