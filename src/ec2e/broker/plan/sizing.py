"""How large each new instance should be, for the jobs that are headed to it."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from ec2e.broker.plan.turns import Lane
from ec2e.broker.plan.type_options import Choice, Option

# An instance is billed until its last job ends, and a spot reclaim takes all its jobs. So it is larger
# than this, in all or for each of its jobs, only where it has to be.
MAX_CPUS = 32
MAX_CPUS_PER_JOB = 8
# Types this close in value for money count as equal.
TOLERANCE = 1.05


@dataclass(frozen=True, slots=True, eq=False)
class Demand:
    """One job that needs a new instance."""

    lane: Lane
    choice: Choice


@dataclass(frozen=True, slots=True)
class Draft:
    """One instance, as it would be launched."""

    option: Option
    jobs: list[Demand]
    suitable: frozenset[Option]  # for each of the jobs
    worth: float  # of the jobs

    @property
    def value(self) -> float:
        return self.worth / self.option.price if self.option.price else 1.0


class _Run:
    """The first job, and those after it that could share an instance with it, with running totals."""

    def __init__(self, demands: Iterable[Demand], options: list[Option]) -> None:
        self.jobs: list[Demand] = []
        self.cpus, self.memory, self.gpus, self.worth = [0], [0], [0], [0.0]
        self.suitable = [frozenset(options)]
        most = max(option.room.cpus for option in options)
        seen: set[Lane] = set()
        for demand in demands:
            need, suitable = demand.lane.group.shape.need, self.suitable[-1]
            if demand.lane not in seen:
                if suitable.isdisjoint(demand.choice.options):
                    continue
                seen.add(demand.lane)
                suitable &= demand.choice.options
            self.jobs.append(demand)
            self.cpus.append(self.cpus[-1] + (need.cpus or 1))
            self.memory.append(self.memory[-1] + need.memory_mb)
            self.gpus.append(self.gpus[-1] + need.gpus)
            self.worth.append(self.worth[-1] + demand.choice.worth)
            self.suitable.append(suitable)
            if self.cpus[-1] > most:
                break

    def draft(self, option: Option) -> Draft:
        """Drafts an instance of this option, with as many jobs from the front as fit on it."""
        room = option.room
        beyond = min(
            bisect_right(self.cpus, room.cpus),
            bisect_right(self.memory, room.memory_mb),
            bisect_right(self.gpus, room.gpus),
        )
        count = bisect_right(self.suitable, False, hi=beyond, key=lambda options: option not in options) - 1
        return Draft(option, self.jobs[:count], self.suitable[count], self.worth[count])


def size(demands: Iterable[Demand], options: list[Option], share: float) -> Draft:
    """The best instance for the first job and those behind it.

    `options` fit the first job, cheapest first. `share` is the worth that each instance has to carry
    if the instances that are still allowed are to be enough.
    """
    run = _Run(demands, options)
    drafts = [run.draft(option) for option in options]
    enough = min(share, max(draft.worth for draft in drafts)) / TOLERANCE
    drafts = [draft for draft in drafts if draft.worth >= enough]
    needed = drafts[0].option.room.cpus
    drafts = [
        draft
        for draft in drafts
        if draft.option.room.cpus <= max(needed, min(MAX_CPUS, MAX_CPUS_PER_JOB * len(draft.jobs)))
    ]
    best = max(draft.value for draft in drafts)
    good = (draft for draft in drafts if draft.value * TOLERANCE >= best)
    chosen = max(good, key=lambda draft: (draft.option.room.cpus, draft.value))
    # One instance for them all is better than a second one for a remainder, if it costs no more.
    with_second = chosen.option.price + max(run.worth[-1] - chosen.worth, options[0].price)
    whole = next((draft for draft in drafts if len(draft.jobs) == len(run.jobs)), None)
    return whole if whole and whole.option.price <= with_second * TOLERANCE else chosen
