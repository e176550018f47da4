"""Which jobs must stop for the memory that they hold. No I/O."""

from collections.abc import Iterator, Mapping

from ec2e.agent.attempt import TakenAttempt
from ec2e.protocol.failures import Cause, Failure


def offenders(
    attempts: Mapping[str, TakenAttempt], held_mb: Mapping[str, int], capacity_mb: int
) -> Iterator[tuple[TakenAttempt, Failure]]:
    """A job that stated no request may pass its share, until the machine runs out."""
    running = [attempts[id] for id in held_mb if id in attempts and attempts[id].running]
    total = sum(held_mb[attempt.id] for attempt in running)
    over = [attempt for attempt in running if held_mb[attempt.id] > attempt.need.memory_mb]
    over.sort(key=lambda a: (not a.terms.limit_memory, a.need.memory_mb - held_mb[a.id]))
    for attempt in over:
        used = f"it used {held_mb[attempt.id]} MB"
        if attempt.terms.limit_memory:
            yield attempt, Failure(Cause.MEMORY, f"{used}, and its limit is {attempt.need.memory_mb} MB")
        elif total > capacity_mb:
            yield attempt, Failure(Cause.MEMORY, f"{used}, and the instance ran out of its {capacity_mb} MB")
        total -= held_mb[attempt.id]
