"""Steers each claimed job to its end, in place of HTCondor's shadow.

`advance` looks at the record and the ad as they are now and takes the next step, so a restart needs no
special path.
"""

from functools import partial

from msgspec.structs import replace

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.fleet.routes import Routes
from ec2e.broker.jobs import endings, retries
from ec2e.broker.jobs.claims import Claims
from ec2e.broker.jobs.endings import Ending
from ec2e.broker.records import Attempt, Claim, Phase
from ec2e.broker.schedd.event_writer import EventWriter
from ec2e.broker.storage.transfers import Transfers
from ec2e.protocol.failures import Cause, Failure, Response
from ec2e.protocol.ports import Collected
from ec2e.protocol.source import Act, Answer, Judge, Remove, SourceJob, Status, Verdict
from ec2e.protocol.work import JobId


class Shadow:
    def __init__(
        self,
        context: Context,
        routes: Routes,
        event_writer: EventWriter,
        transfers: Transfers,
        claims: Claims,
    ) -> None:
        self._c = context
        self._routes = routes
        self._event_writer = event_writer
        self._transfers = transfers
        self._claims = claims

    def advance(self, claim: Claim) -> None:
        claims, job = self._claims, self._c.jobs.get(claim.job)
        if claim.job in claims.asking:
            return
        if claim.change:  # from before a restart
            claims.intend(claim.job, claim.change)
        elif not job or not job.claimed:
            claims.abandon(claim, job)
        elif ending := endings.interference(claim, job):
            claims.close(claim, ending)
        elif claim.phase is Phase.YIELDING:
            claims.give_back(claim, job)
        elif job.policy and job.policy.act is Act.REMOVE:
            claims.ask(Remove(job.id, job.policy.reason))
        elif job.policy:
            claims.close(claim, Ending(job.policy))
        elif failure := self._event_writer.failures.pop(job.id, None):
            claims.fail(claim, failure)
        elif claim.phase is Phase.PLACED:
            self._follow(claim, self._c.records.attempts[claim.attempt])
        elif claim.phase is Phase.REDELIVERING:
            self._collect(claim, None)
        else:
            self._prepare(claim, job)

    def _prepare(self, claim: Claim, job: SourceJob) -> None:
        c, claims = self._c, self._claims
        route, past = c.settings.routes.get(claim.route), c.records.past(job.id)
        if claim.failure:
            claims.close(claim, *retries.without_a_try(claim.failure, past, route, c.now))
        elif not route or self._routes.drained(claim.route) or job.refusal or _was_edited(claim, job):
            claims.release(claim)
        elif failure := self._routes.broken(claim.route):
            claims.fail(claim, failure)
        elif claim.phase is Phase.STAGING:
            if failure := self._transfers.stage(claim):
                claims.fail(claim, failure)
        elif failure := retries.hopeless(past, claim.digest, route):
            claims.fail(claim, failure)

    def _follow(self, claim: Claim, attempt: Attempt) -> None:
        c = self._c
        if attempt.slot and not claim.started and not self._may_end_unseen(attempt):
            self._claims.intend(claim.job, endings.starting(claim, attempt, c.stamp, c.now))
        elif attempt.may_have_result:
            self._collect(claim, attempt)
        elif attempt.ended:
            self._without_result(claim, attempt)
        elif attempt.taken:
            self._claims.publish_usage(claim, attempt)
        elif failure := self._routes.broken(claim.route):
            self._claims.fail(claim, failure)

    def _may_end_unseen(self, attempt: Attempt) -> bool:
        """A job that is over in a moment goes straight to its end, which saves the schedd an edit."""
        c = self._c
        if attempt.ended:
            return c.now < attempt.ended + timings.LATE_START
        if attempt.behind_short and c.now < attempt.placed + timings.QUICK_START:
            c.touch_at(attempt.placed + timings.QUICK_START, attempt.job)
            return True
        return False

    def _collect(self, claim: Claim, attempt: Attempt | None) -> None:
        """There is no attempt when a kept result is delivered."""
        done = self._transfers.collect(claim)
        if done and done.failure:
            self._not_collected(claim, done.failure)
        elif done and done.result:
            self._collected(claim, attempt, done.result)
        elif done:
            self._without_result(claim, attempt)

    def _not_collected(self, claim: Claim, failure: Failure) -> None:
        """A result that was kept stays, unless it is itself at fault."""
        past = self._c.records.past(claim.job)
        if failure.response is Response.RETRY:
            past = replace(past, kept="")
        elif failure.cause is Cause.SETTING:
            past = replace(past, kept=claim.attempt)
        self._claims.fail(claim, failure, past)

    def _collected(self, claim: Claim, attempt: Attempt | None, collected: Collected) -> None:
        c = self._c
        past = c.records.past(claim.job)
        if attempt:  # it may have run and ended with no report getting through
            attempt = c.records.attempts.update(
                attempt.id, taken=True, slot=attempt.slot or 1, usage=collected.exit.usage
            )
        if collected.failure:
            self._claims.publish_outcome(claim, collected.exit)
        if collected.failure and collected.retry_delivery:
            self._claims.close(claim, endings.held_for(collected.failure), replace(past, kept=claim.attempt))
        elif collected.failure:
            self._claims.fail(claim, collected.failure, replace(past, kept=""))
        else:
            overlay = endings.attempt_figures(claim, attempt, collected.exit, c.now)
            # Periodic policy must not take the last try away from a job that has just used it well.
            counted = {"EC2RunAttempts": overlay.pop("EC2RunAttempts")} if attempt else {}
            overlay |= {"JobStatus": int(Status.RUNNING), "EC2JobSuccessful": True, "ShadowBday": None}
            self._claims.ask(Judge(claim.job, overlay, counted), partial(self._judged, claim.job, collected))

    def _judged(self, job_id: JobId, collected: Collected, verdict: Answer) -> None:
        c = self._c
        claim, job = c.records.claims[job_id], c.jobs.get(job_id)
        if isinstance(verdict, Verdict) and job and job.claimed and not endings.interference(claim, job):
            past = replace(c.records.past(job_id), kept="", failed_starts=0, faults=0)
            self._claims.close(claim, Ending(verdict, exit=collected.exit, spooled=collected.spooled), past)

    def _without_result(self, claim: Claim, attempt: Attempt | None) -> None:
        claims, past = self._claims, self._c.records.past(claim.job)
        if not attempt:
            claims.close(claim, endings.requeued("Its kept result is gone"), replace(past, kept=""))
        elif attempt.failure or attempt.taken:
            claims.fail(claim, attempt.failure or Failure(Cause.LOST, f"{attempt.instance} left no result"))
        elif past.untaken + 1 < retries.MAX_UNTAKEN:
            claims.close(
                claim, endings.requeued("No instance took it"), replace(past, untaken=past.untaken + 1)
            )
        else:
            detail = (
                f"no instance took it in {retries.MAX_UNTAKEN} placements, the last on {attempt.instance}"
            )
            claims.fail(claim, Failure(Cause.LOST, detail), replace(past, untaken=0))


def _was_edited(claim: Claim, job: SourceJob) -> bool:
    reshaped = job.shape is not None and job.shape != claim.shape
    return reshaped or job.route != claim.route or job.fingerprint != claim.fingerprint
