"""Books instance time in the ledger, and keeps a copy of the ledger in S3."""

from collections.abc import Sequence
from functools import partial

from ec2e.broker import timings
from ec2e.broker.actions import LoadLedger, SaveLedger
from ec2e.broker.context import Context
from ec2e.broker.fleet.routes import AwsCall, Routes
from ec2e.broker.plan.ledger import Ledger, days_between, shares
from ec2e.broker.records import Attempt, Flag, Life, Spend
from ec2e.loop import Done

RESTORED = "ledger restored"


class Billing:
    def __init__(self, context: Context, routes: Routes) -> None:
        self._c = context
        self._routes = routes
        self.ledger = Ledger(context.records.spend)
        self._busy = 0
        self._copied = 0.0
        self._failed = False

    @property
    def restored(self) -> bool:
        """A new database knows nothing of this month's spend, so nothing starts until S3's copy is read."""
        return RESTORED in self._c.records.flags

    @property
    def behind(self) -> bool:
        """Says whether S3's copy of the ledger is out of date.

        It is False while S3 refuses writes, so that nothing waits for ever on the copy.
        """
        return self.restored and bool(self._busy or self.ledger.uncopied) and not self._failed

    def bill(self, instance_id: str, attempts: Sequence[Attempt], until: float) -> None:
        """Books an instance's time so far. Call it before the instance's attempts change."""
        records = self._c.records
        instance = records.instances[instance_id]
        if until <= instance.billed_until:
            return
        records.instances.update(instance_id, billed_until=until)
        per_second = (instance.price or 0.0) / 3600
        fractions = shares([attempt.need for attempt in attempts], instance.room)
        unused = "boot" if instance.life is Life.BOOTING else "idle"
        payers = [(a.owner, a.group, fraction) for a, fraction in zip(attempts, fractions, strict=True)]
        dates = map(self._c.clock.date_of, (instance.billed_until, until))
        days = list(days_between(*dates))
        for owner, group, fraction in [*payers, ("", unused, 1 - sum(fractions))]:
            for day, seconds in days:
                if fraction > 0:
                    self.ledger.book(
                        Spend(day, instance.route, owner, group, per_second * seconds * fraction)
                    )
        for attempt, fraction in zip(attempts, fractions, strict=True):
            cost = per_second * (until - instance.billed_until) * fraction
            records.attempts.update(attempt.id, cost=attempt.cost + cost)

    def tick(self) -> None:
        c = self._c
        if self._busy:
            return
        interval = timings.LEDGER_COPY if c.records.instances else timings.RETRY
        if not self.restored:
            if self._routes.may_try(AwsCall.LEDGER):
                self._busy += 1
                c.do(LoadLedger(), self._loaded)
        elif self.ledger.uncopied and c.now >= self._copied + interval:
            months, self.ledger.uncopied = sorted(self.ledger.uncopied), set()
            self._copied = c.now
            for month in months:
                self._busy += 1
                c.do(
                    SaveLedger(month, tuple(self.ledger.rows(month, f"{month}-31"))),
                    partial(self._saved, month),
                )

    def _loaded(self, done: Done[list[Spend]]) -> None:
        self._busy -= 1
        if self._routes.outcome(AwsCall.LEDGER, done.failure):
            for row in done.value:
                self.ledger.book(row)
            self._c.records.flags.put(RESTORED, Flag(self._c.now))

    def _saved(self, month: str, done: Done[None]) -> None:
        self._busy -= 1
        self._failed = bool(done.failure)
        if done.failure:
            self.ledger.uncopied.add(month)
