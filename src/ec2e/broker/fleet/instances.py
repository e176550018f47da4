"""An instance's life, from its launch to its end."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.costs.allowances import Allowances
from ec2e.broker.costs.lost_runs import LostRuns
from ec2e.broker.costs.prices import max_price_of, price_of
from ec2e.broker.costs.unheard import UnheardTraffic
from ec2e.broker.fleet.actions import (
    CreateInbox,
    DeleteInbox,
    DeleteSpentTotal,
    ReadConsole,
    SaveLogs,
    Terminate,
)
from ec2e.broker.fleet.attempts import Attempts, vetted
from ec2e.broker.fleet.console import why_it_failed
from ec2e.broker.fleet.routes import MAX_BOOT_FAILURES, AwsCall, Routes
from ec2e.broker.fleet.status_queue import StatusQueue
from ec2e.broker.records import Hello, Instance, Launching, Life
from ec2e.broker.records.summary import Summary
from ec2e.protocol import messages
from ec2e.protocol.failures import Cause, Failure, Response, one_line
from ec2e.protocol.fleet import Catalog, CloudInstance, InstanceType
from ec2e.protocol.messages import Orders, Report, WrongVersion
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

MAX_MEMORY_MB = 2**32


class Instances:
    def __init__(
        self,
        context: Context,
        routes: Routes,
        attempts: Attempts,
        allowances: Allowances,
        status: StatusQueue,
    ) -> None:
        self._status = status
        self._c = context
        self._routes = routes
        self._attempts = attempts
        self._allowances = allowances
        self._table = context.records.instances
        self.last_report_at: dict[str, float] = {}
        self.ended: dict[str, float] = {}  # when each went; EC2 may still list them as running for a while
        self._inboxes: set[str] = set()  # made, or being made
        self._terminating: set[str] = set()
        # Failed boots that are not yet counted. Their records stay, which keeps their routes from launching.
        self._awaiting_console: set[str] = set()
        self._wanted: set[str] = set()  # routes that have jobs waiting
        self._given_work: set[str] = set()  # instances on trial that have been sent a job
        self.deleting: set[str] = set()  # instances that have gone, whose inboxes are being deleted
        self._summarised: dict[str, Instance] | None = None  # as S3 has them, if the database was out of date
        self.lost_runs = LostRuns(context, attempts.billing)
        self._unheard = UnheardTraffic(context, attempts, allowances)

    def add(self, found: CloudInstance, launching: Launching) -> None:
        if found.id in self._table or found.id in self.ended:
            return
        kind = _type_of(found, launching.catalog)
        room = kind.room(launching.launch.room.disk_mb) if kind else launching.launch.room
        pool, extras, dearest = found.pool, launching.launch.extras, launching.launch.price
        price = price_of(kind, pool) if kind else dearest and dearest - extras.hourly
        if pool.zone in launching.catalog.private_zones:
            extras = replace(extras, address=0.0)
        log.info("instance %s: launched, %s %s in %s", found.id, pool.market.value, pool.type, pool.zone)
        launched = max(self._c.clock.time_of(found.launched), launching.first_try)
        self._record(found, room, price, min(launched, self._c.now))
        route = launching.route
        self._table.update(
            found.id,
            boot_timeout=route.boot_timeout,
            heartbeat_timeout=route.heartbeat_timeout,
            launched_by=launching.launched_by,
            extras=extras,
            payers=launching.launch.payers,
            volume=launching.launch.volume,
            boot_script=launching.catalog.boot_script,
            arch=launching.catalog.arch,
            on_trial=True,
        )
        if kind and (highest := max_price_of(kind, pool)):
            trusted = self._routes.priced_at(route.name) + timings.SPOT_PRICE_TRUSTED
            self._table.update(found.id, max_price=highest, priced_until=trusted)
        self._make_inbox(found.id)

    def add_orphan(self, found: CloudInstance) -> None:
        """Records an instance that the broker does not know, and so cannot use.

        It counts against the limits until it is terminated.
        """
        kind = _type_of(found, self._routes.catalogs.get(found.route))
        price = price_of(kind, found.pool) if kind else None
        if self._summarised is None:
            self._record(found, Resources(), price, self._c.now)
        elif known := self._summarised.pop(found.id, None):
            self._record(found, Resources(), known.price, self._c.now)
            self.lost_runs.found_alive(found.id, self._c.date)
            self._table.update(found.id, extras=known.extras, payers=known.payers)
        else:
            self._record(found, Resources(), price, self._time_of(found.launched))
        self._table.update(found.id, launched=self._time_of(found.launched))
        self.give_up(found.id, Failure(Cause.LOST, f"the broker has no record of instance {found.id}"))

    def _time_of(self, date: float) -> float:
        return min(self._c.clock.time_of(date), self._c.now)

    def catch_up(self, summary: Summary) -> None:
        """Each instance's billing goes on from where a later broker's copy of the ledger ends."""
        self._summarised = summary.instances | {id: run.instance for id, run in summary.lost_runs.items()}
        orphans = [each for each in self._table.values() if each.is_orphan and each.id in self._summarised]
        for instance in list(self._table.values()):
            if not instance.is_orphan and (later := self._summarised.pop(instance.id, None)):
                self._table.update(
                    instance.id,
                    billed_until=max(instance.billed_until, self._time_of(later.billed_until)),
                    traffic=instance.traffic + (later.traffic - instance.traffic),
                )
        self.lost_runs.expect(self._summarised, summary)
        for instance in orphans:
            del self._summarised[instance.id]
            self.lost_runs.found_alive(instance.id, self._c.clock.date_of(instance.since))

    def settled_long_ago(self, instance: str) -> None:
        """Drops an old record. The ledger has all that it cost, and its end says nothing of its route."""
        self._attempts.abandon(instance, self._cause(instance, "has gone"))
        self._table.drop(instance)

    def summarise(self) -> dict[str, Instance]:
        """Gives the records for S3's summary, with those of the last that no survey has found yet."""
        date_of = self._c.clock.date_of
        own = {id: replace(i, billed_until=date_of(i.billed_until)) for id, i in self._table.items()}
        return (self._summarised or {}) | own

    def _record(self, found: CloudInstance, room: Resources, price: float | None, start: float) -> None:
        identity = (found.id, found.region, found.route, found.pool, found.image, found.token)
        self._table.put(found.id, Instance(*identity, room, price, start, start, Life.BOOTING, self._c.now))

    def _make_inbox(self, instance: str) -> None:
        def made(done: Done[None]) -> None:
            if not self._routes.outcome(AwsCall.INBOX, done.failure, route):
                self._inboxes.discard(instance)
            else:
                self._allowances.inbox_made(instance)
            if instance not in self._table:
                self._c.do(DeleteInbox(instance))

        route = self._table[instance].route
        self._inboxes.add(instance)
        known = self._c.settings.routes.get(route)
        self._c.do(CreateInbox(instance, known.tags if known else {}), made)

    def _become(self, instance: str, life: Life, failure: Failure | None = None) -> None:
        if self._table.become(instance, life, self._c.now, failure):
            log.info("instance %s: %s%s", instance, life.value, f": {failure.detail}" if failure else "")

    def drain(self, instance: str) -> None:
        if not self._table[instance].draining:
            self._table.update(instance, draining=True)
            self._attempts.order(instance, Orders(version=messages.VERSION, drain=True))

    def reported(self, report: Report) -> None:
        c, unfound = self._c, self._summarised or {}
        if (lost := self.lost_runs.reported(report)) and lost.id in unfound:
            unfound[lost.id] = lost
        instance = self._table.get(report.instance)
        if not instance or instance.life is Life.TERMINATING or report.sequence <= instance.sequence:
            return
        report = replace(report, failure=vetted(report.failure))
        self.last_report_at[instance.id] = c.now
        sent = c.clock.time_of(report.time)
        # A report from before the launch shows that the two clocks disagree.
        sent = sent if instance.launched < sent < c.now else c.now
        self._attempts.bill_to_report(instance, report, sent)
        self._follow_price(instance, sent)
        self._allowances.reported(instance, report, sent)
        self._attempts.billing.traffic.reported(instance, report)
        self._table.update(instance.id, sequence=report.sequence)
        if instance.life is Life.BOOTING and not self._hello(instance, report):
            return
        if instance.on_trial and self._attempts.on(instance.id):
            self._given_work.add(instance.id)
        self._attempts.reported(report)
        if instance.on_trial:
            self._judge(instance, report)
        if report.leaving:
            self._become(instance.id, Life.LEAVING, report.failure)
            self._attempts.abandon(instance.id, self._cause(instance.id, "powered off"))
        elif report.closed:
            if instance.life is not Life.LEAVING:
                self._become(instance.id, Life.CLOSED, report.failure)
        elif instance.draining:
            self._attempts.order(instance.id, Orders(version=messages.VERSION, drain=True))
        elif self._attempts.keeps_failing(instance.id):
            log.warning("instance %s: one job after another fails there, so it is drained", instance.id)
            self.drain(instance.id)

    def _follow_price(self, instance: Instance, billed_until: float) -> None:
        """A spot price that was read applies once the time before it is billed."""
        if not instance.max_price:
            return
        read = self._routes.priced_at(instance.route)
        trusted = read + timings.SPOT_PRICE_TRUSTED
        kind = _type_of(instance, self._routes.catalogs.get(instance.route))
        is_news = instance.priced_until < trusted and read <= billed_until
        if is_news and kind and max_price_of(kind, instance.pool):
            price = min(price_of(kind, instance.pool) or math.inf, instance.max_price)
            last_read, attempts = (
                instance.priced_until - timings.SPOT_PRICE_TRUSTED,
                self._attempts.on(instance.id),
            )
            self._attempts.billing.bill_rise(self._table[instance.id], attempts, price, last_read)
            self._table.update(instance.id, price=price, priced_until=trusted)

    def _judge(self, instance: Instance, report: Report) -> None:
        """Ends an instance's trial once it starts a job, fails one for the job's own fault, or closes."""
        failures = (status.failure for status in report.attempts if status.failure)
        if any(status.slot or status.has_result for status in report.attempts) or any(
            failure.response is Response.HOLD for failure in failures
        ):
            self._table.update(instance.id, on_trial=False)
            self._routes.misfires.started_a_job(instance)
        elif report.closed and not self._attempts.on(instance.id):
            why = report.failure.reason if report.failure else one_line(report.why_closed) or "it closed"
            self._misfired(instance.id, why, by_itself=instance.life is Life.UP and not report.failure)

    def _misfired(self, instance_id: str, why: str, by_itself: bool = False) -> None:
        """Notes that an instance is going without having started a job, unless it was simply not needed."""
        instance = self._table[instance_id]
        if not instance.on_trial:
            return
        self._table.update(instance_id, on_trial=False)
        needed = instance.route in self._wanted or instance_id in self._given_work
        is_barred = not instance.has_deadline and self._routes.is_failing(AwsCall.DEADLINE, instance.route)
        if not (instance.draining or is_barred) and (needed or not by_itself):
            pool = instance.pool
            detail = f"{instance_id} ({pool.market.value} {pool.type} in {pool.zone}): {why}"
            log.warning("route %s: no job started on %s", instance.route, detail)
            self._routes.misfires.note(instance, Failure(Cause.NO_PROGRESS, detail))

    def _hello(self, instance: Instance, report: Report) -> bool:
        found, planned = report.capacity, instance.room
        if report.failure and report.failure.cause in (Cause.BOOT, Cause.LOST, Cause.INTERNAL, Cause.SICK):
            self._boot_failed(instance, report.failure.detail)
            return False
        if report.closed:  # After a restore it may have jobs, whose last calls need answers.
            self._table.update(instance.id, public_key=report.key)
            return True
        if instance.is_of_this_release and report.version != messages.VERSION:
            self._boot_failed(instance, _foreign_agent(report.version))
            return False
        if problem := _shortfall(found, planned):
            self._boot_failed(instance, problem)
            return False
        room = Resources(min(found.cpus, planned.cpus), found.memory_mb, planned.disk_mb, planned.gpus)
        agent = Hello(report.version, report.features)
        self._routes.met(
            self._table.update(
                instance.id,
                room=room,
                agent=agent,
                public_key=report.key,
                sandboxes=one_line(report.sandboxes),
            )
        )
        self._routes.booted(instance.route, instance.image, instance.pool.type, room)
        self._become(instance.id, Life.UP)
        return True

    def spoke_wrongly(self, error: WrongVersion) -> None:
        instance = self._table.get(error.instance)
        if instance and instance.life is Life.BOOTING:
            self._boot_failed(instance, _foreign_agent(error.version))

    def boot_timed_out(self, instance: Instance) -> None:
        self._boot_failed(
            instance, f"no word from its agent in EC2E_BOOT_TIMEOUT = {instance.boot_timeout} s"
        )

    def _boot_failed(self, instance: Instance, problem: str, powered_off: bool = False) -> None:
        """Only the console says why an instance powered off, and EC2 posts that late.

        The failure that holds the route's jobs waits for it, since their reason quotes it. Earlier ones count
        at once, so that the next launch is not delayed.
        """

        def first_read(console: str) -> None:
            if console or not powered_off:
                count(console)
            elif self._one_more_failure_holds(instance.route):
                self._read_console(instance, self._c.now + timings.CONSOLE_DELAY, count_if_still_failing)
            else:
                count("")
                self._read_console(instance, self._c.now + timings.CONSOLE_DELAY, lambda _: None)

        def count_if_still_failing(console: str) -> None:
            if self._one_more_failure_holds(instance.route):
                count(console)
            else:  # a boot has worked since, or the admin has changed something
                release()

        def count(console: str) -> None:
            detail = f"{instance.id} ({instance.pool.type}, image {instance.image}): {problem}"
            if why := why_it_failed(console):
                detail += f". Its console says: {why}"
            failure = Failure(Cause.BOOT, detail)
            self._routes.boot_failed(instance.route, instance.image, failure, instance.pool)
            release()

        def release() -> None:
            self._awaiting_console.discard(instance.id)
            if powered_off:
                self._forget(instance.id)

        self._table.update(instance.id, on_trial=False)  # failed boots have a count of their own
        self._awaiting_console.add(instance.id)
        self._read_console(instance, self._c.now, first_read)
        self.give_up(instance.id, Failure(Cause.BOOT, problem))

    def _one_more_failure_holds(self, route: str) -> bool:
        boots = self._c.records.boots.get(route)
        return boots is not None and boots.failures + 1 >= MAX_BOOT_FAILURES

    def _read_console(self, instance: Instance, deadline: float, then: Callable[[str], None]) -> None:
        """Asks until it has some text or the deadline has passed. An agent that spoke has said it better."""
        c, has_spoken = self._c, instance.id in self.last_report_at

        def read(done: Done[str]) -> None:
            console = "" if has_spoken else (done.result or "").strip()
            if console:
                c.do(SaveLogs(instance.id, console))
            if console or c.now >= deadline:
                then(console)
            else:
                c.later(timings.CONSOLE_POLL, partial(self._read_console, instance, deadline, then))

        c.do(ReadConsole(instance.region, instance.id), read)

    def _cause(self, instance: str, what: str) -> Failure:
        return self._table[instance].failure or Failure(Cause.LOST, f"instance {instance} {what}")

    def give_up(self, instance: str, failure: Failure | None = None) -> None:
        self._book_unheard(instance)
        self._become(instance, Life.TERMINATING, failure)
        self._misfired(instance, self._cause(instance, "was terminated").reason)
        self._attempts.abandon(instance, self._cause(instance, "was terminated"))

    def has_unheard_jobs(self, instance: str) -> bool:
        return bool(self._attempts.with_strays(instance))

    def _was_cut_off(self, instance: Instance, found: CloudInstance | None) -> bool:
        """One that powers off says so first, unless it cannot reach SQS."""
        return bool(found and found.powered_off) or self._status.was_down_after(instance.credit.reported)

    def _book_unheard(
        self, id: str, found: CloudInstance | None = None, last_count: float | None = None
    ) -> None:
        instance = self._table[id]
        self._unheard.book(instance, self._was_cut_off(instance, found), last_count)

    def found_alive(self, instance: str, when: float) -> None:
        self._bill_unheard(self._table[instance], when)

    def _bill_unheard(self, instance: Instance, until: float) -> None:
        """Bills time that no report covers. A restored record may lack the allowances that paid for it."""
        is_out_of_date = self._summarised is not None and instance.id in self._attempts.unconfirmed
        is_known = self._c.is_merged and not is_out_of_date
        self._attempts.bill(instance.id, until, self._allowances.ends(instance) if is_known else None)

    def found_dead(self, found: CloudInstance | None, instance_id: str, last_count: float | None) -> None:
        """EC2 says that it is not running, or has forgotten it."""
        instance = self._table.get(instance_id)
        if not instance or instance.id in self._awaiting_console:
            return
        self._bill_to_end(instance, found, last_count)
        self._book_unheard(instance.id, found, last_count)
        if instance.life is Life.TERMINATING:
            if not (found and found.stopped):  # the broker may not be allowed to terminate it
                self._forget(instance.id)
            return
        why = f" ({found.state_reason})" if found and found.state_reason else ""
        if found and found.reclaimed:
            self._table.update(instance.id, failure=Failure(Cause.RECLAIMED, instance.id))
        elif instance.life is Life.BOOTING:
            powered_off = bool(found and found.powered_off and not found.stopped)
            self._boot_failed(instance, f"it ended before its agent said hello{why}", powered_off)
            return
        cause = self._cause(instance.id, f"vanished{why}")
        self._misfired(instance.id, cause.reason)
        self._attempts.abandon(instance.id, cause)
        if found and not found.stopped:
            self._forget(instance.id)
        else:
            self.give_up(instance.id)

    def _bill_to_end(self, instance: Instance, found: CloudInstance | None, last_count: float | None) -> None:
        """Bills a dead instance up to its end or its likely end, which is long ago if the broker was down."""
        now, alive = self._c.now, instance.billed_until
        if found and found.ended:
            end = self._c.clock.time_of(found.ended)
        elif instance.life is Life.LEAVING:
            end = alive + timings.POWERING_OFF
        else:
            # It died before its next heartbeat was due and before it was found dead: on average, halfway.
            unseen = min(timings.UNSEEN_BILLING, instance.heartbeat_timeout / 4 or timings.UNSEEN_BILLING)
            end = alive + min(now - alive, unseen) / 2
            if self._was_cut_off(instance, found):  # or it could send none
                end = max(end, alive + self._unheard.paid_seconds(instance, last_count))
        self._bill_unheard(instance, min(now, end))

    def _is_unwanted(self, instance: Instance) -> bool:
        catalog = self._routes.catalogs.get(instance.route)
        outdated = catalog is not None and (catalog.image, catalog.boot_script) != (
            instance.image,
            instance.boot_script,
        )
        return (
            outdated
            or not instance.is_of_this_release
            or instance.route not in self._c.settings.routes
            or self._routes.drained(instance.route)
        )

    def _lack_of_deadline(self, instance: Instance) -> Failure | None:
        refusal = self._allowances.deadlines.refusal(instance.id)
        is_unused = (
            refusal and instance.life in (Life.BOOTING, Life.UP) and not self._attempts.on(instance.id)
        )
        return refusal if is_unused else None

    def tick(self, wanted: set[str]) -> None:
        c, self._wanted = self._c, wanted
        for instance in list(self._table.values()):
            if instance.life is Life.LEAVING and c.now > instance.since + timings.POWER_OFF_GRACE:
                self.give_up(instance.id)
            elif refusal := self._lack_of_deadline(instance):
                self._table.update(instance.id, on_trial=False)  # its route is blocked already
                self.give_up(instance.id, refusal)
            elif instance.life is Life.BOOTING and instance.id not in self._inboxes:
                if self._routes.may_try(AwsCall.INBOX, instance.route):
                    self._make_inbox(instance.id)
            elif instance.life is Life.UP and self._is_unwanted(instance):
                self.drain(instance.id)
        self.ended = {id: when for id, when in self.ended.items() if c.now < when + timings.NOT_FOUND_GRACE}
        doomed = defaultdict(list)
        spared = self._terminating | self._awaiting_console
        for instance in self._table.values():
            if instance.life is Life.TERMINATING and instance.id not in spared:
                doomed[instance.region].append(instance.id)
        for region, instances in doomed.items():
            self._terminating.update(instances)
            c.do(Terminate(region, tuple(instances)), partial(self._terminated, instances))

    def _terminated(self, instances: list[str], done: Done[None]) -> None:
        if done.failure:
            log.warning("cannot terminate %s: %s", " ".join(instances), done.failure.reason)
            self._c.later(timings.RESEND, lambda: self._terminating.difference_update(instances))
            return
        for instance in instances:
            if instance in self._table:
                latest = self._table[instance].billed_until + timings.UNSEEN_BILLING
                self._attempts.bill(instance, min(self._c.now, latest))
                self._forget(instance)

    def _forget(self, instance: str) -> None:
        c = self._c
        log.info("instance %s: gone", instance)
        self._attempts.billing.settle(self._table[instance])
        self._table.drop(instance)
        self.ended[instance] = c.now
        self.last_report_at.pop(instance, None)
        self._inboxes.discard(instance)
        self._given_work.discard(instance)
        self._terminating.discard(instance)
        self.deleting.add(instance)
        c.do(DeleteSpentTotal(instance))
        c.do(DeleteInbox(instance), lambda _: self.deleting.discard(instance))


def _type_of(found: CloudInstance | Instance, catalog: Catalog | None) -> InstanceType | None:
    return next((kind for kind in catalog.types if kind.name == found.pool.type), None) if catalog else None


def _foreign_agent(version: int) -> str:
    return f"the image started an agent of its own, which speaks version {version} of the messages"


def _shortfall(found: Resources, planned: Resources) -> str:
    if found.gpus < planned.gpus:
        return f"it found {found.gpus} of its {planned.gpus} GPUs: the image lacks a working driver"
    if found.disk_mb < planned.disk_mb:
        return (
            f"it has {found.disk_mb} MB of scratch space, and was given {planned.disk_mb} "
            "(if the image uses the instance-store disks itself, set EC2E_INSTANCE_STORE = false)"
        )
    # What one instance measures is taken to hold for its whole type.
    if found.cpus < 1 or not planned.memory_mb // 2 < found.memory_mb < MAX_MEMORY_MB:
        return (
            f"it found {found.cpus} cpus and {found.memory_mb} MB, not {planned.cpus} and {planned.memory_mb}"
        )
    return ""
