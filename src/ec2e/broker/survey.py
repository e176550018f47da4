"""Compares the records with what EC2 and SQS list, and notices instances that have gone quiet."""

from dataclasses import dataclass
from functools import partial

from ec2e.broker import timings
from ec2e.broker.actions import DeleteInbox, DeleteTemplates, ListInboxes, Survey
from ec2e.broker.attempts import Attempts
from ec2e.broker.context import Context
from ec2e.broker.instances import Instances
from ec2e.broker.launches import Launches
from ec2e.broker.records import Instance, Life
from ec2e.broker.routes import Routes
from ec2e.broker.status_queue import StatusQueue
from ec2e.loop import Done
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.fleet import CloudInstance


@dataclass
class _Region:
    began: float = 0.0
    busy: bool = False
    known: bool = False  # a survey has worked since the broker started
    failing: bool = False
    has_templates: bool = False


class Surveyor:
    def __init__(
        self,
        context: Context,
        routes: Routes,
        attempts: Attempts,
        instances: Instances,
        launches: Launches,
        status: StatusQueue,
    ) -> None:
        self._c = context
        self._routes = routes
        self._attempts = attempts
        self._instances = instances
        self._launches = launches
        self._status = status
        self._regions: dict[str, _Region] = {}
        self._list_inboxes_at = 0.0

    def knows(self, region: str) -> bool:
        """Until it does, instances that the records lack could break a limit."""
        return region in self._regions and self._regions[region].known

    def tick(self, wanted: set[str]) -> None:
        c = self._c
        intervals = {r.region: timings.SURVEY_IDLE for r in c.settings.routes.values() if not r.problem}
        for route in c.settings.routes.values():
            region = self._regions.get(route.region)
            if (
                region
                and region.failing
                and route.name in wanted
                and self._routes.may_try("survey", route.name)
            ):
                intervals[route.region] = 0.0
        watched = [(launching.route.region, False) for launching in c.records.launches.values()]
        watched += [
            (i.region, i.life is Life.LEAVING or self._is_silent(i)) for i in c.records.instances.values()
        ]
        for name, urgent in watched:
            interval = timings.SURVEY_LEAVING if urgent else timings.SURVEY_BUSY
            intervals[name] = min(interval, intervals.get(name, interval))
            self._regions.setdefault(name, _Region()).has_templates = True
        for name, interval in intervals.items():
            region = self._regions.setdefault(name, _Region())
            if region.has_templates and not region.failing and not c.records.claims:
                interval = min(interval, timings.SURVEY_BUSY)
            if not region.busy and (not region.began or c.now >= region.began + interval):
                region.began, region.busy = c.now, True
                c.do(Survey(name), self._surveyed)
        if c.now >= self._list_inboxes_at:
            self._list_inboxes_at = c.now + timings.SURVEY_IDLE
            c.do(ListInboxes(), self._listed_inboxes)

    def _is_silent(self, instance: Instance) -> bool:
        if instance.life is Life.BOOTING:
            return self._status.silence(instance.launched) > instance.boot_timeout
        # Early by the time that it takes to ask EC2 what happened.
        limit = max(instance.heartbeat_timeout - 2 * timings.TICK, instance.heartbeat_timeout * 0.75)
        heard = self._instances.heard.get(instance.id, 0.0)
        return instance.life in (Life.UP, Life.CLOSED) and self._status.silence(heard) > limit

    def _surveyed(self, done: Done) -> None:
        c, name = self._c, done.action.region
        region = self._regions[name]
        region.busy, region.failing = False, done.failure is not None
        for route in c.settings.routes.values():
            if route.region == name:
                self._routes.outcome("survey", done.failure, route.name)
        dead = set() if done.failure else self._compare(name, region, done.result)
        # Only now, since EC2 may have a better cause than silence: a spot reclaim uses up no attempt.
        for instance in list(c.records.instances.values()):
            if instance.region != name or instance.id in dead or not self._is_silent(instance):
                continue
            if instance.life is Life.BOOTING:
                self._instances.boot_timed_out(instance)
            else:
                limit = f"EC2E_HEARTBEAT_TIMEOUT = {instance.heartbeat_timeout} s"
                self._instances.give_up(
                    instance.id, Failure(Cause.LOST, f"no word from {instance.id} in {limit}")
                )

    def _compare(self, name: str, region: _Region, listing: list[CloudInstance]) -> set[str]:
        """Gives the recorded instances that are no longer running."""
        c, records = self._c, self._c.records
        c.replan |= not region.known
        region.known = True
        listed = {found.id: found for found in listing}
        for found in listing:
            if found.id in records.instances or found.id in self._instances.ended:
                continue
            if found.token in records.launches and found.alive:
                self._instances.add(found, records.launches[found.token])
            elif found.alive or found.stopped:
                self._instances.add_orphan(found)
        self._launches.surveyed(name, region.began)
        dead = set()
        here = [instance for instance in records.instances.values() if instance.region == name]
        for instance in here:
            seen = listed.get(instance.id)
            if seen and seen.alive:
                self._attempts.bill(instance.id, region.began)
            elif seen or region.began > instance.launched + timings.NOT_FOUND_GRACE:
                dead.add(instance.id)
                delay = 0.0 if instance.life is Life.LEAVING else timings.LAST_WORDS
                c.later(delay, partial(self._instances.found_dead, seen, instance.id))
        if region.has_templates and not here and not records.launches and not records.claims:
            region.has_templates = False
            c.do(DeleteTemplates(name))
        return dead

    def _listed_inboxes(self, done: Done) -> None:
        for instance in done.result or ():
            if instance not in self._c.records.instances:
                self._c.do(DeleteInbox(instance))
