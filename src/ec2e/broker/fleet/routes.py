"""Whether each route can be used now: its catalog, and the troubles that block or break it."""

import enum
import logging
import math
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.fleet.actions import Inspect
from ec2e.broker.fleet.avoided_pools import AvoidedFor, AvoidedPools
from ec2e.broker.fleet.misfires import MisfireWatch
from ec2e.broker.fleet.quotas import Quotas, over_quota
from ec2e.broker.plan.model import Offer, Wait
from ec2e.broker.records import Boots, Instance, Launching, Life
from ec2e.broker.schedd.link import ScheddLink
from ec2e.broker.storage.actions import ListObjects
from ec2e.protocol.failures import TABLE, Cause, Failure, Response, one_line
from ec2e.protocol.fleet import CapacityPool, Catalog, Launch, Launched, Market
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.source import Shape
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from ec2e.settings import Problem, Route
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

MAX_BOOT_FAILURES = 3
EVERY_ROUTE = ""
SETTINGS, BOOTS, BUCKET = "settings", "boots", "bucket"  # what can fail, beside the calls below


class AwsCall(enum.StrEnum):
    """The kinds of call whose failures are remembered, each with its own back-off."""

    INSPECT = "inspect"
    SURVEY = "survey"
    LAUNCH = "launch"
    INBOX = "inbox"
    DEADLINE = "deadline"
    SEND = "send"
    STAGE = "stage"
    STATUS_QUEUE = "status queue"
    LEDGER = "ledger"


# These are made only when a job needs them, so nothing else would find out that they work again.
ON_DEMAND_CALLS = (AwsCall.LAUNCH, AwsCall.STAGE, AwsCall.INBOX, AwsCall.SEND)


class Trouble(Struct, frozen=True):
    """One kind of call is failing. Only its success ends that; after `retry_at` it may be tried again."""

    failure: Failure
    since: float
    retry_at: float


@dataclass
class _State:
    troubles: dict[AwsCall, Trouble] = field(default_factory=dict)
    inspecting: bool = False
    inspected: float | None = None
    priced: float = 0.0  # when an inspection last worked


class Routes:
    def __init__(self, context: Context, link: ScheddLink) -> None:
        self._c = context
        self._link = link
        self.catalogs = link.catalogs
        self.avoided = AvoidedPools()
        self.misfires = MisfireWatch(context, self.avoided)
        self._quotas = Quotas(context)
        self._states: dict[str, _State] = {}
        self._worked: dict[tuple[str, str], float] = {}  # when last, by route and by call or BOOTS
        self._bucket_fault: Failure | None = None
        self._measured: dict[tuple[str, str], Resources] = {}  # by image and type
        self._features: dict[str, ImageFeatures] = {}  # by image

        for instance in context.records.instances.values():
            if instance.life is Life.UP:
                self.met(instance)

    def _state(self, route: str) -> _State:
        return self._states.setdefault(route, _State())

    def _troubles(self, route: str) -> list[Trouble]:
        return [*self._state(EVERY_ROUTE).troubles.values(), *self._state(route).troubles.values()]

    def reconfigured(self, old: dict[str, Route]) -> None:
        """Forgets the routes' faults, since the admin may have mended them."""
        self._states.clear()
        self._quotas.forget()
        for name, route in old.items():
            self._c.records.boots.drop(name)
            if breakage := self._c.records.broken_routes.get(name):
                self._c.records.broken_routes.put(name, replace(breakage, refusal=""))
            self.misfires.forget(name)
            self.avoided.lift_all(name, *AvoidedFor)
            if self._c.settings.routes.get(name) != route:
                self.catalogs.pop(name, None)
        self._link.rules_changed()

    def outcome(self, call: AwsCall, failure: Failure | None, route: str = EVERY_ROUTE) -> bool:
        """Notes how a call to AWS went, and says whether it worked."""
        c, troubles = self._c, self._state(route).troubles
        old = troubles.pop(call, None)
        if not failure:
            self._worked[route, call] = c.now
            if old:
                log.info("%s%s works again", route and f"route {route}: ", call)
                self._changed(route)
            return True
        since = old.since if old else c.now
        delay = min(max((c.now - since) / 2, timings.MIN_BACK_OFF), timings.MAX_BACK_OFF)
        if failure.response is Response.HOLD:
            delay = timings.SETTING_MEMORY
        troubles[call] = Trouble(failure, since, c.now + delay)
        c.later(delay, partial(self._rested, route, call, troubles[call]))
        is_new = not old or old.failure != failure
        if is_new:
            log.warning("%s%s: %s", route and f"route {route}: ", call, failure.reason)
        if is_new or (old and old.retry_at <= c.now):
            self._changed(route)
        return False

    def finished(self, done: Done[object]) -> None:
        """Learns from the sweeper's listings whether the bucket is there, even while no job needs it."""
        if not isinstance(done.action, ListObjects):
            return
        if done.failure and done.failure.response is Response.HOLD:
            self._bucket_fault = done.failure
        elif not done.failure:
            self._worked[EVERY_ROUTE, BUCKET] = self._c.now
            if self._bucket_fault:
                self._bucket_fault = None
                for name in self._c.settings.routes:
                    self.outcome(AwsCall.STAGE, None, name)

    def _rested(self, route: str, call: AwsCall, trouble: Trouble) -> None:
        if self._state(route).troubles.get(call) is trouble:
            self._changed(route)

    def _changed(self, route: str) -> None:
        for name in [route] if route else self._c.settings.routes:
            self._c.touch_route(name)

    def _problem(self, name: str) -> Problem | None:
        route = self._c.settings.routes.get(name)
        return route.problem if route else None

    def may_try(self, call: AwsCall, route: str = EVERY_ROUTE) -> bool:
        if self._problem(route):
            return False
        trouble = self._state(route).troubles.get(call)
        return trouble is None or self._c.now >= trouble.retry_at

    def is_failing(self, call: AwsCall, route: str) -> bool:
        return call in self._state(route).troubles

    def broken(self, name: str) -> Failure | None:
        """Why the route's jobs are to be held."""
        c = self._c
        if problem := self._problem(name):
            return Failure(Cause.SETTING, problem.message)
        boots = c.records.boots.get(name)
        if boots and boots.failures >= MAX_BOOT_FAILURES and c.now < boots.time + timings.BOOT_REST:
            return boots.last
        fresh = (t.failure for t in self._troubles(name) if c.now < t.retry_at)
        return next((failure for failure in fresh if failure.response is Response.HOLD), None)

    def lasting_fault(self, name: str) -> tuple[str, Failure] | None:
        """What fails on the route and needs the admin, with its failure."""
        c, boots = self._c, self._c.records.boots.get(name)
        if problem := self._problem(name):
            return SETTINGS, Failure(Cause.SETTING, problem.message)
        if boots and boots.failures >= MAX_BOOT_FAILURES:
            return BOOTS, boots.last
        if self._bucket_fault:
            return BUCKET, self._bucket_fault
        for call, trouble in (self._state(EVERY_ROUTE).troubles | self._state(name).troubles).items():
            failure = trouble.failure
            lasts = failure.cause is Cause.OUTAGE and c.now > trouble.since + timings.LASTING_OUTAGE
            needs_admin = failure.cause in (Cause.CREDENTIALS, Cause.NO_DEADLINE)
            if lasts or needs_admin or failure.response is Response.HOLD:
                return call.value, failure
        return None

    def unmended(self, name: str) -> str:
        """Tells of a fault that nothing has shown to be mended, though jobs may try the route again."""
        c = self._c
        if fault := self.lasting_fault(name):
            return fault[1].reason
        for job in c.jobs.values() if name in c.records.broken_routes else ():
            # A job loses its route as it is held.
            if not job.route and job.hold and job.hold.code == TABLE[Cause.SETTING].code:
                advice = f"Once that is mended, condor_release {job.id} tries the route again"
                return f"Job {job.id} is held. {one_line(job.hold.reason).rstrip('.')}. {advice}"
        if (breakage := c.records.broken_routes.get(name)) and breakage.refusal:
            advice = "Once that is mended, run condor_reconfig, or try the route with ec2e check --run-job"
            return f"{breakage.refusal.rstrip('.')}. {advice}"
        return ""

    def has_worked(self, name: str, what: str, since: float) -> bool:
        """Whether what `lasting_fault` named has worked since then."""
        if what == SETTINGS:
            return name in self.catalogs
        return any(self._worked.get((route, what), 0.0) > since for route in (name, EVERY_ROUTE))

    def refusal(self, name: str, shape: Shape | None) -> Failure | None:
        """Why the route's jobs of this shape are to be held."""
        return self.broken(name) or self._lack_of_fuse(name, shape)

    def _lack_of_fuse(self, name: str, shape: Shape | None) -> Failure | None:
        """A missing plugin is left to admission, which finds the schemes in the catalog and names the URL."""
        features = self._features_of(name)
        if not (features and shape and shape.features.fuse and not features.fuse):
            return None
        knob = self._c.settings.routes[name].knob("IMAGE")
        return Failure(
            Cause.IMAGE_TOO_OLD,
            f"{self.catalogs[name].image} ({knob}) lacks FUSE, which shared paths need. "
            "Use an image whose kernel has it",
        )

    def _features_of(self, name: str) -> ImageFeatures | None:
        return self._features.get(self.catalogs[name].image) if name in self.catalogs else None

    def met(self, instance: Instance) -> None:
        """Learns from an instance's hello what its image has, unless another release provisioned it."""
        if instance.is_of_this_release and self._features.get(instance.image) != instance.agent.features:
            self._features[instance.image] = instance.agent.features
            for name in self._using(instance.image):
                self._c.touch_route(name)

    def _using(self, image: str) -> list[str]:
        """The routes with this image. What one learns about it holds for them all."""
        return [name for name, catalog in self.catalogs.items() if catalog.image == image]

    def blocked(self, name: str) -> Failure | None:
        """The passing fault that the route last met, until the call that met it works again."""
        passing = (t.failure for t in self._troubles(name) if t.failure.response is not Response.HOLD)
        return next(passing, None) or self.misfires.cause(name)

    def is_starting(self, name: str) -> bool:
        """Whether AWS has yet to give its first answer about what the route can launch."""
        return not (
            name in self.catalogs or self._problem(name) or AwsCall.INSPECT in self._state(name).troubles
        )

    def priced_at(self, name: str) -> float:
        """When the route's catalog was read."""
        return self._state(name).priced

    def over_quota(self, name: str, shape: Shape) -> Wait | None:
        route = self._c.settings.routes.get(name)
        if route and name in self.catalogs and (sizes := self._quotas.sizes(route.region)):
            return over_quota(route, self.catalogs[name], shape, sizes)
        return None

    def drained(self, name: str) -> bool:
        return name in self._c.records.drained or EVERY_ROUTE in self._c.records.drained

    def offer(self, name: str, booting: int) -> Offer | None:
        c, state = self._c, self._state(name)
        if name not in self.catalogs or self.drained(name) or self.broken(name):
            return None
        if not self.may_try(AwsCall.STAGE, name):
            return None
        route, catalog = c.settings.routes[name], self.catalogs[name]
        resting = self.avoided.markets(name, c.now)
        features = self._features_of(name)
        offer = Offer(
            route,
            catalog,
            self.avoided.pools(name, c.now, AvoidedFor.MISFIRE),
            tuple(market for market in route.market if market not in resting),
            max_launch=0 if booting else 1,
            features=features,
            headroom=self._quotas.headroom(route.region),
        )
        if AwsCall.DEADLINE in state.troubles:
            return replace(offer, max_launch=0)
        trouble, one = state.troubles.get(AwsCall.LAUNCH), offer.max_launch
        if trouble and c.now >= trouble.retry_at:  # a probe, which may try the pools that had no capacity
            return offer
        max_launch = one if name in c.records.boots or self.misfires.is_wary(name) else None
        # When capacity or a quota has run out, other pools and markets are still worth a launch.
        backing_off = trouble and trouble.failure.cause not in (Cause.CAPACITY, Cause.QUOTA)
        if backing_off or self._state(EVERY_ROUTE).troubles or AwsCall.SURVEY in state.troubles:
            max_launch = 0
        return replace(
            offer,
            avoid=self.avoided.pools(name, c.now, AvoidedFor.MISFIRE, AvoidedFor.NO_CAPACITY),
            max_launch=max_launch,
            max_untried=None if features else one,
        )

    def answered(self, launching: Launching, answer: Launched, is_repeat: bool) -> None:
        """Takes in EC2's answer to a launch. A refusal that the route can get round does not block it."""
        c, launch = self._c, launching.launch
        failure = answer.failure
        self._quotas.granted(launching, answer)
        if failure and failure.cause is Cause.QUOTA:
            own_use = self._quotas.refused(launching, answer)
            if own_use or any(instance.route == launch.route for instance in c.records.instances.values()):
                answer = replace(answer, failure=None)
        elif failure and failure.cause in (Cause.SETTING, Cause.CREDENTIALS) and not is_repeat:
            # If spot is not what the account objects to, on-demand is refused next, and that counts.
            falls_back = launch.pools[0].market is Market.SPOT and Market.ON_DEMAND in launching.route.market
            self.avoided.lift_all(launch.route, AvoidedFor.REFUSED)
            if falls_back:
                self.avoided.avoid(launch.route, AvoidedFor.REFUSED, [Market.SPOT], c.now + timings.SPOT_REST)
                log.warning(
                    "route %s: spot is refused, so on-demand is next: %s", launch.route, failure.detail
                )
                return
        self._launched(launch, answer)

    def _launched(self, launch: Launch, answer: Launched) -> None:
        c, state = self._c, self._state(launch.route)
        if answer.stale_catalog:
            state.inspected = None
        cause = answer.failure and answer.failure.cause
        exhausted = answer.exhausted or (launch.pools if cause is Cause.CAPACITY else ())
        self.avoided.avoid(launch.route, AvoidedFor.NO_CAPACITY, exhausted, c.now + timings.AVOID_POOL)
        if not answer.failure:
            self.avoided.lift(launch.route, AvoidedFor.NO_CAPACITY, (each.pool for each in answer.instances))
        trouble = state.troubles.get(AwsCall.LAUNCH)
        if trouble and answer.instances and trouble.retry_at <= c.now:
            self.avoided.lift_all(launch.route, AvoidedFor.NO_CAPACITY)  # the probe worked, so it is back
        self.outcome(AwsCall.LAUNCH, answer.failure, launch.route)

    def boot_failed(self, name: str, image: str, failure: Failure, pool: CapacityPool) -> None:
        c = self._c
        if name not in c.settings.routes or (name in self.catalogs and self.catalogs[name].image != image):
            return
        self.avoided.avoid(name, AvoidedFor.FAILED_BOOT, [pool], until=math.inf)  # until a boot works
        failures = c.records.boots[name].failures + 1 if name in c.records.boots else 1
        c.records.boots.put(name, Boots(image, failures, failure, c.now))
        c.touch_route(name)

    def booted(self, name: str, image: str, type_name: str, capacity: Resources) -> None:
        self._forget_failed_boots(name)
        self._worked[name, BOOTS] = self._c.now
        self._measured[image, type_name] = capacity
        for each in self._using(image):
            self._adopt(each, self.catalogs[each])

    def _forget_failed_boots(self, name: str) -> None:
        self._c.records.boots.drop(name)
        self.avoided.lift_all(name, AvoidedFor.FAILED_BOOT)

    def tick(self, wanted: set[str]) -> None:
        """`wanted` are the routes that have jobs. Others are inspected until that works once."""
        c = self._c
        self.misfires.tick(wanted)
        on_spot = {each.route for each in c.records.instances.values() if each.max_price}
        for name, route in c.settings.routes.items():
            state = self._state(name)
            for call in ON_DEMAND_CALLS:
                # Under a quota's ceiling, no launch is tried however much jobs need one.
                rest = self._quotas.rest_ends(route.region) if call is AwsCall.LAUNCH else 0.0
                if (
                    call in state.troubles
                    and c.now > max(state.troubles[call].retry_at, rest) + timings.UNTRIED
                ):
                    del state.troubles[call]
                    c.touch_route(name)
            if state.inspecting or not self.may_try(AwsCall.INSPECT, name):
                continue
            catalog = self.catalogs.get(name)
            failing = AwsCall.INSPECT in state.troubles
            age = (
                timings.MAX_BACK_OFF
                if failing or (catalog and catalog.price_problem)
                else timings.CATALOG_AGE
            )
            if name in on_spot:
                age = min(age, timings.SPOT_PRICE_AGE)
            stale = state.inspected is not None and c.now > state.inspected + age
            is_due = stale or failing if name in wanted else stale and (failing or name in on_spot)
            if state.inspected is None or is_due:
                state.inspecting = True
                c.do(Inspect(route), partial(self._inspected, route))

    def _inspected(self, route: Route, done: Done[Catalog]) -> None:
        c = self._c
        if c.settings.routes.get(route.name) != route:
            return
        state = self._state(route.name)
        state.inspecting, state.inspected = False, c.now
        if self.outcome(AwsCall.INSPECT, done.failure, route.name):
            state.priced = c.now
            boots = c.records.boots.get(route.name)
            if boots and boots.image != done.value.image:
                self._forget_failed_boots(route.name)
            self._adopt(route.name, done.value)

    def _adopt(self, name: str, catalog: Catalog) -> None:
        """Stores the catalog, with each type cut down to what its instances were measured to have.

        Otherwise a type that proved too small would be launched again for the same job.
        """
        types = []
        for kind in catalog.types:
            if room := self._measured.get((catalog.image, kind.name)):
                cpus, memory = min(kind.cpus, room.cpus), min(kind.usable_memory_mb, room.memory_mb)
                kind = replace(kind, cpus=cpus, usable_memory_mb=memory)
            types.append(kind)
        catalog = replace(catalog, types=tuple(types))
        if features := self._features.get(catalog.image):
            catalog = replace(catalog, url_schemes=tuple(sorted(features.url_schemes)))
        if (old := self.catalogs.get(name)) != catalog:
            self.catalogs[name] = catalog
            # Spot prices change often, and are no reason to read every job again.
            if not old or _without_spot_prices(old) != _without_spot_prices(catalog):
                self._link.rules_changed()
            self._c.touch_route(name)


def _without_spot_prices(catalog: Catalog) -> Catalog:
    types = (replace(kind, spot_prices={}, max_spot_prices={}) for kind in catalog.types)
    return replace(catalog, types=tuple(types))
