"""retry_request_memory and retry_request_disk: the larger request with which a job runs again.

condor_submit writes them as transforms, which the schedd applies in place of a hold when a shadow exits.
A job on EC2 has no shadow, so the broker makes the changes that are worked out here.
"""

import contextlib
import re

from ec2e.condor.expressions import Ad, is_number, is_true, parse, words
from ec2e.protocol.source import Attributes

_OVER_ITS_LIMIT = 34
# The job's owner writes the transform and a queue superuser applies it, so it may change nothing else.
_STEP = re.compile(
    r"(?:eval)?set\s+(request(?:memory|disk|cpus)|retryrequest(?:memory|disk)index)\s+(.+)", re.I
)
_REQUIREMENTS = re.compile(r"requirements\s+(.+)", re.I)


def after_memory(job: Ad) -> dict[str, int]:
    """The changes to make if the job now goes over its memory; none if it is to be held."""
    return _changes(job, 102, "RequestMemory", "MemoryUsage")


def after_disk(job: Ad) -> dict[str, int]:
    return _changes(job, 104, "RequestDisk", "DiskUsage")


def _changes(job: Ad, subcode: int, request: str, usage: str) -> dict[str, int]:
    if not job.has("TransformOnEvict"):
        return {}
    eviction: Attributes = {
        "VacateReasonCode": _OVER_ITS_LIMIT,
        "VacateReasonSubCode": subcode,
        # The ad may not show it yet, but by then the job will have used all that it asked for.
        usage: max(job.integer(usage), job.integer(request)),
    }
    with job.overlaid(eviction):
        for name in dict.fromkeys(words(job.text("TransformOnEvict"))):
            with contextlib.suppress(ValueError):  # The schedd, too, skips what it cannot parse.
                changes = _apply(job, job.text(f"TransformBody_{name}"))
                if any(attribute.lower().startswith("request") for attribute in changes):
                    return changes
    return {}


def _apply(job: Ad, transform: str) -> dict[str, int]:
    """What one transform would change. Each of its steps sees the result of those before."""
    steps = [step for step in map(str.strip, re.split("[\n\x1e]", transform)) if step and step[0] != "#"]
    if steps and (test := _REQUIREMENTS.fullmatch(steps[0])):
        if not is_true(job.evaluate(parse(test[1]))):
            return {}
        del steps[0]
    results: dict[str, int] = {}
    for step in steps:
        if not (assignment := _STEP.fullmatch(step)):
            return {}
        with job.overlaid(results):
            value = job.evaluate(parse(assignment[2]))
        if not is_number(value) or not 0 <= value < 2**53:
            return {}
        results[assignment[1]] = int(value)
    return {name: value for name, value in results.items() if value != job.optional_integer(name)}
