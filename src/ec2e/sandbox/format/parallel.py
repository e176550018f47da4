"""Hashes and compresses blocks beside a transfer. On one core, SHA-256 alone can be slower than a network."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ec2e.protocol.manifest import BLOCK_BYTES

_AHEAD = 6  # blocks of one transfer that are in memory
# Its threads start when first needed, so the zygote forks without any.
_THREADS = ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "blocks")

T = TypeVar("T")
R = TypeVar("R")


def in_order(function: Callable[[int, T], R], blocks: Iterable[T]) -> Iterator[R]:
    """Calls `function` with each block's number and the block, in threads. Gives the results in order."""
    running: deque[Future[R]] = deque()
    for number, block in enumerate(blocks):
        if number:
            running.append(_THREADS.submit(function, number, block))
        else:  # Most transfers have only this block, and so need no thread.
            yield function(number, block)
        if len(running) >= _AHEAD:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


class SharedDigest:
    """Works out `Shared.digest`, from a file's bytes in pieces of any size."""

    def __init__(self) -> None:
        self._whole = hashlib.sha256()
        self._running: deque[Future[bytes]] = deque()
        self._pieces: list[memoryview] = []
        self._room = BLOCK_BYTES

    def update(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            piece, rest = rest[: self._room], rest[self._room :]
            self._pieces.append(piece)
            self._room -= len(piece)
            if not self._room:
                self._end_block(leave=_AHEAD)

    def hexdigest(self) -> str:
        self._end_block(leave=0)
        return self._whole.hexdigest()

    def _end_block(self, leave: int) -> None:
        if self._pieces:
            self._running.append(_THREADS.submit(_sha256, self._pieces))
        self._pieces, self._room = [], BLOCK_BYTES
        while len(self._running) > leave:
            self._whole.update(self._running.popleft().result())


def _sha256(pieces: Iterable[memoryview]) -> bytes:
    sha256 = hashlib.sha256()
    for piece in pieces:
        sha256.update(piece)
    return sha256.digest()
