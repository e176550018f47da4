"""A cloud in the broker's own memory, whose instances run nothing.

A job that asks for LONG_JOB_MB runs until it is cancelled. It is measured, streams and is reported at a real
agent's pace. So is one that asks for APPENDING_JOB_MB, which also writes to a shared file.
Any other job ends as it is placed.
"""

import heapq
import queue
import random
import secrets
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

from benchmarks.appenders import APPENDING_JOB_MB, Appenders, receive
from ec2e.agent import timings
from ec2e.agent.reporter import Reporter
from ec2e.broker.channel.actions import AcknowledgeCalls, ReceiveCalls, SendFrames
from ec2e.broker.fleet.actions import (
    CreateFleet,
    CreateInbox,
    Inspect,
    ListInstances,
    ReadQuota,
    Receive,
    Send,
)
from ec2e.broker.records import Records
from ec2e.broker.recovery.actions import LoadSummary
from ec2e.broker.site.actions import ReadSite, WriteSite
from ec2e.broker.storage.actions import Collect, ListObjects, StageInput
from ec2e.protocol import manifest
from ec2e.protocol.allowances import Spending
from ec2e.protocol.fleet import Catalog, CloudInstance, InstanceType, Launched
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.messages import VERSION, AttemptStatus, Exit, Orders, Report, Stage, Usage, encode
from ec2e.protocol.names import Names
from ec2e.protocol.ports import Collected, Received, Staged, Stored
from ec2e.protocol.site import Roll
from ec2e.protocol.structs import replace
from ec2e.system.loop import Done

KIND = InstanceType("instant.32", 32, 65536, 60000, on_demand_price=0.5, spot_prices={"a": 0.2})
CATALOG = Catalog("ami-0", "X86_64", "/dev/xvda", 8, {"a": "subnet-a"}, (KIND,))
LONG_JOB_MB = 1280
HEARTBEAT = 60.0


def _usage(wall: float = 0.0) -> Usage:
    """As varied as a real job's, since equal figures are not written again."""
    wall = wall or random.uniform(0.02, 0.1)
    return Usage(
        round(wall, 2) * (wall > 1),
        0.0,
        random.randrange(1500, 2000),
        24,
        wall,
        50,
        21,
    )


class StreamStore:
    """As much of a bucket as streamed output needs."""

    def __init__(self) -> None:
        self._below: dict[str, dict[str, bytes]] = {}

    def add(self, prefix: str, name: str, body: bytes) -> None:
        self._below.setdefault(prefix, {})[prefix + name] = body

    def objects_below(self, prefix: str) -> dict[str, Stored]:
        return {key: Stored(len(body), 0.0) for key, body in self._below.get(prefix, {}).copy().items()}

    def get(self, key: str, sink: IO[bytes]) -> bool:
        sink.write(self._beside(key)[key])
        return True

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            del self._beside(key)[key]

    def _beside(self, key: str) -> dict[str, bytes]:
        return self._below[key[: key.rindex("/") + 1]]


@dataclass
class _Instance:
    listing: CloudInstance
    reporter: Reporter = field(default_factory=lambda: Reporter(HEARTBEAT))
    attempts: dict[str, AttemptStatus] = field(default_factory=dict)
    grant_serial: int = 0  # It confirms each grant, and draws nothing.


class StandInCloud:
    def __init__(self, names: Names, store: StreamStore, records: Records, appenders: Appenders) -> None:
        """It takes over the instances and the running jobs that `records` has from an earlier broker."""
        self._names, self._store = names, store
        self._appenders = appenders
        self._lines_files: dict[str, bytes] = {}  # by attempt
        self._instances: dict[str, _Instance] = {}
        self._status: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._streaming: set[str] = set()
        self._site: Roll | None = None
        self._agenda: list[tuple[float, str, str, float, bool]] = []  # when, where, what, its start, a stream
        self._lock = threading.Lock()
        for known in records.instances.values():
            where = (
                known.id,
                known.region,
                known.pool,
                known.route,
                known.token,
                known.image,
                known.launched,
            )
            instance = self._instances[known.id] = _Instance(CloudInstance(*where))
            instance.reporter.sequence = known.sequence + 1
            instance.grant_serial = known.credit.spending.serial
            instance.reporter.by(time.time() + random.uniform(0, HEARTBEAT))
        for attempt in records.attempts.values():
            self._streaming.update([attempt.id] if attempt.streams else [])
            self._run(attempt.instance, attempt.id, attempt.placed)
        threading.Thread(target=self._keep_time, daemon=True).start()

    def perform(self, action: object) -> object:
        if isinstance(action, Receive):
            return receive(self._status, action.wait)
        if isinstance(action, ReceiveCalls | AcknowledgeCalls | SendFrames):
            return self._appenders.perform(action)
        with self._lock:
            match action:
                case Inspect():
                    return CATALOG
                case CreateFleet(launching):
                    where = (launching.route.region, launching.launch.pools[0], launching.route.name)
                    new = [
                        CloudInstance(
                            f"i-{secrets.token_hex(8)}", *where, launching.token, "ami-0", time.time()
                        )
                        for _ in range(launching.launch.count)
                    ]
                    self._instances |= {listing.id: _Instance(listing) for listing in new}
                    return Launched(tuple(new))
                case ListInstances():
                    return [instance.listing for instance in self._instances.values()]
                case CreateInbox(instance):
                    self._obey(self._instances[instance], ())
                case Send(instance, orders):
                    self._obey(self._instances[instance], orders)
                case StageInput(attempt, work):
                    self._streaming.update([attempt] if work.files.stream_stdout else [])
                    if work.need.memory_mb == APPENDING_JOB_MB:
                        self._lines_files[attempt] = f"{work.files.iwd}/lines.{work.job}".encode()
                    return Staged()
                case ReadSite():
                    return self._site
                case WriteSite(members=members):
                    self._site = Roll(members, secrets.token_hex(8))
                    return True
                case LoadSummary():
                    return None
                case ListObjects():
                    return {}
                case ReadQuota():
                    return 10**6
                case Collect():
                    return Collected(Exit(False, 0, _usage()))
        return []

    def _obey(self, instance: _Instance, orders: Iterable[Orders]) -> None:
        for order in orders:
            if order.grant:
                instance.grant_serial = max(instance.grant_serial, order.grant.serial)
            for attempt in instance.attempts.keys() & order.cancel:
                instance.attempts[attempt] = replace(instance.attempts[attempt], stage=Stage.ENDED)
            for attempt in order.forget:
                instance.attempts.pop(attempt, None)
            if order.place and order.place.attempt not in instance.attempts:
                attempt = order.place.attempt
                if path := self._lines_files.pop(attempt, None):
                    self._appenders.broker_key = order.key
                    self._appenders.start(instance.listing.id, attempt, path)
                if path or order.place.need.memory_mb == LONG_JOB_MB:
                    self._run(instance.listing.id, attempt, time.time())
                else:
                    instance.attempts[attempt] = AttemptStatus(attempt, Stage.ENDED, 1, _usage(), True)
        instance.reporter.by(0)
        self._report(instance)

    def _run(self, where: str, attempt: str, began: float) -> None:
        attempts, now = self._instances[where].attempts, time.time()
        attempts[attempt] = AttemptStatus(attempt, Stage.RUNNING, len(attempts) + 1, _usage(now - began))
        for streams in {False, attempt in self._streaming}:
            first = timings.FIRST_USAGE + random.uniform(0, min(now - began, HEARTBEAT))
            heapq.heappush(self._agenda, (now + first, where, attempt, began, streams))

    def _keep_time(self) -> None:
        while True:
            time.sleep(0.1)
            with self._lock:
                while self._agenda and self._agenda[0][0] <= time.time():
                    self._progress(*heapq.heappop(self._agenda)[1:])
                for instance in self._instances.values():
                    self._report(instance)

    def _progress(self, where: str, attempt: str, began: float, streams: bool) -> None:
        instance, now = self._instances[where], time.time()
        before = instance.attempts.get(attempt)
        if not before or before.stage is Stage.ENDED:
            return
        if streams:
            chunk = manifest.encode(manifest.Chunk("stdout", 5 * before.streamed, b"line\n"))
            self._store.add(self._names.streams(attempt), f"{before.streamed:012}", chunk)
            after = replace(before, streamed=before.streamed + 1)
            pause = max(timings.STREAM_INTERVAL, timings.STREAM_PAUSE * (now - began))
            pause = min(pause, timings.LONGEST_STREAM_PAUSE)
        else:
            after, pause = replace(before, usage=_usage(now - began)), min(now - began, HEARTBEAT)
        instance.attempts[attempt] = after
        instance.reporter.note(before, after, now)
        heapq.heappush(self._agenda, (now + pause, where, attempt, began, streams))

    def _report(self, instance: _Instance) -> None:
        reporter, now = instance.reporter, time.time()
        if reporter.fires(now):
            report = Report(
                version=VERSION,
                instance=instance.listing.id,
                sequence=reporter.sequence,
                capacity=KIND.room(),
                attempts=tuple(instance.attempts.values()),
                features=ImageFeatures(fuse=True),
                key=self._appenders.key.public,
                spending=Spending(instance.grant_serial),
            )
            self._status.put(Received(encode(report), "", report.instance))
            reporter.on_sent(Done(None), now)
