"""The state machine of an instance, as the broker sees it.

An instance only moves forward: one that has closed, or that the broker has given up on, never gets a job
again, whatever it reports later. Its record can go in any state, since EC2 can end it at any time.
"""

import enum
import math
from collections.abc import Callable
from typing import TypedDict, Unpack

from msgspec import Struct

from ec2e import __version__
from ec2e.broker.records.table import StateTable, Transitions
from ec2e.protocol.allowances import AllowanceGrant, Spending
from ec2e.protocol.charges import Extras, Shares, Traffic
from ec2e.protocol.disks import Volume
from ec2e.protocol.failures import Failure
from ec2e.protocol.fleet import CapacityPool
from ec2e.protocol.image import NO_FEATURES, ImageFeatures
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources

MINIMUM_SECONDS = 60  # that AWS bills of an instance, its disk and its address


class Life(enum.Enum):
    BOOTING = "booting"  # its agent has not said hello yet
    UP = "up"
    CLOSED = "closed"  # it finishes its jobs, and takes no more
    LEAVING = "leaving"  # it is powering itself off
    TERMINATING = "terminating"  # the broker has given up on it


INSTANCE_TRANSITIONS: Transitions[Life] = {
    None: (Life.BOOTING,),
    Life.BOOTING: (Life.UP, Life.CLOSED, Life.LEAVING, Life.TERMINATING, None),
    Life.UP: (Life.CLOSED, Life.LEAVING, Life.TERMINATING, None),
    Life.CLOSED: (Life.LEAVING, Life.TERMINATING, None),
    Life.LEAVING: (Life.TERMINATING, None),
    Life.TERMINATING: (None,),
}


class Hello(Struct, frozen=True):
    """What an instance's agent said in its first report."""

    version: int = 1  # of its messages; release 0.1.0 did not record it
    features: ImageFeatures = NO_FEATURES


class Credit(Struct, frozen=True, omit_defaults=True):
    """What an instance may spend, and what it has reported of that."""

    grant: AllowanceGrant = AllowanceGrant()  # the latest
    unconfirmed: dict[str, float] = {}  # by allowance: the highest `evict_at` that the agent may have instead
    spending: Spending = Spending()
    reported: float = 0.0  # when that was counted


class Instance(Struct, frozen=True, omit_defaults=True):
    id: str
    region: str
    route: str
    pool: CapacityPool
    image: str
    token: str
    room: Resources
    price: float | None
    launched: float
    billed_until: float
    life: Life
    since: float  # when `life` last changed
    boot_timeout: int = 0
    heartbeat_timeout: int = 0
    sequence: int = -1
    draining: bool = False  # it has been asked to close
    failure: Failure | None = None  # why it closed or is being terminated
    launched_by: str = ""  # the broker's release, whose agent it runs; 0.1.0 recorded none
    agent: Hello = Hello()
    volume: Volume | None = None  # None for an orphan, and for an instance of the first release
    boot_script: str = ""  # the SHA-256 of the one that it ran
    on_trial: bool = False  # it has neither started a job nor been found to be of no use
    extras: Extras = Extras()
    payers: Shares = ()  # whose jobs it was launched for, or last ran
    traffic: Traffic = Traffic()  # what has been billed of its calls
    public_key: bytes = b""  # that of its hello, which no later report replaces
    arch: str = ""
    sandboxes: str = ""  # the directory on the instance that holds its jobs' sandboxes
    credit: Credit = Credit()
    paid_boot: int | None = None  # seconds, if the limits pay for less than `boot_timeout`
    max_price: float | None = None  # above which EC2 reclaims it, if its price can change
    priced_until: float = 0.0  # after that, it may have changed

    @property
    def is_orphan(self) -> bool:
        """The broker found it running, with no record of its launch."""
        return not self.room.cpus

    @property
    def is_of_this_release(self) -> bool:
        """An instance of another release finishes its jobs, and takes no more."""
        return self.launched_by == __version__

    @property
    def has_deadline(self) -> bool:
        """Until AWS is known to have one, it gets no job."""
        return bool(self.credit.grant.deadline)

    @property
    def hourly(self) -> float | None:
        """Dollars an hour, with its disk and its address."""
        return None if self.price is None else self.price + self.extras.hourly

    @property
    def seconds_to_minimum(self) -> float:
        """What AWS would bill beyond its time so far, if it ended."""
        return max(0.0, self.launched + MINIMUM_SECONDS - self.billed_until)

    def as_priced(self, when: float = math.inf) -> "Instance":
        """Gives it with its highest price, for a time at which the real one is not known."""
        return replace(self, price=self.max_price) if self.max_price and when > self.priced_until else self


class InstanceFields(TypedDict, total=False):
    """The fields that `update` may set. `life` is not among them."""

    room: Resources
    launched: float
    billed_until: float
    boot_timeout: int
    heartbeat_timeout: int
    sequence: int
    draining: bool
    failure: Failure
    launched_by: str
    agent: Hello
    volume: Volume | None
    boot_script: str
    on_trial: bool
    extras: Extras
    payers: Shares
    traffic: Traffic
    public_key: bytes
    arch: str
    sandboxes: str
    credit: Credit
    paid_boot: int
    price: float | None
    max_price: float | None
    priced_until: float


class InstanceTable(StateTable[Instance, Life]):
    """Instances by id. `life` changes only through `become`."""

    def __init__(self, on_illegal: Callable[[str], None]) -> None:
        super().__init__(Instance, lambda instance: instance.life, INSTANCE_TRANSITIONS, on_illegal)

    def update(self, key: str, **changes: Unpack[InstanceFields]) -> Instance:  # type: ignore[override]
        return self._update(key, changes)

    def become(self, instance: str, life: Life, now: float, failure: Failure | None) -> bool:
        """Says whether that was a change. The first failure stays, since later ones follow from it."""
        old = self[instance]
        if old.life is not life:
            self._update(instance, {"life": life, "since": now, "failure": old.failure or failure})
        return old.life is not life
