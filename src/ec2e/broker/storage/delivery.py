"""Brings what an attempt left in S3 to the submit host: its streams, its changes and its result.

Each transfer can be repeated, so after a restart a delivery simply starts again. It fetches only the bytes
that it has been paid for, and otherwise comes back with the number that it needs.
"""

import enum
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ec2e.broker import timings
from ec2e.broker.actions import LANES
from ec2e.broker.context import Context
from ec2e.broker.costs.downloads import Downloads
from ec2e.broker.costs.headroom import Threshold
from ec2e.broker.fleet.attempts import Attempts
from ec2e.broker.records import Attempt, Claim, JobHistory
from ec2e.broker.records.history import KeptChanges, Undelivered
from ec2e.broker.schedd.link import ScheddLink
from ec2e.broker.storage.actions import Collect, DeliverChanges, PullStreams
from ec2e.broker.storage.transfer_limiter import TransferLimiter
from ec2e.protocol.charges import GB, MONTH_HOURS, NEGLIGIBLE_DOLLARS
from ec2e.protocol.commands import TransferRow
from ec2e.protocol.failures import Cause, Failure, Response
from ec2e.protocol.messages import Exit
from ec2e.protocol.numerals import plain
from ec2e.protocol.ports import UNSIZED_BYTES, Collected, Progress, Unpaid
from ec2e.protocol.structs import replace
from ec2e.protocol.work import SharedPaths, Work
from ec2e.sandbox.format import rules
from ec2e.system.loop import Done, Gives

log = logging.getLogger(__name__)


class State(enum.Enum):
    FOLLOWING = enum.auto()  # the attempt runs
    APPLYING = enum.auto()  # it has ended, or its job was released. The fence and changes come first.
    COLLECTING = enum.auto()
    # The rest end the claim.
    DELIVERED = enum.auto()  # policy judges the exit
    NO_RESULT = enum.auto()
    KEPT = enum.auto()  # the job is held, and what is in S3 is delivered when it is released
    BLOCKED = enum.auto()  # kept too, but the fault is in no file, so an overflow route's job is not held
    DISCARDED = enum.auto()  # the attempt has failed, and what is in S3 is of no use


class Outcome(enum.Enum):
    """How a transfer ended, once any fault that may pass has been waited out."""

    ARRIVED = enum.auto()
    ABSENT = enum.auto()  # S3 has no result
    UNWRITABLE = enum.auto()  # the owner must mend the destination, or it has not answered for MAX_WAIT
    UNSOUND = enum.auto()  # what was sent is damaged, incomplete or over a limit
    TOO_DEAR = enum.auto()  # fetching it would pass a limit
    REFUSED = enum.auto()  # any other hold, as for a setting or for an account that cannot be looked up


_UNAPPLIED = {
    Outcome.UNWRITABLE: State.KEPT,
    Outcome.REFUSED: State.KEPT,
    Outcome.UNSOUND: State.DISCARDED,
}
TRANSITIONS = {
    State.FOLLOWING: {Outcome.ARRIVED: State.FOLLOWING, Outcome.ABSENT: State.FOLLOWING, **_UNAPPLIED},
    # A result that reached S3 after the changes were looked for would lack them, so it is not collected.
    State.APPLYING: {Outcome.ARRIVED: State.COLLECTING, Outcome.ABSENT: State.NO_RESULT, **_UNAPPLIED},
    State.COLLECTING: {
        Outcome.ARRIVED: State.DELIVERED,
        Outcome.ABSENT: State.NO_RESULT,
        Outcome.UNWRITABLE: State.KEPT,
        Outcome.TOO_DEAR: State.KEPT,
        Outcome.REFUSED: State.BLOCKED,
        Outcome.UNSOUND: State.DISCARDED,
    },
}


class Ended(NamedTuple):
    """The end of one transfer."""

    outcome: Outcome
    failure: Failure | None = None
    collected: Collected | None = None
    unpaid_bytes: int = 0  # with TOO_DEAR


class DeliveryStatus(NamedTuple):
    state: State
    history: JobHistory  # what the job's history becomes, if the claim ends in this state
    failure: Failure | None
    collected: Collected | None


class _Part(enum.Enum):
    STREAMS = enum.auto()
    CHANGES = enum.auto()
    RESULT = enum.auto()


@dataclass
class _Transfer:
    part: _Part
    attempt: str
    record: Attempt | Claim  # for the job, its owner and its route
    occasion: object  # when this changes, the part is brought again
    progress: Progress
    ended: Ended | None = None
    problem: Failure | None = None  # why it is being tried again
    stalled_since: float | None = None
    wanted: Unpaid | None = None  # None: it is expected to be small
    failures: int = 0  # in a row, with those of the part's earlier transfers
    rest_until: float = 0.0


class Deliveries:
    def __init__(self, context: Context, link: ScheddLink, attempts: Attempts, downloads: Downloads) -> None:
        self._c = context
        self._downloads = downloads
        self._link = link
        self._attempts = attempts
        self._limiter = TransferLimiter(context, LANES["collect"])
        self._transfers: dict[tuple[str, _Part], _Transfer] = {}  # the latest of each attempt and part
        self._grace_ends: dict[str, float] = {}
        context.records.claims.watch(self._claim_changed)

    def advance(self, claim: Claim, attempt: Attempt | None) -> DeliveryStatus:
        """Starts the transfer that is due, and says how far things are. A kept result has no attempt."""
        history = self._c.records.history(claim.job)
        state = State.FOLLOWING if attempt and not attempt.ended else State.APPLYING
        if attempt and attempt.failure and attempt.failure.cause is Cause.PRICE:
            # Some of its bytes have been refused, so no exit of this run may stand.
            return DeliveryStatus(State.DISCARDED, history, attempt.failure, None)
        if not attempt and self._c.now < (retry_at := self._undelivered(claim).retry_at):
            self._c.touch_at(retry_at, claim.job)
            return DeliveryStatus(state, history, None, None)
        if ended := self._changes_of(attempt) if attempt else self._kept_changes_of(claim, history):
            state = TRANSITIONS[state][ended.outcome]
        if state is State.KEPT and attempt and attempt.shared_paths:
            history = replace(history, kept_changes=KeptChanges(attempt.id, attempt.shared_paths, told=True))
        elif state is State.KEPT and history.kept_changes:
            history = replace(history, kept_changes=replace(history.kept_changes, told=True))
        if state is State.COLLECTING and (ended := self._result_of(claim, attempt)):
            state = TRANSITIONS[state][ended.outcome]
        if ended and state in (State.KEPT, State.BLOCKED):
            history = replace(history, kept=claim.attempt, undelivered=self._after(claim, ended))
        elif state is State.DISCARDED:
            history = replace(history, kept="")
        return DeliveryStatus(
            state, history, ended.failure if ended else None, ended.collected if ended else None
        )

    def _undelivered(self, claim: Claim) -> Undelivered:
        past = self._c.records.history(claim.job).undelivered
        return past if past and past.attempt == claim.attempt else Undelivered(claim.attempt)

    def _after(self, claim: Claim, ended: Ended) -> Undelivered:
        """The first release is served at once, and so is any after a hold for the price."""
        past = self._undelivered(claim)
        if ended.outcome is Outcome.TOO_DEAR:
            return replace(past, unpaid_bytes=ended.unpaid_bytes)
        retry_at = self._c.now + _rest_after(past.failures) if past.failures else 0.0
        return Undelivered(claim.attempt, past.failures + 1, retry_at)

    def keep_current(self, attempt: Attempt) -> None:
        """Brings an attempt's streams and changes, claimed or not. Once they are final, its record goes."""
        claim = self._c.records.claims.get(attempt.job)
        if self._is_current(attempt) and attempt.ended and not (claim and claim.attempt == attempt.id):
            self._keep_unapplied(attempt)
            self._attempts.drop(attempt)
            self._forget(attempt.id)

    def is_awaited(self, attempt: Attempt) -> bool:
        """Says whether a stopped job still waits for its streams or its changes, for STREAM_GRACE at most."""
        if self._is_current(attempt) if attempt.ended else not attempt.streams:
            return False
        grace_end = self._grace_ends.setdefault(attempt.id, self._c.now + timings.STREAM_GRACE)
        if self._c.now >= grace_end:
            return False
        self._c.touch_at(grace_end, attempt.job)
        return True

    def cancel(self, claim: Claim) -> None:
        """Stops the result. Streams and changes arrive whatever becomes of the claim."""
        if transfer := self._transfers.pop((claim.attempt, _Part.RESULT), None):
            transfer.progress.cancelled.set()

    def why_delayed(self, claim: Claim) -> str:
        attempt = self._c.records.attempts.get(claim.attempt)
        if not attempt and self._c.now < (past := self._undelivered(claim)).retry_at:
            return f"Its output waits in S3. After {past.failures} failed deliveries, the next is delayed"
        for part in (_Part.CHANGES, _Part.RESULT, _Part.STREAMS):
            transfer = self._transfers.get((claim.attempt, part))
            if not transfer or not transfer.problem:
                continue
            if part is _Part.CHANGES:
                return f"Its changes to the shared paths wait in S3. {transfer.problem.reason}"
            if not attempt or attempt.ended:
                return f"It has ended, and its output waits in S3. {transfer.problem.reason}"
        streams = self._transfers.get((claim.attempt, _Part.STREAMS))
        if attempt and not attempt.ended and streams and streams.ended and streams.ended.unpaid_bytes:
            return "Its streamed output waits in S3, since fetching it would pass a cap or a budget"
        return ""

    def rows(self) -> list[TransferRow]:
        return [
            TransferRow(each.record.job, "output", each.progress.done_bytes, each.progress.total_bytes)
            for each in self._transfers.values()
            if each.part is _Part.RESULT
        ]

    def _is_current(self, attempt: Attempt) -> bool:
        return all([self._streams_of(attempt), self._changes_of(attempt)])

    # Each of the next four starts its transfer if that is due, and gives None while it is under way.

    def _streams_of(self, attempt: Attempt) -> Ended | None:
        if not attempt.streams or not attempt.slot:
            return Ended(Outcome.ARRIVED)
        last = self._transfers.get((attempt.id, _Part.STREAMS))
        if last and not attempt.ended and self._c.now < last.rest_until:
            self._c.touch_at(last.rest_until, attempt.job)
        elif transfer := self._open(_Part.STREAMS, attempt.id, attempt, self._streams_occasion(attempt)):
            transfer.failures = last.failures if last else 0
            self._run(transfer, PullStreams(attempt.id, attempt.owner, attempt.streams, transfer.progress))
        return self._transfers[attempt.id, _Part.STREAMS].ended

    def _changes_of(self, attempt: Attempt) -> Ended | None:
        """A job's writes land as it runs. Only an agent of release 0.2.0 leaves sets of them in S3."""
        if attempt.ended and attempt.may_write:
            return None
        if attempt.ended and (failure := attempt.write_failure):
            is_graver = failure.response is Response.HOLD or not attempt.failure
            return Ended(Outcome.UNSOUND, failure if is_graver else attempt.failure)
        if not attempt.shared_paths or not _may_have_changes(attempt):
            return Ended(Outcome.ARRIVED)
        occasion = attempt.checkpoints, bool(attempt.ended)
        return self._apply(attempt.id, attempt, occasion, attempt.shared_paths, accept_conflicts=False)

    def _kept_changes_of(self, claim: Claim, history: JobHistory) -> Ended | None:
        kept = history.kept_changes
        if not kept or kept.attempt != claim.attempt:
            return Ended(Outcome.ARRIVED)
        return self._apply(claim.attempt, claim, "released", kept.shared_paths, accept_conflicts=kept.told)

    def _result_of(self, claim: Claim, attempt: Attempt | None) -> Ended | None:
        if attempt and not attempt.may_have_result:
            return Ended(Outcome.ABSENT)
        if attempt and attempt.exit_code is not None and claim.files and rules.returns_nothing(claim.files):
            # The report has said all. The copy in S3 is for when no report gets through.
            return Ended(Outcome.ARRIVED, None, Collected(Exit(False, attempt.exit_code, attempt.usage)))
        if (streams := self._transfers.get((claim.attempt, _Part.STREAMS))) and not streams.ended:
            return None  # both write the same files
        if transfer := self._open(_Part.RESULT, claim.attempt, claim, None):
            if attempt:
                self._supersede_streams(attempt)
                transfer.progress.total_bytes = attempt.usage.output_bytes
                if attempt.usage.output_bytes > UNSIZED_BYTES // 2:
                    transfer.wanted = Unpaid()
                self._collect(transfer, claim)
            elif refused := self._refused_again(transfer, claim):
                transfer.ended = refused  # so a release that changes nothing costs no request
            else:  # its owner may have mended the destination in the ad
                transfer.wanted = Unpaid()
                self._link.describe(claim.job, partial(self._described, transfer))
        return self._transfers[claim.attempt, _Part.RESULT].ended

    def _streams_occasion(self, attempt: Attempt) -> object:
        return self._attempts.streamed.get(attempt.id, 0), bool(attempt.ended)

    def _supersede_streams(self, attempt: Attempt) -> None:
        """A result brings the whole of the streamed files by itself."""
        if streams := self._open(_Part.STREAMS, attempt.id, attempt, self._streams_occasion(attempt)):
            streams.ended = Ended(Outcome.ARRIVED)

    def _apply(
        self,
        attempt: str,
        record: Attempt | Claim,
        occasion: object,
        shared: SharedPaths,
        accept_conflicts: bool,
    ) -> Ended | None:
        if transfer := self._open(_Part.CHANGES, attempt, record, occasion):
            self._run(transfer, DeliverChanges(attempt, shared, accept_conflicts, transfer.progress))
        return self._transfers[attempt, _Part.CHANGES].ended

    def _described(self, transfer: _Transfer, work: Work | Failure) -> None:
        if isinstance(work, Failure):
            self._end(transfer, Ended(_outcome_of(work), work))
        elif not transfer.progress.cancelled.is_set():
            self._collect(transfer, self._c.records.claims.update(transfer.record.job, files=work.files))

    def _collect(self, transfer: _Transfer, claim: Claim) -> None:
        if claim.files:
            self._run(transfer, Collect(claim.attempt, claim.owner, claim.files, transfer.progress))

    def _open(self, part: _Part, attempt: str, record: Attempt | Claim, occasion: object) -> _Transfer | None:
        """Gives a new transfer, unless one is under way or has served this occasion."""
        last = self._transfers.get((attempt, part))
        if last and (not last.ended or last.occasion == occasion):
            return None
        progress = Progress(patience=self._c.settings.stall_timeout)
        transfer = self._transfers[attempt, part] = _Transfer(part, attempt, record, occasion, progress)
        return transfer

    def _run(self, transfer: _Transfer, action: Gives[Any]) -> None:
        c, record, again = self._c, transfer.record, partial(self._run, transfer, action)
        key = self._downloads.new_key()

        def finished(done: Done[Any]) -> None:
            self._downloads.end(key, transfer.attempt)
            if isinstance(done.result, Unpaid):
                transfer.wanted = done.result
                self._resume(transfer, again)
            elif done.failure and self._waits_out(transfer, done.failure):
                transfer.problem, transfer.wanted = done.failure, transfer.wanted and Unpaid()
                is_stalled = done.failure.cause is Cause.STALLED
                c.later(self._stall_rest(transfer) if is_stalled else timings.RETRY, again)
                c.touch(record.job)
            else:
                self._end(transfer, _ended(done))

        def on_turn(perform: Callable[[], None]) -> None:
            self._pay(transfer, key)
            self._downloads.before_moving(transfer.attempt, perform)

        is_early = transfer.part is _Part.CHANGES and not c.has_receipts
        if is_early or not self._downloads.is_settled(transfer.attempt):
            c.later(timings.TICK, again)
        elif not transfer.progress.cancelled.is_set():
            self._limiter.do(record.owner, record.job, action, finished, on_turn)

    def _resume(self, transfer: _Transfer, again: Callable[[], None]) -> None:
        refused = self._refused(transfer, transfer.wanted.size) if transfer.wanted else None
        if not refused or transfer.progress.cancelled.is_set():
            again()
        elif refused.failure and refused.failure.cause is Cause.RESERVED:
            transfer.problem = refused.failure
            self._c.later(timings.RETRY, partial(self._resume, transfer, again))
            self._c.touch(transfer.record.job)
        else:
            self._end(transfer, refused)

    def _pay(self, transfer: _Transfer, key: str) -> None:
        """Others may have spent the money while it waited for its turn. It then only finds its size again."""
        wanted, progress = transfer.wanted, transfer.progress
        if transfer.part is _Part.CHANGES:
            return
        if not wanted:
            progress.paid_bytes = self._downloads.begin_unsized(key, transfer.attempt)
        elif self._refused(transfer, wanted.size):
            progress.paid_bytes = 0
        else:
            progress.paid_bytes = wanted.size
            self._downloads.begin(key, transfer.attempt, wanted.size, wanted.result_size)

    def _refused(self, transfer: _Transfer, size: int) -> Ended | None:
        """A job that ends just past a limit is not held for a result that costs next to nothing."""
        attempt = self._c.records.attempts.get(transfer.attempt)
        if transfer.part is _Part.STREAMS:
            # Until it has stopped, its instance may spend what lies beyond the margin.
            is_stopped = attempt and attempt.cancelled and attempt.ended
            threshold = Threshold.LAST if is_stopped else Threshold.MARGIN
            refusal = self._downloads.refusal(transfer.attempt, "its streamed output", size, threshold)
        elif self._downloads.price(size) > NEGLIGIBLE_DOLLARS:
            daily = size / GB * self._c.settings.rates.s3_storage * 24 / MONTH_HOURS
            what = f"its result, which stays in S3 for ${plain(daily, 2)} a day until the date in ec2e why"
            refusal = self._downloads.refusal(transfer.attempt, what, size, Threshold.MARGIN)
        else:
            return None
        return Ended(Outcome.TOO_DEAR, refusal, unpaid_bytes=size) if refusal else None

    def _refused_again(self, transfer: _Transfer, claim: Claim) -> Ended | None:
        refused = self._refused(transfer, self._undelivered(claim).unpaid_bytes)
        return refused if refused and refused.failure and refused.failure.cause is Cause.PRICE else None

    def _stall_rest(self, transfer: _Transfer) -> float:
        """The last try comes no later than MAX_WAIT after the first stall."""
        rest, route = _rest_after(transfer.failures), self._c.settings.routes.get(transfer.record.route)
        transfer.failures += 1
        deadline = (transfer.stalled_since or 0.0) + (route.max_wait if route else 0)
        return max(timings.RETRY, min(rest, deadline - self._c.now))

    def _waits_out(self, transfer: _Transfer, failure: Failure) -> bool:
        """AWS comes back by itself. A hung mount may not, so its job is held after MAX_WAIT.

        Streams do not wait for a mount, since the next pull or the result brings what they missed.
        """
        if failure.cause is not Cause.STALLED:
            return failure.response is Response.WAIT
        now, route = self._c.now, self._c.settings.routes.get(transfer.record.route)
        transfer.stalled_since = transfer.stalled_since or now
        patience = route.max_wait if route and transfer.part is not _Part.STREAMS else 0
        return now < transfer.stalled_since + patience

    def _end(self, transfer: _Transfer, ended: Ended) -> None:
        transfer.ended, transfer.problem = ended, None
        transfer.rest_until = self._c.now + _rest_after(transfer.failures) if ended.failure else 0.0
        transfer.failures = transfer.failures + 1 if ended.failure else 0
        self._c.touch(transfer.record.job)
        claim = self._c.records.claims.get(transfer.record.job)
        if not (claim and claim.attempt == transfer.attempt):
            self._forget(transfer.attempt)

    def _keep_unapplied(self, attempt: Attempt) -> None:
        """The attempt's record is about to go. A job that was held meanwhile must not lose its changes."""
        c, ended = self._c, self._changes_of(attempt)
        if not ended or not ended.failure or attempt.write_failure:
            return
        if c.records.history(attempt.job).kept == attempt.id:
            return
        log.warning("job %s: not all of its changes were applied. %s", attempt.job, ended.failure.reason)
        is_queued = attempt.job in c.jobs or attempt.job in c.unread
        if is_queued and attempt.shared_paths and _UNAPPLIED[ended.outcome] is State.KEPT:
            kept = KeptChanges(attempt.id, attempt.shared_paths, told=False)
            c.records.update_history(attempt.job, kept=attempt.id, kept_changes=kept)

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        if old and not new:
            self.cancel(old)
            self._forget(old.attempt)

    def _forget(self, attempt: str) -> None:
        """Forgets an attempt that has no record. A transfer under way stays, lest a second one start."""
        if attempt in self._c.records.attempts:
            return
        self._grace_ends.pop(attempt, None)
        for part in _Part:
            if (transfer := self._transfers.get((attempt, part))) and transfer.ended:
                del self._transfers[attempt, part]


def _rest_after(earlier_failures: int) -> float:
    return min(timings.RETRY * 2.0 ** min(earlier_failures, 20), timings.MAX_DELIVERY_REST)


def _may_have_changes(attempt: Attempt) -> bool:
    if not attempt.ended:
        return attempt.checkpoints > 0
    if attempt.may_have_result and attempt.taken and not attempt.failure:  # its last report can be trusted
        return attempt.usage.change_sets > 0
    return bool(attempt.slot) or attempt.may_have_result


def _ended(done: Done[Collected | bool | None]) -> Ended:
    if done.failure:
        return Ended(_outcome_of(done.failure), done.failure)
    if not isinstance(collected := done.result, Collected):
        return Ended(Outcome.ARRIVED if done.result else Outcome.ABSENT)
    if not collected.failure:
        return Ended(Outcome.ARRIVED, None, collected)
    outcome = Outcome.UNWRITABLE if collected.retry_delivery else Outcome.UNSOUND
    return Ended(outcome, collected.failure, collected)


def _outcome_of(failure: Failure) -> Outcome:
    if failure.response is Response.RETRY or failure.cause is Cause.SHARED_LIMIT:
        return Outcome.UNSOUND
    return Outcome.UNWRITABLE if failure.cause is Cause.STALLED else Outcome.REFUSED
