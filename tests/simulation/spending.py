"""One seeded run in which jobs want more than the limits give, while things go wrong.

Every timeout is the default. The cloud's meter is the judge.
"""

import dataclasses
import logging
from random import Random

from ec2e.agent.actions import Notices, Terms
from ec2e.protocol.charges import GB
from ec2e.protocol.fleet import MAX_SPOT_RISE, Market, boot_seconds
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.path_steps import MAX_WRITE_BYTES
from ec2e.protocol.source import Status
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from ec2e.settings.knobs import ROUTE_KNOBS
from tests.fakes.machine import Script
from tests.simulation.billed_calls import BusyScript, bill_calls
from tests.simulation.meter import check_ceilings
from tests.simulation.schedd import Job
from tests.simulation.spot_market import MovingSpotMarket
from tests.simulation.world import run_together, site_of

log = logging.getLogger(__name__)

GBIT = 125e6  # bytes a second
FOR_EVER = 1e6  # seconds
DEFAULT_TIMES = {
    knob: ROUTE_KNOBS[knob].default for knob in ("IDLE_TIMEOUT", "BOOT_TIMEOUT", "HEARTBEAT_TIMEOUT")
}
LAB = {"PROJECTS": "lab", "PROJECT_LAB_MEMBERS": "alice bob"}
BUDGETS = (
    "MONTHLY_BUDGET",
    "OWNER_MONTHLY_BUDGET",
    "ROUTE_EC2_MONTHLY_BUDGET",
    "PROJECT_LAB_MONTHLY_BUDGET",
    "PROJECT_LAB_LIFETIME_BUDGET",
)
CAPS = ("max_cost", "max_cluster_cost")
STORM = 400.0  # seconds in which jobs arrive and things go wrong
AFTERMATH = 900.0


def every(world, seconds, call):
    def again():
        call()
        world.later(seconds, again)

    world.later(seconds, again)


def judged_site(count, seed=0, **knobs):
    worlds = site_of(count, seed, **DEFAULT_TIMES | LAB | knobs)
    every(worlds[0], 10, lambda: check_ceilings(*worlds))
    return worlds


def judged_world(**knobs):
    return judged_site(1, **knobs)[0]


def release_periodically(world):
    """As `periodic_release = true` does."""
    every(world, 20, lambda: [world.schedd.release(job) for job in list(world.schedd.queue.values())])


def hang_boots(world, count):
    """The next instances get no further than the user data's timer."""
    boot, hangs = world.ec2._boot, iter(range(count))

    def power_off(instance):
        if instance.ended is None:
            world.ec2.end(instance)
            instance.info = replace(instance.info, powered_off=True, ended=world.now)

    def hang(instance):
        if next(hangs, None) is None:
            return boot(instance)
        end = instance.info.launched + boot_seconds(instance.route.boot_timeout, instance.paid_wait)
        world.later(end - world.now, power_off, instance)

    world.ec2._boot = hang


class Spending:
    def __init__(self, seed):
        random = Random(seed)
        moves_bytes = seed % 2 == 1
        dollars = random.choice([1, 5, 20] if moves_bytes else [0.005, 0.02, 0.06])
        self.limits = dict.fromkeys(random.sample(BUDGETS + CAPS, random.choice([1, 1, 2])), dollars)
        budgets = {knob: dollars for knob in self.limits if knob in BUDGETS}
        market = random.choice(["spot", "on-demand"])
        # These seeds are billed for every call too. Its draws are apart, so they change no other.
        calls = Random(f"calls {seed}") if seed % 5 in (0, 2) else None
        region = {"ROUTE_EC2_REGION": "us-west-2"} if calls and calls.random() < 0.5 else {}
        self.worlds = judged_site(3 if seed % 3 == 2 else 1, seed, MARKET=market, **budgets, **region)
        self.world = self.worlds[0]
        self.hosts = [SubmitHost(world, random, self.limits, moves_bytes, calls) for world in self.worlds]
        if market == "spot" and seed % 10 == 4:
            self._move_spot_prices(Random(f"spot {seed}"))

    def _move_spot_prices(self, random):
        markets = [MovingSpotMarket(world) for world in self.worlds]
        for _ in range(random.randint(1, 2)):
            when, factor = random.uniform(0, STORM), random.choice([0.8, MAX_SPOT_RISE, MAX_SPOT_RISE, 3])
            for world, market in zip(self.worlds, markets, strict=True):
                world.later(when, market.change, factor)

    def run(self):
        run_together(self.worlds, STORM + AFTERMATH)
        check_ceilings(*self.worlds)
        return self.worlds


class SubmitHost:
    """The jobs and the faults of one broker."""

    def __init__(self, world, random, limits, moves_bytes, calls):
        self.calls = calls
        if calls:
            bill_calls(world)
        self.world, self.random, self.limits, self.moves_bytes = world, random, limits, moves_bytes
        self.dollars = min(limits.values())
        world.queues.duplicates, world.queues.delays = random.choice([0, 0.3]), random.choice([0, 0.3])
        world.lost_replies, world.crashes = random.choice([0, 0, 0.05]), random.choice([0, 0, 0.02])
        world.ec2.boot_seconds = random.choice([5, 40])
        world.files.has_room_for_copies = random.choice([False, True])
        for number in range(random.randint(1, 6)):
            world.later(random.choice([0, random.uniform(0, STORM)]), world.schedd.submit, self._job(number))
        if random.random() < 0.5:
            release_periodically(world)
        faults = [name for name in sorted(dir(self)) if name.startswith("fault_")]
        for _ in range(random.randint(0, 4)):
            world.later(random.uniform(0, STORM), self._happen, random.choice(faults))

    def _job(self, number):
        choice = self.random.choice
        moved = {}
        if self.moves_bytes:
            moved = choice(
                [
                    {"output_bytes": int(choice([0.3, 0.8, 200]) * self.dollars / 0.09 * GB)},
                    {"stream_rate": choice([0.1, 1]) * GBIT},
                    {"internet_rate": choice([0.1, 1, 5]) * GBIT},
                ]
            )
        script = Script(
            choice([5, 100] if "output_bytes" in moved else [100, FOR_EVER, FOR_EVER]),
            terms=Terms(checkpoint_on_evict=choice([False, True]), streams="stream_rate" in moved),
            ignores_signal=choice([False, True]),
            upload_seconds=choice([0, 3, 200]),
            **moved,
        )
        caps = {cap: self.dollars for cap in self.limits if cap in CAPS}
        need = Resources(choice([1, 2, 4, 8]), 1000, 100)
        if self.calls and self.calls.random() < 0.6:
            script = self._busy(script)
        features = ImageFeatures(fuse=script.terms.shared_paths)
        return Job(
            f"1.{number}", choice(["alice", "bob"]), need, script, project="lab", features=features, **caps
        )

    def _busy(self, script):
        """Each kind spends fast enough to reach its limit."""
        choice = self.calls.choice
        if self.moves_bytes:
            kinds = [
                {"write_sizes": (MAX_WRITE_BYTES,) * choice([1, 8]), "write_pause": 0.5},
                {"connection_rate": choice([0.1, 1]) * GBIT},
                {"request_rate": choice([300, 3000])},
            ]
        else:
            kinds = [
                {"write_sizes": (choice([10, 150_000]),), "write_pause": choice([0.25, 1])},
                {"connection_rate": 500_000},
                {"request_rate": 10},
            ]
        kind = choice(kinds)
        terms = replace(script.terms, shared_paths="write_sizes" in kind)
        return dataclasses.replace(BusyScript(**vars(script)), terms=terms, **kind)

    def _happen(self, fault):
        log.info("%s: %s", self.world.names.broker, fault)
        getattr(self, fault)()

    def _for_a_while(self, target, name):
        setattr(target, name, True)
        self.world.later(self.random.choice([10, 200, FOR_EVER]), setattr, target, name, False)

    def _some_instance(self):
        booted = [instance for instance in self.world.ec2.alive.values() if instance.machine]
        return self.random.choice(booted) if booted else None

    def fault_broker_restarts(self):
        self.world.kill_broker(down_for=2)

    def fault_broker_is_down(self):
        self.world.kill_broker(down_for=self.random.choice([200, 600, None]))

    def fault_database_lost(self):
        self.world.kill_broker(down_for=self.random.choice([2, 200]))
        self.world.disk = {}

    def fault_outage(self):
        self._for_a_while(self.world, "outage")

    def fault_schedd_down(self):
        self._for_a_while(self.world.schedd, "down")

    def fault_output_is_unwritable(self):
        self._for_a_while(self.world.files, "disk_full")

    def fault_mount_hangs(self):
        owner, hung = self.random.choice(["alice", "bob"]), self.world.files.hung
        hung.add(owner)
        self.world.later(self.random.choice([60, FOR_EVER]), hung.discard, owner)

    def fault_crash_in_a_download(self):
        world, download = self.world, self.world.meter.download
        crashes = iter(range(self.random.choice([1, 20])))

        def cut_short(attempt, size):
            download(attempt, size)
            if size and world.broker and next(crashes, None) is not None:
                world.kill_broker(down_for=2)

        world.meter.download = cut_short

    def fault_instance_hangs(self):
        if instance := self._some_instance():
            instance.machine = None

    def fault_boots_hang(self):
        hang_boots(self.world, 3)

    def fault_instance_vanishes(self):
        if instance := self._some_instance():
            self.world.ec2.end(instance)

    def fault_spot_notice(self):
        if (instance := self._some_instance()) and instance.info.pool.market is Market.SPOT:
            instance.machine.notices = Notices(reclaim="terminate")
            self.world.later(120, self.world.ec2.end, instance, True)

    def fault_user_holds_and_releases(self):
        schedd = self.world.schedd
        for job in [job for job in schedd.queue.values() if job.status is Status.RUNNING]:
            schedd.hold(job)
            self.world.later(5, schedd.release, job)
