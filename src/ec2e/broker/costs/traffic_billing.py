"""Prices requests to S3 and SQS, bytes that leave a region, and storage."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import astuple

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.costs.bills import Bills
from ec2e.broker.costs.ledger import day_of
from ec2e.broker.records import Flag, Instance
from ec2e.protocol.allowances import Tariff
from ec2e.protocol.charges import (
    GB,
    MONTH_HOURS,
    NEGLIGIBLE_DOLLARS,
    Amount,
    Amounts,
    Charge,
    Rates,
    Traffic,
    added,
    scaled,
)
from ec2e.protocol.messages import AttemptStatus, Report, Stage
from ec2e.protocol.ports import Stored
from ec2e.settings import Settings

STORAGE = "storage"
# An instance is not trusted to spend the site's budget by its word alone. These are the most that it is
# believed to have done in each second of its life: about S3's limits for one prefix, 25 Gbit/s to S3,
# and 200 Gbit/s to the internet.
_MOST_EACH_SECOND = Traffic(3500, 5500, 3000, 3 * GB, 3 * GB, 25 * GB, 25 * GB, 25 * GB)
_SQS_REQUEST_BYTES = 65536  # A larger message counts as several requests.


class TrafficBilling:
    def __init__(self, context: Context, bills: Bills) -> None:
        self._c = context
        self._bills = bills
        self._overhead = Traffic()
        self._of_running: dict[str, Traffic] = {}  # by attempt; not yet booked

    def of_broker(self, by_attempt: Mapping[str, Traffic]) -> None:
        for attempt, traffic in by_attempt.items():
            if (known := self._c.records.attempts.get(attempt)) and not known.ended:
                traffic += self._of_running.pop(attempt, Traffic())
                if self._c.settings.rates.of_download(traffic.bytes_received) > NEGLIGIBLE_DOLLARS:
                    self._bills.charge(attempt, day_of(self._c.date), self.from_home(traffic))
                else:
                    self._of_running[attempt] = traffic
            elif attempt:
                self._bills.charge(attempt, day_of(self._c.date), self.from_home(traffic))
            else:
                self._overhead += traffic

    def tick(self) -> None:
        """Books what has waited, so that neither a poll nor a job's call costs a write to the database."""
        self._book_running()
        if self._overhead:
            self._bills.charge_overhead(day_of(self._c.date), "", self.from_home(self._overhead))
            self._overhead = Traffic()

    def _book_running(self) -> None:
        waiting, self._of_running = self._of_running, {}
        for attempt, traffic in waiting.items():
            self._bills.charge(attempt, day_of(self._c.date), self.from_home(traffic))

    def from_home(self, traffic: Traffic) -> Amounts:
        rates = self._c.settings.rates
        return _requests(traffic, rates) | _bytes(Charge.DATA_OUT, traffic.bytes_received, rates.data_out)

    def reported(self, instance: Instance, report: Report) -> None:
        """Call it before the report's attempts are followed."""
        self._book_running()
        c, records, day = self._c, self._c.records, day_of(self._c.date)
        left = believable(report, c.now - instance.launched) - instance.traffic
        booked = Traffic()
        for status in report.attempts:
            bill = records.bills.get(status.attempt)
            if bill and bill.instance == instance.id:
                total = _guess(status) if report.traffic is None else status.traffic
                if new := least(total - bill.traffic, left):
                    records.bills.update(bill.id, traffic=bill.traffic + new)
                    self._bills.charge(bill.id, day, self.from_instance(instance, new))
                    left, booked = left - new, booked + new
        if report.traffic and left:
            # Its own requests grow with its jobs' calls, so their projects pay, as for its idle time.
            amounts, weights = self.from_instance(instance, left), sum(w for _, w in instance.payers)
            for payer, weight in instance.payers or [(None, 1.0)]:
                own = scaled(amounts, weight / (weights or 1))
                self._bills.charge_overhead(day, instance.route, own, payer)
            booked += left
        records.instances.update(instance.id, traffic=instance.traffic + booked)

    def from_instance(self, instance: Instance, traffic: Traffic) -> Amounts:
        settings = self._c.settings
        rates = settings.routes.get(instance.route, settings).rates
        amounts, moved = _requests(traffic, settings.rates), traffic.bytes_received + traffic.bytes_sent
        if instance.region != settings.region:
            amounts |= _bytes(Charge.INTER_REGION, moved, rates.inter_region)
        to_internet, to_s3 = instance.extras.nat.prices(rates, instance.region == settings.region)
        # An endpoint for S3 does not carry SQS's messages, whose bytes are not counted apart.
        messages = min(moved, traffic.sqs_requests * _SQS_REQUEST_BYTES)
        for charge, count, rate in (
            (Charge.NAT, moved, to_s3),
            (Charge.NAT, messages, max(0.0, to_internet - to_s3)),
            (Charge.NAT, traffic.internet_bytes + traffic.fetched_bytes, to_internet),
            (Charge.INTER_ZONE, traffic.private_bytes, rates.inter_zone),
        ):
            amounts = added(amounts, _bytes(charge, count, rate)) if rate else amounts
        return amounts | _bytes(Charge.INTERNET, traffic.internet_bytes, rates.internet)

    def listed(self, objects: Mapping[str, Stored]) -> None:
        """Books the storage of jobs' objects, from when each was written or last listed."""
        c, marks = self._c, self._c.records.billed_until
        if not objects:
            return
        # With no mark, the database is new, and the ledger's copy may have an old object's storage already.
        since = c.clock.date_of(marks[STORAGE].time) if STORAGE in marks else c.date - timings.SWEEP_IDLE
        marks.put(STORAGE, Flag(c.now))
        users = defaultdict(list)
        for claim in c.records.claims.values():
            for key in claim.large_inputs:
                users[key].append(claim.attempt)
        gb_months: defaultdict[str, float] = defaultdict(float)
        for key, stored in objects.items():
            hours = max(0.0, c.date - max(since, stored.written)) / 3600
            attempts = users.get(key) or [c.names.attempt_of(key) or ""]
            for attempt in attempts:
                gb_months[attempt] += stored.size / GB * hours / MONTH_HOURS / len(attempts)
        for attempt, used in gb_months.items():
            if used:
                amount = Amount(used * c.settings.rates.s3_storage, used)
                self._bills.charge(attempt, day_of(c.date), {Charge.S3_STORAGE: amount})


def tariff_of(instance: Instance, settings: Settings) -> Tariff:
    """The prices at which an instance is billed, for its agent to count with, which hears of no rise."""
    site, own = settings.rates, settings.routes.get(instance.route, settings).rates
    to_internet, to_s3 = instance.extras.nat.prices(own, instance.region == settings.region)
    return Tariff(
        instance.as_priced().hourly or 0.0,
        instance.extras,
        instance.room,
        s3_write=site.s3_writes / 1000,
        s3_read=site.s3_reads / 1000,
        sqs_request=site.sqs_requests / 1e6 + max(0.0, to_internet - to_s3) * _SQS_REQUEST_BYTES / GB,
        moved_byte=(to_s3 + own.inter_region * (instance.region != settings.region)) / GB,
        internet_byte=(to_internet + own.internet) / GB,
        fetched_byte=to_internet / GB,
        private_byte=own.inter_zone / GB,
        stored_byte=site.s3_storage / GB * 24 / MONTH_HOURS,
    )


def most_traffic(seconds: float) -> Traffic:
    return Traffic(*(count * (int(max(0.0, seconds)) + 60) for count in astuple(_MOST_EACH_SECOND)))


def believable(report: Report, life: float) -> Traffic:
    """The traffic of an instance that has lived for so many seconds. With no count, it is the most."""
    most = most_traffic(life)
    return least(report.traffic or most, most)


def least(one: Traffic, other: Traffic) -> Traffic:
    return one - (one - other)


def _guess(status: AttemptStatus) -> Traffic:
    """An agent of release 0.1.0 counts nothing. It reads each input and writes each result at least once."""
    if status.stage is not Stage.ENDED or not status.slot:
        return Traffic()
    return Traffic(int(status.has_result), 1, 0, status.usage.input_bytes, status.usage.output_bytes)


def _requests(traffic: Traffic, rates: Rates) -> Amounts:
    amounts: Amounts = {}
    if count := traffic.s3_writes + traffic.s3_reads:
        dollars = (traffic.s3_writes * rates.s3_writes + traffic.s3_reads * rates.s3_reads) / 1000
        amounts[Charge.S3_REQUESTS] = Amount(dollars, count)
    if count := traffic.sqs_requests:
        amounts[Charge.SQS_REQUESTS] = Amount(count * rates.sqs_requests / 1e6, count)
    return amounts


def _bytes(charge: Charge, count: int, rate: float) -> Amounts:
    return {charge: Amount(count / GB * rate, count / GB)} if count else {}
