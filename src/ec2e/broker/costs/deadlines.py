"""Has AWS terminate each instance soon after its allowances would have run out, in case it has hung.

An agent is told its deadline, and stops its jobs gently when that comes. So AWS's date is never before the
agent's: a later one goes to AWS first, and an earlier one to the agent first. Only an instance's first
job waits, for its first deadline. If AWS will not give that, the instance is ended and its route is blocked.

One that boots has no work to save. So AWS ends it when a budget is reached, with no notice, and the minute
that AWS may take is no more than a minimum charge.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.costs.headroom import FOR_SAVING, Ceiling, Threshold
from ec2e.broker.fleet.actions import CancelTermination, ScheduleTermination
from ec2e.broker.fleet.routes import AwsCall, Routes
from ec2e.broker.records import Instance, Life
from ec2e.protocol.allowances import DEADLINE_NOTICE
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.structs import replace
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

_SPARE = 0.02  # of the paid time, so that a small change moves nothing. Twice that must fit in a cap's 10%.
_LEAST_SPARE = 30.0  # seconds, in which a deadline can be moved though the allowance is nearly spent
_LEAST_HORIZON = 8 * 86400.0  # of an instance that no limit bounds
_CUT_OFF_EARLY, _CUT_OFF_LATE = 2.0, 0.5  # seconds by which a boot's cut-off may be out before it is moved
_LATENESS = 60.0  # seconds that AWS may take after its date
_PAST_LAST = 0.01  # of a limit, from its last threshold to the most that is promised
_LEAST_OVERRUN = 300.0  # seconds past a limit. It leaves jobs 30 s after the margin, and then their notice.
_LEEWAY = 10.0  # seconds by which a deadline may be short of the latest, so that it is seldom moved
_PATIENCE = 30.0  # seconds of an outage, after which an instance that has no deadline is ended
_NOBODY = f"i-{1:017}"  # its deadline shows for nothing whether AWS gives them again


def seconds_allowed(ceiling: Ceiling, hourly: float, unbilled: float) -> float:
    """Gives how long instances at this rate may last, though they hang, before a budget's promise is broken.

    Past its last threshold the broker is ending them, or it was lowered and their jobs get time to save.
    """
    left = replace(ceiling, least_last=0.0).left(Threshold.LAST) - unbilled
    if left <= 0:
        return math.inf
    limit, each_second = min(ceiling.limit, ceiling.share), hourly / 3600
    beyond = max(_PAST_LAST * limit, _LEAST_OVERRUN * each_second - (ceiling.margin + FOR_SAVING) * limit)
    return (left + beyond) / each_second


@dataclass
class _Deadline:
    """Its times are dates."""

    certain: float  # AWS has none that is earlier; 0 until it is known to have one
    wanted: float = 0.0
    cut_off: float = math.inf  # when a budget is reached, while the instance boots
    asked: float = 0.0  # of AWS, in this broker's last call
    is_set: bool = False  # that call has worked
    is_calling: bool = False
    first_failure: float = math.inf  # a time, like the next, of calls for its first
    retry_at: float = 0.0
    refusal: Failure | None = None  # why it is to be ended for lack of one

    @property
    def for_agent(self) -> float:
        return min(self.wanted, self.cut_off)

    @property
    def for_aws(self) -> float:
        return min(self.wanted + DEADLINE_NOTICE, self.cut_off)


class Deadlines:
    def __init__(self, context: Context, routes: Routes, on_moved: Callable[[], None]) -> None:
        self._c = context
        self._routes = routes
        self._on_moved = on_moved
        self._probing: set[str] = set()  # routes
        self._deadlines: dict[str, _Deadline] = {}  # by instance
        self._rests: dict[str, tuple[float, float]] = {}  # by region that fails: how long, and until when
        context.records.instances.watch(self._instance_changed)

    def _instance_changed(self, old: Instance | None, new: Instance | None) -> None:
        if old and not new:
            deadline = self._deadlines.pop(old.id, None)
            if old.is_orphan or old.has_deadline or (deadline and deadline.asked):
                self._c.do(CancelTermination(old.region, old.id))

    def refusal(self, instance: str) -> Failure | None:
        """Why the instance gets no first deadline."""
        deadline = self._deadlines.get(instance)
        return deadline.refusal if deadline and not deadline.certain else None

    def tick(self) -> None:
        """Asks again for the routes that are blocked, which takes no launch."""
        c, routes = self._c, self._routes
        for name, route in c.settings.routes.items():
            is_due = routes.is_failing(AwsCall.DEADLINE, name) and routes.may_try(AwsCall.DEADLINE, name)
            if is_due and name not in self._probing:
                self._probing.add(name)
                action = ScheduleTermination(route.region, _NOBODY, c.date + 600)
                c.do(action, partial(self._probed, name, route.region))

    def _probed(self, route: str, region: str, done: Done[None]) -> None:
        self._probing.remove(route)
        if self._routes.outcome(AwsCall.DEADLINE, done.failure and _as_wait(done.failure), route):
            self._c.do(CancelTermination(region, _NOBODY))

    def follow(
        self, instance: Instance, paid_seconds: float, seconds_to_budget: float, seconds_to_be_gone: float
    ) -> float:
        """Keeps the deadline just beyond what is paid for. Gives the date to tell the agent, or 0."""
        c, credit = self._c, instance.credit
        deadline = self._deadlines.setdefault(instance.id, _Deadline(credit.grant.deadline))
        route = c.settings.routes.get(instance.route)
        horizon = max(_LEAST_HORIZON, route.max_lifetime + route.max_runtime if route else 0)
        seconds = min(max(0.0, paid_seconds), horizon)
        paid_until, spare = c.date + seconds + _LEAST_SPARE, max(_SPARE * seconds, _LEAST_SPARE / 2)
        latest = c.date + seconds_to_be_gone - _LATENESS - DEADLINE_NOTICE
        latest = max(latest, min(c.date, deadline.wanted or c.date))  # jobs always get their notice
        low, high = min(paid_until, latest - _LEEWAY), min(paid_until + 2 * spare, latest)
        if not low <= deadline.wanted <= high:
            deadline.wanted = (low + high) / 2
        # An orphan may have jobs that the broker has yet to hear of.
        is_booting = instance.life is Life.BOOTING and not instance.is_orphan
        cut_off = c.date + max(0.0, seconds_to_budget) if is_booting else math.inf
        if not cut_off - _CUT_OFF_EARLY <= deadline.cut_off <= cut_off + _CUT_OFF_LATE:
            deadline.cut_off = cut_off
        has_heard = credit.spending.serial == credit.grant.serial and credit.grant.deadline <= deadline.wanted
        is_later = deadline.asked and deadline.wanted >= deadline.certain
        # One that boots has no job yet, and its first comes with the latest grant.
        if has_heard or is_later or not deadline.certain or instance.life is Life.BOOTING:
            self._ask(instance, deadline)
        return min(deadline.certain, deadline.for_agent)

    def _ask(self, instance: Instance, deadline: _Deadline) -> None:
        c, region = self._c, instance.region
        if deadline.is_calling or (deadline.is_set and deadline.asked == deadline.for_aws):
            return
        if not deadline.certain:
            if c.now < deadline.retry_at:
                return
        elif region in self._rests:  # One instance tries for all.
            rest, until = self._rests[region]
            if c.now < until:
                return
            self._rests[region] = min(2 * rest, timings.MAX_BACK_OFF), c.now + rest
        deadline.certain = min(deadline.certain, deadline.for_agent)
        deadline.asked, deadline.is_set, deadline.is_calling = deadline.for_aws, False, True
        action = ScheduleTermination(region, instance.id, deadline.asked)
        c.do(action, partial(self._answered, instance, deadline, deadline.for_agent))

    def _answered(self, instance: Instance, deadline: _Deadline, date: float, done: Done[None]) -> None:
        c, region = self._c, instance.region
        deadline.is_calling = False
        if instance.id not in self._deadlines:  # The call to cancel may have overtaken this one.
            c.do(CancelTermination(region, instance.id))
        elif not done.failure:
            if not deadline.certain:
                self._routes.outcome(AwsCall.DEADLINE, None, instance.route)
            deadline.certain, deadline.is_set = date, True
            self._rests.pop(region, None)
            self._on_moved()
        elif not deadline.certain:
            self._first_failed(instance, deadline, _as_wait(done.failure))
        elif region not in self._rests:
            self._rests[region] = timings.MIN_BACK_OFF, c.now
            log.warning("cannot move deadlines in %s (see ec2e check): %s", region, done.failure.reason)

    def _first_failed(self, instance: Instance, deadline: _Deadline, failure: Failure) -> None:
        now = self._c.now
        deadline.first_failure, deadline.retry_at = min(deadline.first_failure, now), now + timings.RETRY
        if failure.cause is Cause.NO_DEADLINE or now >= deadline.first_failure + _PATIENCE:
            deadline.refusal = failure
        self._routes.outcome(AwsCall.DEADLINE, failure, instance.route)


def _as_wait(failure: Failure) -> Failure:
    """A refusal holds no job, since every site meets it that upgrades before it has run setup again."""
    if failure.cause in (Cause.OUTAGE, Cause.THROTTLED):
        return failure
    return Failure(Cause.NO_DEADLINE, f"{failure.detail.rstrip('.')}. Run ec2e setup again")
