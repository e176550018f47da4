"""The parts of an S3 transfer: how large they are, where they wait, and how many are under way."""

import contextlib
import contextvars
import io
import mmap
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, TypeVar, cast

PART_BYTES = 8 * 2**20
CHUNK_BYTES = 2**18

# A transfer may always hold one part in memory. It borrows more from here, but never waits to,
# so a stalled transfer stops no other.
_SPARE_PARTS = 4
_spare = threading.Semaphore(_SPARE_PARTS)

T = TypeVar("T")


def part_bytes(number: int) -> int:
    """A stream's size is unknown and S3 takes 10,000 parts, so they grow: to 16 GiB evenly, then to 4 TiB."""
    return PART_BYTES << max(0, (number - 1) // 1000 - 1)


def overlapped(tasks: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """The tasks' results, in order. A task is drawn only when there is memory for it."""
    running: deque[Future[T]] = deque()
    with contextlib.ExitStack() as borrowed, ThreadPoolExecutor(_SPARE_PARTS + 1, "s3") as pool:
        for task in tasks:
            running.append(pool.submit(contextvars.copy_context().run, task))  # the meter reads the context
            if _spare.acquire(blocking=False):
                borrowed.callback(_spare.release)
            else:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


class Buffers:
    """The buffers of one transfer. They are mapped, since malloc would not give their memory back."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque()

    def close(self) -> None:
        """The SDK's objects refer to each other, so left alone the buffers would wait for the collector."""
        while self._free:
            self._free.pop().close()

    def fill(self, source: IO[bytes], size: int) -> IO[bytes]:
        """Reads up to `size` bytes into a buffer, and gives it with its position at the end."""
        part = self._take(size)
        while part.tell() < size and (chunk := source.read(min(CHUNK_BYTES, size - part.tell()))):
            part.write(chunk)
        if not part.tell():
            part.close()
            return io.BytesIO()
        if isinstance(part, mmap.mmap):
            part.resize(part.tell())
        return cast(IO[bytes], part)

    def give_back(self, part: IO[bytes]) -> None:
        if isinstance(part, mmap.mmap) and len(part) == PART_BYTES:
            part.seek(0)
            self._free.append(part)
        else:
            part.close()

    def _take(self, size: int) -> IO[bytes] | mmap.mmap:
        if size > PART_BYTES:  # grown parts wait on disk, and /tmp may be memory
            return tempfile.TemporaryFile(dir="/var/tmp")
        try:
            return self._free.pop()
        except IndexError:
            return mmap.mmap(-1, PART_BYTES, mmap.MAP_PRIVATE)
