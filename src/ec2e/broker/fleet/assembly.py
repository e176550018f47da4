"""Puts the fleet's parts together, and describes them to the planner."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from ec2e.broker.context import Context
from ec2e.broker.costs import budgets
from ec2e.broker.costs.allowances import Allowances
from ec2e.broker.costs.billing import Billing
from ec2e.broker.fleet.attempts import Attempts
from ec2e.broker.fleet.instances import Instances
from ec2e.broker.fleet.launches import Launches
from ec2e.broker.fleet.routes import Routes
from ec2e.broker.fleet.status_queue import Message, StatusQueue
from ec2e.broker.fleet.survey import Surveyor
from ec2e.broker.plan.model import Host, HostState, Offer, Situation
from ec2e.broker.records import Flag, Instance, Life
from ec2e.broker.schedd.link import ScheddLink
from ec2e.protocol.failures import Cause
from ec2e.protocol.source import Capacity
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from ec2e.settings.knobs import AHEAD_PER_CPU

HOST_STATES = {Life.BOOTING: HostState.BOOTING, Life.UP: HostState.UP}
STARTING = (HostState.LAUNCHING, HostState.BOOTING)
IN_DOUBT = "instances may run unrecorded attempts"  # a flag

R = TypeVar("R")


class Fleet:
    def __init__(self, context: Context, link: ScheddLink, deliver: Callable[[Message], None]) -> None:
        self._c = context
        self._link = link
        self.routes = Routes(context, link)
        self.billing = Billing(context)
        self.attempts = Attempts(context, self.routes, self.billing)
        self.allowances = Allowances(context, self.routes, self.attempts, self.billing.headroom)
        self.status = StatusQueue(context, self.routes, deliver)
        self.instances = Instances(context, self.routes, self.attempts, self.allowances, self.status)
        self.launches = Launches(context, self.routes, self.instances, self.allowances)
        self._surveyor = Surveyor(context, self.routes, self.instances, self.launches, self.status)
        self.revision = 0  # rises with each change to a record that the planner's situation is made from
        self._has_read_lost_runs = False
        records = context.records
        records.instances.watch(
            self._revise_on(lambda i: (i.life, i.draining, i.room, i.failure, i.on_trial))
        )
        records.instances.watch(self._revise_on(lambda i: i.life is Life.UP and i.has_deadline))
        records.attempts.watch(self._revise_on(lambda attempt: attempt.ended))
        records.launches.watch(self._revise_on(lambda launching: launching))
        records.flags.watch(self._revise_on(lambda flag: flag))

    def _revise_on(self, view: Callable[[R], object]) -> Callable[[R | None, R | None], None]:
        """Makes a watcher that raises `revision` when a record changes in the part that `view` gives."""

        def changed(old: R | None, new: R | None) -> None:
            self.revision += old is None or new is None or view(old) != view(new)

        return changed

    def tick(self, wanted: set[str]) -> None:
        """`wanted` are the routes that have jobs waiting."""
        self.status.tick()
        if not self._has_read_lost_runs and self._c.is_merged and self.status.has_read_hidden:
            self._has_read_lost_runs = True
            self.revision += 1
        self.routes.tick(wanted)
        self.allowances.deadlines.tick()
        self.billing.tick()
        self.launches.tick(wanted)
        self._surveyor.tick(wanted)
        self.instances.tick(wanted)
        self.attempts.tick()
        if not self.attempts.unconfirmed:
            self._c.records.flags.drop(IN_DOUBT)

    def doubt(self) -> None:
        """The records are out of date. No job starts until all is counted, lest it run twice at once."""
        self._surveyor.count_again()
        if self.attempts.unconfirmed:
            self._c.records.flags.put(IN_DOUBT, Flag(self._c.now))

    @property
    def capacity(self) -> Capacity:
        return self._link.capacity

    def unsettled(self) -> set[str]:
        """Routes that launch nothing for now, since that could only repeat a failure or pass a limit."""
        records = self._c.records
        instances = records.instances.values()
        if self.billing.headroom.site.has_lapsed:
            return set(self._c.settings.routes)
        # An orphan's price may be unknown, so until it is gone nothing says what the limits leave.
        if any(i.life is Life.TERMINATING and i.price is None for i in instances):
            return set(self._c.settings.routes)
        failed_boots = {i.route for i in instances if i.failure and i.failure.cause is Cause.BOOT}
        return failed_boots | {records.launches[token].launch.route for token in self.launches.doubtful}

    def situation(self, unsettled: set[str], last_served: Mapping[str, float]) -> Situation:
        c = self._c
        ahead = self.attempts.completion_rate.ahead(c.now)
        hosts = [*(self._host(i, ahead.get(i.id)) for i in c.records.instances.values()), *self._launching()]
        site = self.billing.headroom.site
        of_projects = budgets.of_projects(site.settings, self.billing.ledger, c.date)
        return Situation(
            hosts=hosts,
            offers=self._offers(hosts, unsettled),
            limits=site.settings.limits,
            hourly_elsewhere=site.hourly_elsewhere(),
            placed=+self.attempts.placed,
            unfunded={},
            turnover=self.attempts.completion_rate.by_route(c.now),
            last_served=last_served,
            project_limit=next((b.setting for b in of_projects if b.limit is not None), None),
            cpus=+self.attempts.cpus,
            capacity=self.capacity,
        )

    def _host(self, instance: Instance, ahead: Resources | None) -> Host:
        room, used = instance.room, self.attempts.used(instance.id)
        is_open = instance.is_of_this_release and not instance.draining
        state = HOST_STATES.get(instance.life, HostState.CLOSED) if is_open else HostState.CLOSED
        site = self.billing.headroom.site
        if state is HostState.UP and (not instance.has_deadline or site.has_yet_to_list(instance.id)):
            state = HostState.BOOTING
        kind = (instance.id, instance.route, instance.pool.type, instance.pool.market)
        features = None if instance.life is Life.BOOTING else instance.agent.features
        free, idle, on_trial = room - used, used == Resources(), instance.on_trial
        host = Host(*kind, room, free, instance.hourly, state, idle, features=features, on_trial=on_trial)
        if not ahead:
            return host
        cpus, memory_mb = int(room.cpus * AHEAD_PER_CPU), int(room.memory_mb * AHEAD_PER_CPU)
        return replace(host, ahead=Resources(min(ahead.cpus, cpus), min(ahead.memory_mb, memory_mb)))

    def _launching(self) -> Iterator[Host]:
        records = self._c.records
        if not records.launches:
            return
        adopted = Counter(instance.token for instance in records.instances.values())
        for token, launching in records.launches.items():
            launch = launching.launch
            state = HostState.CLOSED if token in self.launches.doubtful else HostState.LAUNCHING
            types = frozenset(pool.type for pool in launch.pools)
            for n in range(adopted[token], launch.count):
                kind = (f"{token}/{n}", launch.route, None, launch.pools[0].market)
                yield Host(*kind, launch.room, launch.room, launch.price, state, idle=True, types=types)

    def _offers(self, hosts: list[Host], unsettled: set[str]) -> dict[str, Offer]:
        booting = Counter(host.route for host in hosts if host.state in STARTING)
        offers = {}
        is_sure = self._c.is_merged and IN_DOUBT not in self._c.records.flags
        is_sure &= self.billing.headroom.site.is_known
        is_sure &= self._has_read_lost_runs or not self._c.records.lost_runs
        for name, route in self._c.settings.routes.items():
            offer = self.routes.offer(name, booting[name])
            if offer and is_sure and self._surveyor.knows(route.region):
                offers[name] = replace(offer, max_launch=0) if name in unsettled else offer
        return offers
