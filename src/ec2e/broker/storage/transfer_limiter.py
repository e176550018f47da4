"""Shares out a lane's workers, so that slow transfers delay no one else's."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from ec2e.broker.context import Context
from ec2e.loop import Action, Done
from ec2e.protocol.work import JobId

# A cluster's jobs tend to be slow together: they wait for one large input, or one dead file server.
PER_CLUSTER = 6
PER_OWNER = 12

Then = Callable[[Done], None]


class TransferLimiter:
    def __init__(self, context: Context) -> None:
        self._c = context
        self._waiting: dict[str, dict[str, deque[tuple[Action, Then]]]] = {}  # by owner, then cluster
        self._running: dict[str, Counter[str]] = {}  # likewise

    def do(self, owner: str, job: JobId, action: Action, then: Then) -> None:
        cluster = job.partition(".")[0]
        self._waiting.setdefault(owner, {}).setdefault(cluster, deque()).append((action, then))
        self._admit(owner)

    def _admit(self, owner: str) -> None:
        waiting, running = self._waiting[owner], self._running.setdefault(owner, Counter())
        while running.total() < PER_OWNER:
            cluster = next((cluster for cluster in waiting if running[cluster] < PER_CLUSTER), None)
            if cluster is None:
                return
            line = waiting.pop(cluster)
            action, then = line.popleft()
            if line:
                waiting[cluster] = line  # now behind the other clusters
            running[cluster] += 1
            self._c.do(action, partial(self._finished, owner, cluster, then))

    def _finished(self, owner: str, cluster: str, then: Then, done: Done) -> None:
        self._running[owner] -= Counter([cluster])
        then(done)
        self._admit(owner)
