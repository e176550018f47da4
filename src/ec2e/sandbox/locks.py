"""A lock for each key, so that work which many jobs need at once is done by one."""

import contextlib
import threading
from collections.abc import Hashable, Iterator

from ec2e.protocol.ports import Cancelled, Progress

_CHECK_SECONDS = 0.1


class Locks:
    def __init__(self) -> None:
        self._held: set[Hashable] = set()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def hold(self, key: Hashable, progress: Progress | None = None) -> Iterator[None]:
        with self._changed:
            while key in self._held:
                if progress and progress.cancelled.is_set():
                    raise Cancelled
                self._changed.wait(_CHECK_SECONDS)
            self._held.add(key)
        try:
            yield
        finally:
            with self._changed:
                self._held.remove(key)
                self._changed.notify_all()
