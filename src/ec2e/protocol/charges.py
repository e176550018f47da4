"""The kinds of charge on an AWS bill, their prices, and the use that is measured for them."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import astuple

from ec2e.protocol.work import Resources

GB = 2**30  # as AWS bills it
MONTH_HOURS = 730
NEGLIGIBLE_DOLLARS = 1e-5  # about 100 KB out of AWS, or two writes to S3


class Charge(enum.StrEnum):
    """The values are stored in the ledger, so they never change."""

    INSTANCE = "instance"
    MINIMUM = "minimum"  # what an instance's life lacked of one minute
    DISK = "disk"
    ADDRESS = "address"
    DATA_OUT = "data-out"
    INTER_REGION = "inter-region"
    INTER_ZONE = "inter-zone"
    NAT = "nat"
    INTERNET = "internet"
    S3_STORAGE = "s3-storage"
    S3_REQUESTS = "s3-requests"
    SQS_REQUESTS = "sqs-requests"


# Each charge's unit, as on AWS's invoices.
UNITS = {
    Charge.INSTANCE: "hours",
    Charge.MINIMUM: "hours",
    Charge.DISK: "GB-months",
    Charge.ADDRESS: "hours",
    Charge.DATA_OUT: "GB",
    Charge.INTER_REGION: "GB",
    Charge.INTER_ZONE: "GB",
    Charge.NAT: "GB",
    Charge.INTERNET: "GB",
    Charge.S3_STORAGE: "GB-months",
    Charge.S3_REQUESTS: "requests",
    Charge.SQS_REQUESTS: "requests",
}


class Amount(NamedTuple):
    dollars: float = 0.0
    quantity: float = 0.0  # in the charge's unit


Amounts = dict[str, Amount]  # by Charge


def added(one: Amounts, other: Amounts) -> Amounts:
    total = dict(one)
    for charge, amount in other.items():
        old = total.get(charge)
        total[charge] = Amount(old[0] + amount[0], old[1] + amount[1]) if old else amount
    return total


def scaled(amounts: Amounts, factor: float) -> Amounts:
    return {charge: Amount(a.dollars * factor, a.quantity * factor) for charge, a in amounts.items()}


class Rates(Struct, frozen=True):
    """Dollars for all but instance time. The defaults are AWS's list prices in us-east-1."""

    disk: float = 0.08  # a GB-month of gp3
    disk_throughput: float = 0.04  # a MiB/s-month, beyond what gp3 includes
    disk_iops: float = 0.005  # an IOPS-month, likewise
    address: float = 0.005  # an hour of a public IPv4 address
    data_out: float = 0.09  # a GB from AWS to the submit host
    inter_region: float = 0.02  # a GB between an instance and the bucket's region
    nat: float | None = None  # a GB through a NAT gateway. With None, the route's subnets tell
    s3_storage: float = 0.023  # a GB-month
    s3_writes: float = 0.005  # 1,000 PUT, POST or LIST requests
    s3_reads: float = 0.0004  # 1,000 other requests
    sqs_requests: float = 0.40  # a million
    internet: float = 0.09  # a GB that a job sends itself
    nat_gateway: float = 0.045  # a GB, where the subnets tell of one
    cpu_credits: float = 0.05  # a vCPU-hour of a burstable type, beyond its baseline
    inter_zone: float = 0.02  # a GB, half of it charged at each end

    def of_download(self, size: int) -> float:
        """Gives the dollars for this many bytes to the submit host."""
        return size / GB * self.data_out


class NatUse(Struct, frozen=True, omit_defaults=True):
    """Which of an instance's traffic passes a NAT gateway, by its subnet's route table."""

    to_internet: bool = False
    to_s3: bool = False
    crosses_zones: bool = False  # the gateway may be in another zone

    def prices(self, rates: Rates, is_in_buckets_region: bool) -> tuple[float, float]:
        """Gives dollars for a GB to or from the internet, and S3. An endpoint serves only its own region."""
        if rates.nat is not None:
            return rates.nat, rates.nat
        to_s3 = self.to_s3 if is_in_buckets_region else self.to_internet
        price = rates.nat_gateway + rates.inter_zone * self.crosses_zones
        return price * self.to_internet, price * to_s3


class Extras(Struct, frozen=True, omit_defaults=True):
    """What one instance costs beside its own price, in dollars an hour."""

    disk_gb: int = 0
    disk: float = 0.0
    address: float = 0.0
    requested_mb: int = 0  # the request_disk of the jobs that it was launched for
    requested_disk: float = 0.0  # the part of `disk` that it would not have without those requests
    nat: NatUse = NatUse()

    @property
    def hourly(self) -> float:
        return self.disk + self.address


def shares(needs: Sequence[Resources], room: Resources) -> list[float]:
    """Each job pays for its largest fraction of cpus, memory or GPUs, and together at most the whole."""
    fractions = [
        max(
            need.cpus / max(room.cpus, 1),
            need.memory_mb / max(room.memory_mb, 1),
            need.gpus / max(room.gpus, 1),
        )
        for need in needs
    ]
    scale = max(1.0, sum(fractions))
    return [fraction / scale for fraction in fractions]


class Payer(Struct, frozen=True):
    """Whom some spend is for."""

    owner: str
    project: str = ""
    group: str = ""  # the accounting group


Shares = tuple[tuple[Payer, float], ...]  # the weights need not add up to 1

_Count = Annotated[int, Meta(ge=0, le=2**53)]


class Traffic(Struct, frozen=True, omit_defaults=True):
    """Calls to S3 and SQS, as AWS counts them, and what jobs send themselves."""

    s3_writes: _Count = 0
    s3_reads: _Count = 0
    sqs_requests: _Count = 0
    bytes_received: _Count = 0  # by the caller
    bytes_sent: _Count = 0
    internet_bytes: _Count = 0
    fetched_bytes: _Count = 0  # by jobs, from the internet. Only a NAT gateway charges for them
    private_bytes: _Count = 0  # that jobs fetch from other subnets, which may be in other zones

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "Traffic") -> "Traffic":
        """No count goes below zero."""
        return Traffic(*(max(0, a - b) for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __bool__(self) -> bool:
        return any(astuple(self))


CHARGED_ATTEMPT: ContextVar[str] = ContextVar("charged attempt", default="")


@contextlib.contextmanager
def charged_to(attempt: str) -> Iterator[None]:
    """This thread's calls to AWS are counted as the attempt's. An empty id means no job's."""
    token = CHARGED_ATTEMPT.set(attempt)
    try:
        yield
    finally:
        CHARGED_ATTEMPT.reset(token)
