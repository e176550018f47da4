"""What a failure means for a job: another try, a hold, or a return to the local pool."""

from msgspec.structs import replace

from ec2e.broker import timings
from ec2e.broker.jobs.endings import Ending, held_for, requeued
from ec2e.broker.records import Attempt, JobHistory
from ec2e.protocol.failures import Cause, Failure, Response
from ec2e.settings import Route

RECLAIMS_BEFORE_ON_DEMAND = 3
# A placement that no instance takes costs no attempt, but this many in a row count as one that was lost.
MAX_UNTAKEN = 3
CANNOT_START = (Cause.CANNOT_START, Cause.CANNOT_OPEN_INPUT, Cause.CANNOT_OPEN_OUTPUT, Cause.CONTAINER)


def after_failure(
    failure: Failure, past: JobHistory, attempt: Attempt | None, digest: str, route: Route | None, now: float
) -> tuple[Ending, JobHistory]:
    """`route` is None once it has been deleted; the job is then routed afresh, with no limit to pass."""
    ending = requeued(failure.reason, failure)
    if failure.cause in CANNOT_START and attempt:
        count = past.failed_starts + 1 if past.digest == digest else 1
        past = replace(past, failed_starts=count, digest=digest, start_failure=failure)
    if failure.response is Response.HOLD:
        ending = held_for(failure)
    elif failure.response is Response.RERUN:
        past = replace(past, reclaims=0 if attempt and attempt.checkpoints else past.reclaims + 1)
    elif failure.response is Response.RETRY or attempt:  # no other cause may buy instances without end
        past = replace(past, faults=past.faults + 1)
        if route and past.faults >= route.max_attempts:
            limit = f"{route.knob('MAX_ATTEMPTS')} = {route.max_attempts}"
            ending = held_for(failure, f"Every try was lost ({limit}). The last: {failure.reason}")
    return _spare_overflow(ending, past, route, now)


def without_a_try(
    failure: Failure, past: JobHistory, route: Route | None, now: float
) -> tuple[Ending, JobHistory]:
    """For a job that was claimed only to be held."""
    reason = failure.reason
    if failure.response is Response.WAIT and route:
        reason = f"Waited longer than {route.knob('MAX_WAIT')} = {route.max_wait} s. {reason}"
    return _spare_overflow(held_for(failure, reason), past, route, now)


def hopeless(past: JobHistory, digest: str, route: Route) -> Failure | None:
    """A release loop must not buy an instance for each turn."""
    failure = past.start_failure
    if not failure or past.digest != digest or past.failed_starts < route.max_attempts:
        return None
    note = (
        f"Not tried again after {past.failed_starts} failures to start ({route.knob('MAX_ATTEMPTS')}), "
        "until the job or the image changes."
    )
    return replace(failure, detail=f"{note} {failure.detail}")


def _spare_overflow(
    ending: Ending, past: JobHistory, route: Route | None, now: float
) -> tuple[Ending, JobHistory]:
    """A job that never asked for EC2 is not held for what happened there: the local pool may do better."""
    if not ending.verdict.code:
        return ending, past
    past = replace(past, faults=0)
    if route and route.overflow:
        reason = ending.verdict.reason
        return requeued(reason, ending.failure), replace(
            past, barred=reason, barred_until=now + timings.OVERFLOW_REST
        )
    return ending, past
