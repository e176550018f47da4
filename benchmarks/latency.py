"""One job at a time, from condor_submit to its terminate event; and one command in a running job."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figure import Figure
from benchmarks.jobs import Batch, local_pool, one_by_one, wait_for, warm_instance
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


def one_command(scale: float) -> Iterator[Figure]:
    with warm_instance() as emulator:
        pool, job = emulator.pool, Batch(emulator.pool, script="sleep 600")
        job.submit()
        wait_for(lambda: "\n001 (" in (job.directory / "log").read_text(), "the job to start")
        emulator.cloud.add_fault("latency=0.03")
        seconds = []
        for _ in range(max(1, round(JOBS * scale))):
            began = time.time()
            said = pool.run(["ec2e", "exec", f"{job.cluster}.0", "--", "date", "+%s.%N"], pool.host.users[0])
            seconds.append(float(said.stdout) - began)
    yield Figure(
        f"ec2e exec, to its command's start, median of {len(seconds)}", statistics.median(seconds), "s"
    )
    yield Figure("  slowest", max(seconds), "s", at_most=2)
