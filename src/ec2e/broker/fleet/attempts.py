"""Attempts on instances: placing and cancelling them, and following what their agents report."""

import logging
from collections import Counter

import msgspec

from ec2e.broker import timings
from ec2e.broker.actions import Send
from ec2e.broker.context import Context
from ec2e.broker.fleet.billing import Billing
from ec2e.broker.fleet.completion_rate import CompletionRate
from ec2e.broker.fleet.routes import Routes
from ec2e.broker.records import Attempt
from ec2e.loop import Done
from ec2e.protocol import messages
from ec2e.protocol.failures import Cause, Failure, one_line
from ec2e.protocol.messages import AttemptStatus, Orders, Placement, Report, Stage
from ec2e.protocol.work import JobId, Resources

log = logging.getLogger(__name__)

MAX_IDS = 1000  # in one message


class Attempts:
    def __init__(self, context: Context, routes: Routes, billing: Billing) -> None:
        self._c = context
        self._routes = routes
        self._billing = billing
        self._table = context.records.attempts
        self._on_instance: dict[str, dict[str, None]] = {}
        self._used: dict[str, Resources] = {}
        self.of_job: dict[JobId, str] = {}  # a job gets no new attempt while it is here
        self.placed: Counter[tuple[str, str]] = Counter()  # by route and owner
        self.streamed: dict[str, int] = {}  # as last reported, for attempts that stream
        self._unanswered: dict[str, float] = {}  # when orders about an attempt were last sent
        self._outgoing: dict[str, list[Orders]] = {}
        self._forget: dict[str, tuple[str, ...]] = {}
        self.completion_rate = CompletionRate()
        for attempt in self._table.values():
            self.of_job[attempt.job] = attempt.id
            if not attempt.ended:
                self._occupy(attempt)
                if attempt.cancelled or not attempt.taken:
                    self._unanswered[attempt.id] = 0.0

    def on(self, instance: str) -> list[Attempt]:
        return [self._table[attempt] for attempt in self._on_instance.get(instance, ())]

    def used(self, instance: str) -> Resources:
        return self._used.get(instance, Resources())

    def bill(self, instance: str, until: float) -> None:
        self._billing.bill(instance, self.on(instance), until)

    def _occupy(self, attempt: Attempt) -> None:
        self._on_instance.setdefault(attempt.instance, {})[attempt.id] = None
        self._used[attempt.instance] = self.used(attempt.instance) + attempt.need
        self.placed[attempt.route, attempt.owner] += 1

    def place(self, attempt: Attempt) -> None:
        log.info("job %s: attempt %s placed on %s", attempt.job, attempt.id, attempt.instance)
        self.bill(attempt.instance, self._c.now)
        self._table.put(attempt.id, attempt)
        self.of_job[attempt.job] = attempt.id
        self._occupy(attempt)
        self._tell(attempt)

    def cancel(self, attempt_id: str) -> None:
        if attempt_id in self._table and not self._table[attempt_id].cancelled:
            attempt = self._table.update(attempt_id, cancelled=True)
            if not attempt.ended:
                self._tell(attempt)

    def drop(self, attempt: Attempt) -> None:
        self._table.drop(attempt.id)
        self.streamed.pop(attempt.id, None)
        del self.of_job[attempt.job]
        self._c.garbage = True

    def _tell(self, attempt: Attempt) -> None:
        self._unanswered[attempt.id] = self._c.now
        if attempt.cancelled:
            self.order(attempt.instance, Orders(version=messages.VERSION, cancel=(attempt.id,)))
        else:
            placement = Placement(attempt.id, attempt.need, attempt.resume)
            self.order(attempt.instance, Orders(version=messages.VERSION, place=placement))

    def order(self, instance: str, orders: Orders) -> None:
        """A send may fail or be lost: whatever matters is sent again until a report shows it."""
        if forget := self._forget.pop(instance, ()):
            orders = msgspec.structs.replace(orders, forget=forget)
        self._outgoing.setdefault(instance, []).append(orders)

    def tick(self) -> None:
        for attempt, sent in list(self._unanswered.items()):
            if self._c.now >= sent + timings.RESEND:
                self._tell(self._table[attempt])

    def flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, {}
        for instance, orders in outgoing.items():
            self._c.do(Send(instance, tuple(orders)), self._sent)

    def _sent(self, done: Done) -> None:
        instance = self._c.records.instances.get(done.action.instance)
        if instance and (not done.failure or done.failure.cause is Cause.SETTING):
            self._routes.outcome("send", done.failure, instance.route)

    def reported(self, report: Report) -> None:
        statuses = {status.attempt: status for status in report.attempts}
        for attempt in self.on(report.instance):
            if status := statuses.get(attempt.id):
                self._follow(attempt, status)
            elif report.closed and not attempt.taken:
                self._end(attempt, None, may_have_result=False)
        live = self._on_instance.get(report.instance, {})
        others = [status for status in statuses.values() if status.attempt not in live][:MAX_IDS]
        self._forget[report.instance] = tuple(s.attempt for s in others if s.stage is Stage.ENDED)
        if strays := tuple(s.attempt for s in others if s.stage is not Stage.ENDED):
            self.order(report.instance, Orders(version=messages.VERSION, cancel=strays))

    def _follow(self, old: Attempt, status: AttemptStatus) -> None:
        refused = status.stage is Stage.ENDED and not (status.slot or status.has_result or status.failure)
        attempt = self._table.update(
            old.id, taken=not refused, slot=status.slot, usage=status.usage, checkpoints=status.checkpoints
        )
        if not attempt.cancelled:
            self._unanswered.pop(attempt.id, None)
        if attempt.taken and not old.taken:
            self._c.records.update_past(attempt.job, untaken=0)
        if attempt.checkpoints and attempt.job in self._c.records.pasts and not old.checkpoints:
            self._c.records.update_past(attempt.job, checkpoints=(attempt.id,), reclaims=0)
            self._c.garbage = True
        if attempt.streams:
            self.streamed[attempt.id] = status.streamed
        if status.stage is Stage.ENDED:
            self.completion_rate.note(attempt, status.has_result, self._c.now)
            self._end(attempt, vetted(status.failure), status.has_result)
        self._c.touch(attempt.job)

    def abandon(self, instance: str, failure: Failure) -> None:
        """The instance will report no more. Any of its attempts may still have left a result."""
        for attempt in self.on(instance):
            self._end(attempt, failure if attempt.taken else None, may_have_result=True)
        self._forget.pop(instance, None)

    def _end(self, attempt: Attempt, failure: Failure | None, may_have_result: bool) -> None:
        c = self._c
        self._table.update(attempt.id, ended=c.now, failure=failure, may_have_result=may_have_result)
        self._unanswered.pop(attempt.id, None)
        del self._on_instance[attempt.instance][attempt.id]
        self._used[attempt.instance] -= attempt.need
        if not self._on_instance[attempt.instance]:
            del self._on_instance[attempt.instance], self._used[attempt.instance]
        self.placed[attempt.route, attempt.owner] -= 1
        c.touch(attempt.job)
        c.replan = True


def vetted(failure: Failure | None) -> Failure | None:
    """An instance's failure, fit for the records, the broker's log and a hold's subcode."""
    if not failure:
        return None
    return Failure(
        failure.cause, one_line(failure.detail), failure.errno if abs(failure.errno) < 2**31 else 0
    )
