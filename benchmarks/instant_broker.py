"""A broker for condor_master to run, whose cloud is in its own memory and ends each job as it is placed.

Its core, loop, database, schedd calls and event logs are the real ones. No sandbox is moved.
"""

import itertools
import queue
import random
import secrets
import time
from collections import defaultdict

from ec2e import settings
from ec2e.broker import actions as act
from ec2e.broker.core import Broker
from ec2e.broker.database import Database
from ec2e.broker.perform import Performer
from ec2e.condor import config
from ec2e.condor.schedd.client import Schedd
from ec2e.loop import Loop, log_to
from ec2e.protocol.fleet import Catalog, CloudInstance, InstanceType, Launched
from ec2e.protocol.messages import VERSION, AttemptStatus, Exit, Report, Stage, Usage, encode
from ec2e.protocol.names import Names
from ec2e.protocol.ports import Collected, Received, Staged
from ec2e.sandbox.file_helper.helper import Helper
from ec2e.sandbox.submit_side.submit import SubmitSide

KIND = InstanceType("instant.32", 32, 65536, 60000, on_demand_price=0.5, spot_prices={"a": 0.2})
CATALOG = Catalog("ami-0", "X86_64", "/dev/xvda", 8, {"a": "subnet-a"}, (KIND,))
SQS_BATCH = 10


def _usage() -> Usage:
    """As varied as a real trivial job's, since equal figures are cheaper to write."""
    return Usage(0.0, 0.0, random.randrange(1500, 9000), 24, random.uniform(0.02, 0.1), 50, 21)


class InstantCloud:
    def __init__(self, real: Performer) -> None:
        self._real = real
        self._instances: list[CloudInstance] = []
        self._sequences: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._status: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._ended: dict[str, dict[str, AttemptStatus]] = defaultdict(dict)

    def perform(self, action: object) -> object:
        match action:
            case act.Sync() | act.WriteEvents():
                return self._real(action)
            case act.Inspect():
                return CATALOG
            case act.CreateFleet(launching):
                where = (launching.route.region, launching.launch.pools[0], launching.route.name)
                new = [
                    CloudInstance(f"i-{secrets.token_hex(8)}", *where, launching.token, "ami-0", time.time())
                    for _ in range(launching.launch.count)
                ]
                self._instances += new
                return Launched(tuple(new))
            case act.ListInstances():
                return list(self._instances)
            case act.CreateInbox(instance):
                self._report(instance)
            case act.Send(instance, orders):
                ended = self._ended[instance]
                for order in orders:
                    for attempt in order.forget:
                        ended.pop(attempt, None)
                    if order.place:
                        attempt = order.place.attempt
                        ended[attempt] = AttemptStatus(attempt, Stage.ENDED, 1, _usage(), has_result=True)
                self._report(instance)
            case act.Receive(wait):
                return self._receive(wait)
            case act.StageInput():
                return Staged()
            case act.Collect():
                return Collected(Exit(False, 0, _usage()))
        return []

    def _report(self, instance: str) -> None:
        sequence, attempts = next(self._sequences[instance]), tuple(self._ended[instance].values())
        report = Report(
            version=VERSION, instance=instance, sequence=sequence, capacity=KIND.room(), attempts=attempts
        )
        self._status.put(Received(encode(report), ""))

    def _receive(self, wait: int) -> list[Received]:
        try:
            batch = [self._status.get(timeout=wait)]
        except queue.Empty:
            return []
        while len(batch) < SQS_BATCH and not self._status.empty():
            batch.append(self._status.get())
        return batch


def main() -> None:
    knobs = config.read()
    start = settings.load(knobs)
    log_to(start.broker_log)
    names, database = Names(start.broker_id), Database(start.database)
    files = SubmitSide(Helper(), None, names)
    cloud = InstantCloud(Performer(names, Schedd(), None, None, None, files, lambda: knobs))
    core = Broker(start, database.records, lambda: secrets.token_hex(12), time.time())
    # One worker for the queues keeps each instance's reports in the order of their numbers.
    Loop(core, cloud.perform, act.LANES | {"queues": 1}).run(database.save)


if __name__ == "__main__":
    main()
