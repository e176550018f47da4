"""One job at a time, from condor_submit to its terminate event; and the AWS requests of an idle broker."""

import random
import statistics
import time
from collections.abc import Iterator

from benchmarks.figure import Figure
from benchmarks.jobs import Batch, local_pool, wait_for, warm_instance
from ec2e.emulator.emulator import Emulator
from ec2e.emulator.pool import Pool

JOBS, LOCAL_JOBS = 9, 3
IDLE_SECONDS = 60


def _one_by_one(where: str, pool: Pool, jobs: int, at_most: float | None = None) -> Iterator[Figure]:
    pauses, seconds = random.Random(1), []
    for _ in range(max(1, jobs)):
        time.sleep(pauses.random())  # or each would come at the same point of the daemons' polls
        seconds.append(Batch(pool).run())
    yield Figure(f"{where}, median of {len(seconds)}", statistics.median(seconds), "s", at_most=at_most)
    yield Figure("  fastest", min(seconds), "s")
    yield Figure("  slowest", max(seconds), "s")


def one_job(scale: float) -> Iterator[Figure]:
    with warm_instance() as emulator:
        yield from _one_by_one("warm instance", emulator.pool, round(JOBS * scale), at_most=3)
    # The local pool spends its time waiting for the negotiator, so the idle broker is watched meanwhile.
    with Emulator() as idle, local_pool() as pool:
        wait_for(lambda: (calls := idle.cloud.calls()) and calls[-1].time < time.time() - 2, "quiet", 0.5)
        began, calls = time.monotonic(), len(idle.cloud.calls())
        yield from _one_by_one("local pool", pool, round(LOCAL_JOBS * scale))
        time.sleep(max(0, began + IDLE_SECONDS * scale - time.monotonic()))
        minutes = (time.monotonic() - began) / 60
        yield Figure("AWS requests a minute with no jobs", len(idle.cloud.calls(calls)) / minutes, at_most=10)
