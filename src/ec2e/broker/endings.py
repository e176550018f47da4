"""How a claim ends: from what happened, to one edit of the ad and the events that follow it."""

import msgspec
from msgspec import Struct

from ec2e.broker import figures
from ec2e.broker.records import Attempt, Change, Claim, Phase
from ec2e.protocol.events import Evicted, Executed, Held, LogEvent, Terminated
from ec2e.protocol.failures import Failure
from ec2e.protocol.messages import Exit
from ec2e.protocol.source import Act, Attributes, Edit, SourceJob, Status, Verdict
from ec2e.protocol.work import Resources


class Ending(Struct, frozen=True):
    verdict: Verdict
    failure: Failure | None = None
    exit: Exit | None = None  # set if the job's process ended by itself, and its output has arrived
    spooled: tuple[str, ...] = ()  # what arrived in a spooled job's directory


def held_for(failure: Failure, reason: str = "") -> Ending:
    return Ending(Verdict(Act.HOLD, reason or failure.reason, failure.code, failure.subcode), failure)


def requeued(reason: str, failure: Failure | None = None) -> Ending:
    return Ending(Verdict(Act.REQUEUE, reason), failure)


def _executed(attempt: Attempt, now: float) -> Executed:
    return Executed(now, attempt.instance, attempt.instance_type, attempt.slot, attempt.need)


def starting(claim: Claim, attempt: Attempt, stamp: str, now: float) -> Change:
    changes, start = figures.running(attempt, now), figures.of_start(claim, attempt, now)
    edit = Edit(claim.job, stamp, (Status.IDLE,), changes, start)
    return Change(edit, Phase.PLACED, (_executed(attempt, now),), starts=now)


def attempt_figures(claim: Claim, attempt: Attempt | None, exit: Exit | None, now: float) -> Attributes:
    """All that an attempt leaves in the ad. One that no instance took leaves nothing."""
    result = figures.of_exit(claim, exit) if exit else {}
    if attempt and attempt.taken:
        usage = exit.usage if exit else attempt.usage
        result |= figures.of_end(
            claim, attempt, usage, figures.totals_after(claim, attempt, usage, bool(exit))
        )
        if attempt.slot and not claim.started:
            result |= figures.of_start(claim, attempt, now)
    return result


def closing(
    claim: Claim, job: SourceJob, attempt: Attempt | None, ending: Ending, stamp: str, now: float
) -> Change:
    verdict, exit = ending.verdict, ending.exit
    events: list[LogEvent] = []
    totals = claim.totals
    if attempt and claim.started and not attempt.ended:
        wall = max(attempt.usage.wall, now - claim.started)
        attempt = msgspec.structs.replace(attempt, usage=msgspec.structs.replace(attempt.usage, wall=wall))
    if attempt and attempt.taken:
        usage = exit.usage if exit else attempt.usage
        totals = figures.totals_after(claim, attempt, usage, bool(exit))
        if attempt.slot and not claim.started:
            events.append(_executed(attempt, now))
        if attempt.slot and verdict.act is not Act.COMPLETE:
            requeued_exit = exit if verdict.act is Act.REQUEUE else None
            events.append(Evicted(now, verdict.reason, usage, attempt.need, requeued_exit))

    changes: Attributes = {"RemoteHost": None, "ShadowBday": None, "EC2WaitReason": None}
    status, hook = {
        Act.COMPLETE: (Status.COMPLETED, figures.EXIT),
        Act.REQUEUE: (Status.IDLE, figures.EVICT),
        Act.HOLD: (Status.HELD, figures.HOLD),
        Act.REMOVE: (Status.REMOVED, figures.REMOVE),
    }[verdict.act]
    if status is not job.status:
        changes |= {"JobStatus": int(status), "EnteredCurrentStatus": int(now)}
    if exit or (attempt and attempt.taken):
        changes["EC2JobStatus"] = int(Status.COMPLETED if exit else Status.IDLE)
        changes["EC2HookArg"] = figures.EXIT if exit else hook
    if exit or ending.failure:
        changes["EC2JobSuccessful"] = exit is not None
    if ending.failure:
        changes["EC2LastFailureReason"] = ending.failure.reason
        changes["EC2RunAttempts"] = totals.run_attempts
    if verdict.act is Act.HOLD:
        events.append(Held(now, verdict.reason, verdict.code, verdict.subcode))
        if job.status is not Status.HELD:
            changes |= {"HoldReason": verdict.reason, "HoldReasonCode": verdict.code}
            changes["HoldReasonSubCode"] = verdict.subcode
    completes = verdict.act is Act.COMPLETE
    if completes and exit:
        changes |= {"Managed": "ScheddDone", "CompletionDate": int(now)}
        events.append(Terminated(now, exit, claim.shape.need if claim.shape else Resources(), totals))
    final = attempt_figures(claim, attempt, exit, now)
    if ending.spooled:
        final["SpooledOutputFiles"] = ",".join(ending.spooled)
    edit = Edit(claim.job, stamp, (job.status,), changes, final)
    return Change(edit, None if completes else Phase.YIELDING, tuple(events))


def yielding(job: SourceJob, reroute: bool, stamp: str) -> Change:
    changes: Attributes = {"Managed": "Schedd"}
    if reroute:
        changes["EC2Route"] = None
    return Change(Edit(job.id, stamp, (job.status,), changes), None)


def still_true(events: tuple[LogEvent, ...], job: SourceJob | None) -> list[LogEvent]:
    """A hold event after the schedd's release event would leave DAGMan counting the node as held."""
    released = job is not None and job.status is Status.IDLE
    return [event for event in events if not (released and isinstance(event, Held))]
