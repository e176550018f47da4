"""Paces Python's full garbage collections, each of which stops every thread for as long as the heap is large.

Left to itself, Python makes one every ten seconds in a broker with 10,000 jobs, and finds almost nothing.
"""

import gc
import time

SHARE = 0.0005  # of the time: one in a minute for a small broker, and one in a quarter of an hour for a large
LEAST_REST, MOST_REST = 10.0, 900.0
_NEVER = 2**30


class FullCollections:
    """Takes over from Python, which still collects young objects by itself."""

    def __init__(self) -> None:
        gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
        self._due = 0.0

    def make_if_due(self) -> None:
        if time.monotonic() >= self._due:
            began = time.thread_time()
            gc.collect()
            rest = (time.thread_time() - began) / SHARE
            self._due = time.monotonic() + min(max(rest, LEAST_REST), MOST_REST)
