"""The `ec2e` commands, and a large cluster's hold and removal, beside 100,000 jobs and a year of costs."""

import contextlib
import resource
import statistics
import time
from collections.abc import Iterator
from datetime import date, timedelta
from typing import NamedTuple

from benchmarks import past_costs, usage
from benchmarks.figure import Figure
from benchmarks.jobs import STAND_INS, Batch, wait_for
from benchmarks.large_site import ROOM, metric, submit_others
from benchmarks.stand_ins import LONG_JOB_MB
from ec2e.emulator.host import EmulatorHost
from ec2e.emulator.pool import Pool

OTHER_JOBS, CLUSTER_JOBS, RUNNING_SHARE = 90_000, 10_000, 0.1
OWNERS, JOBS_A_DAY = 100, 1000
SAMPLES = 5
TIMES_CONDOR_Q, QUICK_SECONDS = 2, 0.3  # A command that answers one question must be within either.
_LIMITS = """
EC2E_MAX_INSTANCES = 1000
EC2E_MAX_HOURLY_COST = 1000
EC2E_MONTHLY_BUDGET = 1000000
EC2E_OWNER_MONTHLY_BUDGET = 1000000
"""


class Took(NamedTuple):
    seconds: float
    cpu_seconds: float  # the command's, and the daemons' meanwhile


def _cpu_seconds(pool: Pool) -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime + usage.cpu_seconds(pool).total()


def timed(pool: Pool, command: str, samples: int = SAMPLES, as_admin: bool = False) -> Took:
    """The median of the seconds, and the mean of the CPU time."""
    user, seconds, before = None if as_admin else pool.host.users[0], [], _cpu_seconds(pool)
    for _ in range(samples):
        began = time.monotonic()
        done = pool.run(command.split(), user, check=False)
        seconds.append(time.monotonic() - began)
        if done.returncode > 1 or not done.stdout:  # 1 says that a job needs someone to act
            raise RuntimeError(f"{command} failed: {done.stderr}")
    return Took(statistics.median(seconds), (_cpu_seconds(pool) - before) / samples)


def _figures(what: str, took: Took, at_most: float | None = None) -> Iterator[Figure]:
    yield Figure(what, took.seconds, "s", at_most=at_most and round(at_most, 2))
    yield Figure("  CPU, with the daemons'", took.cpu_seconds, "s")


def _jobs_in(pool: Pool, *states: str) -> float:
    return sum(metric(pool, f'ec2e_jobs{{route="ec2",state="{state}"}}') for state in states)


def _running_of(jobs: int) -> int:
    return max(1, round(jobs * RUNNING_SHARE))


def _wait_until_settled(pool: Pool, jobs: int) -> None:
    wait_for(lambda: _jobs_in(pool, "running") >= _running_of(jobs), "jobs to run", 2)
    unseen = ("-constraint", "WantAWS && JobStatus == 1 && EC2WaitReason is undefined", "-limit", "1")
    wait_for(lambda: not pool.queue(*unseen), "every job to say why it waits", 5)


@contextlib.contextmanager
def crowded_pool(scale: float) -> Iterator[tuple[Pool, Batch]]:
    """Gives it with its one large cluster for EC2, of which a tenth runs and the rest waits."""
    jobs = round(CLUSTER_JOBS * scale)
    running = _running_of(jobs)
    with EmulatorHost() as host:
        pool = Pool(host, ec2e=True, config=f"{STAND_INS}{ROOM}{_LIMITS}EC2E_MAX_JOBS = {running}\n")
        owners = [host.users[0].name, *(f"owner{n}" for n in range(1, round(OWNERS * scale)))]
        past_costs.store(str(pool.directory / "spool" / "ec2e.db"), owners, round(JOBS_A_DAY * scale))
        pool.start()
        Batch(pool).run()
        cluster = Batch(pool, jobs, commands=f"request_memory = {LONG_JOB_MB}")
        cluster.submit()
        submit_others(pool, round(OTHER_JOBS * scale))
        _wait_until_settled(pool, jobs)
        yield pool, cluster


def quick_commands(pool: Pool, cluster: int, jobs: int) -> Iterator[Figure]:
    baseline = timed(pool, f"condor_q {cluster}.0")
    yield from _figures("condor_q of one job", baseline)
    target = max(TIMES_CONDOR_Q * baseline.seconds, QUICK_SECONDS)
    month = f"--since {date.today() - timedelta(30)}"
    for what, command in {
        "status": "status",
        "why, of a running job": f"why {cluster}.0",
        "why, of a waiting job": f"why {cluster}.{jobs - 1}",
        "why, of a job that no route takes": f"why {cluster + 1}.0",
        "why, of a finished job": f"why {cluster - 1}.0",
        "cost, of a month": f"cost {month}",
    }.items():
        yield from _figures(f"ec2e {what}", timed(pool, f"ec2e {command}"), target)
    yield from _figures("ec2e cost, for an admin", timed(pool, f"ec2e cost {month}", as_admin=True), target)
    for command in ("metrics", "drain --undo"):
        yield from _figures(f"ec2e {command}", timed(pool, f"ec2e {command}", as_admin=True))


def long_commands(pool: Pool, cluster: int) -> Iterator[Figure]:
    for what, command in {
        "condor_q -nobatch of the cluster": f"condor_q -nobatch {cluster}",
        "ec2e why, of the cluster": f"ec2e why {cluster}",
        "ec2e estimate, of the cluster": f"ec2e estimate {cluster} --runtime 1h",
        "condor_q -nobatch of every job": "condor_q -nobatch",
        "ec2e why, of every job": "ec2e why",
    }.items():
        yield from _figures(what, timed(pool, command, 1))
    year = f"ec2e cost --since {date.today() - timedelta(past_costs.DAYS)}"
    yield from _figures("a user's year, by job", timed(pool, f"{year} --by job", 1))
    for key in ("owner", "day", "kind", "type", "job"):
        yield from _figures(f"the site's year, by {key}", timed(pool, f"{year} --by {key}", 1, as_admin=True))


def changes_of_status(pool: Pool, cluster: Batch, jobs: int) -> Iterator[tuple[str, Took, Took]]:
    """Each until the log has every job's event. The baseline is a cluster as large that EC2E never sees."""
    local = Batch(pool, jobs, commands="+WantAWS = False")
    local.submit()
    for tool, event in (("condor_hold", 12), ("condor_release", 13), ("condor_rm", 9)):
        if tool == "condor_rm":  # or a small cluster is removed before any job has started again
            _wait_until_settled(pool, jobs)
        without, took = (_until_logged(pool, tool, batch, event, jobs) for batch in (local, cluster))
        yield tool, took, without


def hold_and_removal(pool: Pool, cluster: Batch, jobs: int) -> Iterator[Figure]:
    for tool, took, without in changes_of_status(pool, cluster, jobs):
        yield from _figures(f"{tool} of {jobs:,} idle local jobs", without)
        yield from _figures("  of as many on EC2, a tenth running", took)


def _until_logged(pool: Pool, tool: str, batch: Batch, event: int, jobs: int) -> Took:
    began, before = time.monotonic(), _cpu_seconds(pool)
    pool.run([tool, str(batch.cluster)], pool.host.users[0], timeout=None)
    log, start = batch.directory / "log", f"\n{event:03} (".encode()
    wait_for(lambda: log.read_bytes().count(start) >= jobs, f"the events of {tool}", 0.2)
    return Took(time.monotonic() - began, _cpu_seconds(pool) - before)


def beside_a_large_site(scale: float) -> Iterator[Figure]:
    jobs = round(CLUSTER_JOBS * scale)
    with crowded_pool(scale) as (pool, cluster):
        yield from quick_commands(pool, cluster.cluster, jobs)
        yield from long_commands(pool, cluster.cluster)
        yield from hold_and_removal(pool, cluster, jobs)
        yield Figure("broker's peak memory", usage.of_ec2e(usage.peaks_by_part(pool)), "MB", at_most=500)
