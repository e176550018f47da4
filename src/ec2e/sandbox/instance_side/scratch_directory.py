"""The directory that a job runs in, as its account's helper sees it."""

import contextlib
import os
import stat

from ec2e.protocol.failures import Cause
from ec2e.sandbox.format.errors import blame

Catalog = dict[bytes, tuple[int, int, int]]  # the files at the top of the sandbox: inode, size and mtime


def enter(scratch: str) -> None:
    with blame(Cause.INTERNAL, "entering"):
        if not os.access(scratch, os.R_OK | os.X_OK):  # The job has shut its own directory.
            os.chmod(scratch, stat.S_IRWXU)
        os.chdir(scratch)


def catalog_now() -> Catalog:
    catalog = {}
    with os.scandir(b".") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # a dangling link
                if not entry.is_dir():
                    found = entry.stat()
                    catalog[entry.name] = found.st_ino, found.st_size, found.st_mtime_ns
    return catalog
