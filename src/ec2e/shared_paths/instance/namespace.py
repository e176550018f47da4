"""Mounts things in a job's own mount namespace. A thread can enter one, far more cheaply than a process."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000
_OPEN_TREE, _MOVE_MOUNT = 428, 429  # on every architecture; EL9's C library has no functions for them
_OPEN_TREE_CLONE = 1
_MOVE_FROM_DESCRIPTOR, _MOVE_TO_DESCRIPTOR = 0x4, 0x40
_AT_FDCWD = -100

_libc = ctypes.CDLL(None, use_errno=True)
T = TypeVar("T")


def _check(result: int, subject: object) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(subject))
    return result


def _in_own_thread(call: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "namespace") as thread:
        return thread.submit(call).result()


@contextlib.contextmanager
def _detached(binds: Mapping[str, Path]) -> Iterator[dict[str, int]]:
    with contextlib.ExitStack() as stack:
        trees = {}
        for target, source in binds.items():
            flags = _OPEN_TREE_CLONE | os.O_CLOEXEC
            trees[target] = _check(_libc.syscall(_OPEN_TREE, _AT_FDCWD, bytes(source), flags), source)
            stack.callback(os.close, trees[target])
        yield trees


def _mount_point(path: str) -> int:
    """Makes what is missing. It follows only links that are root's: a job may have planted others."""
    fd = os.open("/", os.O_PATH)
    try:
        for name in path.split("/")[1:]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=fd)
            follow = 0 if os.lstat(name, dir_fd=fd).st_uid == 0 else os.O_NOFOLLOW | os.O_DIRECTORY
            above, fd = fd, os.open(name, os.O_PATH | follow, dir_fd=fd)
            os.close(above)
    except OSError as problem:
        os.close(fd)
        raise OSError(problem.errno, problem.strerror, path) from None
    return fd


def _stop_propagation() -> None:
    """Otherwise a new mount could appear in the namespace that this one was copied from."""
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None), "/")


def _attach(trees: Mapping[str, int]) -> None:
    _stop_propagation()
    for target, tree in trees.items():
        point = _mount_point(target)
        try:
            flags = _MOVE_FROM_DESCRIPTOR | _MOVE_TO_DESCRIPTOR
            _check(_libc.syscall(_MOVE_MOUNT, tree, b"", point, b"", flags), target)
        finally:
            os.close(point)


def bind_for(pid: int, binds: Mapping[str, Path]) -> None:
    """Mounts each source on its target, for that process. Raises OSError."""

    def enter() -> None:
        with open(f"/proc/{pid}/ns/mnt", "rb") as theirs, _detached(binds) as trees:
            if os.path.samestat(os.fstat(theirs.fileno()), os.stat("/proc/self/ns/mnt")):
                raise OSError(0, "the starter gave the job no mount namespace", "MOUNT_UNDER_SCRATCH")
            _check(_libc.unshare(_CLONE_FS), "unshare")
            _check(_libc.setns(theirs.fileno(), _CLONE_NEWNS), "setns")
            _attach(trees)

    _in_own_thread(enter)


def call_with(binds: Mapping[str, Path], call: Callable[[], T]) -> T:
    """The processes that `call` starts see these mounts, and no others do."""

    def enter() -> T:
        with _detached(binds) as trees:
            _check(_libc.unshare(_CLONE_NEWNS), "unshare")
            _attach(trees)
        return call()

    return _in_own_thread(enter)


def allow_waiting_reads(mount: Path, spare: Path, count: int) -> None:
    """The kernel lets one FUSE mount have 12 reads under way. A job that waits for 12 would stop the rest."""

    def widen() -> None:
        _check(_libc.unshare(_CLONE_NEWNS), "unshare")
        _stop_propagation()
        _check(_libc.mount(b"fusectl", bytes(spare), b"fusectl", ctypes.c_ulong(0), None), spare)
        for name in ("max_background", "congestion_threshold"):
            (spare / str(connection) / name).write_text(str(count))

    connection = os.minor(mount.stat().st_dev)
    spare.mkdir(exist_ok=True)
    _in_own_thread(widen)
