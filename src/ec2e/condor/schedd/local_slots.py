"""Asks which jobs the local pool's free slots could run. A child process asks, as a collector can hang."""

import subprocess
import sys
from collections.abc import Sequence

from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.work import JobId

TIMEOUT = 15.0


def match(jobs: Sequence[JobId]) -> frozenset[JobId]:
    command = [sys.executable, "-P", "-m", "ec2e.condor.schedd.local_match"]
    try:
        done = subprocess.run(
            command, input=" ".join(jobs), capture_output=True, errors="replace", timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise fault(
            Cause.OUTAGE, f"the collector or the schedd did not answer within {TIMEOUT:g} s"
        ) from None
    if done.returncode:
        raise fault(Cause.OUTAGE, done.stderr.strip().rpartition("\n")[2])
    return frozenset(done.stdout.split())
