"""Books instance time in the ledger."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ec2e.broker.context import Context
from ec2e.broker.costs.bills import Bills
from ec2e.broker.costs.headroom import Headroom
from ec2e.broker.costs.ledger import DAY, Ledger, day_of, days_between
from ec2e.broker.costs.traffic_billing import TrafficBilling
from ec2e.broker.records import Attempt, Instance, Life
from ec2e.broker.records.costs import BOOT, IDLE
from ec2e.protocol.charges import MONTH_HOURS, Amount, Amounts, Charge, Payer, Shares, scaled, shares

_ROUNDING = 1e-9


class Billing:
    def __init__(self, context: Context) -> None:
        self._c = context
        self.ledger = Ledger(context.records.spend, context.records.unmerged_spend)
        self.bills = Bills(context, self.ledger)
        self.headroom = Headroom(context, self.ledger, self.bills)
        self.traffic = TrafficBilling(context, self.bills)
        self._roll_up_at = 0.0

    def bill(
        self,
        instance_id: str,
        attempts: Sequence[Attempt],
        until: float,
        killed: Collection[str] = (),
        spent: Collection[str] = (),
    ) -> None:
        """Books an instance's time so far. Call it before the instance's attempts change.

        The room of the `killed` attempts is idle. What the `spent` projects would pay, no project does.
        """

        def cause(payer: Payer) -> Payer:
            return Payer("") if payer.project in spent else payer

        records = self._c.records
        instance = records.instances[instance_id].as_priced(until)
        if until <= instance.billed_until:
            return
        # An attempt that is being stopped may outlive its job, and then its room is idle.
        paying = [attempt for attempt in attempts if self.bills.is_open(attempt.id)]
        fractions = shares([attempt.need for attempt in paying], instance.room)
        requested = max(1, instance.extras.requested_mb, sum(attempt.need.disk_mb for attempt in paying))
        disks = [attempt.need.disk_mb / requested for attempt in paying]
        causes = self._causes(attempts, instance) or instance.payers
        records.instances.update(instance_id, billed_until=until, payers=causes)
        causes = tuple((cause(payer), weight) for payer, weight in causes)
        unused = BOOT if instance.life is Life.BOOTING or instance.sequence < 0 else IDLE
        for day, seconds in days_between(*map(self._c.clock.date_of, (instance.billed_until, until))):
            for attempt, fraction, disk in zip(paying, fractions, disks, strict=True):
                amounts = price_of_time(instance, seconds, fraction, disk)
                if attempt.id in killed:
                    self.bills.charge_instance(
                        instance, IDLE, day, amounts, cause(self.bills.payer_of(attempt))
                    )
                else:
                    self.bills.charge(attempt.id, day, amounts)
            rest, disk = max(0.0, 1 - sum(fractions)), max(0.0, 1 - sum(disks))
            if rest > _ROUNDING or disk * instance.extras.requested_disk > _ROUNDING:
                self._share_out(instance, unused, day, price_of_time(instance, seconds, rest, disk), causes)

    def bill_rise(self, instance: Instance, attempts: Sequence[Attempt], price: float, since: float) -> None:
        """Books a higher price for time that has been billed, since it may have applied all along."""
        until, day = min(instance.billed_until, instance.priced_until), day_of(self._c.date)
        rise = (price - (instance.price or price)) / 3600
        if (rest := rise * max(0.0, until - max(since, instance.launched))) <= 0:
            return
        paying = [attempt for attempt in attempts if self.bills.is_open(attempt.id)]
        for attempt, fraction in zip(paying, shares([a.need for a in paying], instance.room), strict=True):
            dollars = min(rest, rise * fraction * max(0.0, until - max(since, attempt.placed)))
            self.bills.charge(attempt.id, day, {Charge.INSTANCE: Amount(dollars, 0.0)})
            rest -= dollars
        if rest > _ROUNDING:
            self.charge_idle(instance, day, {Charge.INSTANCE: Amount(rest, 0.0)})

    def settle(self, instance: Instance) -> None:
        """Books what AWS bills beyond the life of an instance that has gone."""
        if seconds := instance.seconds_to_minimum:
            dollars = sum(amount.dollars for amount in price_of_time(instance, seconds, 1, 1).values())
            amounts: Amounts = {Charge.MINIMUM: Amount(dollars, seconds / 3600)}
            self.charge_idle(instance, day_of(self._c.date), amounts)

    def charge_idle(self, instance: Instance, day: str, amounts: Amounts) -> None:
        self._share_out(instance, IDLE, day, amounts, instance.payers)

    def _causes(self, attempts: Sequence[Attempt], instance: Instance) -> Shares:
        """The jobs on an instance keep it up, so they are the cause of the room that it does not use."""
        weights: defaultdict[Payer, float] = defaultdict(float)
        for attempt, fraction in zip(
            attempts, shares([a.need for a in attempts], instance.room), strict=True
        ):
            weights[self.bills.payer_of(attempt)] += fraction
        return tuple((payer, weight) for payer, weight in weights.items() if weight)

    def _share_out(self, instance: Instance, group: str, day: str, amounts: Amounts, causes: Shares) -> None:
        total = sum(weight for _, weight in causes)
        for cause, weight in causes:
            self.bills.charge_instance(instance, group, day, scaled(amounts, weight / total), cause)
        if not causes:
            self.bills.charge_instance(instance, group, day, amounts, None)

    def tick(self) -> None:
        c = self._c
        self.traffic.tick()
        if c.is_merged and c.now >= self._roll_up_at:
            self._roll_up_at = c.now + DAY
            self.ledger.roll_up(day_of(c.date - c.settings.cost_detail_days * DAY))


def price_of_time(instance: Instance, seconds: float, fraction: float, of_requested_disk: float) -> Amounts:
    """Prices a part of an instance. The disk that was added for request_disk is shared by that request."""
    hours, extras = seconds / 3600, instance.extras
    amounts: Amounts = {Charge.INSTANCE: Amount((instance.price or 0.0) * hours * fraction, hours * fraction)}
    if extras.disk:
        disk = (extras.disk - extras.requested_disk) * fraction + extras.requested_disk * of_requested_disk
        amounts[Charge.DISK] = Amount(disk * hours, extras.disk_gb * disk / extras.disk * hours / MONTH_HOURS)
    if extras.address:
        amounts[Charge.ADDRESS] = Amount(extras.address * hours * fraction, hours * fraction)
    return amounts
