"""Who spent what. Every second of an instance is booked once: to its jobs, or as boot or idle time."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ec2e.broker.records import Spend, Table
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources

DAY = 86400


def day_of(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(moment))


def shares(needs: Sequence[Resources], room: Resources) -> list[float]:
    """Each job pays for its largest fraction of cpus, memory or GPUs, and together at most the whole."""
    fractions = [
        max(
            need.cpus / max(room.cpus, 1),
            need.memory_mb / max(room.memory_mb, 1),
            need.gpus / max(room.gpus, 1),
        )
        for need in needs
    ]
    scale = max(1.0, sum(fractions))
    return [fraction / scale for fraction in fractions]


def days_between(start: float, end: float) -> Iterator[tuple[str, float]]:
    """Each UTC day that the interval touches, with its seconds."""
    while start < end:
        stop = min(end, (start // DAY + 1) * DAY)
        yield day_of(start), stop - start
        start = stop


class Ledger:
    def __init__(self, rows: Table[Spend]) -> None:
        self._rows = rows
        self._months: dict[str, dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(float))
        for row in rows.values():
            self._months[row.day[:7]][row.route, row.owner] += row.dollars
        self.uncopied = set(sorted(self._months)[-1:])  # months whose copy in S3 may be behind

    def book(self, spend: Spend) -> None:
        key = f"{spend.day} {spend.route} {spend.owner} {spend.group}"
        if key in self._rows:
            self._rows.put(key, replace(spend, dollars=self._rows[key].dollars + spend.dollars))
        else:
            self._rows.put(key, spend)
        self._months[spend.day[:7]][spend.route, spend.owner] += spend.dollars
        self.uncopied.add(spend.day[:7])

    def this_month(self, now: float) -> dict[tuple[str, str], float]:
        """Dollars by route and owner."""
        return self._months[day_of(now)[:7]]

    def rows(self, first_day: str, last_day: str) -> list[Spend]:
        return [row for row in self._rows.values() if first_day <= row.day <= last_day]
