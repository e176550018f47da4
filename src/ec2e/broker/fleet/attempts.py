"""Attempts on instances: placing and cancelling them, and following what their agents report."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.costs.billing import Billing
from ec2e.broker.fleet.actions import Send
from ec2e.broker.fleet.completion_rate import CompletionRate
from ec2e.broker.fleet.routes import AwsCall, Routes
from ec2e.broker.fleet.strays import Strays
from ec2e.broker.records import Attempt, AttemptState, Claim, Instance, Life
from ec2e.broker.records.costs import Bill
from ec2e.protocol import allowances, messages
from ec2e.protocol.charges import GB
from ec2e.protocol.connections import free_address
from ec2e.protocol.failures import Cause, Failure, Response
from ec2e.protocol.messages import AttemptStatus, OldRequest, Orders, Placement, Report, Stage
from ec2e.protocol.structs import replace
from ec2e.protocol.work import JobId, Resources
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

MAX_IDS = 1000  # in one message
# An agent may not notice that its instance is sick. This many different jobs that fail
# there in a row, for causes that are not their own, show it.
SICK_AFTER = 3
_NOT_OF_THE_INSTANCE = (Cause.SHARED_FILE_CHANGED, Cause.INPUT_GONE)


class Attempts:
    def __init__(self, context: Context, routes: Routes, billing: Billing) -> None:
        self._c = context
        self._routes = routes
        self.billing = billing
        self._table = context.records.attempts
        self._on_instance: dict[str, dict[str, None]] = {}
        self._strays = Strays(context, billing.bills)
        self._forgotten: set[str] = set()  # attempts that ended after a restored backup was made
        self._started = context.now
        self._used: dict[str, Resources] = {}
        self.of_job: dict[JobId, str] = {}  # a job gets no new attempt while it is here
        self.placed: Counter[tuple[str, str]] = Counter()  # by route and owner
        self.cpus: Counter[str] = Counter()  # by owner
        self.concurrency: dict[str, float] = {}  # what they hold of each limit
        self.streamed: dict[str, int] = {}  # as last reported, for attempts that stream
        self._unanswered: dict[str, float] = {}  # when orders about an attempt were last sent
        self._failed_jobs: dict[str, set[JobId]] = {}  # by instance, since its last result
        self._outgoing: dict[str, list[Orders]] = {}
        self._forget: dict[str, tuple[str, ...]] = {}
        self.completion_rate = CompletionRate()
        self.input_copies: dict[str, bytes] = {}  # by attempt. Each goes with its first placement.
        context.records.claims.watch(self._claim_changed)
        # Instances from before this broker's start, until a report shows that they run no unrecorded attempt.
        self.unconfirmed = {
            i.id for i in context.records.instances.values() if i.life is not Life.TERMINATING
        }
        for attempt in self._table.values():
            self.of_job[attempt.job] = attempt.id
            if not attempt.ended:
                self._occupy(attempt)
                if attempt.state in (AttemptState.SENT, AttemptState.STOPPING):
                    self._unanswered[attempt.id] = 0.0

    def address_for(self, attempt: str) -> str:
        return free_address(attempt, {other.address for other in self._table.values()})

    def on(self, instance: str) -> list[Attempt]:
        return [self._table[attempt] for attempt in self._on_instance.get(instance, ())]

    def with_strays(self, instance: str) -> list[Attempt]:
        return [*self.on(instance), *self._strays.on(instance)]

    def used(self, instance: str) -> Resources:
        return self._used.get(instance, Resources())

    def _paying(self, instance: str) -> list[Attempt]:
        return [a for a in self.with_strays(instance) if a.id not in self._forgotten]

    def bill_only(self, attempts: Collection[str]) -> None:
        """A later broker saw the others end."""
        self._forgotten.update(a.id for a in self._table.values() if not a.ended and a.id not in attempts)

    def bill(self, instance: str, until: float, fund_ends: Mapping[str, float] | None = None) -> None:
        """No attempt pays for the time before it was placed, or after one of its funds would have killed it.

        Of the projects there, only the one whose fund ends last pays beyond that end.
        """
        attempts, billed_until = self._paying(instance), self._c.records.instances[instance].billed_until
        ends = {fund: time for fund, time in (fund_ends or {}).items() if time < until}
        kills, projects = {}, {}
        for attempt in attempts if ends else ():
            project = self.billing.bills.payer_of(attempt).project
            projects[project] = ends.get(allowances.project_fund(project), math.inf)
            kills[attempt.id] = min(
                ends.get(f, math.inf) for f in (allowances.WHOLE, *self.funds_of(attempt))
            )
        last = max(projects.values(), default=math.inf)
        changes = (*(attempt.placed for attempt in attempts), *ends.values())
        for end in sorted({until, *(time for time in changes if billed_until < time < until)}):
            self.billing.bill(
                instance,
                [attempt for attempt in attempts if attempt.placed < end],
                end,
                killed={attempt for attempt, time in kills.items() if time < end},
                spent={project for project, time in projects.items() if time < min(end, last)},
            )

    def bill_to_now(self, instance_id: str) -> None:
        """Spares an instance that has long been silent. It may have ended while the broker was down."""
        instance = self._c.records.instances[instance_id]
        if self._c.now <= instance.billed_until + instance.heartbeat_timeout:
            self.bill(instance_id, self._c.now)

    def bill_to_report(self, instance: Instance, report: Report, sent: float) -> None:
        """Until this broker has heard what runs there, its database may be wrong about who pays."""
        if instance.id in self.unconfirmed or sent < self._started:
            self._strays.find(instance, report, {attempt.job for attempt in self._paying(instance.id)})
            known = {status.attempt for status in report.attempts}
            self._forgotten.update(a.id for a in self.on(instance.id) if a.taken and a.id not in known)
        self.bill(instance.id, sent)

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        if old and not (new and new.attempt == old.attempt):
            self.input_copies.pop(old.attempt, None)

    def _occupy(self, attempt: Attempt) -> None:
        self._on_instance.setdefault(attempt.instance, {})[attempt.id] = None
        self._used[attempt.instance] = self.used(attempt.instance) + attempt.need
        self._count(attempt, 1)

    def _count(self, attempt: Attempt, sign: int) -> None:
        self.placed[attempt.route, attempt.owner] += sign
        self.cpus[attempt.owner] += sign * attempt.need.cpus
        for name, amount in attempt.concurrency:
            if held := round(self.concurrency.pop(name, 0.0) + sign * amount, 9):
                self.concurrency[name] = held

    def place(self, attempt: Attempt) -> None:
        log.info("job %s: attempt %s placed on %s", attempt.job, attempt.id, attempt.instance)
        self.bill_to_now(attempt.instance)
        staging = self._c.records.bills.get(attempt.id)
        self._table.put(attempt.id, replace(attempt, cost=staging.dollars) if staging else attempt)
        self.of_job[attempt.job] = attempt.id
        self._occupy(attempt)
        self._tell(attempt)

    def stop_unrecorded(self, bill: Bill) -> None:
        """Gives an attempt that is newer than a restored database a record, so it pays until it stops."""
        c, instance = self._c, self._c.records.instances.get(bill.instance)
        if not instance or instance.life is Life.TERMINATING:
            return  # `lost_runs` has it
        if bill.id in self._table or bill.id in self.billing.bills.of_strays:
            return
        attempt = self._strays.restore(bill, instance)
        if bill.job in self.of_job or bill.job in c.records.claims:  # A job has one record at a time.
            self._strays.add(attempt)
            return
        self._table.put(bill.id, attempt)
        self.of_job[bill.job] = bill.id
        self._occupy(attempt)
        self.cancel(bill.id)

    def cancel(self, attempt_id: str, failure: Failure | None = None) -> None:
        if attempt_id in self._table and not self._table[attempt_id].cancelled:
            attempt = self._table.cancel(attempt_id, failure)
            if attempt.state is AttemptState.STOPPING:
                self._tell(attempt)

    def cannot_answer(self, request: OldRequest) -> None:
        """Stops an attempt whose agent, being of an earlier release, would wait for ever."""
        if request.attempt in self._on_instance.get(request.instance, ()):
            self.cancel(request.attempt, Failure(Cause.UPGRADED, request.instance))

    def drop(self, attempt: Attempt) -> None:
        self._table.drop(attempt.id)
        self.streamed.pop(attempt.id, None)
        del self.of_job[attempt.job]

    def _tell(self, attempt: Attempt) -> None:
        self._unanswered[attempt.id] = self._c.now
        if attempt.cancelled:
            orders = Orders(version=messages.VERSION, cancel=(attempt.id,), is_eviction=attempt.is_evicted)
            self.order(attempt.instance, orders)
        else:
            orders = Orders(version=messages.VERSION, place=self._placement(attempt), key=self._c.key.public)
            self.order(attempt.instance, orders)

    def _placement(self, attempt: Attempt) -> Placement:
        copy, funds = self.input_copies.pop(attempt.id, b""), self.funds_of(attempt)
        placement = Placement(attempt.id, attempt.need, attempt.resume, attempt.address, copy, funds)
        if not (route := self._c.settings.routes.get(attempt.route)):
            return placement
        most = None if route.max_internet_gb is None else int(route.max_internet_gb * GB)
        return replace(placement, max_internet_bytes=most, no_internet=not route.allow_internet)

    def funds_of(self, attempt: Attempt) -> tuple[str, ...]:
        payer = self.billing.bills.payer_of(attempt)
        return allowances.funds_of(payer.owner, payer.project, attempt.job)

    def send_grant(self, instance: str) -> None:
        if not any(orders.place for orders in self._outgoing.get(instance, ())):
            grant = self._c.records.instances[instance].credit.grant
            self.order(instance, Orders(version=messages.VERSION, grant=grant))

    def order(self, instance: str, orders: Orders) -> None:
        """A send may fail or be lost: whatever matters is sent again until a report shows it."""
        if forget := self._forget.pop(instance, ()):
            orders = replace(orders, forget=forget)
        # An agent drops orders of a version that it does not know.
        if known := self._c.records.instances.get(instance):
            orders = replace(orders, version=known.agent.version)
        self._outgoing.setdefault(instance, []).append(orders)

    def tick(self) -> None:
        for attempt, sent in list(self._unanswered.items()):
            if self._c.now >= sent + timings.RESEND:
                self._tell(self._table[attempt])

    def flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, {}
        for instance, orders in outgoing.items():
            # Any message may be lost, and no job may start without its allowances.
            if (known := self._c.records.instances.get(instance)) and known.credit.grant.serial:
                orders = [replace(each, grant=known.credit.grant) if each.place else each for each in orders]
            self._c.do(Send(instance, tuple(orders)), partial(self._sent, instance))

    def _sent(self, instance_id: str, done: Done[None]) -> None:
        instance = self._c.records.instances.get(instance_id)
        if instance and (not done.failure or done.failure.cause is Cause.SETTING):
            self._routes.outcome(AwsCall.SEND, done.failure, instance.route)

    def reported(self, report: Report) -> None:
        statuses = {status.attempt: status for status in report.attempts}
        for attempt in self.on(report.instance):
            if status := statuses.get(attempt.id):
                self._note_unsaved(attempt, status)
                self._follow(attempt, replace(status, failure=self._judged(attempt, status, report)))
            elif report.closed and not attempt.taken:
                self._end(attempt, _blame(attempt, report.failure), may_have_result=False)
        live = self._on_instance.get(report.instance, {})
        others = [status for status in statuses.values() if status.attempt not in live][:MAX_IDS]
        self._forget[report.instance] = tuple(s.attempt for s in others if s.stage is Stage.ENDED)
        strays = tuple(s.attempt for s in others if s.stage is not Stage.ENDED)
        self._strays.keep_only(report.instance, strays)
        if strays:
            self.order(report.instance, Orders(version=messages.VERSION, cancel=strays))
        else:
            self.unconfirmed.discard(report.instance)

    def _note_unsaved(self, attempt: Attempt, status: AttemptStatus) -> None:
        """A job that was stopped may be idle already. It is held if nothing paid to store its checkpoint."""
        failure, records = vetted(status.failure), self._c.records
        is_unsaved = status.stage is Stage.ENDED and failure and failure.cause is Cause.PRICE
        if is_unsaved and attempt.cancelled and attempt.job in records.histories:
            records.update_history(attempt.job, expired=failure)

    def keeps_failing(self, instance: str) -> bool:
        return len(self._failed_jobs.get(instance, ())) >= SICK_AFTER

    def _judged(self, attempt: Attempt, status: AttemptStatus, report: Report) -> Failure | None:
        """Gives the attempt's failure. It blames the instance if other jobs have failed there too."""
        if attempt.failure and not status.has_result:  # why it was cancelled
            return attempt.failure
        failure = vetted(status.failure)
        if failure and failure.cause in _NOT_OF_THE_INSTANCE:
            return failure
        if status.has_result and not self.keeps_failing(attempt.instance):
            self._failed_jobs.pop(attempt.instance, None)
        elif failure and failure.response is Response.RETRY and not report.closed:
            self._failed_jobs.setdefault(attempt.instance, set()).add(attempt.job)
        if failure and failure.response is Response.RETRY and self.keeps_failing(attempt.instance):
            return Failure(
                Cause.SICK, f"one job after another failed on {attempt.instance}. {failure.reason}"
            )
        turned_away = status.stage is Stage.ENDED and not (status.slot or status.has_result or failure)
        return _blame(replace(attempt, taken=False), report.failure) if turned_away else failure

    def _follow(self, old: Attempt, status: AttemptStatus) -> None:
        records = self._c.records
        attempt = self._table.follow(status, self._c.now)
        if not attempt.cancelled:
            self._unanswered.pop(attempt.id, None)
        if attempt.taken and not old.taken:
            records.update_history(attempt.job, untaken=0)
        if attempt.checkpoints and attempt.job in records.histories and not old.checkpoints:
            records.update_history(attempt.job, checkpoints=(attempt.id,), reclaims=0)
        if attempt.streams:
            self.streamed[attempt.id] = status.streamed
        if attempt.ended:
            self.completion_rate.note(attempt, status.has_result, self._c.now)
            self._vacate(attempt)
        self._c.touch(attempt.job)

    def abandon(self, instance: str, failure: Failure) -> None:
        """The instance will report no more. Any of its attempts may still have left a result."""
        for attempt in self.on(instance):
            self._end(attempt, _blame(attempt, failure), may_have_result=True)
        self.unconfirmed.discard(instance)
        self._strays.keep_only(instance, ())
        self._forget.pop(instance, None)
        self._failed_jobs.pop(instance, None)

    def _end(self, attempt: Attempt, failure: Failure | None, may_have_result: bool) -> None:
        self._vacate(self._table.end(attempt.id, self._c.now, failure, may_have_result))

    def _vacate(self, attempt: Attempt) -> None:
        self._unanswered.pop(attempt.id, None)
        self._forgotten.discard(attempt.id)
        del self._on_instance[attempt.instance][attempt.id]
        self._used[attempt.instance] -= attempt.need
        if not self._on_instance[attempt.instance]:
            del self._on_instance[attempt.instance], self._used[attempt.instance]
        self._count(attempt, -1)
        self._c.touch(attempt.job)


def _blame(attempt: Attempt, failure: Failure | None) -> Failure | None:
    """What an instance's failure means for an attempt there.

    One that it never took has no failure, and counts as an untaken placement. A sick instance is named even
    then, so that nothing at all is counted against the job.
    """
    return failure if attempt.taken or (failure and failure.cause is Cause.SICK) else None


def vetted(failure: Failure | None) -> Failure | None:
    """Makes a failure that an instance reported safe for the records, the log and a hold's subcode."""
    return failure.cleaned() if failure else None
