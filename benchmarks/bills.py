"""The planner's bill and finishing time on three workloads, against two yardsticks."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterator

from benchmarks.figure import Figure
from benchmarks.simulation import (
    BOOT_SECONDS,
    BY_NAME,
    STAGE_SECONDS,
    TYPES,
    Job,
    Outcome,
    Simulation,
    price,
)
from ec2e import settings
from ec2e.protocol.work import Resources

VCPU_LIMIT = 256
SEEDS = 3
UNTUNED_SEEDS = range(101, 111)  # of mixed sizes. No setting of the planner was chosen on them.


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


def perfect_packing(jobs: list[Job]) -> Outcome:
    """The cheapest blend of types that supplies the cpu-seconds and memory-seconds, with jobs as a fluid."""
    cpu = sum(job.need.cpus * job.seconds for job in jobs)
    memory = sum(job.need.memory_mb * job.seconds for job in jobs)
    bills = [max(cpu / t.cpus, memory / t.usable_memory_mb) * price(t) for t in TYPES]
    # With two constraints, the optimum of the linear programme uses two types at most.
    for a, b in itertools.combinations(TYPES, 2):
        if determinant := a.cpus * b.usable_memory_mb - b.cpus * a.usable_memory_mb:
            of_a = (cpu * b.usable_memory_mb - memory * b.cpus) / determinant
            of_b = (memory * a.cpus - cpu * a.usable_memory_mb) / determinant
            if of_a >= 0 and of_b >= 0:
                bills.append(of_a * price(a) + of_b * price(b))
    return Outcome(min(bills) / 3600, max(cpu / VCPU_LIMIT, *(job.seconds for job in jobs)))


def one_instance_each(jobs: list[Job]) -> Outcome:
    """Each job boots the cheapest type that fits, which ends with it. Any job that fits the limit starts."""
    waiting: dict[str, deque[tuple[int, Job]]] = {}
    for number, job in enumerate(jobs):
        kind = min((t for t in TYPES if job.need.fits_in(t.room())), key=price)
        waiting.setdefault(kind.name, deque()).append((number, job))
    running: list[tuple[int, int]] = []
    now, free, dollars = 0, VCPU_LIMIT, 0.0
    while running or any(waiting.values()):
        if fitting := [name for name, line in waiting.items() if line and BY_NAME[name].cpus <= free]:
            kind = BY_NAME[min(fitting, key=lambda name: waiting[name][0][0])]
            seconds = STAGE_SECONDS + BOOT_SECONDS + waiting[kind.name].popleft()[1].seconds
            heapq.heappush(running, (now + seconds, kind.cpus))
            free -= kind.cpus
            dollars += price(kind) * (seconds - STAGE_SECONDS) / 3600
        else:
            now, cpus = heapq.heappop(running)
            free += cpus
    return Outcome(dollars, now)


def compare(scale: float) -> Iterator[Figure]:
    seeds = dict.fromkeys(WORKLOADS, range(1, SEEDS + 1)) | {"mixed sizes": UNTUNED_SEEDS}
    cases = [(name, seed) for name, own in seeds.items() for seed in own[: math.ceil(len(own) * scale)]]
    for name, seed in cases:
        jobs = WORKLOADS[name](random.Random(seed))
        ours = Simulation(jobs, settings.Limits(), VCPU_LIMIT).run()
        each, bound = one_instance_each(jobs), perfect_packing(jobs)
        most = {many_short: 1.15, mixed_sizes: 1.12}.get(WORKLOADS[name])
        yield Figure(f"{name}, seed {seed}: bill", ours.dollars, "dollars")
        yield Figure("  against one instance per job", ours.dollars / each.dollars, "times")
        yield Figure("  against perfect packing", ours.dollars / bound.dollars, "times", at_most=most)
        yield Figure("  last job ends after", ours.seconds, "s")
        yield Figure("  against one instance per job", ours.seconds / each.seconds, "times", at_most=1.1)
