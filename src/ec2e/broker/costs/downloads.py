"""Prices what the submit host is about to fetch for a job, and sets its price aside until it is booked.

The meter's counts die with the broker, so each download is recorded first. The next broker books the rest.
The database can be lost too, so whoever begins a download passes it to `before_moving`.
"""

import itertools
import logging
import math
from collections.abc import Mapping
from functools import partial

from ec2e.broker.context import Context
from ec2e.broker.costs.headroom import Ceiling, Spender, Threshold
from ec2e.broker.events import PieceFetched, PieceWanted
from ec2e.broker.fleet.assembly import Fleet
from ec2e.broker.records.costs import Download
from ec2e.broker.recovery.copier import Copier
from ec2e.broker.storage.actions import MeasureDownload
from ec2e.protocol.charges import NEGLIGIBLE_DOLLARS, Traffic
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.numerals import byte_count, plain
from ec2e.protocol.ports import UNSIZED_BYTES
from ec2e.protocol.structs import replace
from ec2e.protocol.work import cluster_of
from ec2e.store.multipart import MAX_BYTES_UNDER_WAY
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

UNSIZED_SHARE = 0.001  # of what a limit has left: the most that is spent without asking for a size
UNRECORDED_SHARE = 1e-5  # likewise, of such a download that a crash may leave unbooked; most are far smaller


class Downloads:
    def __init__(self, context: Context, fleet: Fleet, copier: Copier) -> None:
        self._c = context
        self.before_moving = copier.before_moving
        self._fleet = fleet
        self._attempts = fleet.attempts
        self._headroom = fleet.billing.headroom
        self._traffic = fleet.billing.traffic
        self._table = context.records.downloads
        self._under_way: dict[str, dict[str, int]] = {}  # unbooked bytes, by attempt and then by key
        self._numbers = itertools.count()
        self._start = context.stamp
        self._inherited = dict(self._table)  # those that an earlier broker did not see to their end
        for key, download in self._inherited.items():
            self._headroom.reserve(
                key, self._headroom.spender_of(download.attempt), self.price(download.unbooked)
            )
            if download.result_size:
                context.do(MeasureDownload(download.attempt), partial(self._measured, key))
            else:  # It was short.
                context.later(0, partial(self._book_inherited, key, download.unbooked))

    def new_key(self) -> str:
        """Names one download, and differs from every key of an earlier broker."""
        return f"{self._start} {next(self._numbers)}"

    def price(self, size: int) -> float:
        return self._c.settings.rates.of_download(size)

    def refusal(self, attempt: str, what: str, size: int, threshold: Threshold) -> Failure | None:
        """Says why so many bytes may not be fetched. `what` names them. RESERVED is worth asking again."""
        return self.refusal_at(attempt, "fetch", what, size, self.price(size), threshold)

    def refusal_at(
        self, attempt: str, verb: str, what: str, size: int, dollars: float, threshold: Threshold
    ) -> Failure | None:
        spender = self._headroom.spender_of(attempt)
        ceiling = self._headroom.in_the_way(spender, dollars, threshold) if dollars else None
        unknown = "" if ceiling else self._unknown_spend(spender, dollars, threshold)
        if not (ceiling or unknown):
            return None
        price = f"it would cost ${plain(dollars, 4)} to {verb} {byte_count(size)} of {what}"
        if not ceiling:
            return Failure(Cause.RESERVED, f"{price}, and this broker has yet to read what {unknown} spent")
        if self._headroom.is_coming(spender, dollars, threshold):
            return Failure(Cause.RESERVED, price)
        spent = f"${plain(ceiling.spent + ceiling.reserved, 4)} of the {ceiling.title} is spent"
        if not threshold.is_for_stopping and ceiling.storage >= 0.01:
            spent += f", and ${plain(ceiling.storage, 2)} is set aside for other jobs' files in S3"
        if dollars <= ceiling.left_at_site(threshold):
            spent += ", and other submit hosts have reserved too much of the rest"
        return Failure(Cause.PRICE, f"{price}. {spent} ({ceiling.setting}). {_advice(ceiling, spender.job)}")

    def _unknown_spend(self, spender: Spender, dollars: float, threshold: Threshold) -> str:
        """Names those who may have left a limit less room than it seems to have.

        What a running job cannot do without does not wait for the site.
        """
        if dollars <= NEGLIGIBLE_DOLLARS:
            return ""
        if not self._fleet.status.is_listening and any(
            dollars > ceiling.left(threshold) - self._fleet.allowances.unspent_of(ceiling, spender)
            for ceiling in self._headroom.ceilings(spender)
        ):
            return "its instances have"
        if self._headroom.site.is_caught_up or threshold.is_for_stopping:
            return ""
        return "the site has" if math.isfinite(self._headroom.left(spender, threshold)) else ""

    def is_settled(self, attempt: str) -> bool:
        """False until what an earlier broker fetched for it has been booked."""
        return all(download.attempt != attempt for download in self._inherited.values())

    def begin(self, key: str, attempt: str, size: int, result_size: int = 0) -> None:
        """`result_size` is that of the whole object, if these are the rest of a result."""
        self._set_aside(key, attempt, size)
        if self.price(size) > NEGLIGIBLE_DOLLARS:
            self._table.put(key, Download(attempt, size, result_size))

    def begin_unsized(self, key: str, attempt: str) -> int:
        """Gives the bytes that may be fetched before their size is known, which is none near a limit."""
        left = self._headroom.left(self._headroom.spender_of(attempt), Threshold.MARGIN)
        if self.price(UNSIZED_BYTES) > max(0.0, left) * UNSIZED_SHARE:
            return 0
        is_recorded = self.price(UNSIZED_BYTES) > left * UNRECORDED_SHARE
        (self.begin if is_recorded else self._set_aside)(key, attempt, UNSIZED_BYTES)
        return UNSIZED_BYTES

    def end(self, key: str, attempt: str) -> None:
        """Call it once the download has ended, however it did. Its traffic has been booked by then."""
        self._headroom.release(key)
        self._table.drop(key)
        if own := self._under_way.get(attempt):
            own.pop(key, None)
            if not own:
                del self._under_way[attempt]

    def metered(self, by_attempt: Mapping[str, Traffic]) -> None:
        """What is booked is no longer set aside."""
        for attempt, traffic in by_attempt.items():
            received = traffic.bytes_received
            for key, unbooked in self._under_way.get(attempt, {}).items():
                left, received = max(0, unbooked - received), max(0, received - unbooked)
                self._set_aside(key, attempt, left)
                if key in self._table:
                    self._table.put(key, replace(self._table[key], unbooked=left))

    def begin_or_stop(self, key: str, attempt: str, what: str, size: int) -> Failure | None:
        """For bytes that a running job cannot go on without. It has been evicted before they are refused."""
        if not (refusal := self.refusal(attempt, what, size, Threshold.WRITES)):
            self.begin(key, attempt, size)
        elif refusal.cause is Cause.PRICE and (live := self._c.records.attempts.live(attempt)):
            log.warning("job %s: stopped. %s", live.job, refusal.reason)
            self._attempts.cancel(attempt, refusal)
            self._c.touch(live.job)
        return refusal

    def follow_piece(self, event: PieceWanted | PieceFetched) -> None:
        if isinstance(event, PieceFetched):
            self.end(event.key, event.attempt)
        elif refusal := self.begin_or_stop(
            event.key, event.attempt, "what it sends over a connection", event.size
        ):
            event.reply(refusal)
        else:
            self.before_moving(event.attempt, partial(event.reply, None))

    def _set_aside(self, key: str, attempt: str, size: int) -> None:
        self._under_way.setdefault(attempt, {})[key] = size
        self._headroom.reserve(key, self._headroom.spender_of(attempt), self.price(size))

    def _measured(self, key: str, done: Done[int]) -> None:
        """Some more parts may have been on their way."""
        download = self._inherited[key]
        unfetched = max(0, download.result_size - (done.result or 0) - MAX_BYTES_UNDER_WAY)
        self._book_inherited(key, max(0, download.unbooked - unfetched))

    def _book_inherited(self, key: str, size: int) -> None:
        attempt = self._inherited.pop(key).attempt
        log.info("attempt %s: booking %d bytes of a download that was cut short", attempt, size)
        self._traffic.of_broker({attempt: Traffic(bytes_received=size)})
        self.end(key, attempt)


def _advice(ceiling: Ceiling, job: str) -> str:
    if ceiling.budget:
        return "To go on, ask the admin to raise it, and release"
    selection = job if ceiling.knob == "EC2MaxCost" else cluster_of(job)
    return f"To go on, raise it with condor_qedit {selection} {ceiling.knob} DOLLARS, and release"
