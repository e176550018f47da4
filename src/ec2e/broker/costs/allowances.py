"""Gives each instance its part of what the limits have left, to spend even if the broker goes away.

Instances get half of what a limit has left, in proportion to what they cost by the hour. The other half is
for instances that come later, and for what the broker itself spends. So renewals shrink as a limit nears.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import astuple

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.costs import caps
from ec2e.broker.costs.deadlines import Deadlines, seconds_allowed
from ec2e.broker.costs.headroom import Ceiling, Headroom, Spender, Threshold
from ec2e.broker.costs.traffic_billing import tariff_of
from ec2e.broker.fleet.attempts import Attempts
from ec2e.broker.fleet.routes import Routes
from ec2e.broker.records import Attempt, Instance, Life
from ec2e.broker.records.instance import Credit
from ec2e.protocol import allowances as funds
from ec2e.protocol.allowances import WHOLE, AllowanceGrant, FundAllowance, Spending, Tariff
from ec2e.protocol.commands import Budget
from ec2e.protocol.fleet import Launch
from ec2e.protocol.messages import Report
from ec2e.protocol.structs import replace

_GIVEN = 0.5  # of what a limit has left
FOR_WAITING = 0.25  # likewise, for instances that are launched and never get an allowance
_LAST_STEP = 0.005  # of a limit. It is given too, or the halves would never reach the limit.
_TOLERANCE = 0.25  # An allowance that is this near to what it should be is not renewed.
_LEAST_WEIGHT = 1e-6  # An instance with no price has traffic all the same.
_ALIVE = (Life.BOOTING, Life.UP, Life.CLOSED)


class Outstanding(NamedTuple):
    """What an instance may yet spend that the ledger lacks."""

    instance: str
    spenders: tuple[Spender, ...]
    dollars: dict[str, float]  # by fund. One that is not here has no limit.
    counted: float  # the agent's own total, as far as the ledger has it


class _Part(NamedTuple):
    """An instance's part of one limit."""

    dollars: float
    most: float  # that the other instances leave it
    for_saving: float
    limit: str


@dataclass
class _Account:
    """One instance, during one round of renewals."""

    instance: Instance
    tariff: Tariff
    spenders: set[Spender]
    hourly: dict[str, float]  # by fund
    granted: dict[str, FundAllowance]  # likewise
    parts: defaultdict[str, list[_Part]] = field(default_factory=lambda: defaultdict(list))
    hours_to_budget: dict[str, float] = field(default_factory=dict)  # by fund, at the present rates
    seconds_allowed: dict[str, float] = field(default_factory=dict)  # likewise, until it must be gone

    @property
    def hours_since_report(self) -> float:
        """Of those that are in the ledger."""
        instance = self.instance
        if instance.life is Life.BOOTING:
            return (instance.billed_until - instance.launched) / 3600
        is_counting = instance.credit.spending.serial
        return max(0.0, instance.billed_until - instance.credit.reported) / 3600 if is_counting else 0.0

    @property
    def counted(self) -> float:
        """The agent's own total, as far as the ledger has it."""
        return self.instance.credit.spending.total + self.tariff.hourly * self.hours_since_report

    def soonest(self, times: dict[str, float]) -> float:
        """Takes times by fund. An instance for several projects is of use until the last of theirs."""
        projects = {fund for fund in self.hourly if fund != WHOLE and funds.pays_for_idle(fund)}
        last = max((times.get(fund, math.inf) for fund in projects), default=math.inf)
        return min(times.get(WHOLE, math.inf), last)

    def drawn(self, fund: str) -> float:
        """What the agent had drawn by the time up to which the instance is billed."""
        allowance = self.granted.get(fund)
        reported = self.instance.credit.spending.drawn.get(allowance.id) if allowance else None
        if reported is None and self.instance.life is not Life.BOOTING:
            return 0.0
        return (reported or 0.0) + self.hourly.get(fund, 0.0) * self.hours_since_report

    def wanted(self, fund: str) -> float:
        """What it needs for a result or a checkpoint that it cannot yet pay to store."""
        allowance = self.granted.get(fund)
        return self.instance.credit.spending.wanted.get(allowance.id, 0.0) if allowance else 0.0

    def held(self, fund: str) -> float:
        """An allowance that was lowered counts in full until the agent is known to have heard."""
        if not (allowance := self.granted.get(fund)):
            return 0.0
        highest = max(allowance.evict_at, self.instance.credit.unconfirmed.get(allowance.id, 0.0))
        return max(0.0, highest - self.drawn(fund))


class Allowances:
    def __init__(self, context: Context, routes: Routes, attempts: Attempts, headroom: Headroom) -> None:
        self._c = context
        self._attempts = attempts
        self._headroom = headroom
        self._table = context.records.instances
        self.deadlines = Deadlines(context, routes, self._hurry)
        self._due = 0.0
        self._sent_at: dict[str, float] = {}  # by instance
        self._considered: dict[str, set[Spender]] = {}  # by instance, in the last round
        context.records.attempts.watch(self._attempt_changed)

    def _hurry(self) -> None:
        self._due = 0.0

    def _attempt_changed(self, old: Attempt | None, new: Attempt | None) -> None:
        """A job's allowances must go with its placement."""
        if new and not old and self._spender_of(new) not in self._considered.get(new.instance, ()):
            self._hurry()

    def _spender_of(self, attempt: Attempt) -> Spender:
        """Jobs with no cap are alike, so that each needs no look at the limits."""
        payer = self._attempts.billing.bills.payer_of(attempt)
        is_capped = caps.of_job(self._c, attempt.job) != (None, None)
        return Spender(attempt.route, payer.owner, payer.project, attempt.job if is_capped else "")

    def paid_wait(self, launch: Launch) -> int | None:
        """Gives the seconds that new instances may wait for a first allowance, if the limits pay for few.

        They may boot for twice as long, which that allowance pays for. It is a power of two, since each value
        needs a launch template of its own.
        """
        route, accounts = self._c.settings.routes[launch.route], self._accounts()
        seconds = min(
            (
                self._seconds_paid(ceiling, launch, spender, accounts)
                for spender in _spenders_of(launch)
                for ceiling in self._headroom.ceilings(spender)
            ),
            default=math.inf,
        )
        if seconds >= max(route.boot_timeout, route.idle_timeout):
            return None
        return 1 << int(math.log2(max(1.0, seconds)))

    def _seconds_paid(
        self, ceiling: Ceiling, launch: Launch, spender: Spender, accounts: list[_Account]
    ) -> float:
        """It is the launch's part of a budget, but no more than half of what no instance holds."""
        budget, left = ceiling.budget, left_for_boots(self._headroom, ceiling)
        if not (budget and launch.price) or math.isinf(left):
            return math.inf

        def is_under(spenders: set[Spender]) -> bool:
            return any(budget.covers(each.route, "", each.project) for each in spenders)

        others = [each.launch for each in self._c.records.launches.values()]
        under = [account for account in accounts if is_under(account.spenders)]
        own, fund = launch.price * launch.count, fund_of_budget(budget, spender)
        hourly = own + sum(account.tariff.hourly for account in under)
        hourly += sum((each.price or 0.0) * each.count for each in others if is_under(_spenders_of(each)))
        unheld = left - sum(account.held(fund) for account in under)
        return min(FOR_WAITING * left / hourly, unheld / 2 / own) * 3600

    def inbox_made(self, instance: str) -> None:
        self._sent_at.pop(instance, None)
        self._hurry()

    def reported(self, instance: Instance, report: Report, sent: float) -> None:
        credit, spending = instance.credit, report.spending
        drawn = {a.id: spending.drawn[a.id] for a in credit.grant.allowances if a.id in spending.drawn}
        unconfirmed = credit.unconfirmed if spending.serial < credit.grant.serial else {}
        wanted = {id: dollars for id, dollars in spending.wanted.items() if id in drawn}
        spending = Spending(spending.serial, spending.total, drawn, False, wanted, spending.awaits_grant)
        self._table.update(instance.id, credit=Credit(credit.grant, unconfirmed, spending, sent))
        if not spending.serial:
            self._sent_at.pop(instance.id, None)
        if report.spending.is_short or wanted or spending.awaits_grant or instance.life is Life.BOOTING:
            self._hurry()

    def outstanding(self) -> list[Outstanding]:
        return [
            Outstanding(
                account.instance.id,
                tuple(account.spenders),
                {fund: account.held(fund) for fund in account.granted},
                account.counted,
            )
            for account in self._accounts()
        ]

    def unspent(self, instance: Instance, last_count: float | None) -> dict[str, float]:
        """The most that an instance can have drawn on each fund, beyond what the ledger has."""
        account = self._account_of(instance)
        left = {
            fund: each.kill_at
            - each.evict_at
            + account.held(fund)
            - max(0.0, account.drawn(fund) - each.evict_at)
            for fund, each in account.granted.items()
        }
        if last_count is not None:
            left[WHOLE] = min(left.get(WHOLE, math.inf), last_count - account.counted)
        return left

    def ends(self, instance: Instance) -> dict[str, float]:
        """Gives the latest time at which each fund kills its jobs, going by the instance's last report."""
        credit, attempts = instance.credit, self._attempts.on(instance.id)
        if not (attempts and credit.grant.allowances):
            return {}
        hourly = self._account_of(instance).hourly
        start, ends = max(credit.reported, *(attempt.placed for attempt in attempts)), {}
        for each in credit.grant.allowances:
            highest = max(each.evict_at, credit.unconfirmed.get(each.id, 0.0)) + each.for_saving
            if rate := hourly.get(each.fund):
                ends[each.fund] = start + (highest - credit.spending.drawn.get(each.id, 0.0)) / rate * 3600
        return ends

    def unspent_of(self, ceiling: Ceiling, spender: Spender) -> float:
        """The most that all instances can have drawn on a limit, beyond what the ledger has."""
        fund = _fund_of(ceiling, spender)
        return sum(self.unspent(instance, None).get(fund, 0.0) for instance in self._table.values())

    def renew_if_due(self) -> None:
        c = self._c
        if c.now < self._due or not c.is_merged:
            return
        self._due = c.now + timings.RENEW
        accounts = self._accounts()
        self._considered = {account.instance.id: account.spenders for account in accounts}
        self._sent_at = {id: when for id, when in self._sent_at.items() if id in self._considered}
        ceilings: dict[Spender, list[Ceiling]] = {}
        limits: dict[str, Ceiling] = {}
        drawers: defaultdict[str, dict[tuple[str, str], _Account]] = defaultdict(dict)  # by instance and fund
        for account in accounts:
            for spender in sorted(account.spenders, key=astuple):
                if spender not in ceilings:
                    ceilings[spender] = self._headroom.ceilings(spender)
                for ceiling in ceilings[spender]:
                    limits[ceiling.key] = ceiling
                    drawers[ceiling.key][account.instance.id, _fund_of(ceiling, spender)] = account
        for key, ceiling in limits.items():
            under = [(account, fund) for (_, fund), account in drawers[key].items()]
            _divide(ceiling, under)
            self._time_budget(ceiling, under)
        for account in accounts:
            self._renew(account)

    def _time_budget(self, ceiling: Ceiling, drawers: list[tuple[_Account, str]]) -> None:
        """Notes when a budget will be reached, at which booting instances end, and when all must be gone."""
        rates = [(account, account.hourly.get(fund, 0.0)) for account, fund in drawers]
        hourly = sum(rate for _, rate in rates)
        if not (ceiling.budget and hourly) or math.isinf(ceiling.margin):
            return
        unbilled = sum(rate * (self._c.now - each.instance.billed_until) / 3600 for each, rate in rates)
        hours = (left_for_boots(self._headroom, ceiling, Threshold.LIMIT) - unbilled) / hourly
        seconds = seconds_allowed(ceiling, hourly, unbilled)
        for account, fund in drawers:
            account.hours_to_budget[fund] = min(hours, account.hours_to_budget.get(fund, math.inf))
            account.seconds_allowed[fund] = min(seconds, account.seconds_allowed.get(fund, math.inf))

    def _accounts(self) -> list[_Account]:
        alive = (i for i in self._table.values() if i.life in _ALIVE and i.is_of_this_release)
        return list(map(self._account_of, alive))

    def _account_of(self, instance: Instance) -> _Account:
        tariff, attempts = tariff_of(instance, self._c.settings), self._attempts.on(instance.id)
        hourly = tariff.hourly_by_fund([(each.need, self._attempts.funds_of(each)) for each in attempts])
        spenders = {Spender(instance.route), *map(self._spender_of, attempts)}
        for payer, _ in () if attempts else instance.payers:
            spenders.add(Spender(instance.route, project=payer.project))
            hourly[funds.project_fund(payer.project)] = tariff.hourly
        granted = {allowance.fund: allowance for allowance in instance.credit.grant.allowances}
        return _Account(instance, tariff, spenders, hourly, granted)

    def _renew(self, account: _Account) -> None:
        c, instance, credit = self._c, account.instance, account.instance.credit
        # The date keeps the serial rising though the database has been restored.
        serial = max(credit.grant.serial + 1, credit.spending.serial + 1, int(c.date * 1000))
        renewed = {fund: self._allowance(account, fund, serial) for fund in sorted(account.parts)}
        is_changed = renewed != account.granted or (renewed and account.tariff != credit.grant.tariff)
        deadline = self.deadlines.follow(
            instance,
            self._paid_seconds(account, renewed),
            account.soonest(account.hours_to_budget) * 3600,
            account.soonest(account.seconds_allowed),
        )
        is_changed = is_changed or deadline != credit.grant.deadline
        is_awaited = credit.spending.awaits_grant and credit.spending.serial == credit.grant.serial
        if is_changed or is_awaited or credit.spending.serial > credit.grant.serial:
            unconfirmed = {
                old.id: max(old.evict_at, credit.unconfirmed.get(old.id, 0.0))
                for fund, old in account.granted.items()
                if fund in renewed
            }
            launched = c.clock.date_of(instance.launched) if instance.life is Life.BOOTING else 0.0
            grant = AllowanceGrant(serial, account.tariff, tuple(renewed.values()), launched, deadline)
            self._table.update(instance.id, credit=replace(credit, grant=grant, unconfirmed=unconfirmed))
        elif (
            credit.spending.serial == credit.grant.serial
            or c.now < self._sent_at.get(instance.id, -math.inf) + timings.RESEND
        ):
            return
        self._sent_at[instance.id] = c.now
        self._attempts.send_grant(instance.id)

    def _paid_seconds(self, account: _Account, allowances: dict[str, FundAllowance]) -> float:
        """Gives how long the instance's last job could go on with no broker, at the present rates."""
        unbilled = self._c.now - account.instance.billed_until
        seconds = {
            fund: (allowance.kill_at - account.drawn(fund)) / hourly * 3600 - unbilled
            for fund, allowance in allowances.items()
            if (hourly := account.hourly.get(fund))
        }
        drawers = [(WHOLE, *self._attempts.funds_of(each)) for each in self._attempts.on(account.instance.id)]
        return max(
            min((seconds[fund] for fund in own if fund in seconds), default=math.inf)
            for own in drawers or [tuple(seconds)]
        )

    def _allowance(self, account: _Account, fund: str, serial: int) -> FundAllowance:
        parts, old, drawn = account.parts[fund], account.granted.get(fund), account.drawn(fund)
        each_second = account.hourly.get(fund, 0.0) / 3600
        dollars, limit = min((min(part.dollars, part.most), part.limit) for part in parts)
        route = self._c.settings.routes.get(account.instance.route)
        if account.instance.life is Life.BOOTING and route:
            # It can only boot and wait for a job, and could not confirm that it has given any more back.
            dollars = min(dollars, each_second * (route.boot_timeout + route.idle_timeout))
        if old:
            left = max(0.0, old.evict_at - drawn)
            is_enough = left >= min(dollars, account.wanted(fund))
            if (
                is_enough
                and abs(left - dollars) <= _TOLERANCE * dollars
                and left <= min(part.most for part in parts)
            ):
                return old
        for_saving = min(part.for_saving for part in parts) - each_second * timings.LEAVING_UNPAID
        for_saving = max(for_saving, each_second * timings.LEAST_FOR_SAVING)
        id = old.id if old else f"{serial} {fund}"
        return FundAllowance(id, fund, limit, drawn + dollars, drawn + dollars + for_saving)


def left_for_boots(headroom: Headroom, ceiling: Ceiling, threshold: Threshold = Threshold.MARGIN) -> float:
    """A broker that was idle has a small share, and gets an equal one while its first instances boot."""
    equal = ceiling.left_at_site(threshold) / (1 + len(headroom.site.others))
    return max(equal, ceiling.left(threshold))


def _spenders_of(launch: Launch) -> set[Spender]:
    projects = {payer.project for payer, _ in launch.payers} or {""}
    return {Spender(launch.route, project=project) for project in projects}


def _fund_of(ceiling: Ceiling, spender: Spender) -> str:
    if not ceiling.budget:
        return (funds.job_fund if ceiling.knob == caps.OF_JOB else funds.cluster_fund)(spender.job)
    return fund_of_budget(ceiling.budget, spender)


def fund_of_budget(budget: Budget, spender: Spender) -> str:
    own = {"project": funds.project_fund(spender.project), "owner": funds.owner_fund(spender.owner)}
    return own.get(budget.scope, WHOLE)


def most_given(limit: float, spent: float, margin: float) -> float:
    """What renewals may give all instances together. With no end to the margin, all that is left."""
    return (
        max(0.0, limit - spent) if math.isinf(margin) else max(0.0, _GIVEN * (limit * (1 + margin) - spent))
    )


def _divide(ceiling: Ceiling, drawers: list[tuple[_Account, str]]) -> None:
    """Each drawer comes with its fund, since a project that was renamed has one for each name."""
    left = ceiling.left(Threshold.MARGIN)
    if math.isinf(left):
        return
    # A job is on one instance at a time, so nothing of its own cap need be kept back.
    is_one_job = ceiling.knob == caps.OF_JOB
    step = 0.0 if is_one_job or left <= 0 else _LAST_STEP * min(ceiling.limit, ceiling.share)
    given = max(0.0, left if is_one_job else _GIVEN * left + step)
    for_saving = max(0.0, ceiling.left(Threshold.LAST) - max(0.0, left) - step)
    weights = [account.hourly.get(fund, 0.0) + _LEAST_WEIGHT for account, fund in drawers]
    held = [account.held(fund) for account, fund in drawers]
    unheld, total = left + step - sum(held), sum(weights)
    for (account, fund), weight, own in zip(drawers, weights, held, strict=True):
        dollars, most = given * weight / total, max(0.0, unheld + own)
        if account.wanted(fund) <= min(most, left):
            dollars = max(dollars, account.wanted(fund))
        if is_one_job:
            most = math.inf
        elif unheld < 0:  # Too much is out. Lowering each to its part mends that.
            most = max(most, min(own, dollars))
        unheld -= max(0.0, min(dollars, most) - own)
        limit = f"the {ceiling.title} ({ceiling.setting})"
        account.parts[fund].append(_Part(dollars, most, for_saving * weight / total, limit))
