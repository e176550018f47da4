"""Measures what directories and open files take of the disk."""

import contextlib
import os
import stat
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_DELETED = " (deleted)"


class Nameless(NamedTuple):
    """The bytes in files that are in no directory, and last only while a process has them."""

    on_disk: int = 0
    in_memory: int = 0  # made with memfd_create


def kilobytes(directories: Iterable[str]) -> int:
    return _du("-k", directories)


def inodes(directories: Iterable[str]) -> int:
    return _du("--inodes", directories)


def files_below(directory: str) -> int:
    """Counts files and directories, and follows no link. It runs at every job's end, so it avoids du."""
    count, pending = 0, [directory]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                count += 1
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return count


def _du(unit: str, directories: Iterable[str]) -> int:
    """What is missing, or is deleted during the count, counts for nothing."""
    lines = subprocess.run(["du", "-sx", unit, "--", *directories], capture_output=True).stdout.splitlines()
    return sum(int(line.partition(b"\t")[0]) for line in lines)


def nameless(members: Iterable[psutil.Process], device: int) -> Nameless:
    """Measures the deleted files that these processes still hold. `device` is that of the disk."""
    on_disk, in_memory = {}, {}
    for process in members:
        for link in _links(process.pid):
            with contextlib.suppress(OSError):
                name = os.readlink(link)
                if name.endswith(_DELETED) and stat.S_ISREG((found := os.stat(link)).st_mode):
                    if name.startswith("/memfd:"):
                        in_memory[found.st_ino] = found.st_blocks * 512
                    elif found.st_dev == device and not found.st_nlink:
                        on_disk[found.st_ino] = found.st_blocks * 512
    return Nameless(sum(on_disk.values()), sum(in_memory.values()))


def _links(pid: int) -> Iterator[str]:
    """Gives the links in /proc to a process's open files, and to the deleted ones that it has mapped."""
    with contextlib.suppress(OSError):
        yield from (f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))
        for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n"):
            if line.endswith(_DELETED):
                start, end = (int(address, 16) for address in line.partition(" ")[0].split("-"))
                yield f"/proc/{pid}/map_files/{start:x}-{end:x}"
