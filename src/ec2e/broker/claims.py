"""Takes each claimed job from its claim to its end, in place of the shadow.

`advance` looks at the record and the ad as they are now and takes the next step, so a restart needs no
special path. Every change of status goes: record the intent, win the edit, write the events.
"""

import logging
from functools import partial

from msgspec.structs import replace

from ec2e.broker import endings, figures, retries, timings
from ec2e.broker.attempts import Attempts
from ec2e.broker.context import Context
from ec2e.broker.endings import Ending
from ec2e.broker.journal import Journal
from ec2e.broker.link import ScheddLink
from ec2e.broker.records import Attempt, Change, Claim, Past, Phase
from ec2e.broker.routes import Routes
from ec2e.broker.transfers import Transfers
from ec2e.protocol.events import Evicted, Held
from ec2e.protocol.failures import Cause, Failure, Response
from ec2e.protocol.ports import Collected
from ec2e.protocol.source import (
    Act,
    Annotate,
    Answer,
    Attributes,
    Edit,
    FinishRemoval,
    Judge,
    Remove,
    Request,
    SourceJob,
    Status,
    Verdict,
)
from ec2e.protocol.work import JobId

log = logging.getLogger(__name__)


class Claims:
    def __init__(
        self,
        context: Context,
        link: ScheddLink,
        routes: Routes,
        attempts: Attempts,
        journal: Journal,
        transfers: Transfers,
    ) -> None:
        self._c = context
        self._link = link
        self._routes = routes
        self._attempts = attempts
        self._journal = journal
        self._transfers = transfers
        self._table = context.records.claims
        self._asking: set[JobId] = set()  # one question about a job at a time
        self._published: dict[JobId, Attributes] = {}

    def take(self, job: SourceJob, failure: Failure | None = None) -> None:
        """With a failure, the job is claimed only so that it can be held."""
        c = self._c
        kept = "" if failure else c.records.past(job.id).kept
        changes: Attributes = {"EC2WaitReason": None if failure or kept else figures.STAGING}
        then = Phase.REDELIVERING if kept else Phase.STAGING
        self._record(job, Phase.CLAIMING, attempt=kept or c.new_id(), failure=failure)
        self._intend(job.id, Change(Edit(job.id, c.stamp, changes=changes, claims=True), then))

    def adopt(self, job: SourceJob) -> None:
        """The ad says that it is claimed, and no record does: the database was lost, or the ad is forged."""
        log.warning("job %s: claimed with no record, so it starts afresh", job.id)
        claim = self._record(job, Phase.STAGING, attempt=self._c.new_id(), failure=None)
        if job.status is Status.HELD:
            self._table.update(job.id, holds=job.holds - 1)
            self._c.touch(job.id)
        elif job.status is Status.IDLE or job.status is Status.REMOVED:
            self._table.update(job.id, phase=Phase.YIELDING)
            self._c.touch(job.id)
        else:
            self.close(claim, endings.requeued("The broker has no record of this run"))

    def _record(self, job: SourceJob, phase: Phase, attempt: str, failure: Failure | None) -> Claim:
        logging_ = (job.logs, job.notify, job.dag_node, job.stays)
        claim = Claim(job.id, job.owner, job.route, attempt, phase, job.holds, job.totals, *logging_)
        return self._table.put(
            job.id, replace(claim, shape=job.shape, fingerprint=job.fingerprint, failure=failure)
        )

    def is_busy(self, job: JobId) -> bool:
        return job in self._asking or self._table[job].change is not None

    def advance(self, claim: Claim) -> None:
        job = self._c.jobs.get(claim.job)
        if claim.job in self._asking:
            return
        if claim.change:
            self._send(claim.job, claim.change)
        elif not job or not job.claimed:
            self._abandon(claim, job)
        elif ending := self._interference(claim, job):
            self.close(claim, ending)
        elif claim.phase is Phase.YIELDING:
            self._yield(claim, job)
        elif job.policy and job.policy.act is Act.REMOVE:
            self._ask(Remove(job.id, job.policy.reason))
        elif job.policy:
            self.close(claim, Ending(job.policy))
        elif failure := self._journal.failures.pop(job.id, None):
            self.fail(claim, failure)
        elif claim.phase is Phase.PLACED:
            self._follow(claim, self._c.records.attempts[claim.attempt])
        elif claim.phase is Phase.REDELIVERING:
            self._collect(claim, None)
        else:
            self._prepare(claim, job)

    @staticmethod
    def _interference(claim: Claim, job: SourceJob) -> Ending | None:
        """What someone else has done to the job. They always win."""
        closed = claim.phase is Phase.YIELDING
        if job.status is Status.REMOVED:
            return None if closed else Ending(Verdict(Act.REMOVE, "Job was removed"))
        if job.status is Status.HELD:
            return Ending(job.hold or Verdict(Act.HOLD)) if job.holds > claim.holds or not closed else None
        if job.holds > claim.holds and not closed:
            return endings.requeued("Job was held and released")
        if job.status is not (Status.RUNNING if claim.started and not closed else Status.IDLE):
            return endings.requeued("Its JobStatus was edited")
        return None

    def _prepare(self, claim: Claim, job: SourceJob) -> None:
        c = self._c
        route, past = c.settings.routes.get(claim.route), c.records.past(job.id)
        edited = (job.route, job.fingerprint) != (claim.route, claim.fingerprint) or job.shape not in (
            claim.shape,
            None,
        )
        if claim.failure:
            self.close(claim, *retries.without_a_try(claim.failure, past, route, c.now))
        elif not route or edited or job.refusal or self._routes.drained(claim.route):
            self.release(claim)
        elif failure := self._routes.broken(claim.route):
            self.fail(claim, failure)
        elif claim.phase is Phase.STAGING:
            if failure := self._transfers.stage(claim):
                self.fail(claim, failure)
        elif failure := retries.hopeless(past, claim.digest, route):
            self.fail(claim, failure)

    def _follow(self, claim: Claim, attempt: Attempt) -> None:
        c = self._c
        if (
            attempt.slot
            and not claim.started
            and (not attempt.ended or c.now >= attempt.ended + timings.LATE_START)
        ):
            self._intend(claim.job, endings.starting(claim, attempt, c.stamp, c.now))
        elif not attempt.ended:
            self._publish_usage(claim, attempt)
        elif attempt.may_have_result:
            self._collect(claim, attempt)
        else:
            self._without_result(claim, attempt)

    def _publish_usage(self, claim: Claim, attempt: Attempt) -> None:
        usage = figures.of_usage(claim, attempt, attempt.usage) | {"EC2HookArg": figures.UPDATE}
        if claim.started and attempt.usage.wall >= 1 and self._published.get(claim.job) != usage:
            self._published[claim.job] = usage
            self._link.ask(Annotate(claim.job, usage))

    def _without_result(self, claim: Claim, attempt: Attempt | None) -> None:
        if attempt and attempt.failure:
            self.fail(claim, attempt.failure)
        elif attempt and attempt.taken:
            self.fail(claim, Failure(Cause.LOST, f"{attempt.instance} left no result"))
        else:
            past = replace(self._c.records.past(claim.job), kept="")
            self.close(claim, endings.requeued("No instance took it"), past)

    def _collect(self, claim: Claim, attempt: Attempt | None) -> None:
        c = self._c
        done = self._transfers.collect(claim)
        if not done:
            return
        past = replace(c.records.past(claim.job), kept="")
        collected: Collected | None = done.result
        if done.failure:
            # A kept result stays while its job is held for some other reason.
            self.fail(claim, done.failure, past if done.failure.response is Response.RETRY else None)
            return
        if not collected:
            self._without_result(claim, attempt)
            return
        if attempt:  # it may have run and ended with no report getting through
            attempt = c.records.attempts.update(
                attempt.id, taken=True, slot=attempt.slot or 1, usage=collected.exit.usage
            )
        if collected.failure and collected.retry_delivery:
            self.close(claim, endings.held_for(collected.failure), replace(past, kept=claim.attempt))
        elif collected.failure:
            self.fail(claim, collected.failure, past)
        else:
            overlay = endings.attempt_figures(claim, attempt, collected.exit, c.now)
            # Periodic policy must not take the last try away from a job that has just used it well.
            counted = {"EC2RunAttempts": overlay.pop("EC2RunAttempts")} if attempt else {}
            overlay |= {"JobStatus": int(Status.RUNNING), "EC2JobSuccessful": True, "ShadowBday": None}
            self._ask(Judge(claim.job, overlay, counted), collected)

    def _ask(self, request: Request, collected: Collected | None = None) -> None:
        self._asking.add(request.job)
        self._link.ask(request, partial(self._answered, request.job, collected))

    def _answered(self, job_id: JobId, collected: Collected | None, answer: Answer) -> None:
        c = self._c
        self._asking.remove(job_id)
        claim, job = self._table[job_id], c.jobs.get(job_id)
        if (
            collected
            and isinstance(answer, Verdict)
            and job
            and job.claimed
            and not self._interference(claim, job)
        ):
            past = replace(c.records.past(job_id), kept="", failed_starts=0, faults=0)
            self.close(claim, Ending(answer, exit=collected.exit, spooled=collected.spooled), past)
        else:
            c.touch_later(timings.SCHEDD_POLL, job_id)

    def fail(self, claim: Claim, failure: Failure, past: Past | None = None) -> None:
        c = self._c
        if failure.response is Response.WAIT and claim.phase is Phase.STAGING:
            self.release(claim)
            return
        route, attempt = c.settings.routes.get(claim.route), c.records.attempts.get(claim.attempt)
        past = past or c.records.past(claim.job)
        self.close(claim, *retries.after_failure(failure, past, attempt, claim.digest, route, c.now))

    def release(self, claim: Claim) -> None:
        """Gives back a job that no instance has been sent."""
        self._transfers.cancel(claim)
        self._table.update(claim.job, phase=Phase.YIELDING)
        self._c.touch(claim.job)

    def close(self, claim: Claim, ending: Ending, past: Past | None = None) -> None:
        c = self._c
        log.info("job %s: %s %s", claim.job, ending.verdict.act.value, ending.verdict.reason)
        attempt = c.records.attempts.get(claim.attempt) if claim.phase is Phase.PLACED else None
        if attempt and not attempt.ended:
            self._attempts.bill(attempt.instance, c.now)
            self._attempts.cancel(attempt.id)
            attempt = c.records.attempts[attempt.id]
        if not ending.exit:
            self._transfers.cancel(claim)
        change = endings.closing(claim, c.jobs[claim.job], attempt, ending, c.stamp, c.now)
        self._intend(claim.job, replace(change, past=past))

    def _yield(self, claim: Claim, job: SourceJob) -> None:
        c = self._c
        attempt = c.records.attempts.get(claim.attempt)
        # The schedd's own events must come after these, and streamed output before the job is seen to end.
        if self._journal.owes(job.id) or (attempt and self._transfers.awaits_streams(attempt)):
            return
        if job.status is Status.REMOVED:
            self._ask(FinishRemoval(job.id))
        else:
            reroute = job.status is Status.HELD or job.route not in c.settings.routes
            self._intend(job.id, endings.yielding(job, reroute, c.stamp))

    def _abandon(self, claim: Claim, job: SourceJob | None) -> None:
        """The job has left the queue, or someone has taken the claim away."""
        c = self._c
        attempt = c.records.attempts.get(claim.attempt)
        if job and attempt and claim.started and claim.phase is Phase.PLACED:
            reason = "Its claim was taken from EC2E"
            self._journal.add(job.id, claim, [Evicted(c.now, reason, attempt.usage, attempt.need)])
            if job.status is Status.RUNNING and job.stranded:
                self._link.ask(Annotate(job.id, {"JobStatus": int(Status.IDLE), "RemoteHost": None}))
        self._drop(claim)

    def _drop(self, claim: Claim) -> None:
        self._attempts.cancel(claim.attempt)
        self._transfers.cancel(claim)
        self._table.drop(claim.job)
        self._journal.failures.pop(claim.job, None)
        self._published.pop(claim.job, None)
        self._c.touch(claim.job)
        self._c.garbage = True

    def _intend(self, job: JobId, change: Change) -> None:
        self._table.update(job, change=change)
        self._send(job, change)
        self._c.touch(job)

    def _send(self, job: JobId, change: Change) -> None:
        self._asking.add(job)
        self._link.ask(change.edit, partial(self._edit_answered, job, change))

    def _edit_answered(self, job_id: JobId, change: Change, won: Answer) -> None:
        job, edit = self._c.jobs.get(job_id), change.edit
        if (
            not won
            and job
            and (job.claimable if edit.claims else job.claimed and job.status in edit.expected)
        ):
            # Nothing in the ad explains the loss, so the schedd would refuse the next edit too.
            self._c.later(timings.RETRY, partial(self._edited, job_id, change, won))
        else:
            self._edited(job_id, change, won)

    def _edited(self, job_id: JobId, change: Change, won: Answer) -> None:
        c = self._c
        self._asking.remove(job_id)
        claim, job = self._table.update(job_id, change=None), c.jobs.get(job_id)
        c.touch(job_id)
        if not won:
            if claim.phase is Phase.CLAIMING:
                self._drop(claim)
            return
        self._journal.add(job_id, claim, endings.still_true(change.events, job))
        if change.past:
            c.records.set_past(job_id, change.past)
        if not change.then:
            self._drop(claim)
            return
        # A hold that came just after an edit which was not itself a hold is still owed its event.
        told = any(isinstance(event, Held) for event in change.events)
        holds = (
            job.holds
            if job and (told or job.status is not Status.HELD) and not change.starts
            else claim.holds
        )
        self._table.update(job_id, phase=change.then, holds=holds, started=claim.started or change.starts)
