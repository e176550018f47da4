"""The commands that owners run in their jobs with `ec2e exec`, and their input and output.

The owner's side polls, and each step names a position in the input or the output. So a lost message or a
restart of the broker loses nothing.
"""

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO

from ec2e.protocol.exec_steps import MAX_OUTPUT_BYTES, POLL_SECONDS, ExecState, ExecStep, OutputPiece

log = logging.getLogger(__name__)

MAX_SESSIONS = 8  # for one attempt
SILENCE_SECONDS = 60.0  # After this long with no step, a session's user is taken to be gone.
JOB_ENDED = "the job ended before the command did"
_PIECE_BYTES = 32 * 1024
_PIECE_OVERHEAD = 16  # in a message
_BUFFER_BYTES = 4 * MAX_OUTPUT_BYTES
_LINGER_SECONDS = 0.02  # more output, or the command's end, may then share a round trip
_KILLED = 128 + signal.SIGKILL


class CannotExec(Exception):
    """Its text is for the user."""


class JobCommand:
    """A process that leads its own group, with pipes for its three streams."""

    def __init__(self, process: "subprocess.Popen[bytes]", job_over: threading.Event) -> None:
        self.process, self.job_over = process, job_over
        self._lock = threading.Lock()

    def kill(self) -> None:
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self.process.returncode is None:  # it is not reaped, so its pid has not been reused
                os.killpg(self.process.pid, signal.SIGKILL)

    def wait(self) -> int:
        """Waits for the command's end, and gives its status as a shell would."""
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        with self._lock:
            code = self.process.wait()
        return code if code >= 0 else 128 - code


class ExecSessions:
    """All of an instance's sessions. Each outlives its attempt, so that its last output can still be read."""

    def __init__(self, start: Callable[[str, tuple[bytes, ...]], JobCommand]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._sessions: dict[tuple[str, str], _Session] = {}
        self._over: set[tuple[str, str]] = set()  # a first step that comes twice must not run twice

    def take(self, attempt: str, step: ExecStep) -> ExecState:
        """Carries out a step. It may wait for output, so each call needs a thread of its own."""
        key = attempt, step.session
        with self._lock:
            if step.kill:
                self._over.add(key)
            elif step.command and key not in self._sessions and key not in self._over:
                if (
                    sum(own == attempt and not s.ended for (own, _), s in self._sessions.items())
                    >= MAX_SESSIONS
                ):
                    return ExecState(problem=f"the job already has {MAX_SESSIONS} commands running")
                self._sessions[key] = _Session()
                threading.Thread(
                    target=self._serve, args=(key, step.command), name="exec", daemon=True
                ).start()
            session = self._sessions.get(key)
        if not session:
            return ExecState(problem="the instance no longer has the command")
        return session.take(step)

    def _serve(self, key: tuple[str, str], argv: tuple[bytes, ...]) -> None:
        with self._lock:
            session = self._sessions[key]
        log.info("%s: its owner runs a command", key[0])
        try:
            session.attach(self._start(key[0], argv))
        except (CannotExec, OSError) as error:
            session.end(None, str(error))
        session.close_after_silence()
        with self._lock:
            self._over.add(key)
            del self._sessions[key]


class _Session:
    def __init__(self) -> None:
        self.ended = False
        self._changed = threading.Condition()
        self._command: JobCommand | None = None
        self._heard = time.monotonic()
        self._closed = False
        self._input: bytes | None = None  # waiting to be written; empty for the end
        self._input_taken, self._input_closed = 0, False
        self._output: deque[OutputPiece] = deque()
        self._output_at = self._buffered = 0
        self._status: int | None = None
        self._problem = ""

    def attach(self, command: JobCommand) -> None:
        self._command = command
        assert command.process.stdin
        threading.Thread(target=self._feed, args=(command.process.stdin,), name="exec", daemon=True).start()
        threading.Thread(target=self._follow, args=(command,), name="exec", daemon=True).start()

    def end(self, status: int | None, problem: str = "") -> None:
        with self._changed:
            self.ended, self._input_closed, self._status, self._problem = True, True, status, problem
            self._changed.notify_all()

    def close_after_silence(self) -> None:
        with self._changed:
            while not self._closed and (left := self._heard + SILENCE_SECONDS - time.monotonic()) > 0:
                self._changed.wait(left)
            self._close()

    def take(self, step: ExecStep) -> ExecState:
        with self._changed:
            self._heard = time.monotonic()
            if step.kill:
                self._close()
                return ExecState()
            if step.input_at is not None:
                return self._take_input(step.input_at, step.input)
            # The first step is answered at once, so that its user can start to send input.
            return self._give_output(step.output_at, 0 if step.command else POLL_SECONDS)

    def _close(self) -> None:
        self._closed = True
        self._changed.notify_all()
        if self._command:
            self._command.kill()

    def _take_input(self, position: int, data: bytes) -> ExecState:
        self._changed.wait_for(lambda: self._input is None or self._input_closed, POLL_SECONDS)
        if self._input is None and position == self._input_taken and not self._input_closed:
            self._input, self._input_taken, self._input_closed = data, position + len(data), not data
            self._changed.notify_all()
        return ExecState(self._input_taken, self._input_closed)

    def _give_output(self, position: int, patience: float) -> ExecState:
        while self._output and self._output_at < position:
            self._buffered -= _cost(self._output.popleft())
            self._output_at += 1
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._output or self.ended, patience)
        self._changed.wait_for(lambda: self._buffered >= MAX_OUTPUT_BYTES or self.ended, _LINGER_SECONDS)
        if position != self._output_at:  # a step that has been overtaken
            return ExecState()
        pieces: list[OutputPiece] = []
        room = MAX_OUTPUT_BYTES + _PIECE_BYTES // 2
        for piece in self._output:
            if (room := room - _cost(piece)) < 0:
                return ExecState(output=tuple(pieces))
            pieces.append(piece)
        return ExecState(output=tuple(pieces), status=self._status, problem=self._problem)

    def _feed(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(BrokenPipeError), pipe:
            while data := self._next_input():
                pipe.write(data)
                pipe.flush()
        with self._changed:
            self._input_closed = True
            self._changed.notify_all()

    def _next_input(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._input is not None or self._closed or self.ended)
            data, self._input = self._input, None
            self._changed.notify_all()
            return data

    def _follow(self, command: JobCommand) -> None:
        errors = threading.Thread(target=self._drain, args=(command.process.stderr, True), daemon=True)
        errors.start()
        self._drain(command.process.stdout, False)
        errors.join()
        status = command.wait()
        # The kernel kills the command with the job's other processes, a moment before the agent hears of it.
        if status == _KILLED and command.job_over.wait(1.0):
            self.end(None, JOB_ENDED)
        else:
            self.end(status)

    def _drain(self, pipe: IO[bytes] | None, is_stderr: bool) -> None:
        assert pipe
        with pipe:
            while data := os.read(pipe.fileno(), _PIECE_BYTES):
                with self._changed:
                    self._changed.wait_for(lambda: self._buffered < _BUFFER_BYTES or self._closed)
                    if self._closed:
                        return
                    self._output.append(piece := OutputPiece(is_stderr, data))
                    self._buffered += _cost(piece)
                    self._changed.notify_all()


def _cost(piece: OutputPiece) -> int:
    return len(piece.data) + _PIECE_OVERHEAD
