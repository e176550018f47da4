"""Keeps the planner's queue in step with the jobs, and carries out its plans."""

from msgspec.structs import replace

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.fleet.assembly import STARTING, Fleet
from ec2e.broker.jobs import retries
from ec2e.broker.jobs.claims import Claims
from ec2e.broker.plan.model import Group, Readiness, Wait, WaitKind
from ec2e.broker.plan.planner import plan
from ec2e.broker.plan.queue import Queue
from ec2e.broker.records import Attempt, Claim, Instance, Phase
from ec2e.protocol.fleet import Market
from ec2e.protocol.source import Shape, SourceJob
from ec2e.protocol.work import JobId

READINESS = {
    Phase.CLAIMING: Readiness.STAGING,
    Phase.STAGING: Readiness.STAGING,
    Phase.READY: Readiness.READY,
}
UNSETTLED = Wait(WaitKind.NO_CAPACITY, "Waiting for EC2 to show what became of an earlier launch")
MAX_RESUME = 4


class Dispatcher:
    def __init__(self, context: Context, fleet: Fleet, claims: Claims) -> None:
        self._c = context
        self._fleet = fleet
        self._claims = claims
        self.queue = Queue()
        self.groups: dict[JobId, Group] = {}
        self.waits: dict[Group, Wait] = {}
        self.roomless: dict[JobId, float] = {}  # claimed jobs with no room in sight, and since when
        self._unshaped: dict[JobId, str] = {}  # the routes of jobs that wait for a catalog
        self.starting: set[str] = set()  # routes with an instance on its way
        self._last_served: dict[str, float] = {}

    def wanted_routes(self) -> set[str]:
        return {group.route for group, _, _ in self.queue.lanes()} | set(self._unshaped.values())

    def consider(self, job_id: JobId) -> None:
        """Puts the job in the queue, takes it out, or claims it for what needs no instance."""
        c = self._c
        job, claim = c.jobs.get(job_id), c.records.claims.get(job_id)
        self._unshaped.pop(job_id, None)
        if job and job.route in c.settings.routes:
            readiness = _readiness(claim) if claim else self._admit(job)
            shape = claim.shape if claim else job.shape
            if readiness is not None and shape:
                self._enqueue(job, shape, readiness)
                return
            if readiness is not None:
                self._unshaped[job_id] = job.route
        if self.groups.pop(job_id, None):
            self.queue.discard(job_id)
            c.replan = True

    def _enqueue(self, job: SourceJob, shape: Shape, readiness: Readiness) -> None:
        c = self._c
        often_reclaimed = c.records.past(job.id).reclaims >= retries.RECLAIMS_BEFORE_ON_DEMAND
        if often_reclaimed and Market.ON_DEMAND in c.settings.routes[job.route].market:
            shape = replace(shape, on_demand=True)
        # A wide job could otherwise go from one line to the next for ever, and never get an instance.
        if c.records.past(job.id).untaken:
            shape = replace(shape, free_room_only=True)
        self.groups[job.id] = Group(job.route, job.owner, shape)
        order = (-job.priority, job.submitted, *map(int, job.id.split(".")))
        self.queue.put(job.id, self.groups[job.id], order, readiness)
        c.replan = True

    def _admit(self, job: SourceJob) -> Readiness | None:
        c = self._c
        past = c.records.past(job.id)
        if not job.claimable or job.id in self._fleet.attempts.of_job:
            return None
        failure = job.refusal or self._fleet.routes.broken(job.route)
        if c.now < past.barred_until:
            c.touch_at(past.barred_until, job.id)
        elif past.kept and job.shape:
            self._claims.take(job)
        elif not failure:
            return Readiness.UNCLAIMED
        elif not c.settings.routes[job.route].overflow:
            self._claims.take(job, failure)
        return None

    def run(self) -> None:
        c, fleet = self._c, self._fleet
        if not self.queue:
            self.waits, self.roomless = {}, {}
            return
        unsettled = fleet.unsettled()
        situation = fleet.situation(unsettled, self._last_served)
        decided = plan(self.queue, situation)
        self.waits = {
            group: UNSETTLED if wait.kind is WaitKind.NO_CAPACITY and group.route in unsettled else wait
            for group, wait in decided.waits.items()
        }
        self.starting = {host.route for host in situation.hosts if host.state in STARTING}
        self.starting.update(launch.route for launch in decided.launch)
        for job, instance in decided.place:
            self._place(c.jobs[job], c.records.instances[instance])
        for job in decided.claim:
            self._claims.take(c.jobs[job])
        fleet.launches.start(decided.launch)
        for instance in decided.retire:
            fleet.instances.drain(instance)
        unoffered = [
            job
            for group, readiness, lane in self.queue.lanes()
            if group.route not in situation.offers and readiness is not Readiness.UNCLAIMED
            for _, job in lane
        ]
        # Other jobs may be waiting on an upload that is under way, so its job is released only afterwards.
        self._release([job for job in decided.release if not self._claims.is_uploading(job)] + unoffered)

    def _release(self, jobs: list[JobId]) -> None:
        c = self._c
        self.roomless = {job: self.roomless.get(job, c.now) for job in jobs}
        for job, since in self.roomless.items():
            claim = c.records.claims[job]
            if c.now >= since + timings.RELEASE_GRACE and not self._claims.is_busy(job):
                self._claims.release(claim)

    def _place(self, job: SourceJob, instance: Instance) -> None:
        c = self._c
        if self._claims.is_busy(job.id):
            return
        claim = c.records.claims.update(job.id, phase=Phase.PLACED)
        resume = c.records.past(job.id).checkpoints if claim.checkpoints else ()
        if claim.checkpoints:
            # The oldest is the last that is known to be complete.
            unsure = resume[:-1][: MAX_RESUME - 2]
            c.records.update_past(job.id, checkpoints=(claim.attempt, *unsure, *resume[-1:]))
        files, need = claim.files, self.groups[job.id].shape.need
        self._last_served[job.owner] = c.now
        self._fleet.attempts.place(
            Attempt(
                id=claim.attempt,
                job=job.id,
                owner=job.owner,
                group=job.group,
                route=claim.route,
                instance=instance.id,
                instance_type=instance.pool.type,
                need=need,
                placed=c.now,
                resume=resume,
                shared=claim.shared,
                streams=files if files and (files.stream_stdout or files.stream_stderr) else None,
                behind_short=not need.fits_in(instance.room - self._fleet.attempts.used(instance.id)),
            )
        )
        c.touch(job.id)


def _readiness(claim: Claim) -> Readiness | None:
    closing = claim.failure or (claim.change and claim.change.then is not Phase.STAGING)
    return None if closing else READINESS.get(claim.phase)
