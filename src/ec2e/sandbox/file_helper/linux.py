"""System calls that Python does not wrap."""

import ctypes
import os

SEARCH_PATH = "/usr/local/bin:/usr/bin:/bin"  # for the programs that a worker starts

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_SYNC_FILE_RANGE_WRITE = 2
_FALLOC_FL_KEEP_SIZE = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _syncfs = _libc.prctl, _libc.syncfs


def _check(result: int) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def forbid_tracing() -> None:
    """The user's other processes can then neither read this one's memory nor open its pipes."""
    _check(_prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)))


def signal_when_orphaned(number: int) -> None:
    _check(_prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number)))


def keep_freed_memory() -> None:
    """By default malloc hands each block of a transfer back to the kernel, and faults the next one in."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def start_writing_back(fd: int) -> None:
    """Does not wait. It is only a hint, so any error is left for fsync to report."""
    _libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def reserve(fd: int, offset: int, size: int) -> None:
    """Allocates disk blocks. Unlike os.posix_fallocate, it leaves the file's size as it is."""
    _check(_libc.fallocate(fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size)))


def sync_file_system(fd: int) -> None:
    _check(_syncfs(fd))
