"""Files in and out of a job on a warm instance, against boto3's managed transfer to the same server."""

import filecmp
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import boto3

from benchmarks import usage
from benchmarks.figure import Figure
from benchmarks.jobs import Batch, fleet_of, warm_instance
from benchmarks.usage import MB
from ec2e.aws.parts import PART_BYTES
from ec2e.emulator import records
from ec2e.emulator.emulator import Emulator

LARGE_MB = 2048
SMALL_FILES, SMALL_BYTES = 10_000, 4096
SHARED_MB, SHARING_JOBS, SHARING_INSTANCES = 500, 50, 2
_DISK = "request_disk = 5GB"
_THERE_AND_BACK = "mv input output"
_OUTPUT = f"{_DISK}\ntransfer_output_files = output"


def _fill(path: Path, megabytes: int) -> None:
    """With bytes that do not compress."""
    with path.open("wb") as file:
        file.writelines(os.urandom(MB) for _ in range(megabytes))
        os.fsync(file)


def _timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def _boto3_seconds(emulator: Emulator, path: Path) -> float:
    """A job's files go up and down on the way in, and again on the way out: twice what is timed here."""
    session = boto3.Session(records.ACCESS_KEYS["observer"], records.SECRET_KEY)
    s3, copy = session.client("s3", records.REGION, endpoint_url=emulator.endpoint), path.with_name("copy")
    seconds = _timed(lambda: s3.upload_file(str(path), records.BUCKET, "baseline"))
    seconds += _timed(lambda: s3.download_file(records.BUCKET, "baseline", str(copy)))
    s3.delete_object(Bucket=records.BUCKET, Key="baseline")
    copy.unlink()
    return 2 * seconds


def _tar_seconds(files: Path) -> float:
    """What the file system alone takes: no network, no checksum and no sync."""
    with tempfile.TemporaryDirectory(dir=files.parent) as copy:
        command = ["sh", "-c", 'tar c . | tar x -C "$0"', copy]
        return 2 * _timed(lambda: subprocess.run(command, cwd=files, check=True))


def _against(baseline: float, times: float, emulator: Emulator, job: Batch) -> Iterator[Figure]:
    empty = statistics.median(Batch(emulator.pool, commands=_DISK).run() for _ in range(3))
    before = usage.cpu_seconds(emulator.pool, emulator)
    with usage.watching_memory(emulator) as peaks:
        seconds = job.run() - empty
    used = usage.cpu_seconds(emulator.pool, emulator) - before
    yield Figure("EC2E, less the time of a trivial job", seconds, "s")
    yield Figure("  against boto3", seconds / baseline, "times", at_most=times)
    yield Figure("  largest EC2E process", max(peaks), "MB", at_most=200)
    yield Figure("  CPU of EC2E", usage.of_ec2e(used), "s")
    yield Figure("  CPU of the emulated AWS", used["emulated AWS"], "s")


def large_file(scale: float) -> Iterator[Figure]:
    with warm_instance(_DISK) as emulator:
        job, megabytes = Batch(emulator.pool, 1, _THERE_AND_BACK, _OUTPUT), round(LARGE_MB * scale)
        _fill(job.directory / "input", megabytes)
        baseline = _boto3_seconds(emulator, job.directory / "input")
        yield Figure(f"boto3, {megabytes:,} MB in and out", baseline, "s")
        yield from _against(baseline, 1.3, emulator, job)
        if not filecmp.cmp(job.directory / "input", job.directory / "output", shallow=False):
            raise RuntimeError("the file came back changed")


def small_files(scale: float) -> Iterator[Figure]:
    with warm_instance(_DISK) as emulator:
        job, count = Batch(emulator.pool, 1, _THERE_AND_BACK, _OUTPUT), round(SMALL_FILES * scale)
        files, whole = job.directory / "input", job.directory / "whole"
        files.unlink()
        files.mkdir()
        contents = {f"{number:05}": os.urandom(SMALL_BYTES) for number in range(count)}
        for name, data in contents.items():
            (files / name).write_bytes(data)
        whole.write_bytes(b"".join(contents.values()))
        os.sync()
        baseline = _boto3_seconds(emulator, whole)
        yield Figure(f"boto3, {count:,} files' bytes as one object", baseline, "s")
        yield Figure("tar, copying the files there and back", _tar_seconds(files), "s")
        yield from _against(baseline, 3, emulator, job)
        if {path.name: path.read_bytes() for path in (job.directory / "output").iterdir()} != contents:
            raise RuntimeError("the files came back changed")


def shared_input(scale: float) -> Iterator[Figure]:
    """Counted in parts, so a transfer that is broken off shows as a fraction."""
    with Emulator(fleet_of(SHARING_INSTANCES)) as emulator:
        megabytes = max(10, round(SHARED_MB * scale))
        batch = Batch(emulator.pool, SHARING_JOBS, f"test $(stat -c %s input) = {megabytes * MB}")
        _fill(batch.directory / "input", megabytes)
        batch.run()
        calls = [call for call in emulator.cloud.calls() if "/shared/" in call.resource]
    parts = math.ceil(megabytes * MB / PART_BYTES)
    sent = sum(call.operation == "UploadPart" for call in calls)
    reads = Counter(call.who for call in calls if call.operation == "GetObject")
    yield Figure(f"uploads of {megabytes} MB that {SHARING_JOBS} jobs share", sent / parts, at_most=1)
    yield Figure(f"most downloads by one of {len(reads)} instances", max(reads.values()) / parts, at_most=1)
