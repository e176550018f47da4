"""Which attempts the instance can take, and which of them may use its disk and its cpus now. No I/O.

While jobs are short, the broker sends some ahead of the room for them. So the next job's input is on disk
when a job's process ends, and that job's result goes up while the next one runs.
"""

from collections.abc import Collection

from ec2e.agent.actions import FoundHardware
from ec2e.agent.attempt import TakenAttempt
from ec2e.protocol.work import Resources
from ec2e.settings.knobs import ACCOUNTS_PER_CPU


def seat(
    need: Resources, others: Collection[TakenAttempt], hardware: FoundHardware
) -> tuple[int, tuple[str, ...]] | None:
    """Gives the attempt a free slot number and its GPUs, or None if a short wait would not give it room."""
    capacity, live = hardware.capacity, [attempt for attempt in others if not attempt.ended]
    numbers = set(range(1, capacity.cpus * ACCOUNTS_PER_CPU + 1)) - {attempt.slot for attempt in others}
    gpus = [gpu for gpu in hardware.gpus if not any(gpu in attempt.gpus for attempt in live)]
    disk_mb = capacity.disk_mb - sum(attempt.need.disk_mb for attempt in live)
    if numbers and need.fits_in(Resources(capacity.cpus, capacity.memory_mb, disk_mb, len(gpus))):
        return min(numbers), tuple(gpus[: need.gpus])
    return None


def may_end_early(attempts: Collection[TakenAttempt], capacity: Resources) -> bool:
    """Says whether an end may be reported before the sandbox is deleted.

    The broker sends a new job as soon as it hears, and that job needs a free account.
    """
    return sum(attempt.ended for attempt in attempts) < capacity.cpus


def share_out(attempts: Collection[TakenAttempt], capacity: Resources) -> None:
    """Gives disk and cpus to attempts in order of arrival, so small jobs do not pass a large one."""
    disk_mb = capacity.disk_mb - sum(attempt.need.disk_mb for attempt in attempts if attempt.has_disk)
    busy = sum((attempt.need for attempt in attempts if attempt.uses_cpus), Resources())
    cpus, memory_mb = capacity.cpus - busy.cpus, capacity.memory_mb - busy.memory_mb
    for attempt in attempts:
        if not attempt.has_disk and not attempt.stopped:  # it waits only for a sandbox to be deleted
            disk_mb -= attempt.need.disk_mb
            attempt.has_disk = disk_mb >= 0
        if attempt.waiting:
            cpus, memory_mb = cpus - attempt.need.cpus, memory_mb - attempt.need.memory_mb
            attempt.has_cpus = cpus >= 0 and memory_mb >= 0
