import gc
import weakref
from types import SimpleNamespace

from ec2e.system import garbage


class Cycle:
    def __init__(self):
        self.own = self


def test_an_old_cycle_is_freed_when_a_full_collection_is_due_and_not_before(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1.0, thread_time=lambda: 0.0)
    monkeypatch.setattr(garbage, "time", clock)
    thresholds, cycle = gc.get_threshold(), Cycle()
    gc.disable()
    try:
        collections, seen = garbage.FullCollections(), weakref.ref(cycle)
        collections.make_if_due()
        del cycle
        collections.make_if_due()
        assert seen()
        clock.monotonic = lambda: 1.0 + garbage.LEAST_REST
        collections.make_if_due()
        assert not seen()
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()
