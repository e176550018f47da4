"""Who spent what. Every second of an instance is booked once: to its jobs, or as boot or idle time."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ec2e.broker.records import Spend, Table
from ec2e.protocol.charges import added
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


def merged(row: Spend, more: Spend) -> Spend:
    return replace(row, dollars=row.dollars + more.dollars, amounts=added(row.amounts, more.amounts))


class Ledger:
    def __init__(self, rows: Table[Spend]) -> None:
        self._rows = rows
        self._months: dict[str, dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(float))
        self._projects: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))  # then by month
        for row in rows.values():
            self._count(row)
        self.uncopied = set(sorted(self._months)[-1:])  # months whose copy in S3 may be behind
        self.lagging: set[str] = set()  # those whose copy lacks only what can wait

    def book(self, spend: Spend, urgent: bool = True) -> None:
        self._add(spend)
        self._count(spend)
        (self.uncopied if urgent else self.lagging).add(spend.day[:7])

    def _add(self, spend: Spend) -> None:
        key = spend.key
        self._rows.put(key, merged(self._rows[key], spend) if key in self._rows else spend)

    def _count(self, spend: Spend) -> None:
        self._months[spend.day[:7]][spend.route, spend.owner] += spend.dollars
        # As in a knob's name, case does not matter.
        self._projects[spend.project.lower()][spend.day[:7]] += spend.dollars

    def roll_up(self, before: str) -> None:
        """Merges the rows of each month that ended before this day, and dates them on its first day."""
        for key, row in list(self._rows.items()):
            month = row.day[:7]
            if month < before[:7] and row.day != f"{month}-01":
                self._rows.drop(key)
                self._add(replace(row, day=f"{month}-01"))
                self.uncopied.add(month)

    def this_month(self, now: float) -> dict[tuple[str, str], float]:
        """Dollars by route and owner."""
        return self._months[day_of(now)[:7]]

    def of_project(self, project: str, now: float) -> tuple[float, float]:
        """Dollars this month and in all, with the boot and idle time that its jobs caused."""
        months = self._projects[project.lower()]
        return months.get(day_of(now)[:7], 0.0), sum(months.values(), 0.0)

    def rows(self, first_day: str, last_day: str) -> list[Spend]:
        return [row for row in self._rows.values() if first_day <= row.day <= last_day]
