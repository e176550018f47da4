"""Starts a job through its route's wrapper, as a starter does with USER_JOB_WRAPPER."""

import os
from pathlib import Path

from ec2e.agent.process import Process, Seat
from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.structs import replace
from ec2e.protocol.work import SharedPaths, Wrapper

ERROR_FILE = ".job_wrapper_failure"


def install(wrapper: Wrapper, seat: Seat, shared: SharedPaths | None) -> str:
    """Gives the program's path. The image's own file comes before the submit host's."""
    if os.path.exists(wrapper.path):
        return wrapper.path
    if wrapper.content:
        copy = Path(seat.private, "wrapper")
        copy.write_bytes(wrapper.content)
        copy.chmod(0o755)
        return str(copy)
    if shared and shared.covers(wrapper.path):
        return wrapper.path
    problem = "is not in the image, nor a file on the submit host of up to 1 MB that every user can read"
    raise fault(Cause.SETTING, f"EC2E_JOB_WRAPPER = {wrapper.path} {problem}")


def wrap(process: Process, program: str) -> Process:
    error_file = {"_CONDOR_WRAPPER_ERROR_FILE": os.path.join(process.seat.scratch, ERROR_FILE)}
    return replace(process, argv=(program, *process.argv), environment=process.environment | error_file)
