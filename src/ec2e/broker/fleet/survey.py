"""Compares the records with what EC2 and SQS list, and notices instances that have gone quiet."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.fleet.actions import DeleteInbox, DeleteTemplates, ListInboxes, ListInstances
from ec2e.broker.fleet.instances import Instances
from ec2e.broker.fleet.launches import Launches
from ec2e.broker.fleet.routes import AwsCall, Routes
from ec2e.broker.fleet.status_queue import StatusQueue
from ec2e.broker.records import Flag, Instance, Life
from ec2e.broker.site.actions import ReadCounts
from ec2e.protocol.allowances import SavedCount
from ec2e.protocol.failures import Cause, Failure, Response
from ec2e.protocol.fleet import CloudInstance
from ec2e.system.loop import Done

# A new database may have orphans in any region, and they all count against the site's limits.
COUNTED = "instances counted"
# Billing visits every attempt, so a large fleet is billed in parts, with the broker's other work in between.
LEAST_PART_CPUS, MOST_PARTS = 256, 40


@dataclass
class _Region:
    began: float = 0.0
    busy: bool = False
    known: bool = False  # a survey has worked since the broker started
    failure: Failure | None = None  # of the last survey
    has_templates: bool = False

    @property
    def is_awaited(self) -> bool:
        mistyped = self.failure is not None and self.failure.response is Response.HOLD
        return not self.known and not mistyped


class _Death(NamedTuple):
    seen: CloudInstance | None  # None if EC2 has forgotten it
    noticed: float


class Surveyor:
    def __init__(
        self, context: Context, routes: Routes, instances: Instances, launches: Launches, status: StatusQueue
    ) -> None:
        self._c = context
        self._routes = routes
        self._instances = instances
        self._launches = launches
        self._status = status
        self._regions: dict[str, _Region] = {}
        self._census_until = context.now + timings.CENSUS_WAIT
        self._dead: dict[str, _Death] = {}  # by instance, until its last reports have been read
        self._counting: set[str] = set()  # those of them whose last counts are being read
        self._inboxes_listed = -float("inf")
        self._unbilled: dict[str, float] = {}  # instances that were seen alive, and when
        self._is_billing = False

    def knows(self, region: str) -> bool:
        """Says whether the region has been surveyed. Until then, unrecorded instances could break a limit."""
        return COUNTED in self._c.records.flags and region in self._regions and self._regions[region].known

    def count_again(self) -> None:
        """The last count may be older than some instances, unless this broker has surveyed every region."""
        awaited = not self._regions or any(region.is_awaited for region in self._regions.values())
        if awaited and self._c.now < self._census_until:
            self._c.records.flags.drop(COUNTED)

    def tick(self, wanted: set[str]) -> None:
        c = self._c
        self._instances.lost_runs.finish(self._status.has_caught_up)
        for instance, death in list(self._dead.items()):
            if instance in self._counting or not self._status.has_caught_up(death.noticed):
                continue
            if self._instances.has_unheard_jobs(instance):
                self._counting.add(instance)
                read = ReadCounts(c.settings.bucket, c.settings.broker_id, (instance,))
                c.do(read, partial(self._counted, instance))
            else:
                self._instances.found_dead(self._dead.pop(instance).seen, instance, None)
        for name, interval in self._intervals(wanted).items():
            region = self._regions.setdefault(name, _Region())
            if region.has_templates and not region.failure and not c.records.claims:
                interval = min(interval, timings.SURVEY_BUSY)
            if not region.busy and (not region.began or c.now >= region.began + interval):
                region.began, region.busy = c.now, True
                c.do(ListInstances(name), partial(self._surveyed, name))
        if c.now >= self._inboxes_listed + c.billed_pause(timings.SURVEY_IDLE):
            self._inboxes_listed = c.now
            c.do(ListInboxes(), self._listed_inboxes)

    def _counted(self, instance: str, done: Done[dict[str, SavedCount]]) -> None:
        self._counting.remove(instance)
        count = (done.result or {}).get(instance)
        last = count.dollars if count and count.date is None else None
        self._instances.found_dead(self._dead.pop(instance).seen, instance, last)

    def _intervals(self, wanted: set[str]) -> dict[str, float]:
        """How often to survey each region that matters."""
        c = self._c
        intervals = {r.region: timings.SURVEY_IDLE for r in c.settings.routes.values() if not r.problem}
        for route in c.settings.routes.values():
            failing = route.region in self._regions and self._regions[route.region].failure
            needed = route.name in wanted or COUNTED not in c.records.flags
            if failing and needed and self._routes.may_try(AwsCall.SURVEY, route.name):
                intervals[route.region] = 0.0
        watched = {(launching.route.region, timings.SURVEY_BUSY) for launching in c.records.launches.values()}
        for instance in c.records.instances.values():
            urgent = instance.life is Life.LEAVING or self._is_silent(instance)
            watched.add((instance.region, timings.SURVEY_LEAVING if urgent else timings.SURVEY_BUSY))
        for name, interval in sorted(watched):
            intervals[name] = min(interval, intervals.get(name, interval))
            self._regions.setdefault(name, _Region()).has_templates = True
        return intervals

    def _is_silent(self, instance: Instance) -> bool:
        if instance.life is Life.BOOTING:
            return self._status.silence(instance.launched) > instance.boot_timeout
        # This starts before the timeout, to leave time for asking EC2 what happened.
        limit = max(instance.heartbeat_timeout - 2 * timings.TICK, instance.heartbeat_timeout * 0.75)
        reported = self._instances.last_report_at.get(instance.id, 0.0)
        return instance.life in (Life.UP, Life.CLOSED) and self._status.silence(reported) > limit

    def _surveyed(self, name: str, done: Done[list[CloudInstance]]) -> None:
        c = self._c
        region = self._regions[name]
        region.busy, region.failure = False, done.failure
        for route in c.settings.routes.values():
            if route.region == name:
                self._routes.outcome(AwsCall.SURVEY, done.failure, route.name)
        if any(map(self._awaits_price, done.result or ())):
            c.later(timings.TICK, partial(setattr, region, "began", 0.0))
            return
        if not done.failure:
            self._compare(name, region, done.value)
        self._finish_census()
        # Silence is judged after the survey, since EC2 may show a spot reclaim, which uses up no attempt.
        for instance in list(c.records.instances.values()):
            if instance.region != name or instance.id in self._dead or not self._is_silent(instance):
                continue
            if instance.life is Life.BOOTING:
                self._instances.boot_timed_out(instance)
            else:
                limit = f"EC2E_HEARTBEAT_TIMEOUT = {instance.heartbeat_timeout} s"
                self._instances.give_up(
                    instance.id, Failure(Cause.LOST, f"no word from {instance.id} in {limit}")
                )

    def _awaits_price(self, found: CloudInstance) -> bool:
        """An orphan is priced from its route's catalog, which comes a moment after the start."""
        c = self._c
        is_orphan = (
            found.alive and found.id not in c.records.instances and found.token not in c.records.launches
        )
        return is_orphan and found.route in c.settings.routes and self._routes.is_starting(found.route)

    def _finish_census(self) -> None:
        c = self._c
        awaited = any(region.is_awaited for region in self._regions.values())
        if COUNTED not in c.records.flags and (not awaited or c.now > self._census_until):
            c.records.flags.put(COUNTED, Flag(c.now))

    def _compare(self, name: str, region: _Region, listing: list[CloudInstance]) -> None:
        c, records = self._c, self._c.records
        if not region.known:
            region.known = True
            for route in c.settings.routes:
                c.touch_route(route)
        listed = {found.id: found for found in listing}
        for found in listing:
            if found.id in records.instances or found.id in self._instances.ended:
                continue
            if found.token in records.launches and found.alive:
                self._instances.add(found, records.launches[found.token])
            elif found.alive or found.stopped:
                self._instances.add_orphan(found)
        self._launches.surveyed(name, region.began, listing)
        here = [instance for instance in records.instances.values() if instance.region == name]
        for instance in here:
            seen = listed.get(instance.id)
            if seen and seen.alive:
                self._unbilled[instance.id] = region.began
            elif seen or c.clock.surely_between(instance.launched, region.began) > timings.NOT_FOUND_GRACE:
                self._note_death(instance, seen)
        if not self._is_billing:
            self._bill_a_part()
        if region.has_templates and not here and not records.launches and not records.claims:
            region.has_templates = False
            c.do(DeleteTemplates(name))

    def _bill_a_part(self) -> None:
        instances = self._c.records.instances
        cpus = max(LEAST_PART_CPUS, sum(instance.room.cpus for instance in instances.values()) / MOST_PARTS)
        for id in list(self._unbilled):
            if cpus <= 0:
                break
            cpus -= instances[id].room.cpus if id in instances else 0
            self._bill(id)
        self._is_billing = bool(self._unbilled)
        if self._is_billing:
            self._c.later(timings.BILLING_REST, self._bill_a_part)

    def _bill(self, instance: str) -> None:
        if (when := self._unbilled.pop(instance, None)) and instance in self._c.records.instances:
            self._instances.found_alive(instance, when)

    def _note_death(self, instance: Instance, seen: CloudInstance | None) -> None:
        self._bill(instance.id)
        if instance.life is Life.LEAVING:  # its last report has been read
            self._instances.found_dead(seen, instance.id, None)
        else:
            self._dead.setdefault(instance.id, _Death(seen, self._c.now))

    def _listed_inboxes(self, done: Done[list[str]]) -> None:
        for instance in done.result or ():
            if instance not in self._c.records.instances:
                self._c.do(DeleteInbox(instance))
