"""Keeps this broker's stakes in the site's limits up to date: it reads them all, and writes its own back."""

import logging
from collections.abc import Iterator
from functools import partial

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.costs import budgets
from ec2e.broker.costs.allowances import Outstanding, fund_of_budget, most_given
from ec2e.broker.costs.headroom import Spender
from ec2e.broker.costs.ledger import day_of
from ec2e.broker.costs.outlook import SpendRates
from ec2e.broker.fleet.assembly import Fleet
from ec2e.broker.records import Instance, Life
from ec2e.broker.site.actions import ReadSite, ShareLedger, WriteSite
from ec2e.broker.site.division import Party, divide
from ec2e.broker.site.shares import VIEW, Want, hourly_limits, limits_of
from ec2e.broker.site.silence import SilentBrokers
from ec2e.protocol.commands import Budget
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.site import ANY_OWNER, Appetite, Member, Rented, Roll, Stake, key_of
from ec2e.protocol.source import Status
from ec2e.protocol.structs import replace
from ec2e.settings.projects import present_name
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

# A change is worth a write if it is this much of what a limit has left, and this much of the limit.
OF_THE_REST, OF_THE_LIMIT = 0.02, 0.001
LEAST_NEWS = 1e-4  # dollars, for about 20 writes. Otherwise the price of one write could call for the next.
ROWS_PER_SECOND = 500  # a large ledger is shared less often
WORTH_SHARING = 0.001  # dollars; a smaller change of the ledger, such as an idle broker's polling, can wait


class SiteSync:
    def __init__(self, context: Context, fleet: Fleet) -> None:
        self._c = context
        self._fleet = fleet
        self._ledger, self._headroom = fleet.billing.ledger, fleet.billing.headroom
        self._shares = self._headroom.site
        self._busy = self._is_copying = False
        self._read_at = self._copy_at = -float("inf")
        self._silent = SilentBrokers(context)
        self._shared_months: dict[str, tuple[float, float]] = {}  # each one's dollars, and when it was sent
        self._instances_changed = False  # since the last read
        context.records.instances.watch(self._instance_changed)

    def _instance_changed(self, old: Instance | None, new: Instance | None) -> None:
        self._instances_changed |= not (old and new)
        has_booted = old and new and old.life is Life.BOOTING and new.life is Life.UP
        if new and has_booted and self._shares.has_yet_to_list(new.id):
            self._read_at = -float("inf")
            self._c.later(0, self.tick)  # its first job waits for this

    def tick(self) -> None:
        c, shares = self._c, self._shares
        pause = timings.SITE_POLL if self._is_urgent() else timings.SITE_QUIET_POLL
        if c.is_dormant and (shares.failure or self._has_said_dormant()):
            pause = timings.SITE_DORMANT_POLL
        if c.is_merged and not self._busy and c.now >= self._read_at + pause:
            self._busy, self._read_at, self._instances_changed = True, c.now, False
            c.do(ReadSite(c.settings.bucket_of_site), self._read)
        if c.is_merged and shares.others and not self._is_copying and c.now >= self._copy_at:
            self._share_ledger()
        self._silent.look(shares.others)

    def _has_said_dormant(self) -> bool:
        """Whether the others know to wait longer for it."""
        own = self._shares.view.members.get(self._c.settings.broker_id)
        return bool(own and own.patience == self._patience())

    def _patience(self) -> float:
        timeouts = (route.heartbeat_timeout for route in self._shares.settings.routes.values())
        return self._c.billed_pause(max([timings.SITE_LEAST_PATIENCE, *timeouts]))

    def _is_urgent(self) -> bool:
        shares = self._shares
        if not shares.is_known or shares.shows_instances:
            return True
        if not shares.is_alone:
            return self._has_work()
        return self._instances_changed or bool(shares.failure and shares.view.members)

    def _has_work(self) -> bool:
        """Jobs that wait for next month's budget do not count, since each read is billed."""
        c = self._c
        if c.records.instances or c.records.claims or self._shares.wants:
            return True
        is_idle = (job.status is Status.IDLE for job in c.jobs.values())
        return not self._headroom.is_sites_budget_spent() and any(is_idle)

    def _failed(self, failure: Failure) -> None:
        if not self._shares.failure:
            log.warning("cannot share budgets with other brokers: %s", failure.reason)
        self._busy, self._shares.failure = False, failure
        # In an outage of all AWS nothing can be spent beyond the allowances.
        self._shares.refusals += self._fleet.status.is_listening
        # A refusal counts as one of the credentials if the same call has worked on another key.
        self._shares.has_looked |= failure.cause in (Cause.SETTING, Cause.CREDENTIALS)

    def _succeeded(self) -> None:
        self._busy, self._shares.failure, self._shares.refusals = False, None, 0

    def _read(self, done: Done[Roll | None]) -> None:
        self._shares.has_asked = True
        if done.failure:
            self._failed(done.failure)
            return
        c, me, view, roll = self._c, self._c.settings.broker_id, self._shares.view, done.result
        # If the object was deleted, what the others have spent and hold is still so.
        stored = roll.members if roll else view.members
        for former in view.former_ids:
            stored = {me if name == former else name: member for name, member in stored.items()}
        site, host = c.settings.bucket_of_site, c.settings.host_of_site
        is_guest = site != c.settings.bucket or (host not in ("", me) and me not in stored)
        if is_guest and all(member.bucket != site for member in stored.values()):
            problem = f"the host that has the bucket {site} has yet to say what it spends"
            self._failed(Failure(Cause.SETTING, f"{problem}: run ec2e setup there, and start its broker"))
            return
        old, known = stored.get(me), view.members.get(me)
        members = {name: self._silent.judged(name, m) for name, m in stored.items() if name != me}
        self._see(members | ({me: known} if known else {}), view.renewed)
        own, is_news = self._own_entry(members, old)
        is_news |= (
            bool(view.former_ids)
            or not roll
            or old != known
            or any(stored[name] != m for name, m in members.items())
        )
        if not (is_news or self._shares.failure) and c.now < view.renewed + self._renewal(own):
            self._succeeded()
            return
        if known:  # What it gives up, it stops using first: the write may work though it seems to fail.
            known = known if old and not old.is_silent else replace(known, is_silent=True)
            self._see(members | {me: _lower_of(known, own)}, view.renewed)
        write = WriteSite(c.settings.bucket_of_site, members | {me: own}, roll.etag if roll else None)
        c.do(write, partial(self._written, write, c.now))

    def _written(self, write: WriteSite, began: float, done: Done[bool]) -> None:
        if done.failure:
            self._failed(done.failure)
            return
        if done.value:
            self._succeeded()
            self._shares.has_looked = True
            self._see(write.members, began)
            self._c.records.site.put(VIEW, replace(self._shares.view, former_ids=()))
        else:
            self._busy, self._read_at = False, -float("inf")

    def _see(self, members: dict[str, Member], renewed: float) -> None:
        if members and self._shares.view != (
            view := replace(self._shares.view, members=members, renewed=renewed)
        ):
            self._c.records.site.put(VIEW, view)
            self._fleet.revision += 1

    def _renewal(self, own: Member) -> float:
        is_watched = not self._shares.is_alone and bool(self._c.records.instances)
        return min(own.patience / 3, timings.SITE_QUIET_POLL) if is_watched else own.patience / 3

    def _own_entry(self, others: dict[str, Member], old: Member | None) -> tuple[Member, bool]:
        """Also says whether it differs enough from `old` for the others to need it now."""
        c, shares = self._c, self._shares
        settings, me, month = shares.settings, c.settings.broker_id, day_of(c.date)[:7]
        routes = settings.routes.values()
        waiting, running = self._spenders()
        spent = self._ledger.this_month(c.date)
        owners = {owner for _, owner in spent} | {each.owner for each in waiting | running}
        owners.update(*(member.owners for member in (*others.values(), *([old] if old else []))))
        outstanding = self._fleet.allowances.outstanding()
        own = Member(
            serial=old.serial + 1 if old else 0,
            patience=self._patience(),
            date=c.date,
            month=month,
            spent=tuple((route, owner, dollars) for (route, owner), dollars in spent.items()),
            projects=self._ledger.by_project(c.date),
            # A setting that cannot be read has a stand-in, which must not stop the other brokers.
            limits=(old.limits if old else {}) if c.settings.problems else limits_of(c.settings),
            owners=tuple(sorted(owners - {""})),
            bucket=c.settings.bucket,
            instances={each.instance: self._rented(each) for each in outstanding},
            hourly=sum(dollars for _, dollars in self._hourly()),
            until=c.date + max((route.max_lifetime + route.max_runtime for route in routes), default=0),
        )
        shares.wants = {k: want for k, want in shares.wants.items() if c.now < want.last + timings.SITE_WANT}
        rates, stakes, is_spent = SpendRates(c, self._fleet), {}, self._headroom.is_sites_budget_spent()
        is_news = not old or (old.limits, old.month, old.is_silent) != (own.limits, month, False)
        is_news |= bool(old and (old.instances.keys(), old.patience) != (own.instances.keys(), own.patience))
        every = budgets.budgets(settings, self._ledger, c.date, (*own.owners, ANY_OWNER))
        for budget in (*every, *hourly_limits(settings)):
            if budget.limit is None:
                continue
            before = self._party(old, budget) if old else Party(0.0, Stake())
            is_rate = budget.period == "hour"
            in_transit = 0.0 if is_rate else self._headroom.of_budget(budget).reserved
            allowances = [] if is_rate else list(self._allowances(budget, outstanding))
            hourly = sum(dollars for route, dollars in self._hourly() if budget.route in ("", route))
            present = Stake(
                held=before.held if before.is_silent else before.stake.held,
                promised=hourly if is_rate else in_transit + sum(allowances),
                in_transit=in_transit,
                storage=0.0 if is_rate else self._headroom.kept.to_come(budget),
                wanted=shares.wants.get(key_of(budget), Want()).dollars,
                appetite=_appetite(budget, set() if is_rate and is_spent else waiting, running),
                hourly=rates.of(budget),
            )
            parties = {name: self._party(member, budget) for name, member in others.items()}
            parties[me] = Party(budget.spent, present)
            turn = int(c.date // timings.SITE_TURN)
            stake = divide(budget.limit, parties, me, turn, is_rate)
            # They may be renewed up to this much before the next write, or given to a job that comes first.
            may_come = outstanding and not is_rate and (present.appetite is not Appetite.NONE or not others)
            if allowances or may_come:
                renewable = most_given(stake.share, budget.spent, c.settings.budget_margin)
                stake = replace(stake, promised=max(stake.promised, in_transit + renewable))
            stakes[key_of(budget)] = stake
            rest = budget.limit - sum(party.used for party in parties.values())
            least = max(OF_THE_REST * rest, OF_THE_LIMIT * budget.limit, LEAST_NEWS)
            is_news |= _differs(before, Party(budget.spent, stake), least, bool(others))
        return replace(own, stakes=stakes), is_news

    def _party(self, member: Member, budget: Budget) -> Party:
        date, stake = self._c.date, member.stake(budget)
        month = day_of(date)[:7]
        # What its instances may have spent is lost to a lifetime budget until it comes back to say.
        is_over = {"hour": member.until < date, "month": day_of(member.until)[:7] < month}
        if member.is_silent and is_over.get(budget.period):
            stake = replace(stake, promised=0.0, storage=0.0)
        return Party(self._shares.spent_by(member, budget), stake, member.is_silent)

    def _spenders(self) -> tuple[set[Spender], set[Spender]]:
        """Those whose jobs wait, and those whose jobs have claims."""
        c = self._c
        waiting = {
            (job.route, job.owner, job.project)
            for job in c.jobs.values()
            if job.status is Status.IDLE and not job.refusal and job.id not in c.records.claims
        }
        claimed = (self._headroom.spender_of(claim.attempt) for claim in c.records.claims.values())
        running = {Spender(s.route, s.owner, present_name(c.settings.projects, s.project)) for s in claimed}
        return {Spender(*each) for each in waiting if each[0] in c.settings.routes}, running

    def _allowances(self, budget: Budget, outstanding: list[Outstanding]) -> Iterator[float]:
        """What each instance that draws on the budget may yet spend of it."""
        projects = self._c.settings.projects
        for each in outstanding:
            covered = (
                s for s in each.spenders if budget.covers(s.route, s.owner, present_name(projects, s.project))
            )
            if funds := {fund_of_budget(budget, spender) for spender in covered}:
                yield sum(each.dollars.get(fund, 0.0) for fund in funds)

    def _rented(self, outstanding: Outstanding) -> Rented:
        """An agent's count leaves out the boot, so for one that is still booting the longest is assumed."""
        instance = self._c.records.instances[outstanding.instance]
        boot = instance.boot_timeout if instance.life is Life.BOOTING else 0.0
        hourly = instance.as_priced().hourly or 0.0
        return Rented(instance.region, hourly, outstanding.counted - hourly * boot / 3600)

    def _hourly(self) -> Iterator[tuple[str, float]]:
        records = self._c.records
        yield from ((instance.route, instance.hourly or 0.0) for instance in records.instances.values())
        for launch in (launching.launch for launching in records.launches.values()):
            yield launch.route, (launch.price or 0.0) * launch.count

    def _share_ledger(self) -> None:
        """Sends one month that has changed, for the others' `ec2e cost --site`."""
        c = self._c
        for month, dollars in sorted(self._ledger.by_month().items(), reverse=True):
            sent, at = self._shared_months.get(month, (0.0, -float("inf")))
            is_large = abs(dollars - sent) >= WORTH_SHARING
            if dollars != sent and (is_large or c.now >= at + c.billed_pause(timings.OVERHEAD_COPY)):
                rows = tuple(self._ledger.rows(month, f"{month}-31"))
                self._is_copying = True
                self._copy_at = c.now + max(timings.SITE_POLL, len(rows) / ROWS_PER_SECOND)
                c.do(
                    ShareLedger(c.settings.bucket_of_site, month, rows), partial(self._shared, month, dollars)
                )
                return

    def _shared(self, month: str, dollars: float, done: Done[None]) -> None:
        self._is_copying = False
        if not done.failure:
            self._shared_months[month] = dollars, self._c.now


def _appetite(budget: Budget, waiting: set[Spender], running: set[Spender]) -> Appetite:
    waits, runs = (
        any(budget.covers(s.route, s.owner, s.project) for s in each) for each in (waiting, running)
    )
    if runs:
        return Appetite.BOTH if waits else Appetite.RUNNING
    return Appetite.WAITING if waits else Appetite.NONE


def _differs(old: Party, new: Party, least: float, has_company: bool) -> bool:
    if has_company and (old.stake.appetite, old.stake.wanted) != (new.stake.appetite, new.stake.wanted):
        return True
    before, after = (
        (p.spent + p.stake.storage, p.stake.held, p.stake.share, p.stake.promised) for p in (old, new)
    )
    return any(abs(a - b) > least for a, b in zip(before, after, strict=True))


def _lower_of(old: Member, new: Member) -> Member:
    """Gives `old`, with no share above the one in `new`, and no promise that `new` takes back."""
    stakes = dict(old.stakes)
    for key, stake in new.stakes.items():
        if before := old.stakes.get(key) or old.stakes.get(f"{key.partition(' ')[0]} {ANY_OWNER}"):
            promised = before.promised if stake.promised > stake.in_transit else before.in_transit
            stakes[key] = replace(before, share=min(before.share, stake.share), promised=promised)
    return replace(old, stakes=stakes)
