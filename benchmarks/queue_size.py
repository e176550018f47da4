"""What a long queue costs while it waits behind a full fleet."""

import time
from collections import Counter
from collections.abc import Iterator

from benchmarks import usage
from benchmarks.figure import Figure
from benchmarks.jobs import Batch, fleet_of, wait_for
from ec2e.emulator.emulator import Emulator
from ec2e.emulator.pool import Pool

SIZES = (1000, 10_000)
WATCH_SECONDS = 10
_UNSEEN = "JobStatus == 1 && EC2WaitReason is undefined"


def _settle(pool: Pool) -> None:
    """Until every job runs or says why not, and the schedd's log of changes is still."""
    wait_for(lambda: not pool.queue("-constraint", _UNSEEN, "-limit", "1"), "every job to be routed", 2)
    changes = pool.directory / "spool" / "job_queue.log"
    wait_for(lambda: changes.stat().st_mtime < time.time() - 2, "the queue to settle", 0.2)


def _of_broker(figures: Counter[str]) -> float:
    return sum(value for part, value in figures.items() if usage.is_ec2e(part))


def at_rest(scale: float) -> Iterator[Figure]:
    with Emulator(fleet_of(1)) as emulator:
        pool, queued = emulator.pool, 0
        for size in (round(size * scale) for size in SIZES):
            batch = Batch(pool, size - queued, "sleep 3600")
            batch.submit()
            _settle(pool)
            yield Figure(
                f"{size:,} queued: routing the {size - queued:,} new", time.time() - batch.submitted, "s"
            )
            queued, before = size, usage.cpu_seconds(pool)
            time.sleep(WATCH_SECONDS)
            used, peaks = usage.cpu_seconds(pool) - before, Counter[str]()
            for part, mb in usage.peaks_mb(pool):
                peaks[part] += mb
            yield Figure("  broker's processes: peak memory", _of_broker(peaks), "MB", at_most=300)
            yield Figure(
                "  broker's processes: of a core", 100 * _of_broker(used) / WATCH_SECONDS, "%", at_most=5
            )
            for part in ("schedd", "router"):
                yield Figure(f"  {part}: peak memory", peaks[part], "MB")
                yield Figure(f"  {part}: of a core", 100 * used[part] / WATCH_SECONDS, "%")
