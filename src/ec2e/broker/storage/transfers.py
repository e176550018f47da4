"""Starts, tracks and cancels the transfers of claimed jobs: input, output and streams."""

from dataclasses import dataclass, field
from functools import partial

from ec2e.broker import timings
from ec2e.broker.actions import Collect, PullStreams, StageInput
from ec2e.broker.context import Context
from ec2e.broker.fleet.attempts import Attempts
from ec2e.broker.fleet.routes import Routes
from ec2e.broker.records import Attempt, Claim, Phase
from ec2e.broker.schedd.link import ScheddLink
from ec2e.broker.storage.transfer_limiter import TransferLimiter
from ec2e.loop import Done
from ec2e.protocol.failures import Cause, Failure, Response
from ec2e.protocol.ports import Progress, Staged
from ec2e.protocol.source import Answer, Describe
from ec2e.protocol.work import JobId, Work


@dataclass
class Transfer:
    job: JobId
    owner: str
    direction: str
    progress: Progress = field(default_factory=Progress)
    done: Done | None = None
    problem: Failure | None = None  # why it is being tried again


class Transfers:
    def __init__(self, context: Context, link: ScheddLink, routes: Routes, attempts: Attempts) -> None:
        self._c = context
        self._link = link
        self._routes = routes
        self._attempts = attempts
        self.active: dict[str, Transfer] = {}  # by attempt
        self._inputs, self._outputs = TransferLimiter(context), TransferLimiter(context)
        self._pulling: set[str] = set()
        self._pulled: dict[str, tuple[int, bool]] = {}  # the count and whether it had ended, at the last pull
        self._grace: dict[str, float] = {}

    def cancel(self, claim: Claim) -> None:
        if transfer := self.active.pop(claim.attempt, None):
            transfer.progress.cancelled.set()

    def _is_wanted(self, attempt: str, transfer: Transfer) -> bool:
        return self.active.get(attempt) is transfer

    def stage(self, claim: Claim) -> Failure | None:
        """Moves the claim to READY when it is done, or gives the failure."""
        transfer = self.active.get(claim.attempt)
        if not transfer:
            transfer = self.active[claim.attempt] = Transfer(claim.job, claim.owner, "input")
            self._link.ask(Describe(claim.job), partial(self._described, claim.attempt, transfer))
        return transfer.done.failure if transfer.done else None

    def _described(self, attempt: str, transfer: Transfer, work: Answer) -> None:
        c = self._c
        if not self._is_wanted(attempt, transfer):
            return
        if not isinstance(work, Work):
            gone = Failure(Cause.INTERNAL, "the schedd gave no ad for the job")
            self._finish(transfer, Done(None, failure=work if isinstance(work, Failure) else gone))
        elif transfer.direction == "output":
            self._start_collecting(attempt, transfer, c.records.claims.update(transfer.job, files=work.files))
        else:
            action = StageInput(attempt, work, transfer.progress)
            self._inputs.do(transfer.owner, transfer.job, action, partial(self._staged, transfer))

    def _finish(self, transfer: Transfer, done: Done) -> None:
        transfer.done = done
        self._c.touch(transfer.job)

    def _staged(self, transfer: Transfer, done: Done) -> None:
        c, attempt, work = self._c, done.action.attempt, done.action.work
        if not self._is_wanted(attempt, transfer):
            c.garbage = True
            return
        claim = c.records.claims[transfer.job]
        if not done.failure or done.failure.response is Response.WAIT or done.failure.cause is Cause.SETTING:
            self._routes.outcome("stage", done.failure, claim.route)
        if done.failure:
            self._finish(transfer, done)
            return
        staged: Staged = done.result
        catalog = self._routes.catalogs.get(claim.route)
        del self.active[attempt]
        c.records.claims.update(
            claim.job,
            phase=Phase.READY,
            files=work.files,
            checkpoints=work.checkpoint_on_evict or work.checkpoint_exit_code is not None,
            shared=staged.shared,
            digest=f"{claim.fingerprint} {staged.program} {catalog.image if catalog else ''}",
        )
        c.touch(claim.job)

    def collect(self, claim: Claim) -> Done | None:
        """Gives the end of the delivery, once there is one. It waits out a passing fault of AWS."""
        transfer = self.active.get(claim.attempt)
        if not transfer and claim.attempt not in self._pulling:
            transfer = self.active[claim.attempt] = Transfer(claim.job, claim.owner, "output")
            if not claim.started:
                self._c.touch_at(self._c.now + timings.LATE_START, claim.job)
            if claim.phase is Phase.REDELIVERING:  # its owner may have mended the destination in the ad
                self._link.ask(Describe(claim.job), partial(self._described, claim.attempt, transfer))
            else:
                self._start_collecting(claim.attempt, transfer, claim)
        return transfer.done if transfer else None

    def _start_collecting(self, attempt: str, transfer: Transfer, claim: Claim) -> None:
        def collected(done: Done) -> None:
            if done.failure and done.failure.response is Response.WAIT:
                transfer.problem = done.failure
                self._c.later(timings.RETRY, partial(self._start_collecting, attempt, transfer, claim))
                self._c.touch(claim.job)
            else:
                self._finish(transfer, done)

        if self._is_wanted(attempt, transfer) and claim.files:
            action = Collect(attempt, claim.owner, claim.files, transfer.progress)
            self._outputs.do(claim.owner, claim.job, action, collected)

    def _pull_streams(self, attempt: Attempt) -> bool:
        """Says whether the streamed files are up to date. A result brings the whole of them by itself."""
        transfer = self.active.get(attempt.id)
        state = (self._attempts.streamed.get(attempt.id, 0), bool(attempt.ended))
        if attempt.id in self._pulling:
            return False
        if not attempt.streams or not attempt.slot or self._pulled.get(attempt.id) == state:
            return True
        if transfer and (not transfer.done or transfer.done.result):
            self._pulled[attempt.id] = state
            return True
        self._pulling.add(attempt.id)
        self._outputs.do(
            attempt.owner,
            attempt.job,
            PullStreams(attempt.id, attempt.owner, attempt.streams),
            partial(self._streams_pulled, attempt, state),
        )
        return False

    def _streams_pulled(self, attempt: Attempt, state: tuple[int, bool], done: Done) -> None:
        def carry_on() -> None:
            self._pulling.remove(attempt.id)
            self._c.touch(attempt.job)

        if done.failure and done.failure.response is Response.WAIT:
            self._c.later(timings.RETRY, carry_on)
        else:
            self._pulled[attempt.id] = state
            carry_on()

    def awaits_streams(self, attempt: Attempt) -> bool:
        if not attempt.streams or (attempt.ended and self._pull_streams(attempt)):
            return False
        if attempt.id not in self._grace:
            self._grace[attempt.id] = self._c.now + timings.STREAM_GRACE
            self._c.touch_at(self._grace[attempt.id], attempt.job)
        return self._c.now < self._grace[attempt.id]

    def tend(self, attempt: Attempt) -> None:
        """Keeps an attempt's streams current, and drops its record when nothing more can come of it."""
        claim = self._c.records.claims.get(attempt.job)
        if self._pull_streams(attempt) and attempt.ended and not (claim and claim.attempt == attempt.id):
            self._attempts.drop(attempt)
            self._pulled.pop(attempt.id, None)
            self._grace.pop(attempt.id, None)
