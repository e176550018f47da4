"""Follows the schedd's job_queue.log, to learn which ads changed without asking it."""

import io
import os
import re
from collections.abc import Container

from ec2e.protocol.work import JobId

# 101 makes an ad, 102 destroys one, 103 sets an attribute and 104 deletes one. Proc -1 is a cluster's ad.
_RECORD = re.compile(rb"^10([1-4]) 0*([1-9]\d*\.-?\d+)( (?i:EC2Route|Managed|ManagedManager) )?", re.M)
_BLOCK = 1 << 20
_HEAD = 100  # bytes; enough of a line for _RECORD


class QueueLog:
    """Starts at the log's end. Read the whole queue after making one, and nothing is missed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = io.FileIO(path)
        self._file.seek(0, os.SEEK_END)
        self._partial = b""
        self.shadow_news = False  # Set when a local job starts or stops; the caller clears it.

    def replaced(self) -> bool:
        """The schedd writes a new, compacted log when it starts, and once a day."""
        return not os.path.samestat(os.stat(self.path), os.fstat(self._file.fileno()))

    def changes(self, known: Container[JobId]) -> set[JobId]:
        """Of the ads written since the last call: known jobs, those that may now be ours, and clusters."""
        found = set()
        while block := self._file.read(_BLOCK):
            lines, _, partial = (self._partial + block).rpartition(b"\n")
            self._partial = partial[:_HEAD]
            self.shadow_news |= b" CurrentHosts " in lines
            for operation, key, routing in set(_RECORD.findall(lines)):
                job = key.decode()
                if routing or operation == b"1" or job in known or job.endswith(".-1"):
                    found.add(job)
        return found
