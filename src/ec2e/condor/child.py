"""The process behind `schedd.Schedd`. Its standard input is a socket to the broker."""

import logging
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection as Channel

import htcondor2

from ec2e.condor import config
from ec2e.condor.connection import Connection, Refused
from ec2e.condor.journal import Journal
from ec2e.condor.mirror import Mirror
from ec2e.condor.reader import Reader
from ec2e.condor.requests import Requests
from ec2e.condor.schedd import LogLine, Rules
from ec2e.protocol.failures import Fault
from ec2e.protocol.source import Request, Synced

log = logging.getLogger(__name__)

# Admission may depend on the time, and this repairs whatever the journal did not tell.
RESYNC_INTERVAL = 900


class Session:
    """One whole reading of the queue, and what has changed since."""

    def __init__(self, rules: Rules, knobs: dict[str, str], on_call: Callable[[], None]) -> None:
        schedd, reader = Connection(on_call), Reader(rules, knobs)
        path = (
            knobs.get("SCHEDD.JOB_QUEUE_LOG")
            or knobs.get("JOB_QUEUE_LOG")
            or f"{knobs['SPOOL']}/job_queue.log"
        )
        self._journal = Journal(path)
        self._mirror = Mirror(schedd, self._journal, reader)
        self._requests = Requests(schedd, self._mirror, reader)
        self._expires = time.monotonic() + RESYNC_INTERVAL
        self._first = True

    def stale(self) -> bool:
        return time.monotonic() > self._expires or self._journal.replaced()

    def sync(self, requests: Sequence[Request]) -> Synced:
        self._mirror.update()
        answers = self._requests.answer(requests)
        complete, self._first = self._first, False
        return Synced(answers, *self._mirror.report(), complete)


class Server:
    def __init__(self, on_call: Callable[[], None]) -> None:
        self._on_call = on_call
        self._rules = Rules({}, {})
        self._knobs: dict[str, str] = {}
        self._session: Session | None = None

    def configure(self, rules: Rules) -> None:
        self._rules, self._session = rules, None
        try:
            self._knobs = config.read()
        except Fault as error:
            if not self._knobs:
                raise
            log.warning("Keeping the configuration that was in use. %s", error.failure.detail)
        else:
            htcondor2.reload_config()

    def sync(self, requests: Sequence[Request]) -> Synced | str:
        """The answer, or why there is none."""
        # The first call after the schedd restarts fails, on a security session that it has forgotten.
        for _ in range(2):
            try:
                if not self._session or self._session.stale():
                    self._session = None  # Frees its jobs before they are read again.
                    self._session = Session(self._rules, self._knobs, self._on_call)
                return self._session.sync(requests)
            except (Refused, OSError) as error:
                self._session, reason = None, str(error)
        return reason


class _Relay(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(LogLine(record.levelno, self.format(record)))


def main() -> None:
    channel = Channel(0)
    logging.getLogger().addHandler(_Relay(channel))
    # The broker decides when this process ends, and may need it while shutting down.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    server = Server(on_call=lambda: channel.send(None))
    try:
        while True:
            requests, rules = channel.recv()
            if rules:
                server.configure(rules)
            channel.send(server.sync(requests))
    except (EOFError, ConnectionError):
        return
    except Exception:
        log.exception("The process that calls the schedd failed")
        raise SystemExit(1) from None


if __name__ == "__main__":
    main()
