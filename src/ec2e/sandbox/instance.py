"""An attempt's files on the instance. Calls block, may come from any thread, and fail by raising Fault.

Those that take a Progress raise Cancelled soon after it is cancelled.
"""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ec2e.protocol.messages import Exit, Placement, Stream
from ec2e.protocol.names import Names
from ec2e.protocol.ports import Progress, Store
from ec2e.protocol.work import Work
from ec2e.sandbox.helper import Helper


class Layout(Struct, frozen=True):
    """What things are called in the sandbox: relative to the scratch directory, or absolute in the image."""

    command: str  # empty for a container's own entry point
    stdin: str  # /dev/null if there is none
    stdout: str  # never /dev/null unless the job discards it; the starter must append, for a resume's sake
    stderr: str  # the same as stdout when the job sends both to one file
    proxy: str | None


class Sandbox:
    """One attempt's files, from InstanceSide.open until close."""

    work: Work
    layout: Layout

    def unpack(self, account: str, scratch: str, progress: Progress) -> int:
        """Fills the starter's scratch directory: inputs, URLs, then a checkpoint. Returns the bytes that came.

        The methods below act as this account, in this directory.
        """
        raise NotImplementedError

    def write_file(self, name: str, data: bytes) -> None:
        """Replaces a small file, such as .machine.ad. It is never taken for output."""
        raise NotImplementedError

    def upload_result(self, exit: Exit, progress: Progress) -> int:
        """Puts the exit and the output in S3, and returns the output's bytes. It can be repeated.

        Missing output is no Fault here: it travels in the result, and the broker holds the job.
        """
        raise NotImplementedError

    def upload_checkpoint(self, progress: Progress, *, evicted: bool) -> None:
        """Replaces the attempt's checkpoint, whole or not at all. The job must not be running."""
        raise NotImplementedError

    def push_streams(self) -> bool:
        """Uploads what is new in streamed stdout and stderr, and says whether there was any."""
        raise NotImplementedError

    def tail(self, stream: Stream, offset: int) -> tuple[int, bytes]:
        """Up to MAX_TAIL_BYTES from `offset` (negative: from the end), and where they start."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees what `open` kept. Call it however the attempt ends."""


class InstanceSide:
    def __init__(
        self,
        helper: Helper,
        store: Store,
        names: Names,
        cache_dir: Path,
        cache_mb: int,
        plugins: Sequence[str] = (),
    ) -> None:
        """`cache_dir` is made, for the agent alone. `plugins` are the programs in FILETRANSFER_PLUGINS."""

    def open(self, placement: Placement, progress: Progress) -> Sandbox:
        """Downloads the attempt's input, which needs no slot yet. Fault(LOST) if S3 does not have it."""
        raise NotImplementedError
