"""concurrency_limits: the named amounts that a job holds while it runs."""

import contextlib
import math
import re

from ec2e.condor.expressions import Ad, words
from ec2e.protocol.failures import Cause, fault

MAX_LIMITS = 32
_NAME = re.compile(r"[a-z_]\w{0,99}(\.[a-z_]\w{0,99})?", re.ASCII)


def parse_limits(text: str) -> tuple[tuple[str, float], ...]:
    """As the negotiator does, it ignores case and a name that is not valid, and takes a bad amount for 1."""
    amounts: dict[str, float] = {}
    for word in words(text.lower()):
        name, _, stated = word.partition(":")
        amount = 1.0
        with contextlib.suppress(ValueError):
            amount = float(stated) if 0 < float(stated) < math.inf else 1.0
        if _NAME.fullmatch(name):
            amounts[name] = amounts.get(name, 0.0) + amount
    return tuple(sorted(amounts.items()))


def of_job(job: Ad, slot: Ad) -> tuple[tuple[str, float], ...]:
    text = job.value("ConcurrencyLimits", slot)
    if not isinstance(text, str):
        source = job.source("ConcurrencyLimits")
        raise fault(Cause.UNSUPPORTED, f"concurrency_limits_expr = {source} is not a string on an EC2 slot")
    if len(limits := parse_limits(text)) > MAX_LIMITS:
        raise fault(
            Cause.UNSUPPORTED, f"concurrency_limits has {len(limits)} names, and the most is {MAX_LIMITS}"
        )
    return limits
