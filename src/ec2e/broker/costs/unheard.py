"""Books what jobs sent between an instance's last report and its end, so that it is not handed out again.

EC2 says how long the instance lived, but only its agent knew the traffic. The best evidence is the last count
that the agent leaves in S3. Without it, jobs can have sent only the little that an agent lets out ahead of
its reports: all of that if the instance was cut off, and otherwise what their pace suggests.
"""

import logging
import math
from collections import Counter

from ec2e.broker.context import Context
from ec2e.broker.costs.allowances import Allowances
from ec2e.broker.costs.ledger import day_of
from ec2e.broker.costs.traffic_billing import most_traffic, tariff_of
from ec2e.broker.fleet.attempts import Attempts
from ec2e.broker.records import Attempt, Instance
from ec2e.protocol.allowances import WHOLE
from ec2e.protocol.charges import Traffic

log = logging.getLogger(__name__)


class UnheardTraffic:
    def __init__(self, context: Context, attempts: Attempts, allowances: Allowances) -> None:
        self._c = context
        self._attempts = attempts
        self._allowances = allowances

    def book(self, instance: Instance, was_cut_off: bool, last_count: float | None) -> None:
        """Call it once the instance's time is billed, and before its attempts are abandoned."""
        c, billing = self._c, self._attempts.billing
        attempts = self._attempts.with_strays(instance.id)
        price = tariff_of(instance, c.settings).internet_byte
        if not (attempts and price and instance.credit.reported):
            return
        seconds = max(0.0, instance.billed_until - instance.credit.reported)
        left = self._allowances.unspent(instance, last_count)
        if last_count is None:
            left = {a.fund: min(left[a.fund], a.for_saving) for a in instance.credit.grant.allowances}
        funds = {a.id: [f for f in (WHOLE, *self._attempts.funds_of(a)) if f in left] for a in attempts}
        dollars = dict.fromkeys(funds, 0.0)
        most = most_traffic(seconds).internet_bytes * price

        def draw(attempt: str, wanted: float) -> None:
            more = max(0.0, min([wanted, most - dollars[attempt], *(left[f] for f in funds[attempt])]))
            dollars[attempt] += more
            for fund in funds[attempt]:
                left[fund] -= more

        for each in attempts:
            draw(each.id, self._pace(each, instance) * seconds * price)
        if was_cut_off or last_count is not None:
            sharers = Counter(fund for own in funds.values() for fund in own)
            parts = {id: min(left[f] / sharers[f] for f in own) for id, own in funds.items() if own}
            for id, part in parts.items():
                draw(id, part)
            for id in parts:  # One job's cap may have left more to the others.
                draw(id, math.inf)
        for id, amount in dollars.items():
            if sent := int(amount / price):
                log.info("attempt %s: $%.4f is booked for what it may have sent unheard", id, amount)
                amounts = billing.traffic.from_instance(instance, Traffic(internet_bytes=sent))
                billing.bills.charge(id, day_of(c.date), amounts)

    def paid_seconds(self, instance: Instance, last_count: float | None) -> float:
        """For how much longer than it is billed its jobs had money to run. It is 0 if one had no limit."""
        attempts = self._attempts.with_strays(instance.id)
        left = self._allowances.unspent(instance, last_count)
        uses = [(attempt.need, self._attempts.funds_of(attempt)) for attempt in attempts]
        hourly = tariff_of(instance, self._c.settings).hourly_by_fund(uses)
        hours = {fund: dollars / hourly[fund] for fund, dollars in left.items() if hourly.get(fund)}
        longest = max((min(hours.get(f, math.inf) for f in (WHOLE, *own)) for _, own in uses), default=0.0)
        return max(0.0, longest * 3600) if math.isfinite(longest) else 0.0

    def _pace(self, attempt: Attempt, instance: Instance) -> float:
        """The bytes a second that it has reported sending to the internet."""
        bill = self._c.records.bills.get(attempt.id)
        sent = bill.traffic.internet_bytes if bill else 0
        return sent / max(1.0, instance.credit.reported - attempt.placed)
