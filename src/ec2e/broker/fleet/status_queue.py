"""Reads the status queue, and knows for how long it has been listening without a break."""

import logging
from collections.abc import Callable

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.fleet.actions import Acknowledge, Receive
from ec2e.broker.fleet.routes import AwsCall, Routes
from ec2e.broker.records import Flag
from ec2e.protocol.failures import one_line
from ec2e.protocol.messages import BadMessage, FromInstance, Report, WrongVersion, decode_status
from ec2e.protocol.ports import Received
from ec2e.system.loop import Done

log = logging.getLogger(__name__)

Message = FromInstance | WrongVersion

_DOWN = "status queue down"  # when a receive last failed after another; a lone failure is no outage


def authentic(received: Received) -> Message | None:
    """Gives the message, unless it is not valid or the instance that it names did not send it."""
    message: Message
    try:
        message = decode_status(received.body)
    except WrongVersion as error:
        message = error
    except BadMessage as error:
        log.warning("dropped a status message: %s", error)
        return None
    # All instances share one role, so any of them can write any name here.
    if message.instance != received.sender:
        named = one_line(message.instance, limit=100)
        log.warning("dropped a status message that %s sent in the name of %s", received.sender, named)
        return None
    return message


class StatusQueue:
    def __init__(self, context: Context, routes: Routes, deliver: Callable[[Message], None]) -> None:
        self._c = context
        self._routes = routes
        self._deliver = deliver
        self._receipts: list[str] = []
        self._asked: float | None = None  # when the receive in flight began
        self._wait = 0
        self._rest_until = 0.0  # while dormant
        self._listening_since: float | None = None
        self._has_failed = False  # the last receive
        self._stepped = context.now
        self._backlog_read = 0.0  # when a report last came that was sent while the broker was not listening
        self._early: dict[str, dict[int, Report]] = {}  # by instance and sequence, until the merge

    @property
    def is_listening(self) -> bool:
        return self._listening_since is not None

    def silence(self, since: float) -> float:
        """Gives the seconds after `since` for which the broker has been reading the queue without a break."""
        if self._listening_since is None:
            return 0.0
        until = self._c.now if self._asked is None else min(self._c.now, self._asked + self._wait)
        return until - max(since, self._listening_since)

    def has_caught_up(self, since: float) -> bool:
        """Whether what an instance sent before `since` has been read by now."""
        return self.silence(max(since, self._backlog_read)) >= timings.LAST_WORDS

    @property
    def has_read_hidden(self) -> bool:
        """Whether it has also read what an earlier broker received and did not delete."""
        return self.silence(0.0) >= timings.HIDDEN_REPORTS and self.has_caught_up(0.0)

    def was_down_after(self, since: float) -> bool:
        down = self._c.records.flags.get(_DOWN)
        return down is not None and down.time > since

    def note_time(self) -> None:
        if self._listening_since is not None and self._c.now > self._stepped + timings.STALL:
            self._listening_since = self._c.now
        self._stepped = self._c.now

    def tick(self) -> None:
        self._deliver_early()
        is_resting = self._c.is_dormant and self._c.now < self._rest_until
        if self._asked is None and not is_resting and self._routes.may_try(AwsCall.STATUS_QUEUE):
            self._receive()

    def _receive(self) -> None:
        c = self._c
        timeouts = [route.heartbeat_timeout // 4 for route in c.settings.routes.values()]
        wait = max(1, min([timings.LONG_POLL, *timeouts])) if c.records.instances else timings.LONG_POLL
        # The first answer, and the first after a fault, is wanted at once.
        self._asked, self._wait = c.now, 0 if self._listening_since is None else wait
        c.do(Receive(self._wait), self._received)

    def _received(self, done: Done[list[Received]]) -> None:
        c = self._c
        overdue = self._asked is not None and c.now > self._asked + self._wait + timings.STALL
        self._asked = None
        if not self._routes.outcome(AwsCall.STATUS_QUEUE, done.failure):
            if self._has_failed and c.records.instances:
                c.records.flags.put(_DOWN, Flag(c.now))
            self._listening_since, self._has_failed = None, True
            return
        self._has_failed = False
        if self._listening_since is None or overdue:
            self._listening_since = c.now
        if done.value and not self._receipts:
            c.later(timings.ACKNOWLEDGE, self._acknowledge)
        self._deliver_early()
        for received in done.value:
            message = authentic(received)
            if isinstance(message, Report) and self._is_early(message):
                early = self._early.setdefault(message.instance, {})
                early[message.sequence] = message
                if message.sequence == max(early):
                    continue  # It has the instance's totals, so it stays in SQS in case of a crash.
            elif message:
                self._read(message, self._listening_since)
            self._receipts.append(received.receipt)
        if done.value or not c.is_dormant:
            self._receive()
        else:
            self._listening_since, self._rest_until = None, c.now + c.billed_pause(timings.LONG_POLL)

    def _is_early(self, report: Report) -> bool:
        """Only S3's summary, which has yet to be merged, may say whose spend this is."""
        instance = self._c.records.instances.get(report.instance)
        return not self._c.is_merged and (not instance or instance.is_orphan)

    def _deliver_early(self) -> None:
        while self._c.is_merged and self._early:
            for _, report in sorted(self._early.popitem()[1].items()):
                self._deliver(report)

    def _read(self, message: Message, listening_since: float) -> None:
        if (
            isinstance(message, Report)
            and message.time
            and self._c.clock.time_of(message.time) < listening_since
        ):
            self._backlog_read = self._c.now
        self._deliver(message)

    def _acknowledge(self) -> None:
        receipts, self._receipts = self._receipts, []
        if receipts:
            self._c.do(Acknowledge(tuple(receipts)))
