"""How fast attempts are ending, and so how much is worth doing ahead of the room for it."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from ec2e.broker import timings
from ec2e.broker.records import Attempt
from ec2e.protocol.work import Resources

# One short job after another happens by chance, and what was sent behind long ones has to come back.
_BY_CHANCE = 3


class _Ending(NamedTuple):
    time: float
    attempt: Attempt
    short: bool


class CompletionRate:
    def __init__(self) -> None:
        self._endings: deque[_Ending] = deque()

    def note(self, attempt: Attempt, has_result: bool, now: float) -> None:
        self._recent(now).append(_Ending(now, attempt, has_result and attempt.usage.wall < timings.SHORT_JOB))

    def by_route(self, now: float) -> Counter[str]:
        return Counter(ending.attempt.route for ending in self._recent(now))

    def ahead(self, now: float) -> dict[str, Resources]:
        """By instance, what half of its short jobs needed: a line of about a second."""
        needs = defaultdict(list)
        for ending in self._recent(now):
            if ending.short:
                needs[ending.attempt.instance].append(ending.attempt.need)
        return {instance: sum(short[_BY_CHANCE::2], Resources()) for instance, short in needs.items()}

    def _recent(self, now: float) -> deque[_Ending]:
        while self._endings and self._endings[0].time < now - timings.SHORT_JOB:
            self._endings.popleft()
        return self._endings
