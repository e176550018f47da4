"""Keeps launches within EC2's request rates, however often the planner runs."""

from collections.abc import Iterable

from ec2e.protocol.fleet import Launch
from ec2e.protocol.structs import replace

# EC2's token buckets for one account and region: the size, and the refill each second.
CALLS, CALLS_PER_SECOND = 5, 2
INSTANCES, INSTANCES_PER_SECOND = 1000, 2


class Pace:
    def __init__(self) -> None:
        self._calls: float = CALLS
        self._instances: float = INSTANCES
        self._then = 0.0

    def admit(self, launches: Iterable[Launch], now: float) -> list[Launch]:
        """As much of `launches` as may be sent now. A later plan asks for the rest again."""
        elapsed, self._then = max(0.0, now - self._then), now
        self._calls = min(CALLS, self._calls + elapsed * CALLS_PER_SECOND)
        self._instances = min(INSTANCES, self._instances + elapsed * INSTANCES_PER_SECOND)
        admitted = []
        for launch in launches:
            if self._calls >= 1 and (count := min(launch.count, int(self._instances))):
                self._calls -= 1
                self._instances -= count
                admitted.append(replace(launch, count=count))
        return admitted
