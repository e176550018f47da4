"""What the broker's policy must allow, for it to sign URLs under EC2E_S3_GRANTS.

The policy has every owner's folders together. The broker alone keeps each job within its own owner's.
"""

import re
from collections.abc import Iterable, Mapping

from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.s3_urls import OWNER, Grant
from ec2e.settings import Settings

PARAMETERS = ("GrantedReads", "GrantedWrites", "GrantedBuckets", "GrantedPrefixes")
_MAX_PARAMETER_BYTES = 4096  # CloudFormation's limit


def parameters(
    settings: Settings, partition: str, own_bucket: str, kept: Mapping[str, str]
) -> dict[str, str]:
    """Gives the stack's parameters. Away from the submit host there are no routes, so its grants are kept."""
    for problem in settings.problems:
        if problem.knob.upper().endswith("_S3_GRANTS"):
            raise fault(Cause.SETTING, problem.message)
    if not settings.routes:
        return {name: kept.get(name, "") for name in PARAMETERS}
    grants = [grant for route in settings.routes.values() for grant in route.s3_grants]
    if any(grant.bucket == own_bucket for grant in grants):
        raise fault(Cause.SETTING, f"EC2E_S3_GRANTS cannot name {own_bucket}, which holds every owner's jobs")
    reads, arn = [grant for grant in grants if not grant.writes], f"arn:{partition}:s3:::"
    lists = (
        (f"{arn}{grant.bucket}/{_pattern(grant)}" for grant in reads),
        (f"{arn}{grant.bucket}/{_pattern(grant)}" for grant in grants if grant.writes),
        (f"{arn}{grant.bucket}" for grant in reads),
        map(_pattern, reads),
    )
    return dict(zip(PARAMETERS, map(_joined, lists), strict=True))


def in_words(parameters: Mapping[str, str]) -> str:
    said = []
    for verb, name in (("read", "GrantedReads"), ("write", "GrantedWrites")):
        if arns := parameters.get(name):
            said.append(f"{verb} {re.sub(r'arn:[a-z-]+:s3:::', 's3://', arns).replace(',', ', ')}")
    return "; ".join(said)


def _pattern(grant: Grant) -> str:
    """A policy can hold only some characters, so a wildcard stands for the others."""
    return re.sub(r"[^ -~]+", "*", grant.prefix.replace(OWNER, "*")) + "*"


def _joined(items: Iterable[str]) -> str:
    if len(text := ",".join(sorted(set(items)))) > _MAX_PARAMETER_BYTES:
        raise fault(Cause.SETTING, f"EC2E_S3_GRANTS has too many folders for one policy: use {OWNER} in them")
    return text
