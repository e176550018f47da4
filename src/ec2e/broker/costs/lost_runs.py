"""Books what instances spent between the last copy of the ledger and the loss of the database.

With no broker they may spend their whole allowances. Their reports wait in SQS, and the summary, or else
the reports, say whose jobs they had. Unbooked, that money would be handed out a second time. A restart goes
on where this left off.
"""

from collections.abc import Callable, Collection, Mapping

from msgspec.structs import astuple

from ec2e.broker.context import Context
from ec2e.broker.costs.billing import Billing, price_of_time
from ec2e.broker.costs.ledger import DAY, day_of, days_between
from ec2e.broker.costs.traffic_billing import believable, least
from ec2e.broker.records import Instance
from ec2e.broker.records.costs import Bill
from ec2e.broker.records.summary import LostRun, Summary
from ec2e.protocol.allowances import funds_of
from ec2e.protocol.charges import Amounts, Payer, Traffic, scaled, shares
from ec2e.protocol.messages import Placement, Report, Stage
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources

KEPT_FOR = 14 * DAY  # SQS keeps no report longer
MAX_FUND = 1024  # characters of its name


class LostRuns:
    def __init__(self, context: Context, billing: Billing) -> None:
        self._c = context
        self._billing = billing
        self._instances: dict[str, Instance] = {}  # with `billed_until` as a date
        self._bills: dict[str, Bill] = {}  # `carried` is the job's whole cost
        self._ended: set[str] = set()
        self._found: dict[str, float] = {}  # the date from which each that is still up has a new record
        self._unfinished: dict[str, float] = {}  # when, for those whose time is not yet booked that far
        self._untold: set[str] = set()  # attempts whose jobs' costs lack some of this
        self._table = context.records.lost_runs
        for id, run in list(self._table.items()):
            if context.now > run.time + KEPT_FOR:
                self._table.drop(id)
            else:
                self._resume(id, run)

    def _resume(self, id: str, run: LostRun) -> None:
        self._instances[id] = run.instance
        self._bills.update({bill.id: bill for bill in run.bills})
        self._untold.update(bill.id for bill in run.bills)
        self._ended.update(run.ended)
        if run.found is not None:
            self._found[id], self._unfinished[id] = run.found, self._c.now

    def _keep(self, instance: Instance) -> None:
        self._instances[instance.id] = instance
        bills = tuple(bill for bill in self._bills.values() if bill.instance == instance.id)
        ended = tuple(bill.id for bill in bills if bill.id in self._ended)
        self._table.put(
            instance.id, LostRun(instance, bills, ended, self._found.get(instance.id), self._c.now)
        )

    def expect(self, instances: Mapping[str, Instance], summary: Summary) -> None:
        """Takes what the summary has and the database lacks."""
        for id in list(self._table):  # a restored database's, which the summary has overtaken
            self._table.drop(id)
        self._instances, self._found, self._unfinished = {}, {}, {}
        self._bills = {bill.id: bill for bill in (*summary.bills, *summary.ended_bills)}
        self._ended.update(bill.id for bill in summary.ended_bills)
        self._untold = set(self._bills)
        for instance in instances.values():
            if run := summary.lost_runs.get(instance.id):
                self._resume(instance.id, run)
            self._keep(instance)

    def book_downloads(self, summary: Summary, recorded: Collection[str]) -> None:
        """Books in full those that were under way, since nothing says how far they got.

        Call it after `expect`. `recorded` has the keys of those that the database books by itself.
        """
        day = day_of(self._c.date)
        for key, download in summary.downloads.items():
            if key in recorded:
                continue
            amounts = self._billing.traffic.from_home(Traffic(bytes_received=download.unbooked))
            if bill := self._bills.get(download.attempt):
                self._charge(bill.id, day, amounts)
                if instance := self._instances.get(bill.instance):
                    self._keep(instance)
            else:
                self._billing.bills.charge_overhead(day, "", amounts)

    def found_alive(self, instance: str, date: float) -> None:
        """Its time until then is booked once its reports have said which jobs had ended."""
        self._found[instance], self._unfinished[instance] = date, self._c.now
        self._keep(self._instances[instance])

    def finish(self, has_read_reports: Callable[[float], bool]) -> None:
        for id, when in list(self._unfinished.items()):
            if has_read_reports(when):
                del self._unfinished[id]
                self._keep(self._book_time(self._instances[id], self._found[id]))

    def reported(self, report: Report) -> Instance | None:
        """Gives the instance as it is now billed, if it is one of these and the report is news."""
        instance = self._instances.get(report.instance)
        if not instance or report.sequence <= instance.sequence:
            return None
        until = min(report.time, self._found.get(instance.id, self._c.date))
        walls = {s.attempt: s.usage.wall for s in report.attempts if s.stage is not Stage.ENDED}
        unknown = (
            each for each in report.placed if each.attempt in walls and each.attempt not in self._bills
        )
        for placement in sorted(unknown, key=lambda each: -walls[each.attempt]):
            if bill := bill_of(placement, instance):
                instance = self._book_time(instance, min(until, report.time - walls[bill.id]))
                self._bills[bill.id] = bill
        instance = self._book_time(instance, until)
        instance = replace(self._book_traffic(instance, report), sequence=report.sequence)
        self._ended.update(status.attempt for status in report.attempts if status.stage is Stage.ENDED)
        self._keep(instance)
        return instance

    def _book_time(self, instance: Instance, until: float) -> Instance:
        bills = [b for b in self._bills.values() if b.instance == instance.id and b.id not in self._ended]
        fractions = shares([bill.need for bill in bills], instance.room)
        for day, seconds in days_between(instance.billed_until, until):
            whole = price_of_time(instance.as_priced(), seconds, 1, 1)
            for bill, fraction in zip(bills, fractions, strict=True):
                self._charge(bill.id, day, scaled(whole, fraction))
            if sum(fractions) < 1:
                self._billing.charge_idle(instance, day, scaled(whole, 1 - sum(fractions)))
        return replace(instance, billed_until=max(until, instance.billed_until))

    def _book_traffic(self, instance: Instance, report: Report) -> Instance:
        if not report.traffic:
            return instance
        day, price = day_of(self._c.date), self._billing.traffic.from_instance
        new = left = believable(report, self._c.now - instance.launched) - instance.traffic
        for status in report.attempts:
            bill = self._bills.get(status.attempt)
            if bill and bill.instance == instance.id and (own := least(status.traffic - bill.traffic, left)):
                self._bills[bill.id], left = replace(bill, traffic=bill.traffic + own), left - own
                self._charge(bill.id, day, price(instance, own))
        if left:
            self._billing.bills.charge_overhead(day, instance.route, price(instance, left))
        return replace(instance, traffic=instance.traffic + new)

    def _charge(self, attempt: str, day: str, amounts: Amounts) -> None:
        bill = self._bills[attempt]
        dollars = self._billing.bills.charge_owner(bill, day, amounts).dollars
        self._bills[attempt] = replace(bill, carried=bill.carried + dollars)
        self._untold.add(attempt)

    def tick(self) -> None:
        """Adds to the jobs' own costs, once their ads have been read. A new queue may have reused an id."""
        c = self._c
        for attempt in sorted(self._untold):
            bill = self._bills[attempt]
            if bill.job in c.unread:
                continue
            self._untold.remove(attempt)
            job = c.jobs.get(bill.job)
            if job and job.owner == bill.payer.owner and not bill.opened:  # only a report knew of it
                before = max(job.totals.cost, self._billing.bills.cost_of(job.id))
                bill = replace(bill, opened=c.date, submitted=job.submitted, carried=bill.carried + before)
                self._bills[attempt] = bill
                if instance := self._instances.get(bill.instance):
                    self._keep(instance)
            if job and (job.owner, job.submitted) == (bill.payer.owner, bill.submitted):
                self._billing.bills.carry(bill)


def bill_of(placement: Placement, instance: Instance) -> Bill | None:
    """Makes a bill from an instance's word, for an attempt that was placed after the summary."""
    named = {kind: name for kind, _, name in (fund[:MAX_FUND].partition(" ") for fund in placement.funds)}
    owner, project, job = (named.get(kind, "") for kind in ("owner", "project", "job"))
    if placement.funds != funds_of(owner, project, job) or not (owner and job):
        return None
    pairs = zip(astuple(placement.need), astuple(instance.room), strict=True)
    need = Resources(*(max(0, min(pair)) for pair in pairs))
    return Bill(
        placement.attempt, instance.route, job, Payer(owner, project), instance=instance.id, need=need
    )
