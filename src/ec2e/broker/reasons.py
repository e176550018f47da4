"""Says why each job is not running: in its ad, in its log when AWS is the cause, and to `ec2e why`."""

from typing import NamedTuple

from ec2e.broker import figures, timings
from ec2e.broker.attempts import Attempts
from ec2e.broker.claims import Claims
from ec2e.broker.context import Context
from ec2e.broker.dispatch import Dispatcher
from ec2e.broker.journal import Journal
from ec2e.broker.link import ScheddLink
from ec2e.broker.plan.model import Group, Wait, WaitKind
from ec2e.broker.records import Claim, Phase
from ec2e.broker.routes import Routes
from ec2e.broker.transfers import Transfers
from ec2e.protocol.commands import Why
from ec2e.protocol.events import ResourceDown, ResourceUp
from ec2e.protocol.failures import Failure
from ec2e.protocol.source import Annotate, Attributes, SourceJob, Status
from ec2e.protocol.work import JobId

WAIT = "Wait: it starts by itself."
LOCAL = "It can still run on a local slot."
NEXT_STEPS = {
    WaitKind.FLEET_FULL: "Wait for a running job to end, or ask the admin to raise that limit.",
    WaitKind.BUDGET: "Wait for next month, or ask the admin to raise that budget.",
    WaitKind.NO_PRICE: "Ask the admin to run ec2e check.",
}
BOOTING = Why(WaitKind.BOOTING.value, "Waiting for an instance to boot", WAIT)


class Reason(NamedTuple):
    why: Why
    fault: Failure | None = None  # set when the route is blocked, not merely busy


class Reasons:
    def __init__(
        self,
        context: Context,
        link: ScheddLink,
        routes: Routes,
        attempts: Attempts,
        journal: Journal,
        transfers: Transfers,
        claims: Claims,
        dispatcher: Dispatcher,
    ) -> None:
        self._c = context
        self._link = link
        self._routes = routes
        self._attempts = attempts
        self._journal = journal
        self._transfers = transfers
        self._claims = claims
        self._dispatcher = dispatcher
        self.stale: dict[JobId, None] = {}
        self._waits: dict[Group, Wait] = {}
        self._writing: set[JobId] = set()
        self._rerouted: dict[JobId, float] = {}

    def of(self, job: SourceJob) -> Reason | None:
        """None for a job that is not waiting for EC2E."""
        c = self._c
        if claim := c.records.claims.get(job.id):
            return self._of_claimed(job, claim)
        if job.status is not Status.IDLE or not job.route:
            return None
        if job.route not in c.settings.routes:
            return Reason(
                Why("no route", f"EC2E has no route named {job.route}", "Ask the admin to run ec2e check.")
            )
        past = c.records.past(job.id)
        refusal = job.refusal or self._routes.broken(job.route)
        if refusal or c.now < past.barred_until:
            text = f"Left to the local pool. {refusal.reason if refusal else past.barred}"
            return Reason(Why("left local", text, LOCAL))
        if job.id in self._attempts.of_job:
            return Reason(Why("stopping", "Waiting for its last attempt to stop", WAIT))
        return self._of_queued(job)

    def _of_claimed(self, job: SourceJob, claim: Claim) -> Reason | None:
        transfer = self._transfers.active.get(claim.attempt)
        if transfer and transfer.problem:
            text = f"It has ended, and its output waits in S3. {transfer.problem.reason}"
            return Reason(Why("delivering", text, "Wait: EC2E keeps trying."))
        if job.status is not Status.IDLE or claim.failure:
            return None
        if claim.phase in (Phase.CLAIMING, Phase.STAGING):
            return Reason(Why(WaitKind.STAGING.value, figures.STAGING, WAIT))
        if claim.phase is Phase.PLACED:
            instance = self._c.records.attempts[claim.attempt].instance
            return Reason(Why("starting", f"Starting on {instance}", WAIT))
        if claim.phase is Phase.REDELIVERING:
            return Reason(Why("delivering", "Delivering the output of its last run", WAIT))
        if claim.phase is Phase.READY and job.id not in self._dispatcher.roomless:
            return Reason(BOOTING)
        return self._of_queued(job)

    def _of_queued(self, job: SourceJob) -> Reason:
        if self._routes.drained(job.route):
            return Reason(
                Why(
                    "drained",
                    f"Route {job.route} is drained",
                    f"Ask the admin for ec2e drain --undo. {LOCAL}",
                )
            )
        group = self._dispatcher.groups.get(job.id)
        wait = self._dispatcher.waits.get(group) if group else None
        fault = self._routes.blocked(job.route)
        if fault and (not wait or wait.kind is WaitKind.NO_CAPACITY):
            return Reason(Why("blocked", fault.reason, f"Wait: EC2E keeps trying. {LOCAL}"), fault)
        boots = self._c.records.boots.get(job.route)
        if boots and (not wait or wait.kind is WaitKind.NO_CAPACITY):
            return Reason(
                Why(WaitKind.BOOTING.value, f"Trying one instance at a time. {boots.last.reason}", WAIT)
            )
        if wait:
            return Reason(Why(wait.kind.value, wait.text, NEXT_STEPS.get(wait.kind, WAIT)))
        return Reason(Why("routed", f"Asking AWS what route {job.route} can launch", WAIT))

    def tick(self) -> None:
        """Once a tick, not once a step, so that a reason which passes at once is never written."""
        waits = self._dispatcher.waits
        for group in [*waits, *self._waits]:
            if waits.get(group) != self._waits.get(group):
                self.stale.update(dict.fromkeys(self._dispatcher.queue.jobs(group)))
        self._waits = waits
        self._rerouted = {
            job: when for job, when in self._rerouted.items() if self._c.now < when + timings.REROUTE
        }
        stale, self.stale = self.stale, {}
        for job_id in stale:
            if job_id in self._writing:
                self.stale[job_id] = None
            elif job := self._c.jobs.get(job_id):
                self._publish(job)

    def _publish(self, job: SourceJob) -> None:
        c = self._c
        reason = self.of(job)
        text = reason.why.text if reason else ""
        changes: Attributes = {"EC2WaitReason": text or None} if text != job.wait_reason else {}
        route = c.settings.routes.get(job.route)
        unclaimed = job.claimable and job.id not in c.records.claims
        if reason and reason.fault and route:
            if not job.unavailable_since:
                changes["GridResourceUnavailableTime"] = int(c.now)
                self._journal.add(job.id, job, [ResourceDown(c.now, f"ec2e {job.route}")])
            elif c.now >= job.unavailable_since + route.max_wait and unclaimed and not route.overflow:
                self._claims.take(job, reason.fault)
            else:
                self.stale[job.id] = None
        elif job.unavailable_since and (not reason or not self._routes.blocked(job.route)):
            changes["GridResourceUnavailableTime"] = None
            if job.status is not Status.COMPLETED and not self._routes.blocked(job.route):
                self._journal.add(job.id, job, [ResourceUp(c.now, f"ec2e {job.route}")])
        if job.route and not route and unclaimed:
            self.stale[job.id] = None
            if job.id not in self._rerouted:
                self._rerouted[job.id] = c.now
                changes["EC2Route"] = None
        if changes:
            self._writing.add(job.id)
            self._link.ask(Annotate(job.id, changes), lambda _: self._writing.remove(job.id))
