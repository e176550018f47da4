"""The process behind `questions.concurrency`. It prints each limit's size, and the pool's use of it."""

import collections
import sys

import htcondor2
import msgspec

from ec2e.condor.expressions import Ad, is_number, parse
from ec2e.condor.job_ad.concurrency import parse_limits
from ec2e.protocol.source import LimitUse

_NO_LIMIT = 2308032  # the negotiator's default
_HELD = ("ConcurrencyLimits", "PreemptingConcurrencyLimits")


def uses(broker: str, names: list[str]) -> dict[str, LimitUse]:
    """The broker counts its own attempts, which is sooner than the collector could."""
    collector = htcondor2.Collector()
    others = f'({" || ".join(f"{name} =!= undefined" for name in _HELD)}) && EC2Broker =!= "{broker}"'
    used: dict[str, float] = collections.defaultdict(float)
    for slot in map(Ad, collector.query(htcondor2.AdType.Startd, others, list(_HELD))):
        for name, amount in parse_limits(",".join(map(slot.text, _HELD))):
            used[name] += amount
    negotiators = collector.query(htcondor2.AdType.Negotiator)
    knobs = htcondor2.RemoteParam(negotiators[0]) if negotiators else htcondor2.param

    def size(name: str) -> float:
        scope = [f"CONCURRENCY_LIMIT_DEFAULT_{name.rpartition('.')[0]}"] if "." in name else []
        for knob in (f"{name}_LIMIT", *scope, "CONCURRENCY_LIMIT_DEFAULT"):
            if is_number(value := Ad.of({}).evaluate(parse(str(knobs.get(knob.upper(), ""))))):
                return float(value)
        return _NO_LIMIT

    return {name: LimitUse(size(name), used[name]) for name in names}


if __name__ == "__main__":
    broker_id, *asked = sys.stdin.read().split()
    sys.stdout.buffer.write(msgspec.json.encode(uses(broker_id, asked)))
