"""The broker's way to the schedd.

The bindings hold the GIL while they wait, and cannot be interrupted, so a child process makes the calls.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from msgspec import Struct

from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.fleet import Catalog
from ec2e.protocol.source import Request, Synced
from ec2e.settings import Route

log = logging.getLogger(__name__)

CALL_TIMEOUT = 60.0


class Rules(Struct, frozen=True):
    """What jobs are admitted by. A route has no catalog until AWS has answered for it."""

    routes: dict[str, Route]
    catalogs: dict[str, Catalog]


class LogLine(Struct, frozen=True):
    level: int
    text: str


class _Child:
    def __init__(self) -> None:
        self.channel, theirs = multiprocessing.Pipe()
        with theirs:
            # In a group of its own, so that a condor_qedit that it waits for ends with it.
            command = [sys.executable, "-P", "-m", "ec2e.condor.child"]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.channel.close()


class Schedd:
    def __init__(self, call_timeout: float = CALL_TIMEOUT) -> None:
        """The timeout is for each call to the schedd, of which one sync may make many."""
        self._call_timeout = call_timeout
        self._rules = Rules({}, {})
        self._child: _Child | None = None

    def sync(self, requests: Sequence[Request], rules: Rules | None) -> Synced:
        """Pass `rules` when they change. After Fault(OUTAGE), any of the requests may have taken effect."""
        self._rules = rules or self._rules
        if not self._child:
            self._child, rules = _Child(), self._rules
        try:
            self._child.channel.send((tuple(requests), rules))
            reply = self._reply(self._child)
        except (EOFError, OSError) as error:
            self.close()
            reply = str(error) if isinstance(error, TimeoutError) else "the process that calls it ended"
        if isinstance(reply, str):
            raise fault(Cause.OUTAGE, f"cannot use the schedd: {reply}")
        return reply

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.end()

    def _reply(self, child: _Child) -> Synced | str:
        # The child sends None before each call, to show that it is getting on.
        while child.channel.poll(self._call_timeout):
            message = child.channel.recv()
            if isinstance(message, Synced | str):
                return message
            if isinstance(message, LogLine):
                log.log(message.level, "%s", message.text)
        raise TimeoutError(f"it did not answer within {self._call_timeout:g} s")
