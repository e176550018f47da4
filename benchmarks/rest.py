"""What EC2E costs while nothing changes: with no jobs, and with a long queue behind a full fleet."""

import time
from collections.abc import Iterator

from benchmarks import usage
from benchmarks.figure import Figure
from benchmarks.jobs import Batch, fleet_of, wait_for
from ec2e.emulator.emulator import Emulator
from ec2e.emulator.pool import Pool

IDLE_MINUTES = 2  # long enough for its survey of EC2 and SQS
SIZES = (1000, 10_000)
WATCH_SECONDS = 10
_UNSEEN = "JobStatus == 1 && EC2WaitReason is undefined"


def no_jobs(scale: float) -> Iterator[Figure]:
    """From the end of the broker's first long poll, which leaves out the calls that it starts with."""
    with Emulator() as emulator:
        cloud, minutes = emulator.cloud, IDLE_MINUTES * scale
        wait_for(lambda: sum(c.operation == "ReceiveMessage" for c in cloud.calls()) > 2, "a long poll", 0.5)
        before = len(cloud.calls())
        time.sleep(60 * minutes)
        yield Figure("AWS requests a minute", len(cloud.calls(before)) / minutes, at_most=10)


def _settle(pool: Pool) -> None:
    """Until every job runs or says why not, and the schedd's log of changes is still."""
    wait_for(lambda: not pool.queue("-constraint", _UNSEEN, "-limit", "1"), "every job to be routed", 2)
    changes = pool.directory / "spool" / "job_queue.log"
    wait_for(lambda: changes.stat().st_mtime < time.time() - 2, "the queue to settle", 0.2)


def long_queue(scale: float) -> Iterator[Figure]:
    with Emulator(fleet_of(1)) as emulator:
        pool, queued = emulator.pool, 0
        for size in (round(size * scale) for size in SIZES):
            Batch(pool, size - queued, "sleep 3600").submit()
            _settle(pool)
            queued, before = size, usage.cpu_seconds(pool)
            began = time.monotonic()
            time.sleep(WATCH_SECONDS)
            seconds, used = time.monotonic() - began, usage.cpu_seconds(pool) - before
            peaks = usage.peaks_by_part(pool)
            yield Figure(f"{size:,} queued: broker's peak memory", usage.of_ec2e(peaks), "MB", at_most=300)
            yield Figure("  broker's share of a core", 100 * usage.of_ec2e(used) / seconds, "%", at_most=5)
            for part in ("schedd", "router"):
                yield Figure(f"  {part}'s peak memory", peaks[part], "MB")
                yield Figure(f"  {part}'s share of a core", 100 * used[part] / seconds, "%")
