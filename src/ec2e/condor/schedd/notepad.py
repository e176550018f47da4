"""A few words in shared memory, which tell what a process was doing when it died."""

import mmap
import os

_SIZE = 4096


class Notepad:
    def __init__(self, descriptor: int | None = None) -> None:
        """With a descriptor, it is the notepad that the parent process made."""
        self.descriptor = os.memfd_create("ec2e-notepad") if descriptor is None else descriptor
        os.ftruncate(self.descriptor, _SIZE)
        self._memory = mmap.mmap(self.descriptor, _SIZE)

    def write(self, text: str) -> None:
        words = text.encode()[: _SIZE - 1] + b"\0"
        self._memory[: len(words)] = words

    def read(self) -> str:
        return self._memory[:].partition(b"\0")[0].decode(errors="replace")

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
