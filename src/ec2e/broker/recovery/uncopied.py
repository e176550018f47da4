"""Weighs the price of the bytes that S3's copy knows nothing of, which a lost database would take with it."""

from collections import defaultdict

from ec2e.broker.context import Context
from ec2e.broker.costs import caps
from ec2e.broker.costs.headroom import Ceiling, Headroom, Spender
from ec2e.broker.records.costs import Bill, Download
from ec2e.protocol.charges import NEGLIGIBLE_DOLLARS, Charge
from ec2e.protocol.work import cluster_of
from ec2e.settings.projects import present_name

# Unlike time, these can cost a limit's margin in seconds.
BY_THE_BYTE = (Charge.DATA_OUT, Charge.INTERNET, Charge.INTER_ZONE, Charge.INTER_REGION, Charge.NAT)
MOST_UNCOPIED = 0.005  # of any limit
WORTH_A_COPY = 100 * NEGLIGIBLE_DOLLARS


class UncopiedBytes:
    """A download counts in full from its start. If it ends short, the copy is wrong the other way."""

    def __init__(self, context: Context, headroom: Headroom) -> None:
        self._c = context
        self._headroom = headroom
        self.dollars: defaultdict[Spender, float] = defaultdict(float)
        context.records.bills.watch(self._bill_changed)
        context.records.downloads.watch(self._download_changed)

    def _bill_changed(self, old: Bill | None, new: Bill | None) -> None:
        if old and new and old.rows is not new.rows and (more := _for_bytes(new) - _for_bytes(old)) > 0:
            self.dollars[self._headroom.spender_of(new.id)] += more

    def _download_changed(self, old: Download | None, new: Download | None) -> None:
        for sign, download in ((-1, old), (1, new)):
            if download:
                price = self._c.settings.rates.of_download(download.unbooked)
                self.dollars[self._headroom.spender_of(download.attempt)] += sign * price

    def copied(self, dollars: dict[Spender, float]) -> None:
        """Takes what `dollars` held when a copy was made, once that copy is in S3."""
        for spender, part in dollars.items():
            self.dollars[spender] -= part
            if not self.dollars[spender]:
                del self.dollars[spender]

    def are_much_for_any(self) -> bool:
        total = self._total()
        return any(self._are_much(spender, total) for spender in self.dollars)

    def are_much_for(self, attempt: str) -> bool:
        return self._are_much(self._headroom.spender_of(attempt), self._total())

    def _total(self) -> float:
        return sum(map(abs, self.dollars.values()))

    def _are_much(self, spender: Spender, total: float) -> bool:
        if total < WORTH_A_COPY:
            return False
        tight = (each for each in self._headroom.ceilings(spender) if total > MOST_UNCOPIED * each.limit)
        return any(self._under(each, spender) > MOST_UNCOPIED * each.limit for each in tight)

    def _under(self, ceiling: Ceiling, own: Spender) -> float:
        if ceiling.knob == caps.OF_JOB:
            return abs(self.dollars.get(own, 0.0))
        budget, projects = ceiling.budget, self._c.settings.projects
        return sum(
            abs(dollars)
            for each, dollars in self.dollars.items()
            if (
                budget.covers(each.route, each.owner, present_name(projects, each.project))
                if budget
                else cluster_of(each.job) == cluster_of(own.job)
            )
        )


def _for_bytes(bill: Bill) -> float:
    return sum(row.amounts[kind].dollars for row in bill.rows for kind in BY_THE_BYTE if kind in row.amounts)
