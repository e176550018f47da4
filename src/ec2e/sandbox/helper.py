"""Does users' file I/O in processes that run as those users.

Starting Python for each task would cost more than a short job does. So one zygote is started, with an empty
environment and none of the daemon's memory. It forks workers, each of which does one user's tasks in turn.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.manifest import BLOCK_BYTES
from ec2e.protocol.ports import Cancelled, Progress
from ec2e.sandbox.channel import Channel
from ec2e.sandbox.zygote import GRACE_SECONDS, MAX_USER_LENGTH, Forget, Greet, Order, Start, Stop, Task

PATIENCE_SECONDS = 60.0  # with a task that nobody can cancel
# A fork costs several times what a small task does, but a worker keeps the groups that it started with.
SHIFT_SECONDS = 3.0

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from ec2e.sandbox.zygote import main; main()"


class _Worker(NamedTuple):
    number: int
    incoming: int
    outgoing: int


class Helper:
    """One for each daemon. Any thread may use it. Hand it to SubmitSide or InstanceSide."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._closed = threading.Event()
        self._idle: dict[str, list[_Worker]] = defaultdict(list)  # by user; each shift has a new one
        self._spawn()
        threading.Thread(target=self._change_shifts, name="shifts", daemon=True).start()

    @contextlib.contextmanager
    def start(self, user: str, task: Task, progress: Progress | None = None) -> Iterator[Channel]:
        """Runs `task` as `user`, until it ends or the block is left."""
        if not 0 < len(user) <= MAX_USER_LENGTH or not user.isprintable():
            raise fault(Cause.ACCOUNT, f"{user!r} is not a user name")
        tick = _follow(progress) if progress else _give_up_after(PATIENCE_SECONDS)
        tick(0)
        with self._lock:
            shift = self._idle
        worker = self._recall(shift, user) or self._fork(user)
        channel = Channel(worker.incoming, worker.outgoing, tick)
        try:
            channel.send(task)
            yield channel
        except BaseException:
            self._stop(worker)
            raise
        with self._lock:
            if channel.answered and shift is self._idle:
                shift[user].append(worker)
            else:
                self._dismiss(worker)

    def close(self) -> None:
        """Ends the zygote and every task that is still running."""
        with self._lock:
            self._closed.set()
            self._end_shift()
            self._end_zygote()

    def _recall(self, shift: dict[str, list[_Worker]], user: str) -> _Worker | None:
        """Its user may have killed or stopped an idle worker, so it has to show that it is there."""
        with self._lock:
            if not shift.get(user):
                return None
            worker = shift[user].pop()
        try:
            channel = Channel(worker.incoming, worker.outgoing, _give_up_after(GRACE_SECONDS))
            channel.send(Greet())
            channel.wait()
        except Fault:
            self._tell(Stop(worker.number, force=True))
            self._dismiss(worker)
            return None
        return worker

    def _fork(self, user: str) -> _Worker:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            its_input, outgoing = _pipe(theirs, ours)
            incoming, its_output = _pipe(ours, theirs)
            worker = _Worker(next(self._numbers), incoming, outgoing)
            self._start(Start(worker.number, user), [its_input, its_output])
            ours.pop_all()
        return worker

    def _stop(self, worker: _Worker) -> None:
        """Gives the task time to remove its partial files. Its pipe closes when it has."""
        self._tell(Stop(worker.number, force=False))
        hangup = select.poll()
        hangup.register(worker.incoming, select.POLLHUP)
        hangup.poll(GRACE_SECONDS * 1000)
        self._tell(Stop(worker.number, force=True))
        self._dismiss(worker)

    def _dismiss(self, worker: _Worker) -> None:
        """It ends when it finds its pipes closed."""
        os.close(worker.incoming)
        os.close(worker.outgoing)
        self._tell(Forget(worker.number))

    def _change_shifts(self) -> None:
        while not self._closed.wait(SHIFT_SECONDS):
            self._end_shift()

    def _end_shift(self) -> None:
        with self._lock:
            over, self._idle = self._idle, defaultdict(list)
            while over:
                for worker in over.popitem()[1]:
                    self._dismiss(worker)

    def _spawn(self) -> None:
        self._orders, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._zygote = subprocess.Popen(
                [sys.executable, "-IS", "-Xutf8", "-c", _BOOT, *map(os.path.abspath, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={},
                cwd="/",
                start_new_session=True,
            )

    def _end_zygote(self) -> None:
        self._orders.close()
        self._zygote.wait()

    def _start(self, order: Start, pipes: list[int]) -> None:
        message = [msgspec.msgpack.encode(order)]
        with self._lock:
            if self._closed.is_set():
                raise fault(Cause.INTERNAL, "the file helper is closed")
            try:
                socket.send_fds(self._orders, message, pipes)
            except ConnectionError:
                self._end_zygote()
                self._spawn()
                socket.send_fds(self._orders, message, pipes)

    def _tell(self, order: Order) -> None:
        with self._lock, contextlib.suppress(OSError):  # a zygote that is gone took its workers along
            self._orders.send(msgspec.msgpack.encode(order))


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    reader.callback(os.close, read_end)
    writer.callback(os.close, write_end)
    with contextlib.suppress(PermissionError):  # a user has a quota of pipe memory
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, BLOCK_BYTES)
    return read_end, write_end


def _follow(progress: Progress) -> Callable[[int], None]:
    def tick(moved: int) -> None:
        progress.done_bytes += moved
        if progress.cancelled.is_set():
            raise Cancelled

    return tick


def _give_up_after(seconds: float) -> Callable[[int], None]:
    deadline = time.monotonic() + seconds

    def tick(moved: int) -> None:
        nonlocal deadline
        if moved:
            deadline = time.monotonic() + seconds
        elif time.monotonic() > deadline:
            raise fault(Cause.INTERNAL, f"the file helper was silent for {seconds:g} s", errno.ETIMEDOUT)

    return tick
