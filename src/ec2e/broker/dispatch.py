"""Keeps the planner's queue in step with the jobs, and carries out its plans."""

from collections import Counter

from msgspec.structs import replace

from ec2e.broker import retries, timings
from ec2e.broker.attempts import Attempts
from ec2e.broker.billing import Billing
from ec2e.broker.claims import Claims
from ec2e.broker.context import Context
from ec2e.broker.instances import Instances
from ec2e.broker.launches import Launches
from ec2e.broker.plan.model import Group, Host, HostState, Offer, Readiness, Situation, Wait
from ec2e.broker.plan.planner import plan
from ec2e.broker.plan.queue import Queue
from ec2e.broker.records import Attempt, Instance, Life, Phase
from ec2e.broker.routes import Routes
from ec2e.broker.survey import Surveyor
from ec2e.protocol.failures import Cause
from ec2e.protocol.fleet import Market
from ec2e.protocol.source import SourceJob
from ec2e.protocol.work import JobId, Resources

READINESS = {
    Phase.CLAIMING: Readiness.STAGING,
    Phase.STAGING: Readiness.STAGING,
    Phase.READY: Readiness.READY,
}
HOST_STATES = {Life.BOOTING: HostState.BOOTING, Life.UP: HostState.UP}
MAX_RESUME = 4


class Dispatcher:
    def __init__(
        self,
        context: Context,
        routes: Routes,
        billing: Billing,
        attempts: Attempts,
        instances: Instances,
        launches: Launches,
        surveyor: Surveyor,
        claims: Claims,
    ) -> None:
        self._c = context
        self._routes = routes
        self._billing = billing
        self._attempts = attempts
        self._instances = instances
        self._launches = launches
        self._surveyor = surveyor
        self._claims = claims
        self.queue = Queue()
        self.groups: dict[JobId, Group] = {}
        self.waits: dict[Group, Wait] = {}
        self.roomless: dict[JobId, float] = {}  # claimed jobs with no room in sight, and since when
        self._unshaped: dict[JobId, str] = {}  # the routes of jobs that wait for a catalog
        self._last_served: dict[str, float] = {}

    def wanted_routes(self) -> set[str]:
        return {group.route for group, _, _ in self.queue.lanes()} | set(self._unshaped.values())

    def consider(self, job_id: JobId) -> None:
        """Puts the job in the queue, takes it out, or claims it for what needs no instance."""
        c = self._c
        job, claim = c.jobs.get(job_id), c.records.claims.get(job_id)
        readiness = None
        if job and job.route in c.settings.routes:
            if not claim:
                readiness = self._admit(job)
            elif not claim.failure and not (claim.change and claim.change.then is not Phase.STAGING):
                readiness = READINESS.get(claim.phase)
        shape = claim.shape if claim else job.shape if job else None
        self._unshaped.pop(job_id, None)
        if job and not shape and readiness is not None:
            self._unshaped[job_id] = job.route
        if job and shape and readiness is not None:
            past, markets = c.records.past(job_id), c.settings.routes[job.route].market
            if past.reclaims >= retries.RECLAIMS_BEFORE_ON_DEMAND and Market.ON_DEMAND in markets:
                shape = replace(shape, on_demand=True)
            self.groups[job_id] = Group(job.route, job.owner, shape)
            order = (-job.priority, job.submitted, *map(int, job_id.split(".")))
            self.queue.put(job_id, self.groups[job_id], order, readiness)
            c.replan = True
        elif self.groups.pop(job_id, None):
            self.queue.discard(job_id)
            c.replan = True

    def _admit(self, job: SourceJob) -> Readiness | None:
        c = self._c
        past = c.records.past(job.id)
        if not job.claimable or job.id in self._attempts.of_job:
            return None
        if c.now < past.barred_until:
            c.touch_later(past.barred_until - c.now, job.id)
            return None
        failure = job.refusal or self._routes.broken(job.route)
        if (failure and not c.settings.routes[job.route].overflow) or (past.kept and job.shape):
            self._claims.take(job, None if past.kept and job.shape else failure)
            return None
        return None if failure else Readiness.UNCLAIMED

    def _host(self, instance: Instance) -> Host:
        used = self._attempts.used(instance.id)
        state = HostState.CLOSED if instance.draining else HOST_STATES.get(instance.life, HostState.CLOSED)
        kind = (instance.id, instance.route, instance.pool.type, instance.pool.market)
        return Host(
            *kind, instance.room, instance.room - used, instance.price, state, idle=used == Resources()
        )

    def _hosts(self) -> list[Host]:
        records = self._c.records
        hosts = [self._host(instance) for instance in records.instances.values()]
        adopted = (
            Counter(instance.token for instance in records.instances.values()) if records.launches else {}
        )
        for token, launching in records.launches.items():
            launch = launching.launch
            state = HostState.CLOSED if token in self._launches.doubtful else HostState.LAUNCHING
            types = frozenset(pool.type for pool in launch.pools)
            for n in range(adopted.get(token, 0), launch.count):
                kind = (f"{token}/{n}", launch.route, None, launch.pools[0].market)
                hosts.append(Host(*kind, launch.room, launch.room, launch.price, state, True, types))
        return hosts

    def _offers(self, hosts: list[Host]) -> dict[str, Offer]:
        c = self._c
        booting = Counter(
            host.route for host in hosts if host.state in (HostState.LAUNCHING, HostState.BOOTING)
        )
        # More launches could only repeat a failure that is still being looked into.
        unsettled = {c.records.launches[token].launch.route for token in self._launches.doubtful}
        unsettled |= {
            i.route for i in c.records.instances.values() if i.failure and i.failure.cause is Cause.BOOT
        }
        # An orphan's price may be unknown, so until it is gone nothing says what the limits leave.
        if any(i.life is Life.TERMINATING and i.price is None for i in c.records.instances.values()):
            unsettled = set(c.settings.routes)
        offers = {}
        for name, route in c.settings.routes.items():
            offer = self._routes.offer(name, booting[name])
            if offer and self._billing.restored and self._surveyor.knows(route.region):
                offers[name] = replace(offer, max_launch=0) if name in unsettled else offer
        return offers

    def run(self) -> None:
        c = self._c
        if not self.queue:
            self.waits, self.roomless = {}, {}
            return
        hosts = self._hosts()
        offers = self._offers(hosts)
        spent, turnover = self._billing.ledger.this_month(c.now), self._attempts.turnover()
        placed = +self._attempts.placed
        decided = plan(
            self.queue,
            Situation(hosts, offers, c.settings.limits, placed, spent, turnover, self._last_served),
        )
        self.waits = decided.waits
        for job, instance in decided.place:
            self._place(c.jobs[job], c.records.instances[instance])
        for job in decided.claim:
            self._claims.take(c.jobs[job])
        self._launches.start(decided.launch)
        for instance in decided.retire:
            self._instances.drain(instance)
        lanes = self.queue.lanes()
        unoffered = [
            lane for group, ready, lane in lanes if group.route not in offers and ready != Readiness.UNCLAIMED
        ]
        self._release([*decided.release, *(job for lane in unoffered for _, job in lane)])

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
        files = claim.files
        self._last_served[job.owner] = c.now
        self._attempts.place(
            Attempt(
                id=claim.attempt,
                job=job.id,
                owner=job.owner,
                group=job.group,
                route=claim.route,
                instance=instance.id,
                instance_type=instance.pool.type,
                need=self.groups[job.id].shape.need,
                placed=c.now,
                resume=resume,
                shared=claim.shared,
                streams=files if files and (files.stream_stdout or files.stream_stderr) else None,
            )
        )
        c.touch(job.id)
