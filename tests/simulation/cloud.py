"""EC2, SQS and S3 in virtual time, each with the bad habits of the real one."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ec2e.agent.actions import (
    FlushStreams,
    FlushWrites,
    FoundHardware,
    MeasureUsage,
    Notices,
    PushStreams,
    RunJob,
    SaveSpent,
    TakeParcel,
    ToldToStop,
    UploadResult,
)
from ec2e.channel import frames
from ec2e.channel.instance import FIRST_RESEND_SECONDS
from ec2e.channel.sealing import KeyPair
from ec2e.channel.services import Side, TailAnswer, read_answer, read_question
from ec2e.emulator.cloud.console import as_ec2_shows_it
from ec2e.protocol.charges import NatUse
from ec2e.protocol.failures import Cause, Failure, Fault, fault
from ec2e.protocol.fleet import Catalog, CloudInstance, InstanceType, Launched, Market
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.messages import VERSION, Boot, Parcel, encode
from ec2e.protocol.ports import MAX_PULL_BYTES, Collected, NoSuchQueue, Received, Staged, Unpaid, UnpaidInput
from ec2e.shared_paths.change_set import SetName
from tests.fakes.machine import FakeMachine
from tests.simulation import shared_paths
from tests.simulation.journal import Journal
from tests.simulation.schedules import FakeSchedules

ZONES = {"a": "subnet-a", "b": "subnet-b"}
TYPES = {
    name: InstanceType(
        name, cpus, gb * 1024, gb * 900, on_demand_price=price, spot_prices=dict.fromkeys(ZONES, price / 3)
    )
    for name, cpus, gb, price in (("m.large", 2, 8, 0.1), ("m.xlarge", 4, 16, 0.2), ("m.2xlarge", 8, 32, 0.4))
}
MISFIRES = ("rebalance", "notice", "reclaimed", "stopped")
VISIBILITY = 6.0
DETAILS = (6, 21, 40)  # The pool tests check these events, for image size, errors and transfers.
LISTED_AFTER_END = 3600.0


class Machine(FakeMachine):
    def __init__(self, world, instance):
        self._world, route = world, instance.route
        self.features = ImageFeatures(fuse=instance.info.image not in world.ec2.images_without_fuse)
        times = (route.idle_timeout, route.max_lifetime, route.max_runtime, route.heartbeat_timeout / 4)
        boot = Boot("sim", "us-east-1", "bucket", *times, route.boot_timeout, paid_wait=instance.paid_wait)
        hardware = FoundHardware(TYPES[instance.info.pool.type].room(instance.disk_mb), (), self.features)
        self.key, self.replies = KeyPair(), {}  # the replies that no job waited for, by the call's id
        self.broker_key = b""
        self.answer_seconds = 0.0
        self.was_told_a_deadline = False
        hardware = replace(hardware, key=self.key.public)
        self._awaited = {}  # the call of each attempt that waits for a shared file
        self._journals = {}  # by attempt
        super().__init__(boot, instance.info.id, hardware, self._script_of, self._report, world.now)

    @property
    def is_alive(self):
        return self._world.ec2.all[self.instance].machine is self

    def finish(self, kind, attempt, seconds=0, failure=None):
        """Ends an action that was waiting for the submit host."""
        failure = failure or self._journals[attempt].failure
        if kind is not RunJob:
            seconds = self._script_of(attempt).upload_seconds
        self._hasten(kind, attempt, (lambda: failure) if failure else None, seconds)

    def _report(self, body):
        self._world.queues.report(body)

    def _script_of(self, attempt):
        return self._world.files.job_of[attempt].script

    def store_result(self, attempt, exit):
        self._world.meter.store(self._world.names.result(attempt), exit, exit.usage.output_bytes)

    def store_checkpoint(self, attempt):
        size = self._script_of(attempt).checkpoint_bytes
        self._world.meter.store(self._world.names.checkpoint(attempt), b"", size)

    def store_changes(self, attempt, number, with_result):
        self._world.store.objects[f"{self._world.names.changes(attempt)}{SetName(number, with_result)}"] = b""

    def _duration(self, action):
        if isinstance(action, UploadResult | FlushWrites) and (journal := self._journals.get(action.attempt)):
            journal.end_run()
            return math.inf
        if isinstance(action, RunJob):
            self._world.files.job_of[action.attempt].ran.append(action.attempt)
            self._world.ec2.all[self.instance].started_a_job = True
            if self._script_of(action.attempt).reads_shared:
                call = self._awaited[action.attempt] = self.call_of(action.attempt, shared_paths.QUESTION)
                self._ask(call)
                return math.inf
            script = self._script_of(action.attempt)
            if script.terms.shared_paths and not script.leaves_change_sets:
                if action.attempt not in self._journals:
                    self._journals[action.attempt] = Journal(self._world, self, action.attempt, script)
                self._journals[action.attempt].start_run()
                if script.locks:
                    return math.inf
        return super()._duration(action)

    def call_of(self, attempt, question, also_open=()):
        return frames.call_of(attempt, next(self._order), question, also_open)

    def parcel_of(self, *sent):
        (sealed,) = frames.pack(sent, self.broker_key)
        return encode(Parcel(version=VERSION, instance=self.instance, sealed=sealed))

    def send(self, *sent):
        queues, names = self._world.queues, self._world.names
        if self.broker_key and not self.outage:
            name = names.call_queue if names.call_queue in queues.existing else names.status_queue
            queues.post(name, self.parcel_of(*sent), self.instance)

    def _ask(self, call):
        if self.is_alive and call.attempt in self.running and self._awaited.get(call.attempt) is call:
            self.send(call)
            self._world.later(FIRST_RESEND_SECONDS, self._ask, call)

    def _take(self, frame):
        awaited = self._awaited.get(frame.attempt)
        journal = self._journals.get(frame.attempt)
        if isinstance(frame, frames.ChannelCall) and frame.service == "recall" and journal:
            reply = frames.reply_to(frame, None, None)
            answer = partial(self.send, reply)
            recall = read_question(frame.service, frame.body, Side.INSTANCE)
            self._world.later(self.answer_seconds, journal.recall, recall.up_to, answer)
        elif isinstance(frame, frames.ChannelCall):
            reply = frames.reply_to(frame, TailAnswer(0, b"") if frame.service == "tail" else None, None)
            self._world.later(self.answer_seconds, self.send, reply)
        elif journal and frame.id in journal.calls:
            outcome = None if frame.failure else read_answer(journal.calls[frame.id][0].service, frame.body)
            journal.take(frame.id, outcome, frame.failure)
        elif awaited and awaited.id == frame.id:
            del self._awaited[frame.attempt]
            ending = (lambda: frame.failure) if frame.failure else None
            self._hasten(RunJob, frame.attempt, ending, self._script_of(frame.attempt).seconds)
        else:
            self.replies[frame.id] = frame

    def _perform(self, action):
        match action:
            case TakeParcel(broker_key, sealed):
                self.broker_key = broker_key
                for frame in frames.unpack(sealed, self.key) if sealed else ():
                    self._take(frame)
                return None
            case PushStreams(attempt) | FlushStreams(attempt) if not self.outage:
                rate = self._script_of(attempt).stream_rate
                self._world.files.pushed[attempt] = int(self.ran_for(attempt) * rate)
            case SaveSpent(count) if not self.outage:
                self._world.store.objects[self._world.names.spent(self.instance)] = count.encode()
            case MeasureUsage(attempt) if attempt in self._awaited and attempt in self.running:
                return replace(super()._perform(action), awaited=shared_paths.FILE)
        return super()._perform(action)


@dataclass
class Instance:
    info: CloudInstance
    route: object
    disk_mb: int
    listed_from: float
    machine: Machine | None = None  # None until it has booted, and once it hangs or ends
    booted: Machine | None = None  # the same, but it stays
    ended: float | None = None
    started_a_job: bool = False
    hung_unseen: bool = False  # it was dead after its boot while no broker could end it
    volume_gb: int = 0
    paid_wait: int | None = None

    @property
    def price(self):
        """With its disk and its address."""
        own = TYPES[self.info.pool.type].on_demand_price / (3 if self.info.pool.market is Market.SPOT else 1)
        return own + self.volume_gb * 0.08 / 730 + 0.005


class FakeEc2:
    def __init__(self, world):
        self._world = world
        self.all = {}
        self.alive = {}
        self.refusal = None  # the Failure in every launch's answer, while set
        self.no_spot = False
        self.nat = NatUse()
        self.dead_boots = 0
        self.console_lag = 0.0  # after an instance has ended
        self.boot_seconds = 5.0
        self.describe_lag = 0.0
        self.describe_seconds = {}  # by region
        self.image = "ami-1"
        self.images_without_fuse = set()
        self.quotas = dict.fromkeys(Market, math.inf)  # vCPUs, in each region
        self.spot_refusal = None  # the Failure in every spot launch's answer, while set
        self.misfire = lambda pool: (
            None
        )  # what befalls a new instance: one of MISFIRES, "unprovisioned" or None
        self.machine_kind = Machine
        self.schedules = FakeSchedules(world)
        self.asked = []
        self._answers = {}

    def catalog(self, route):
        return Catalog(self.image, "X86_64", "/dev/xvda", 8, ZONES, tuple(TYPES.values()), nat=self.nat)

    def launch(self, route, catalog, launch, token):
        if self.refusal and self.refusal.cause is Cause.THROTTLED:
            return Launched((), self.refusal)
        self.asked.append(launch)
        if token not in self._answers:
            if self.refusal or (self.no_spot and launch.pools[0].market is Market.SPOT):
                self._answers[token] = Launched((), self.refusal or Failure(Cause.CAPACITY, "no spot"))
            elif self.spot_refusal and launch.pools[0].market is Market.SPOT:
                self._answers[token] = Launched((), self.spot_refusal)
            else:
                self._answers[token] = self._fulfil(route, catalog, launch, token)
        return self._answers[token]

    def _fulfil(self, route, catalog, launch, token):
        started, market = [], launch.pools[0].market
        while len(started) < launch.count:
            left = self.quotas[market] - self.cpus_in(route.region, market)
            if not (pools := [pool for pool in launch.pools if TYPES[pool.type].cpus <= left]):
                return Launched(tuple(started), Failure(Cause.QUOTA, "too many vCPUs"))
            started.append(self._start(route, catalog, launch, token, self._world.random.choice(pools)))
        return Launched(tuple(started))

    def quota(self, quota):
        return self.quotas[quota.market]

    def cpus_in(self, region, market):
        infos = (instance.info for instance in self.alive.values())
        return sum(TYPES[i.pool.type].cpus for i in infos if (i.region, i.pool.market) == (region, market))

    def _start(self, route, catalog, launch, token, pool):
        world = self._world
        info = CloudInstance(
            f"i-{len(self.all)}", route.region, pool, route.name, token, catalog.image, world.now
        )
        instance = Instance(info, route, launch.room.disk_mb, world.now + self.describe_lag)
        instance.volume_gb, instance.paid_wait = launch.volume.gb, launch.paid_wait
        self.all[info.id] = self.alive[info.id] = instance
        if self.dead_boots:
            self.dead_boots -= 1
        else:
            world.later(self.boot_seconds, self._boot, instance)
        return info

    def _boot(self, instance):
        if instance.ended is not None:
            return
        machine = instance.machine = instance.booted = self.machine_kind(self._world, instance)
        match self.misfire(instance.info.pool):
            case "rebalance":
                machine.notices = Notices(rebalance=True)
            case "notice":
                machine.notices = Notices(reclaim="terminate")
            case "reclaimed":
                self.end(instance, reclaimed=True)
            case "stopped":
                machine.post(ToldToStop())
            case "unprovisioned":
                self.end(instance)
                instance.info = replace(
                    instance.info, powered_off=True, ended=self._world.now + self._world.skew
                )

    def end(self, instance, reclaimed=False):
        if self.alive.pop(instance.info.id, None):
            instance.info = replace(instance.info, alive=False, reclaimed=reclaimed)
            instance.machine, instance.ended = None, self._world.now

    def instances(self, region, broker=""):
        if broker:
            return self._world.site[broker].ec2.instances(region)
        now = self._world.now
        listed = (i for i in self.all.values() if i.listed_from <= now < (i.ended or now) + LISTED_AFTER_END)
        return [instance.info for instance in listed if instance.info.region == region]

    def terminate(self, region, ids):
        for id in ids:
            self.end(self.all[id])

    def console(self, region, instance):
        found = self.all[instance]
        if found.ended is not None and self._world.now < found.ended + self.console_lag:
            return ""
        return as_ec2_shows_it("E: no such package", True) if found.info.powered_off else "Kernel panic"

    def delete_templates(self, region):
        pass


class FakeQueues:
    def __init__(self, world):
        self._world = world
        self.existing = {world.names.status_queue}
        self.duplicates = 0.0  # the chance of each
        self.delays = 0.0
        self.receive_seconds = 0.0
        self.status = {}  # by receipt: when it is next visible, its body and its sender
        self.calls = {}  # likewise
        self._held = {world.names.status_queue: self.status, world.names.call_queue: self.calls}
        self._receipts = itertools.count()

    def _arrivals(self):
        random = self._world.random
        for _ in range(1 + (random.random() < self.duplicates)):
            yield random.uniform(0, 8) if random.random() < self.delays else 0.0

    def report(self, body, sender=None):
        """By default it is sent by the instance that it names."""
        if sender is None:
            named = re.search(r'"instance": ?"(.*?)"', body)
            sender = named[1] if named else ""
        self.post(self._world.names.status_queue, body, sender)

    def post(self, name, body, sender):
        for delay in self._arrivals():
            self._held[name][str(next(self._receipts))] = (self._world.now + delay, body, sender)
            self._world.later(delay, self._world.wake_receiver, name)

    def has_visible(self, name):
        """Or does not exist: either way, a receive does not wait."""
        visible = (at <= self._world.now for at, *_ in self._held[name].values())
        return name not in self.existing or any(visible)

    def create(self, name, tags=None):
        self.existing.add(name)

    def delete(self, name):
        self.existing.discard(name)

    def names(self, prefix):
        return sorted(name for name in self.existing if name.startswith(prefix))

    def send(self, name, bodies):
        if name not in self.existing:
            raise NoSuchQueue(name)
        instance = self._world.ec2.all[name.removeprefix(self._world.names.prefix)]
        for body in bodies:
            for delay in self._arrivals():
                self._world.later(delay, self._deliver, instance, body)

    def _deliver(self, instance, body):
        if instance.machine:
            instance.machine.now = self._world.now
            instance.machine.was_told_a_deadline |= bool(re.search(r'"deadline":[1-9]', body))
            if skew := self._world.ec2.schedules.skews.get(instance.info.id):
                body = re.sub(r'(?<="deadline":)[1-9][\d.]*', lambda date: str(float(date[0]) - skew), body)
            instance.machine.deliver(body)

    def receive(self, name, wait):
        if name not in self.existing:
            raise NoSuchQueue(name)
        now, held = self._world.now, self._held[name]
        batch = [Received(body, key, who) for key, (at, body, who) in held.items() if at <= now][:10]
        for body, key, sender in batch:
            held[key] = (now + VISIBILITY, body, sender)
        if batch:
            self._world.later(VISIBILITY, self._offer_again, name)
        return batch

    def _offer_again(self, name):
        """A message that was not acknowledged ends a long poll when it returns."""
        if self.has_visible(name):
            self._world.wake_receiver(name)

    def acknowledge(self, name, receipts):
        for receipt in receipts:
            self._held[name].pop(receipt, None)


class FakeFiles:
    def __init__(self, world):
        self._world = world
        self.job_of = {}  # by attempt
        self.disk_full = False
        self.log_errno = 0
        self.hung = set()  # owners whose files do not answer
        self.pushed, self.pulled = Counter(), Counter()  # bytes of streamed output, by attempt
        self.copies, self.has_room_for_copies = {}, True  # the bytes of each result on the submit host
        self.reached = {}  # likewise, those that were fetched
        self._logs = {}

    def stage(self, attempt, work, progress):
        world = self._world
        job = self.job_of[attempt] = world.schedd.all[work.job]
        if work.owner in self.hung:
            raise fault(Cause.STALLED, "/hung/input")
        if job.input_failure:
            raise Fault(job.input_failure)
        shared = world.names.large_input(work.owner, f"big{job.input_bytes or ''}")
        if progress.paid_bytes is not None and job.input_bytes > progress.paid_bytes:
            raise UnpaidInput({shared: job.input_bytes})
        if job.input_bytes:
            world.store.sizes[shared], world.store.written[shared] = job.input_bytes, world.now
        world.store.objects.update({world.names.input(attempt): b"", shared: b""})
        return Staged((shared,), copy=b"manifest" * (job.outputs == ()))

    def collect(self, attempt, owner, files, progress):
        exit = self._world.store.objects.get(self._world.names.result(attempt))
        if not exit or progress.cancelled.is_set():
            return None
        size = exit.usage.output_bytes
        missing = size - self.copies.get(attempt, 0)
        if not progress.pay_for(missing):
            raise Unpaid(missing, size)
        self.reached[attempt] = size
        self._world.meter.download(attempt, missing)
        if self.has_room_for_copies:
            self.copies[attempt] = size
        if owner in self.hung:
            raise fault(Cause.STALLED, "/hung/output")
        if self.disk_full:
            return Collected(exit, fault(Cause.OUTPUT, "no space", 28).failure, retry_delivery=True)
        self.job_of[attempt].delivered.append(attempt)
        return Collected(exit)

    def pull_streams(self, attempt, owner, files, progress):
        size = min(progress.paid_bytes, self.pushed[attempt] - self.pulled[attempt])
        self._world.meter.download(attempt, size)
        self.pulled[attempt] += size
        if rest := self.pushed[attempt] - self.pulled[attempt]:
            raise Unpaid(min(rest, MAX_PULL_BYTES))

    def fetched_results(self):
        return self.copies | self.reached

    def drop_copies(self, attempts):
        for attempt in attempts:
            self.copies.pop(attempt, None)
            self.reached.pop(attempt, None)

    def delete_large_inputs(self, keys):
        self._world.store.delete(keys)

    def append(self, owner, path, records, unless_present, group, patience, guards):
        if self.log_errno:
            raise fault(Cause.USER_LOG, path, self.log_errno)
        written = self._logs.setdefault(path, [])
        for record in records:
            if guard := guards.get(record):
                events = self._world.schedd.all[path].events
                if [n for n in events if n in (guard.since, guard.unless)][-1:] == [guard.unless]:
                    continue
            if not (unless_present and record in written):
                written.append(record)
                if int(record[:3]) not in DETAILS:
                    self._world.schedd.all[path].events.append(int(record[:3]))
