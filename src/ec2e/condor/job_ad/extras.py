"""The attributes of a job that its owner or the site wants beside its events, and in its mail."""

from collections.abc import Mapping

from ec2e.condor.expressions import Ad, is_number
from ec2e.condor.job_ad.match import names_in
from ec2e.protocol.failures import one_line
from ec2e.protocol.source import Attributes, EventAttributes, Scalar

_SITE_KNOB = "EVENT_LOG_JOB_AD_INFORMATION_ATTRS"


def are_wanted(job: Ad, config: Mapping[str, str]) -> bool:
    return job.has("JobAdInformationAttrs") or job.has("EmailAttributes") or bool(config.get(_SITE_KNOB))


def of_job(job: Ad, changes: Attributes, config: Mapping[str, str]) -> EventAttributes:
    """Gives the wanted attributes, with the values that they have once the ad has these changes."""
    with job.overlaid(changes):
        mailed = _values(job, job.text("EmailAttributes")) or {}
        return EventAttributes(
            _values(job, job.text("JobAdInformationAttrs")), _values(job, config.get(_SITE_KNOB, "")), mailed
        )


def _values(job: Ad, names: str) -> dict[str, Scalar] | None:
    if not names.strip():
        return None
    found = {name: job.value(name) for name in names_in(names)}
    return {
        name: one_line(value) if isinstance(value, str) else value
        for name, value in found.items()
        if isinstance(value, str) or is_number(value)
    }
