"""The real broker and agent cores in one virtual world, with no thread, socket or sleep."""

import heapq
import itertools
import math
import random

from ec2e import settings
from ec2e.broker.actions import AWS_LANES, perform
from ec2e.broker.channel.actions import ReceiveCalls
from ec2e.broker.clock import LEAD
from ec2e.broker.core import Broker
from ec2e.broker.costs.archive import CostArchive
from ec2e.broker.events import Command, Metered, Reconfigured, Stop
from ec2e.broker.fleet.actions import CreateFleet, ListInstances, Receive
from ec2e.broker.monitoring.actions import MailAdmin
from ec2e.broker.ports import Ports
from ec2e.broker.records import Records
from ec2e.broker.schedd.actions import SyncSchedd, WriteEvents
from ec2e.broker.shared_paths.actions import AwaitKeepers
from ec2e.broker.storage.actions import Collect, DeliverChanges, StageInput
from ec2e.channel.sealing import KeyPair
from ec2e.protocol.failures import Cause, Failure, Fault
from ec2e.protocol.names import Names
from ec2e.system.loop import ClockStepped, Done
from tests.fakes.store import MemoryStore
from tests.simulation.checkpoints import FakeCheckpoints
from tests.simulation.cloud import FakeEc2, FakeFiles, FakeQueues
from tests.simulation.meter import SimulatedMeter
from tests.simulation.schedd import FakeSchedd
from tests.simulation.services import FakeConnections, FakeServices
from tests.simulation.shared_paths import KEEPERS, FakeSharedFiles

START = 1_768_000_000.0  # the middle of a month
OUTAGE = Failure(Cause.OUTAGE, "timed out")
CONFIG = {
    "EC2E_BROKER_ID": "sim",
    "EC2E_REGION": "us-east-1",
    "EC2E_BUCKET": "bucket",
    "EC2E_INSTANCE_PROFILE": "worker",
    "EC2E_IDLE_TIMEOUT": "10",
    "EC2E_BOOT_TIMEOUT": "60",
    "EC2E_HEARTBEAT_TIMEOUT": "40",
}


def configured(routes=("ec2",), **knobs):
    config = CONFIG | {f"JOB_ROUTER_ROUTE_{name.upper()}": f'SET EC2Route "{name}"' for name in routes}
    config["JOB_ROUTER_ROUTE_NAMES"] = " ".join(routes)
    return settings.load(config | {f"EC2E_{name}": str(value) for name, value in knobs.items()})


def _illegal(problem):
    raise AssertionError(problem)


class FakeOutlets:
    def __init__(self, schedd):
        self.advertise_slots = schedd.advertise
        self.subjects = []
        self.to_leads = []
        self.ads = []

    def mail(self, subject, text, leads):
        self.to_leads += [(lead, subject) for lead in leads]
        self.subjects.append(subject)

    def advertise(self, figures):
        self.ads.append(figures)


class World:
    def __init__(self, seed=0, store=None, **knobs):
        self.random = random.Random(seed)
        self.now = START
        self.skew = 0.0  # how far the submit host's clock has been set, since START
        self._skew_at_start = 0.0  # of this broker, whose loop counts on from the date at that time
        self.settings = configured(**knobs)
        self.names = Names(self.settings.broker_id)
        self.schedd, self.store = FakeSchedd(), store or MemoryStore()
        self.ec2, self.queues, self.files = FakeEc2(self), FakeQueues(self), FakeFiles(self)
        self.meter = SimulatedMeter(self)
        self.shared_files = FakeSharedFiles(self)
        self.checkpoints = FakeCheckpoints(self)
        self.services = FakeServices()
        self.connections = FakeConnections()
        self.outage = False  # the broker and the instances cannot reach AWS
        self.refused = {}  # the Failure of each of the broker's calls to AWS, by the action's type
        self.lost_replies = 0.0  # the chance that a call to AWS works and seems to fail
        self.crashes = 0.0  # the chance that a step which does something is the broker's last
        self.checks = []  # called after every step
        self.calls = []
        self.outlets = FakeOutlets(self.schedd)
        self.site = {self.settings.broker_id: self}  # the worlds that share its account
        self.disk = {}
        self.is_restored = False  # an older database has been put back
        self.broker = self.records = None
        self._receiving = {}  # the long polls of each queue
        self._ports = Ports(
            names=self.names,
            config=dict,
            schedd=self.schedd,
            pool=self.schedd,
            queues=self.queues,
            store=self.store,
            buckets=lambda name: self.store,
            ec2=self.ec2,
            files=self.files,
            checkpoints=self.checkpoints,
            shared_files=self.shared_files,
            services=self.services,
            streams=self.connections,
            connections=self.connections,
            archive=CostArchive(""),
            outlets=self.outlets,
        )
        self._agenda, self._order, self._ids = [], itertools.count(), itertools.count()
        self._events = []
        self.later(0, self._each_second)
        self.start_broker()

    def later(self, delay, call, *arguments):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), call, arguments))

    def start_broker(self):
        if not self.broker:
            self.records = Records(on_illegal=_illegal)
            for (table, key), stored in self.disk.items():
                self.records.tables[table].load(key, stored)
            self.schedd.restart_session()
            self._skew_at_start = self.skew
            self.broker = Broker(
                self.settings, self.records, lambda: f"id{next(self._ids)}", KeyPair(), self._loop_time
            )

    @property
    def _loop_time(self):
        return self.now + self._skew_at_start

    def _broker_wake(self):
        if not self.broker:
            return math.inf
        # Rounded up, or the sums of large floats could wake it a hair too early, for ever.
        late = 1e-5 * bool(self.skew or self._skew_at_start or self.records.flags.get(LEAD))
        return (
            self.now if self._events else self.broker.next_wake(self._loop_time) - self._skew_at_start + late
        )

    def step_clock(self, seconds):
        self.skew += seconds
        self.post(ClockStepped(self.skew - self._skew_at_start))

    def kill_broker(self, down_for=None):
        self.broker, self._receiving = None, {}
        self.connections.forget_all()
        self._events = []
        if down_for is not None:
            self.later(down_for, self.start_broker)

    def stop_broker(self):
        """As condor_off does."""
        self.post(Stop())
        self.run_until(lambda: self.broker.finished)
        self.kill_broker()

    def post(self, event):
        if self.broker:
            self._events.append(event)

    def reconfigure(self, new):
        self.settings = new
        self.post(Reconfigured(new))

    def ask(self, question, user="root", admin=True):
        replies = []
        self.post(Command(question, user, admin, replies.append))
        self.run_until(lambda: replies)
        return replies[0]

    def run_until(self, condition, limit=3600):
        deadline = self.now + limit
        while not condition():
            assert self.now < deadline, f"still waiting after {limit} s"
            self._advance()

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, math.inf)

    def _advance(self):
        booted = [instance for instance in self.ec2.alive.values() if instance.machine]
        wakes = [instance.machine.next_wake() for instance in booted]
        self.now = max(self.now, min(self._agenda[0][0], self._broker_wake(), *wakes))
        for instance, wake in zip(booted, wakes, strict=True):
            if wake <= self.now:
                self._advance_machine(instance)
        while self._agenda[0][0] <= self.now:
            _, _, call, arguments = heapq.heappop(self._agenda)
            call(*arguments)
        if self._broker_wake() <= self.now:
            self._step_broker()
        for check in self.checks:
            check(self)

    def _advance_machine(self, instance):
        machine = instance.machine
        machine.has_inbox = self.names.inbox(instance.info.id) in self.queues.existing
        machine.outage = OUTAGE if self.outage else None
        machine.advance(self.now)
        if machine.powered_off:
            self.ec2.end(instance)

    def _each_second(self):
        self.schedd.periodic()
        self.meter.count_storage()
        for instance in self.ec2.alive.values() if self.outage or not self.broker else ():
            instance.hung_unseen |= bool(instance.booted and not instance.machine)
        self.later(1, self._each_second)

    def _step_broker(self):
        events, self._events = self._events, []
        actions = self.broker.step(events, self._loop_time)
        eventful = any(not isinstance(action, SyncSchedd) or action.requests for action in actions)
        eventful |= any(isinstance(event, Done) and isinstance(event.action, WriteEvents) for event in events)
        crashes = eventful and self.random.random() < self.crashes
        if not crashes or self.random.random() < 0.7:
            for table, key, stored in self.records.take_changes():
                if stored is None:
                    self.disk.pop((table, key), None)
                else:
                    self.disk[table, key] = stored
            for action in actions:
                if not crashes or self.random.random() < 0.5:
                    self._start(action)
        if crashes:
            self.kill_broker(down_for=self.random.uniform(1, 5))

    def _start(self, action):
        self.calls.append(type(action).__name__)
        queue = {Receive: self.names.status_queue, ReceiveCalls: self.names.call_queue}.get(type(action))
        if isinstance(action, AwaitKeepers) and not self.shared_files.news:
            self._receiving[KEEPERS] = [action]
            self.later(action.wait, self._end_poll, KEEPERS, action)
        elif queue and not self.queues.has_visible(queue):
            self._receiving.setdefault(queue, []).append(action)
            self.later(action.wait + 0.01, self._end_poll, queue, action)
        else:
            slow = isinstance(action, StageInput | Collect | DeliverChanges | CreateFleet)
            seconds = self.random.uniform(0.001, 0.9 if slow else 0.05)
            if action.lane == "connections":  # Its one worker keeps their order.
                seconds = 0.001
            if isinstance(action, StageInput):
                seconds += self.schedd.all[action.work.job].stage_seconds
                action.progress.done_bytes = int(seconds)
                seconds += action.progress.patience * (action.work.owner in self.files.hung)
            if isinstance(action, ListInstances):
                seconds += self.ec2.describe_seconds.get(action.region, 0)
            if isinstance(action, Receive):
                seconds += self.queues.receive_seconds
            if isinstance(action, SyncSchedd):
                seconds += self.schedd.request_seconds * len(action.requests)
            self.later(seconds, self._act, self.broker, action)

    def wake_receiver(self, queue):
        self._end_poll(queue, next(iter(self._receiving.get(queue, ())), None))

    def _end_poll(self, queue, action):
        polls = self._receiving.get(queue, ())
        if any(each is action for each in polls):
            self._receiving[queue] = [each for each in polls if each is not action]
            self._act(self.broker, action)

    def _act(self, broker, action):
        on_aws = action.lane in AWS_LANES
        failure = OUTAGE if on_aws and self.outage else self.refused.get(type(action))
        try:
            done = Done(action, failure=failure) if failure else Done(action, perform(action, self._ports))
        except Fault as fault:
            done = Done(action, failure=fault.failure)
        if (
            self.lost_replies
            and not isinstance(action, WriteEvents | MailAdmin)
            and self.random.random() < self.lost_replies
        ):
            done = Done(action, failure=OUTAGE)
            if not on_aws:
                self.schedd.restart_session()
        if self.pass_on_traffic(broker):
            self.post(done)
        elif isinstance(action, SyncSchedd):
            # A dead broker's call has its own session, so it cannot use up the next broker's first read.
            self.schedd.restart_session()

    def pass_on_traffic(self, broker):
        """Says whether the broker is still there. One that has died takes its counts with it."""
        traffic = self.meter.hand_over()
        if traffic and broker is self.broker:
            self.post(Metered(traffic))
        return broker is self.broker

    @property
    def leftovers(self):
        """What is in the cloud, apart from the broker's queues, the ledger and failed instances' logs."""
        objects = [key for key in self.store.objects if key.startswith(self.names.jobs)]
        return [*self.ec2.alive, *self.queues.names(self.names.inbox_prefix), *objects]


def site_of(count, seed=0, **knobs):
    """Gives the worlds of submit hosts that share a bucket. Advance them with `run_together`."""
    store = MemoryStore()
    site = {f"sim{n}": World(seed + n, store, BROKER_ID=f"sim{n}", **knobs) for n in range(count)}
    for world in site.values():
        world.site = site
    return list(site.values())


def run_together(worlds, seconds):
    """No world gets more than a second ahead of another."""
    end = worlds[0].now + seconds
    while (world := min(worlds, key=lambda each: each.now)).now < end:
        world._advance()
