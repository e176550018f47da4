"""Job ads as they would be once submitted and routed, made without changing the queue."""

import getpass
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from ec2e.condor.expressions import Ad
from ec2e.protocol.failures import Cause, fault

Sources = dict[str, str]  # each attribute's text, by name

# A factory's dry run describes the cluster, and none of its jobs. The commands below turn the factory off.
_NO_FACTORY = ("max_materialize=", "max_idle=", "materialize_max_idle=")
_ROUTER_ONLY = re.compile(r"^[ \t]*(REQUIREMENTS|UNIVERSE)[ \t]+[^=\s].*$", re.I | re.M)
_EDIT = re.compile(r"^[ \t]*(SET|DEFAULT|EVALSET|COPY|RENAME|DELETE)[ \t]+(?!EC2Route\b)", re.I | re.M)


def dry_run(path: str, assignments: Sequence[str]) -> list[Sources]:
    """It runs condor_submit, so a submit file's own `include command` runs as it would then."""
    appended = [word for command in _NO_FACTORY for word in ("-append", command)]
    with tempfile.NamedTemporaryFile("r", errors="replace") as ads:
        command = ["condor_submit", "-dry-run", ads.name, *assignments, "-file", path, *appended]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            raise fault(Cause.UNSUPPORTED, f"condor_submit refuses {path}: {' '.join(done.stderr.split())}")
        blocks = _parsed(ads.read())
    jobs: list[Sources] = []
    cluster: Sources = {}
    for block in blocks:  # A cluster's first job is whole, and the others have only how they differ.
        if "ClusterId" in block:
            cluster = block | {"Owner": f'"{getpass.getuser()}"'}
        if "ProcId" in block:
            jobs.append(cluster | {name: text for name, text in block.items() if name != "Owner"})
    return jobs


def routed(jobs: Sequence[Sources], router_name: str, route: str, config: Mapping[str, str]) -> list[Ad]:
    """Makes the route's edits, with HTCondor's own tool if there are any beside its stamp."""
    rules = config[f"JOB_ROUTER_ROUTE_{router_name}".upper()]
    if _EDIT.search(rules):
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(f"{_ROUTER_ONLY.sub('', rules)}\n")
            file.flush()
            text = "\n".join("".join(f"{name} = {text}\n" for name, text in job.items()) for job in jobs)
            command = ["condor_transform_ads", "-rules", file.name, "-in:long", "-"]
            done = subprocess.run(command, input=text, capture_output=True, errors="replace")
        # It exits with 1 at the end of its input, even when all went well.
        if len(edited := _parsed(done.stdout)) != len(jobs):
            raise fault(Cause.SETTING, f"the edits of route {route} cannot be made: {done.stderr.strip()}")
        jobs = edited
    return [Ad.of(job | {"EC2Route": f'"{route}"'}) for job in jobs]


def _parsed(text: str) -> list[Sources]:
    blocks = (re.findall(r"^([A-Za-z_]\w*) ?= ?(.*)$", block, re.M) for block in text.split("\n\n"))
    return [dict(pairs) for pairs in blocks if pairs]
