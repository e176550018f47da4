"""Does users' file I/O in processes that run as those users.

Starting Python for each task would cost more than a short job does. So one zygote is started, with an empty
environment and none of the daemon's memory, and it forks for each task.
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
from collections.abc import Callable, Iterator

import msgspec

from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.manifest import BLOCK_BYTES
from ec2e.protocol.ports import Cancelled, Progress
from ec2e.sandbox.channel import Channel
from ec2e.sandbox.zygote import GRACE_SECONDS, MAX_USER_LENGTH, Forget, Order, Start, Stop, Task

PATIENCE_SECONDS = 60.0  # with a task that nobody can cancel

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from ec2e.sandbox.zygote import main; main()"


class Helper:
    """One for each daemon. Any thread may use it. Hand it to SubmitSide or InstanceSide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._closed = False
        self._spawn()

    @contextlib.contextmanager
    def start(self, user: str, task: Task, progress: Progress | None = None) -> Iterator[Channel]:
        """Runs `task` as `user`, until it ends or the block is left."""
        if not 0 < len(user) <= MAX_USER_LENGTH or not user.isprintable():
            raise fault(Cause.ACCOUNT, f"{user!r} is not a user name")
        tick = _follow(progress) if progress else _give_up_after(PATIENCE_SECONDS)
        tick(0)
        number = next(self._ids)
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                its_input, outgoing = _pipe(theirs, ours)
                incoming, its_output = _pipe(ours, theirs)
                self._start(Start(number, user), [its_input, its_output])
            try:
                channel = Channel(incoming, outgoing, tick)
                channel.send(task)
                yield channel
            except BaseException:
                self._stop(number, incoming)
                raise
            finally:
                self._tell(Forget(number))

    def close(self) -> None:
        """Ends the zygote and every task that is still running."""
        with self._lock:
            self._closed = True
            self._end_zygote()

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
            if self._closed:
                raise fault(Cause.INTERNAL, "the file helper is closed")
            try:
                socket.send_fds(self._orders, message, pipes)
            except ConnectionError:
                self._end_zygote()
                self._spawn()
                socket.send_fds(self._orders, message, pipes)

    def _tell(self, order: Order) -> None:
        with self._lock, contextlib.suppress(OSError):  # a zygote that is gone took its tasks along
            self._orders.send(msgspec.msgpack.encode(order))

    def _stop(self, number: int, incoming: int) -> None:
        """Gives the task time to remove its partial files. Its pipe closes when it has."""
        self._tell(Stop(number, force=False))
        hangup = select.poll()
        hangup.register(incoming, select.POLLHUP)
        hangup.poll(GRACE_SECONDS * 1000)
        self._tell(Stop(number, force=True))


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
