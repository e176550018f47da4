"""What a batch of jobs would cost by other ways of running it than the planner's."""

import heapq
import itertools
from collections import deque

from benchmarks.simulation import BOOT_SECONDS, BY_NAME, ROUTE, STAGE_SECONDS, TYPES, Job, Outcome, price
from ec2e.protocol.fleet import InstanceType
from ec2e.protocol.work import Resources

VCPU_LIMIT = 256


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


def best_fixed_fleet(jobs: list[Job]) -> Outcome:
    """Tries fleets of c and m instances that fill the limit, and gives the cheapest in hindsight."""
    fleets = (
        [BY_NAME[f"c.{cpus}"]] * (lean // cpus) + [BY_NAME[f"m.{cpus}"]] * ((VCPU_LIMIT - lean) // cpus)
        for cpus in (16, 32)
        for lean in range(0, VCPU_LIMIT, 32)
    )
    return min((_backfilled(jobs, fleet) for fleet in fleets), key=lambda outcome: outcome.dollars)


def _backfilled(jobs: list[Job], fleet: list[InstanceType]) -> Outcome:
    """Free room takes the oldest job that fits, with no shares for owners and none saved for a large job."""
    waiting: dict[Resources, deque[tuple[int, Job]]] = {}
    for number, job in enumerate(jobs):
        waiting.setdefault(job.need, deque()).append((number, job))
    least_mb = min(need.memory_mb // need.cpus for need in waiting)
    free = [kind.room() for kind in fleet]
    ends = [BOOT_SECONDS] * len(fleet)
    freed = [(BOOT_SECONDS, host, -1) for host in range(len(fleet))]  # when, where, and by which job
    while freed:
        now, host, number = heapq.heappop(freed)
        ends[host] = now
        if number >= 0:
            free[host] += jobs[number].need
        while fitting := [need for need, line in waiting.items() if line and need.fits_in(free[host])]:
            # It prefers a job that leaves enough memory for the other free cpus.
            left = {need: free[host] - need for need in fitting}
            usable = [need for need in fitting if left[need].memory_mb >= left[need].cpus * least_mb]
            number, job = waiting[min(usable or fitting, key=lambda need: waiting[need][0][0])].popleft()
            free[host] -= job.need
            heapq.heappush(freed, (now + job.seconds, host, number))
    dollars = sum((end + ROUTE.idle_timeout) * price(kind) for end, kind in zip(ends, fleet, strict=True))
    return Outcome(dollars / 3600, max(ends))
