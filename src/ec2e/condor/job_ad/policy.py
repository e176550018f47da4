"""A claimed job's periodic and exit policy, in the shadow's order and words. The schedd evaluates none."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ec2e.condor.expressions import Ad, is_number, is_true, parse
from ec2e.protocol.failures import one_line
from ec2e.protocol.source import Act, Attributes, Judge, Status, Verdict, hold_for

JOB_POLICY = 3
JOB_POLICY_UNDEFINED = 5
SYSTEM_POLICY = 26
JOB_POLICY_VACATE, SYSTEM_POLICY_VACATE = 1000, 1001
JOB_DURATION_EXCEEDED = 46
EXECUTE_DURATION_EXCEEDED = 47

_PERIODIC = {"Vacate": Act.REQUEUE, "Hold": Act.HOLD, "Remove": Act.REMOVE}
_ATTRIBUTES = (
    "AllowedJobDuration",
    "AllowedExecuteDuration",
    "TimerRemove",
    *(f"Periodic{k}" for k in _PERIODIC),
)
_RUNNING = (Status.RUNNING, Status.TRANSFERRING_OUTPUT, Status.SUSPENDED)


class _Rule(NamedTuple):
    """One SYSTEM_PERIODIC_* rule. Each field is the text of an expression."""

    test: str
    reason: str
    subcode: str


def _system_rules(knob: str, config: Mapping[str, str]) -> Iterator[_Rule]:
    def read(name: str) -> str:
        text = config.get(f"SHADOW.{name}") or config.get(f"SCHEDD.{name}") or config.get(name, "")
        with contextlib.suppress(ValueError):  # HTCondor, too, skips what it cannot parse.
            return text and Ad.of({"Rule": text}).source("Rule")  # as a reason spells it
        return ""

    names = config.get(f"SCHEDD.{knob}_NAMES") or config.get(f"{knob}_NAMES", "")
    for name in [*(f"{knob}_{tag}" for tag in names.upper().replace(",", " ").split()), knob]:
        if test := read(name):
            yield _Rule(test, read(f"{name}_REASON"), read(f"{name}_SUBCODE"))


def _fired(job: Ad, attribute: str, act: Act) -> Verdict | None:
    if not job.flag(attribute):
        return None
    reason = job.text(f"{attribute}Reason") or _sentence("job attribute", attribute, job.source(attribute))
    code = JOB_POLICY_VACATE if act is Act.REQUEUE else JOB_POLICY
    return Verdict(act, one_line(reason), code, job.integer(f"{attribute}SubCode"))


def _sentence(kind: str, name: str, source: str, outcome: str = "TRUE") -> str:
    return one_line(f"The {kind} {name} expression '{source}' evaluated to {outcome}")


def _duration(seconds: int) -> str:
    days, rest = divmod(max(0, seconds), 86400)
    return f"{days}+{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}".lstrip("0+").removeprefix(":")


def _overrun(job: Ad, now: float) -> Verdict | None:
    born = job.integer("ShadowBday")
    if not born:
        return None
    allowed = job.optional_integer("AllowedJobDuration")
    if allowed is not None and int(now) - born >= allowed:
        reason = f"The job exceeded allowed job duration of {_duration(allowed)}"
        return Verdict(Act.HOLD, reason, JOB_DURATION_EXCEEDED)
    allowed = job.optional_integer("AllowedExecuteDuration")
    began = job.integer("JobCurrentStartExecutingDate")
    # An older date is left from an earlier attempt. A checkpoint's upload starts the clock again.
    if (
        allowed is not None
        and began >= born
        and int(now) - max(began, job.integer("TransferOutFinished")) > allowed
    ):
        reason = f"The job exceeded allowed execute duration of {_duration(allowed)}"
        return Verdict(Act.HOLD, reason, EXECUTE_DURATION_EXCEEDED)
    return None


def _timer(job: Ad, now: float) -> Verdict | None:
    if not job.has("TimerRemove"):
        return None
    due, source = job.optional_integer("TimerRemove"), job.source("TimerRemove")
    if due is None:
        return Verdict(
            Act.HOLD, _sentence("job attribute", "TimerRemove", source, "UNDEFINED"), JOB_POLICY_UNDEFINED
        )
    if 0 <= due < int(now):
        return Verdict(Act.REMOVE, _sentence("job attribute", "TimerRemove", source), JOB_POLICY)
    return None


def _leaves(job: Ad) -> Verdict:
    if job.flag("OnExitRemove", True):
        return Verdict(Act.COMPLETE)
    return Verdict(
        Act.REQUEUE, _sentence("job attribute", "OnExitRemove", job.source("OnExitRemove"), "FALSE")
    )


def _wall_clock(job: Ad, now: float) -> Attributes:
    """While a job runs, its ad has the time of earlier runs only."""
    born = job.integer("ShadowBday")
    if job.integer("JobStatus") not in _RUNNING or not born:
        return {}
    return {"RemoteWallClockTime": job.number("RemoteWallClockTime") + max(0, int(now) - born)}


def disarmed(job: Ad, completion: Attributes) -> Attributes:
    """Gives the changes that keep periodic policy from removing a job that has completed.

    A local job leaves the queue as it completes. Ours waits for the schedd's periodic pass, which could abort
    it instead.
    """
    if job.source("PeriodicRemove") in ("undefined", "false"):
        return {}
    with job.overlaid(completion):
        aborts = job.flag("PeriodicRemove") and not job.flag("LeaveJobInQueue")
    return {"PeriodicRemove": False} if aborts else {}


def _unusable(job: Ad) -> Verdict | None:
    """Any other verdict might rest on the value that could not be read, so this one comes first."""
    complaint = job.complaint()
    return hold_for(complaint) if complaint else None


class Policy:
    def __init__(self, config: Mapping[str, str]) -> None:
        self._system = {k: list(_system_rules(f"SYSTEM_PERIODIC_{k.upper()}", config)) for k in _PERIODIC}

    def may_fire(self, job: Ad) -> bool:
        """False when no passing of time could give this ad a periodic verdict."""
        return any(self._system.values()) or any(
            job.source(a) not in ("undefined", "false") for a in _ATTRIBUTES
        )

    def periodic(self, job: Ad, now: float) -> Verdict | None:
        status = job.integer("JobStatus")
        if status not in (Status.IDLE, *_RUNNING):
            return None
        verdict = self._periodic(job, status, now) if self.may_fire(job) else None
        return _unusable(job) or verdict

    def at_exit(self, job: Ad, request: Judge, now: float) -> Verdict:
        verdict = self._at_exit(job, request, now)
        return _unusable(job) or verdict

    def _periodic(self, job: Ad, status: int, now: float) -> Verdict | None:
        with job.overlaid(_wall_clock(job, now)):
            if status in _RUNNING and (verdict := _overrun(job, now) or self._check(job, "Vacate")):
                return verdict
            return self._hold_or_remove(job, now)

    def _at_exit(self, job: Ad, request: Judge, now: float) -> Verdict:
        with job.overlaid(_wall_clock(job, now) | request.figures):
            if verdict := self._hold_or_remove(job, now):
                # The shadow lets a job that has exited complete, whichever expression sends it away.
                return Verdict(Act.COMPLETE) if verdict.act is Act.REMOVE else verdict
            with job.overlaid(request.exit_figures):
                return _fired(job, "OnExitHold", Act.HOLD) or _leaves(job)

    def _hold_or_remove(self, job: Ad, now: float) -> Verdict | None:
        return _timer(job, now) or self._check(job, "Hold") or self._check(job, "Remove")

    def _check(self, job: Ad, kind: str) -> Verdict | None:
        if verdict := _fired(job, f"Periodic{kind}", _PERIODIC[kind]):
            return verdict
        for rule in self._system[kind]:
            if is_true(job.evaluate(parse(rule.test))):
                reason, subcode = job.evaluate(parse(rule.reason)), job.evaluate(parse(rule.subcode))
                if not isinstance(reason, str) or not reason:
                    reason = _sentence("system macro", f"SYSTEM_PERIODIC_{kind.upper()}", rule.test)
                return Verdict(
                    _PERIODIC[kind],
                    one_line(reason),
                    SYSTEM_POLICY_VACATE if kind == "Vacate" else SYSTEM_POLICY,
                    int(subcode) if is_number(subcode) else 0,
                )
        return None
