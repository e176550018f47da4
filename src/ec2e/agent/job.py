"""The I/O of one attempt: its directory, its files and its process."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ec2e.agent import process, processes
from ec2e.agent.accounts import Account
from ec2e.agent.actions import Terms
from ec2e.agent.containers import Containers
from ec2e.agent.process import Process, Seat
from ec2e.agent.slots import Run, Slots
from ec2e.protocol.manifest import MB
from ec2e.protocol.messages import Exit, Stream, Usage
from ec2e.protocol.ports import Progress
from ec2e.sandbox.instance import Sandbox

# The starter gives each job its own where it can.
SHARED_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm", "/run/lock")


class Job:
    def __init__(self, sandbox: Sandbox, seat: Seat, account: Account, containers: Containers) -> None:
        self._sandbox = sandbox
        self._work = sandbox.work
        self._seat = seat
        self._account = account
        self._containers = containers
        self._container_options: list[str] = []
        self._run: Run | None = None
        self._run_began = 0.0
        self._signalled = False
        self._usage = Usage()  # of the runs that are over: a checkpoint ends one
        self._peak_kb = 0
        # Held by whatever works as the account beside the job, and by whatever would cut that work short.
        self._helper_lock = threading.Lock()

    def prepare(self, progress: Progress) -> Terms:
        work, seat = self._work, self._seat
        self._account.make_directory(seat.scratch, process.ad_files(work, seat))
        self._usage = Usage(input_bytes=self._sandbox.unpack(self._account.name, seat.scratch, progress))
        if work.container:
            self._container_options = self._containers.prepare(work.container, seat, self._account, progress)
        return Terms(
            kill_signal=work.kill_signal,
            vacate_seconds=work.vacate_seconds,
            checkpoint_exit_code=work.checkpoint_exit_code,
            checkpoint_on_evict=work.checkpoint_on_evict,
            limit_memory=work.limit_memory,
            streams=work.files.stream_stdout or work.files.stream_stderr,
        )

    def run(self, slots: Slots) -> Exit | None:
        self._run_began = time.monotonic()
        run = self._run = Run(self._account, self._describe, contained=self._work.container is not None)
        try:
            exit = None if self._signalled else slots.run(run)
        finally:
            self._run, wall = None, time.monotonic() - self._run_began
            if run.main:
                processes.kill_tree(run.main)
            with self._helper_lock:
                processes.kill_account(self._account)
        if exit is None:
            return None
        self._peak_kb = max(self._peak_kb, exit.usage.rss_kb)
        self._usage = self._usage_with(exit.usage.user_cpu, exit.usage.system_cpu, wall)
        return replace(exit, usage=self._usage)

    def signal(self, number: int) -> None:
        self._signalled = True
        if run := self._run:
            run.signal(number)

    def measure_memory(self, census: Mapping[int, list[int]]) -> int:
        """In megabytes."""
        if not (run := self._run) or not run.main:
            return 0
        members = processes.family(run.main, self._account, census)
        held = processes.held_bytes(members, self._work.need.memory_mb * MB)
        self._peak_kb = max(self._peak_kb, held // 1024)
        return held // MB

    def measure_usage(self) -> Usage | None:
        if not (run := self._run) or not run.main:
            return None
        user, system = processes.cpu_seconds(processes.family(run.main, self._account, processes.census()))
        return self._usage_with(user, system, time.monotonic() - self._run_began)

    def push_streams(self) -> bool:
        with self._helper_lock:
            return self._sandbox.push_streams()

    def tail(self, stream: Stream, offset: int) -> tuple[int, bytes]:
        return self._sandbox.tail(stream, offset)

    def upload_checkpoint(self, evicted: bool) -> None:
        self._sandbox.upload_checkpoint(Progress(), evicted=evicted)

    def upload_result(self, exit: Exit, progress: Progress) -> Usage:
        return replace(exit.usage, output_bytes=self._sandbox.upload_result(exit, progress))

    def clean(self) -> None:
        with self._helper_lock:
            self._sandbox.close()
            if self._work.container or self._work.files.plugins:
                processes.kill_account(self._account)  # the user's code ran outside the run too
        paths = [self._seat.scratch, self._seat.aside]
        paths += _litter(self._account.uid) if self._account.dedicated else []
        # Unlike shutil, rm copes with any depth. Without root, it stops at what the job has locked.
        remove = ["rm", "-rf", "--one-file-system", "--", *paths]
        if subprocess.run(remove, stderr=subprocess.DEVNULL).returncode:
            self._account.run(["chmod", "-R", "u+rwX", "--", *paths])
            subprocess.run(remove, check=True)

    def _describe(self, starter: dict[str, str]) -> Process:
        plain = process.describe(self._work, self._sandbox.layout, self._seat, starter)
        if self._work.container is None:
            return plain
        return self._containers.wrap(plain, self._work.container, self._container_options)

    def _usage_with(self, user: float, system: float, wall: float) -> Usage:
        du = subprocess.run(["du", "-skx", self._seat.scratch], capture_output=True).stdout
        return replace(
            self._usage,
            user_cpu=self._usage.user_cpu + user,
            system_cpu=self._usage.system_cpu + system,
            wall=self._usage.wall + wall,
            rss_kb=self._peak_kb,
            disk_kb=int(du.partition(b"\t")[0] or 0),
        )


def _litter(uid: int) -> list[str]:
    found = []
    for directory in map(Path, SHARED_DIRECTORIES):
        for path in directory.glob("*"):
            with contextlib.suppress(OSError):
                if path.lstat().st_uid == uid:
                    found.append(str(path))
    return found
