"""The planner in simulation: its bill and finishing time on three workloads, and its speed at scale.

Prices are made up, in the proportions of EC2's c, m and r families. Nothing here has run on AWS.
"""

import heapq
import itertools
import math
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from benchmarks.figure import Figure
from ec2e import settings
from ec2e.broker.plan.model import Group, Host, HostState, Offer, Readiness, Situation
from ec2e.broker.plan.pace import Pace
from ec2e.broker.plan.planner import plan
from ec2e.broker.plan.queue import Queue
from ec2e.protocol.fleet import Catalog, InstanceType, Launch, Market, usable_memory_mb
from ec2e.protocol.source import Shape
from ec2e.protocol.work import Resources

BOOT_SECONDS = 60
STAGE_SECONDS = 1
VCPU_LIMIT = 256
SEEDS = 3
# EC2's limits on launches, as token buckets that refill each second.
CALL_BUCKET, CALL_REFILL = 5, 2
INSTANCE_BUCKET, INSTANCE_REFILL = 1000, 2

ROUTE = settings.load(
    {
        "JOB_ROUTER_ROUTE_NAMES": "ec2",
        "JOB_ROUTER_ROUTE_EC2": 'SET EC2Route "ec2"',
        "EC2E_MARKET": "on-demand",
    }
).routes["ec2"]
TYPES = tuple(
    InstanceType(
        f"{family}.{cpus}", cpus, cpus * mb, usable_memory_mb(cpus * mb), on_demand_price=cpus * price
    )
    for family, mb, price in (("c", 2048, 0.03825), ("m", 4096, 0.0432), ("r", 8192, 0.0567))
    for cpus in (2, 4, 8, 16, 32, 48, 64, 96, 128, 192)
)
BY_NAME = {kind.name: kind for kind in TYPES}
CATALOG = Catalog("ami-0", "X86_64", "/dev/xvda", 8, {"a": "subnet-a", "b": "subnet-b"}, TYPES)


@dataclass(frozen=True)
class Job:
    owner: str
    need: Resources
    seconds: int


@dataclass(frozen=True)
class Outcome:
    dollars: float
    seconds: float  # until the last job ends


def _job(owner: str, cpus: int, gb: int, seconds: int) -> Job:
    return Job(owner, Resources(cpus, gb * 1024, 1024), seconds)


def many_short(rng: random.Random) -> list[Job]:
    return [_job("ann", 1, 1, rng.randint(30, 120)) for _ in range(10_000)]


def mixed_sizes(rng: random.Random) -> list[Job]:
    sizes = rng.choices(
        [(1, 1), (1, 4), (2, 4), (4, 8), (4, 24), (8, 16), (16, 48)], [8, 4, 4, 2, 1, 1, 0.4], k=2000
    )
    return [_job(rng.choice(["ann", "bob", "cy"]), cpus, gb, rng.randint(120, 1800)) for cpus, gb in sizes]


def few_long(rng: random.Random) -> list[Job]:
    sizes = rng.choices([(16, 60), (32, 100), (48, 300)], k=12)
    return [_job("ann", cpus, gb, rng.randint(2 * 3600, 8 * 3600)) for cpus, gb in sizes]


WORKLOADS = {"many short": many_short, "mixed sizes": mixed_sizes, "few long and large": few_long}


def _price(kind: InstanceType) -> float:
    assert kind.on_demand_price is not None
    return kind.on_demand_price


def perfect_packing(jobs: list[Job]) -> Outcome:
    """The cheapest blend of types that supplies the cpu-seconds and memory-seconds, with jobs as a fluid."""
    cpu = sum(job.need.cpus * job.seconds for job in jobs)
    memory = sum(job.need.memory_mb * job.seconds for job in jobs)
    bills = [max(cpu / t.cpus, memory / t.usable_memory_mb) * _price(t) for t in TYPES]
    # With two constraints, the optimum of the linear programme uses two types at most.
    for a, b in itertools.combinations(TYPES, 2):
        if determinant := a.cpus * b.usable_memory_mb - b.cpus * a.usable_memory_mb:
            of_a = (cpu * b.usable_memory_mb - memory * b.cpus) / determinant
            of_b = (memory * a.cpus - cpu * a.usable_memory_mb) / determinant
            if of_a >= 0 and of_b >= 0:
                bills.append(of_a * _price(a) + of_b * _price(b))
    return Outcome(min(bills) / 3600, max(cpu / VCPU_LIMIT, *(job.seconds for job in jobs)))


def one_instance_each(jobs: list[Job]) -> Outcome:
    """Each job boots the cheapest type that fits, which ends with it. Any job that fits the limit starts."""
    waiting: dict[str, deque[tuple[int, Job]]] = {}
    for number, job in enumerate(jobs):
        kind = min((t for t in TYPES if job.need.fits_in(t.room())), key=_price)
        waiting.setdefault(kind.name, deque()).append((number, job))
    running: list[tuple[int, int]] = []
    now, free, dollars = 0, VCPU_LIMIT, 0.0
    while running or any(waiting.values()):
        if fitting := [name for name, line in waiting.items() if line and BY_NAME[name].cpus <= free]:
            kind = BY_NAME[min(fitting, key=lambda name: waiting[name][0][0])]
            seconds = STAGE_SECONDS + BOOT_SECONDS + waiting[kind.name].popleft()[1].seconds
            heapq.heappush(running, (now + seconds, kind.cpus))
            free -= kind.cpus
            dollars += _price(kind) * (seconds - STAGE_SECONDS) / 3600
        else:
            now, cpus = heapq.heappop(running)
            free += cpus
    return Outcome(dollars, now)


class Simulation:
    """A broker and a cloud around the real planner. `jobs` are submitted at once; time is in seconds."""

    def __init__(
        self, jobs: list[Job], limits: settings.Limits, vcpu_limit: int | None, tick: int = 1
    ) -> None:
        self._tick = tick  # events are put off to a multiple of this
        self.limits, self.vcpu_limit = limits, vcpu_limit
        self.queue = Queue()
        self.hosts: dict[str, Host] = {}
        self.now = self.finished = 0
        self.dollars = 0.0
        self.launches: list[tuple[int, int]] = []  # when, and how many instances
        self.started: dict[int, int] = {}  # when, by job
        self.passes: list[float] = []  # cpu seconds
        self._placed: Counter[tuple[str, str]] = Counter()
        self._served: dict[str, float] = {}
        self._ends: deque[int] = deque()
        self._idle_since: dict[str, int] = {}
        self._events: list[tuple[int, int, Callable[[], None]]] = []
        self._pace = Pace()
        self._serial = itertools.count()
        self._jobs: list[tuple[Job, Group, int]] = []
        self._readiness: dict[int, Readiness] = {}
        for order, job in enumerate(jobs):
            self.submit(0, job, order)

    def submit(self, when: int, job: Job, order: int) -> None:
        self._after(when, self._put, len(self._jobs), Readiness.UNCLAIMED)
        self._jobs.append((job, Group("ec2", job.owner, Shape(job.need)), order))

    def run(self) -> Outcome:
        while self._events:
            self.now = self._events[0][0]
            while self._events and self._events[0][0] == self.now:
                heapq.heappop(self._events)[2]()
            self.step()
        if self.queue:
            raise RuntimeError(f"the planner left {len(self.queue)} jobs waiting for ever")
        return Outcome(self.dollars, self.finished)

    def step(self) -> None:
        while self._ends and self._ends[0] <= self.now - 2:
            self._ends.popleft()
        hosts = list(self.hosts.values())
        cpus = None if self.vcpu_limit is None else self.vcpu_limit - sum(host.room.cpus for host in hosts)
        offers = {"ec2": Offer(ROUTE, CATALOG, frozenset(), ROUTE.market, None, cpus)}
        situation = Situation(
            hosts, offers, self.limits, self._placed, {}, {"ec2": len(self._ends)}, self._served
        )
        started = time.process_time()
        decided = plan(self.queue, situation)
        self.passes.append(time.process_time() - started)
        for job, host in decided.place:
            self._start(int(job), host)
        for job in decided.claim:
            self._put(int(job), Readiness.STAGING)
            self._after(STAGE_SECONDS, self._staged, int(job))
        for job in decided.release:
            self._put(int(job), Readiness.UNCLAIMED)
        admitted = self._pace.admit(decided.launch, self.now)
        for launch in admitted:
            self._launch(launch)
        if admitted != decided.launch:
            self._after(1, lambda: None)
        for host in decided.retire:
            self.hosts[host] = replace(self.hosts[host], state=HostState.CLOSED)
            self._rest(host)
        if admitted or decided.retire:
            self.step()

    def _after(self, seconds: int, action: Callable[..., None], *arguments: object) -> None:
        when = math.ceil((self.now + seconds) / self._tick) * self._tick
        event: Callable[[], None] = partial(action, *arguments)
        heapq.heappush(self._events, (when, next(self._serial), event))

    def _put(self, number: int, readiness: Readiness) -> None:
        self._readiness[number] = readiness
        _, group, order = self._jobs[number]
        self.queue.put(str(number), group, (0, order), readiness)

    def _staged(self, number: int) -> None:
        if self._readiness[number] is Readiness.STAGING:
            self._put(number, Readiness.READY)

    def _launch(self, launch: Launch) -> None:
        kind = min((BY_NAME[pool.type] for pool in launch.pools), key=_price)
        room = kind.room(launch.room.disk_mb)
        self.launches.append((self.now, launch.count))
        for _ in range(launch.count):
            name = f"i-{next(self._serial)}"
            self.hosts[name] = Host(
                name, "ec2", kind.name, Market.ON_DEMAND, room, room, _price(kind), HostState.BOOTING, True
            )
            self.dollars -= _price(kind) * self.now / 3600
            self._after(BOOT_SECONDS, self._booted, name)

    def _booted(self, name: str) -> None:
        self.hosts[name] = replace(self.hosts[name], state=HostState.UP)
        self._rest(name)

    def _start(self, number: int, name: str) -> None:
        job, host = self._jobs[number][0], self.hosts[name]
        self.queue.discard(str(number))
        self.hosts[name] = replace(host, free=host.free - job.need, idle=False)
        self._idle_since.pop(name, None)
        self._placed["ec2", job.owner] += 1
        self._served[job.owner] = self.started[number] = self.now
        self._after(job.seconds, self._end, job, name)

    def _end(self, job: Job, name: str) -> None:
        host = self.hosts[name]
        free = host.free + job.need
        self.hosts[name] = replace(host, free=free, idle=free == host.room)
        self._placed["ec2", job.owner] -= 1
        self._ends.append(self.now)
        self.finished = self.now
        self._rest(name)

    def _rest(self, name: str) -> None:
        if self.hosts[name].idle:
            self._idle_since[name] = self.now
            closed = self.hosts[name].state is HostState.CLOSED
            self._after(0 if closed else ROUTE.idle_timeout, self._power_off, name, self.now)

    def _power_off(self, name: str, idle_since: int) -> None:
        if self._idle_since.get(name) == idle_since:
            del self._idle_since[name]
            self.dollars += (self.hosts.pop(name).price or 0.0) * self.now / 3600


def workload(name: str, seed: int) -> dict[str, Outcome]:
    """The planner and its two yardsticks, with the vCPU limit as the only limit."""
    jobs = WORKLOADS[name](random.Random(seed))
    return {
        "planner": Simulation(jobs, settings.Limits(), VCPU_LIMIT).run(),
        "one each": one_instance_each(jobs),
        "bound": perfect_packing(jobs),
    }


def _timed(queue: Queue, situation: Situation) -> float:
    def once() -> float:
        started = time.process_time()
        plan(queue, situation)
        return time.process_time() - started

    return min(once() for _ in range(3))


def pass_seconds(jobs: int, instances: int) -> dict[str, float]:
    """CPU time, with 20 owners and 5 sizes, of a pass that places every job and of one on a full fleet."""
    rng, ready, unclaimed = random.Random(1), Queue(), Queue()
    for number in range(jobs):
        group = Group("ec2", f"u{rng.randrange(20)}", Shape(Resources(1, 1024 * rng.randint(1, 5), 1024)))
        ready.put(str(number), group, (0, number), Readiness.READY)
        unclaimed.put(str(number), group, (0, number), Readiness.UNCLAIMED)
    kind = BY_NAME["m.32"]
    room = kind.room()
    empty = [
        Host(f"i-{n}", "ec2", kind.name, Market.ON_DEMAND, room, room, _price(kind), HostState.UP, True)
        for n in range(instances)
    ]
    full = [replace(host, free=Resources(), idle=False) for host in empty]
    offers = {"ec2": Offer(ROUTE, CATALOG, frozenset(), ROUTE.market, None)}
    limits = settings.Limits(max_instances=instances)
    return {
        name: _timed(queue, Situation(hosts, offers, limits, {}, {}, {}))
        for name, queue, hosts in (
            ("pass placing all", ready, empty),
            ("pass on a full fleet", unclaimed, full),
        )
    }


def ramp(jobs: int, instances: int) -> Iterator[Figure]:
    """From no fleet, with twenty jobs to an instance: what is asked of EC2, and how fast."""
    simulation = Simulation(
        [Job("ann", Resources(1, 12_000, 1024), 7200)] * jobs,
        settings.Limits(None, instances),
        None,
        BOOT_SECONDS,
    )
    simulation.run()
    calls = [(when, 1) for when, _ in simulation.launches]
    yield Figure("from no fleet: instances launched", sum(count for _, count in simulation.launches))
    yield Figure("  launch calls", len(calls))
    yield Figure("  last launch after", calls[-1][0], "s")
    yield Figure("  most of EC2's bucket of calls used", _deepest(calls, CALL_REFILL), at_most=CALL_BUCKET)
    deepest = _deepest(simulation.launches, INSTANCE_REFILL)
    yield Figure("  most of its bucket of instances used", deepest, at_most=INSTANCE_BUCKET)
    yield Figure("  slowest pass", 1000 * max(simulation.passes), "ms", at_most=1000)


def _deepest(draws: list[tuple[int, int]], refill: int) -> int:
    """How large a token bucket must be to allow these draws, each a time and an amount."""
    deepest = used = before = 0
    for when, amount in draws:
        used, before = max(0, used - (when - before) * refill) + amount, when
        deepest = max(deepest, used)
    return deepest


def at_scale(scale: float) -> Iterator[Figure]:
    sizes = [(round(jobs * scale), round(jobs * scale / 20)) for jobs in (10_000, 100_000)]
    small, large = (pass_seconds(*size) for size in sizes)
    for name in large:
        yield Figure(f"{name}, {sizes[0][0]:,} jobs", 1000 * small[name], "ms")
        yield Figure(
            f"  {sizes[1][0]:,} jobs on {sizes[1][1]:,} instances", 1000 * large[name], "ms", at_most=1000
        )
        yield Figure("  ratio", large[name] / small[name], "times", at_most=12)
    yield from ramp(*sizes[1])


def bills(scale: float) -> Iterator[Figure]:
    for name, seed in itertools.product(WORKLOADS, range(1, math.ceil(SEEDS * scale) + 1)):
        ours, each, bound = workload(name, seed).values()
        most = None if WORKLOADS[name] is few_long else 1.15
        yield Figure(f"{name}, seed {seed}: bill", ours.dollars, "dollars")
        yield Figure("  against one instance per job", ours.dollars / each.dollars, "times")
        yield Figure("  against perfect packing", ours.dollars / bound.dollars, "times", at_most=most)
        yield Figure("  last job ends after", ours.seconds, "s")
        yield Figure("  against one instance per job", ours.seconds / each.seconds, "times", at_most=1.1)
