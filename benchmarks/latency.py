"""One job at a time, from condor_submit to its terminate event."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figure import Figure
from benchmarks.jobs import local_pool, one_by_one, warm_instance
from ec2e.emulator.pool import Pool

JOBS, LOCAL_JOBS = 11, 3


def _one_by_one(where: str, pool: Pool, jobs: int, at_most: float | None = None) -> list[Figure]:
    seconds = one_by_one(pool, max(1, jobs))
    return [
        Figure(f"{where}, median of {len(seconds)}", statistics.median(seconds), "s", at_most=at_most),
        Figure("  fastest", min(seconds), "s"),
        Figure("  slowest", max(seconds), "s"),
    ]


def one_job(scale: float) -> Iterator[Figure]:
    """Side by side, since the local pool spends nearly all its time waiting for the negotiator."""
    with local_pool() as pool, ThreadPoolExecutor() as thread:
        local = thread.submit(_one_by_one, "local pool", pool, round(LOCAL_JOBS * scale))
        with warm_instance() as emulator:
            yield from _one_by_one("warm instance", emulator.pool, round(JOBS * scale), at_most=1.2)
        yield from local.result()
