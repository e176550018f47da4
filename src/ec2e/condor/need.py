"""How much of an instance a job needs."""

import math
import re

from ec2e.condor.expressions import Ad, is_number
from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.work import Resources

# Requests are rounded up to these, so that like jobs have one shape. The first is the startd's own.
MEMORY_STEP_MB = 128
DISK_STEP_MB = 1024
# HTCondor's default request is the size of the executable, which says nothing of what it will use.
UNSTATED_MEMORY_MB = 512

_DEFAULT_MEMORY = "ifthenelse(memoryusage=!=undefined,memoryusage,(imagesize+1023)/1024)"


def states_memory(job: Ad) -> bool:
    source = re.sub(r"\s", "", job.source("RequestMemory").lower().replace(" isnt ", "=!="))
    return source not in ("undefined", _DEFAULT_MEMORY)


def _figure(job: Ad, attribute: str, command: str) -> float:
    if not job.has(attribute):
        return 0
    value = job.value(attribute)
    if not is_number(value) or not 0 <= value < 2**53:
        raise fault(Cause.UNSUPPORTED, f"{command} = {job.source(attribute)} is not a usable number")
    return float(value)


def _rounded(figure: float, step: int) -> int:
    return max(1, math.ceil(figure / step)) * step


def of(job: Ad) -> Resources:
    """The original's WantCpus, WantMemory and WantDisk, the last two in GB, are minimums."""
    cpus = max(_figure(job, "RequestCpus", "request_cpus"), _figure(job, "WantCpus", "+WantCpus"))
    if states_memory(job):
        memory = _figure(job, "RequestMemory", "request_memory")
    else:
        memory = max(job.number("RequestMemory"), UNSTATED_MEMORY_MB)
    memory = max(memory, _figure(job, "WantMemory", "+WantMemory") * 1024)
    disk = max(
        _figure(job, "RequestDisk", "request_disk") / 1024, _figure(job, "WantDisk", "+WantDisk") * 1024
    )
    gpus = math.ceil(_figure(job, "RequestGPUs", "request_gpus"))
    return Resources(_rounded(cpus, 1), _rounded(memory, MEMORY_STEP_MB), _rounded(disk, DISK_STEP_MB), gpus)
