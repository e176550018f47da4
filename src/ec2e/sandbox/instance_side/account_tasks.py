"""What the helper does on an instance, in a scratch directory and as the job's account."""

import contextlib
import errno
import functools
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable

from msgspec import Struct

from ec2e.protocol import credentials, manifest
from ec2e.protocol.credentials import Secrets
from ec2e.protocol.failures import Cause, Failure, Fault, fault
from ec2e.protocol.manifest import (
    BLOCK_BYTES,
    LARGE_BYTES,
    MAX_KEPT_BYTES,
    MB,
    Checkpoint,
    Directory,
    Input,
    Shared,
)
from ec2e.protocol.messages import Count, Exit
from ec2e.protocol.work import Files
from ec2e.sandbox.file_helper.channel import Channel
from ec2e.sandbox.format import archive, rules
from ec2e.sandbox.format.errors import READING, WRITING, blame
from ec2e.sandbox.format.file_writer import FileWriter, write_all
from ec2e.sandbox.format.listing import Item, Listing
from ec2e.sandbox.format.parallel import SharedDigest
from ec2e.sandbox.instance_side import plugins
from ec2e.sandbox.instance_side.plugins import Plugin, Plugins, UrlTransfer

Catalog = dict[bytes, tuple[int, int, int]]  # the files at the top of the sandbox: inode, size and mtime


class Unpacked(Struct, frozen=True):
    size: Count
    catalog: Catalog


def _enter(scratch: str) -> None:
    with blame(Cause.INTERNAL, "entering"):
        if not os.access(scratch, os.R_OK | os.X_OK):  # The job has shut its own directory.
            os.chmod(scratch, stat.S_IRWXU)
        os.chdir(scratch)


def _catalog() -> Catalog:
    catalog = {}
    with os.scandir(b".") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # a dangling link
                if not entry.is_dir():
                    found = entry.stat()
                    catalog[entry.name] = found.st_ino, found.st_size, found.st_mtime_ns
    return catalog


def _extract(reader: archive.ArchiveReader, writer: FileWriter) -> None:
    for name, record, data in reader:
        if isinstance(record, Directory):
            writer.directory(name, record.mode)
        else:
            writer.file(name, record.mode, data)


def _commit(writer: FileWriter) -> None:
    if not writer.failure:
        writer.commit()
    if writer.failure:
        raise Fault(writer.failure)


def _blame_input(size: int, share_mb: int) -> None:
    """The disk is full. That is the job's fault if its input is more than it was given room for."""
    room_mb = min(share_mb, shutil.disk_usage(".").total // MB)
    if size > room_mb * MB:
        raise fault(Cause.DISK, f"its input is {size // MB} MB, and it has {room_mb} MB", errno.ENOSPC)


def _keep_order(shared: Iterable[Shared]) -> None:
    """Back-dates the large inputs, which are written last. Tools refuse an index older than its data."""
    for large in shared:
        with contextlib.suppress(FileNotFoundError):  # No file follows it.
            date = os.stat(large.precedes).st_mtime_ns
            os.utime(large.file.name, ns=(date, date))


class Discover(Struct, frozen=True, tag=True):
    programs: tuple[str, ...]

    def run(self, channel: Channel) -> dict[str, Plugin]:
        return plugins.discover(self.programs)


class Unpack(Struct, frozen=True, tag=True):
    """Is sent the input, then each of its shared files, then the size and bytes of each object from S3."""

    scratch: str
    installed: dict[str, Plugin]
    proxies: dict[str, str] = {}  # variables for the plugins, since a worker has no environment

    def run(self, channel: Channel) -> Unpacked:
        _enter(self.scratch)
        source = channel.reading()
        contents = manifest.read_manifest(source.read, Input)
        reader = archive.ArchiveReader(source)
        with FileWriter(Cause.INPUT) as writer:
            _extract(reader, writer)
            for shared in contents.shared:
                data = iter(functools.partial(channel.reading().read, BLOCK_BYTES), b"")
                writer.file(os.fsdecode(shared.file.name), shared.file.mode, data)
                if writer.failure:
                    break
            size = reader.size + sum(shared.size for shared in contents.shared)
            for url in rules.signed_inputs(contents.work.files):
                if writer.failure:
                    break
                size += channel.receive(int)
                data = iter(functools.partial(channel.reading().read, BLOCK_BYTES), b"")
                writer.file(rules.base_name(url), 0o644, data)
            if writer.failure and writer.failure.errno == errno.ENOSPC:
                _blame_input(size, contents.work.need.disk_mb)
            _commit(writer)
        _keep_order(contents.shared)
        return Unpacked(size + self._download(contents.work.files), _catalog())

    def _download(self, files: Files) -> int:
        urls = (url for url in rules.input_urls(files) if not rules.is_signed(files, url))
        transfers = [UrlTransfer(url, rules.base_name(url)) for url in urls]
        if failure := Plugins(self.installed, files, upload=False, proxies=self.proxies).move(transfers):
            raise Fault(failure)
        with blame(Cause.INPUT, READING):
            if files.executable and rules.scheme(files.executable):
                os.chmod(rules.base_name(files.executable), 0o755)
        return sum(os.path.getsize(path) for _, path in transfers if os.path.isfile(path))


class InstallSecrets(Struct, frozen=True, tag=True):
    """Each file is replaced whole, so a running job never reads half of one."""

    scratch: str
    secrets: Secrets

    def run(self, channel: Channel) -> None:
        _enter(self.scratch)
        with blame(Cause.INPUT, WRITING):
            # A file that is cut short must not be left where it would pass for output.
            os.makedirs(credentials.DIRECTORY, 0o700, exist_ok=True)
            for name, secret in self.secrets.files.items():
                fd, temporary = tempfile.mkstemp(prefix=".", dir=credentials.DIRECTORY)
                try:
                    write_all(fd, [secret])
                finally:
                    os.close(fd)
                os.replace(temporary, name)
        with contextlib.suppress(OSError):  # a job that has only a proxy has no use for it
            os.rmdir(credentials.DIRECTORY)


class Restore(Struct, frozen=True, tag=True):
    """Is sent a checkpoint. One that is not whole changes no file."""

    scratch: str

    def run(self, channel: Channel) -> int:
        _enter(self.scratch)
        source = channel.reading()
        manifest.read_manifest(source.read, Checkpoint)
        reader = archive.ArchiveReader(source)
        with FileWriter(Cause.INPUT, "checkpoint") as writer:
            _extract(reader, writer)
            _commit(writer)
        return reader.size


def _lies_in(path: str, places: set[str]) -> bool:
    """It goes by where a link leads."""
    real = os.path.realpath(path)
    return real in places or os.path.dirname(real) in places


class _Pack(Struct, frozen=True, tag=True):
    scratch: str
    files: Files
    catalog: Catalog  # as it was before the job, and before a checkpoint was restored

    def _list(self, listing: Listing, paths: Iterable[str], preserve: bool) -> list[Item]:
        for path in paths:
            listing.add(path, preserve)
        hidden = rules.STARTER_FILES | {rules.STDOUT, rules.STDERR}
        sealed = {os.path.abspath(name) for name in rules.sealed_names(self.files)}
        return [
            item
            for item in listing.items.values()
            if item.name not in hidden and not (sealed and _lies_in(item.source, sealed))
        ]

    def _core_file(self, exit: Exit) -> list[str]:
        """As a starter does, it names a core dump for its job."""
        if not (name := self.files.core_file) or not exit.by_signal:
            return []
        for found, state in _catalog().items():
            is_dump = re.fullmatch(rb"core(\.\d+)?", found) and state != self.catalog.get(found)
            if is_dump:
                with blame(Cause.OUTPUT, READING):
                    os.rename(found, name)
        return [name] if os.path.isfile(name) else []

    def _result(self, exit: Exit) -> tuple[list[Item], Failure | None]:
        listing = Listing(Cause.OUTPUT, Cause.OUTPUT_TOO_LARGE)
        if rules.returns_files(self.files, exit):
            paths = [*self._core_file(exit), *self._outputs()]
        else:
            paths = list(filter(os.path.exists, self.files.failure_files))
        try:
            outputs = self._list(listing, paths, self.files.preserve_relative_paths)
        except Fault as too_many:
            outputs, listing.failure = [], too_many.failure
        if listing.failure and listing.failure.errno == errno.EIO:
            raise Fault(listing.failure)  # the disk is at fault, so there must be no result to hold the job
        streams = self._streams(Cause.OUTPUT)
        return [*streams.items.values(), *outputs], listing.failure or streams.failure

    def _split(self, items: list[Item]) -> tuple[list[Item], list[tuple[str, Item]]]:
        """Gives those that go to the submit host, and the files that go to URLs."""
        if not rules.uses_urls(self.files):
            return items, []
        destinations = rules.Destinations(self.files)
        left, sent = [], []
        for item in items:
            url = None
            with contextlib.suppress(OSError):  # a cycle of remaps, which the submit side reports
                url = destinations.url(item.name, os.path.normpath(item.source))
            if not url:
                left.append(item)
            elif not item.is_directory:
                sent.append((url, item))
        return left, sent

    def _outputs(self) -> Iterable[str]:
        if self.files.outputs is not None:
            return self.files.outputs
        changed = {os.fsdecode(name) for name, now in _catalog().items() if now != self.catalog.get(name)}
        return sorted(changed - rules.never_output(self.files) - {rules.STDOUT, rules.STDERR})

    def _streams(self, cause: Cause) -> Listing:
        listing = Listing(cause, cause, optional=True)
        for name in rules.stream_paths(self.files):
            listing.add_file(name, name)
        return listing


class SendToS3(_Pack, frozen=True):
    """Sends the S3 URLs that output goes to, and then the bytes for each. Gives their sum."""

    exit: Exit

    def run(self, channel: Channel) -> int:
        _enter(self.scratch)
        _, sent = self._split(self._result(self.exit)[0])
        signed = [(url, item) for url, item in sent if rules.is_signed(self.files, url)]
        channel.send([os.fsencode(url) for url, _ in signed])
        for _, item in signed:
            with blame(Cause.OUTPUT, READING), channel.writing() as sink:
                for block in archive.blocks(item.source, item.size):
                    sink.write(block)
        return sum(item.size for _, item in signed)


class SendLargeOutputs(_Pack, frozen=True):
    """Sends the digests of the large files that go to the submit host, and then the bytes of each."""

    exit: Exit

    def run(self, channel: Channel) -> None:
        _enter(self.scratch)
        items, _ = self._split(self._result(self.exit)[0])
        large = [item for item in items if LARGE_BYTES <= item.size <= MAX_KEPT_BYTES]
        with blame(Cause.OUTPUT, READING):
            by_digest = {_digest_of(item): item for item in large}
            channel.send(list(by_digest))
            for item in by_digest.values():
                with channel.writing() as sink:
                    for block in archive.blocks(item.source, item.size):
                        sink.write(block)


def _digest_of(item: Item) -> str:
    digest = SharedDigest()
    for block in archive.blocks(item.source, item.size):
        digest.update(block)
    return digest.hexdigest()


class PackResult(_Pack, frozen=True):
    """Sends what goes to URLs there, and an archive of the rest. What is missing is told in the archive."""

    exit: Exit
    installed: dict[str, Plugin]
    wait_status: bool = False
    s3_failure: Failure | None = None  # what SendToS3 met
    proxies: dict[str, str] = {}

    def run(self, channel: Channel) -> int:
        _enter(self.scratch)
        listed, missing = self._result(self.exit)
        items, sent = self._split(listed)
        plugins = Plugins(
            self.installed, self.files, upload=True, wait_status=self.wait_status, proxies=self.proxies
        )
        upload_failure = plugins.move(
            UrlTransfer(url, item.source) for url, item in sent if not rules.is_signed(self.files, url)
        )
        items, size_failure = self._within_limit(items)
        with blame(Cause.OUTPUT, READING), channel.writing() as sink:
            archive.write(sink, items, missing or self.s3_failure or upload_failure or size_failure)
        return sum(item.size for item in items)

    def _within_limit(self, items: list[Item]) -> tuple[list[Item], Failure | None]:
        room = rules.byte_limit(self.files.max_output_mb)
        for count, item in enumerate(items):
            room -= item.size
            if room < 0:
                limit = f"max_transfer_output_mb = {self.files.max_output_mb}"
                detail = f"{item.name} ({item.size / MB:.1f} MB) takes the output over {limit}"
                return items[:count], fault(Cause.OUTPUT_TOO_LARGE, detail).failure
        return items, None


class PackCheckpoint(_Pack, frozen=True):
    """Paths are always kept, since the files go back to where they were."""

    evicted: bool

    def run(self, channel: Channel) -> None:
        _enter(self.scratch)
        paths = list(self.files.checkpoint_files or ())
        if self.evicted or self.files.checkpoint_files is None:
            paths += self._outputs()
        # Final output need not exist yet. A file that the job calls its checkpoint must, once it says so.
        optional = self.evicted or self.files.checkpoint_files is None
        listing = Listing(Cause.CHECKPOINT, Cause.CHECKPOINT, optional=optional)
        items = self._list(listing, paths, preserve=True)
        if listing.failure:
            raise Fault(listing.failure)
        with blame(Cause.CHECKPOINT, READING), channel.writing() as sink:
            archive.write(sink, [*self._streams(Cause.CHECKPOINT).items.values(), *items])


class Range(Struct, frozen=True):
    offset: Count
    data: bytes
    errno: int = 0


class ReadRange(Struct, frozen=True, tag=True):
    """A missing file reads as empty, and one that has shrunk below `offset` is read from its start."""

    path: str
    offset: int  # negative: from the end
    limit: int

    def run(self, channel: Channel) -> Range:
        with blame(Cause.OUTPUT, READING), contextlib.suppress(FileNotFoundError):
            size = os.path.getsize(self.path)
            offset = max(0, size + self.offset) if self.offset < 0 else self.offset
            offset = 0 if offset > size else offset
            return Range(offset, b"".join(archive.blocks(self.path, min(self.limit, size - offset), offset)))
        return Range(0, b"")


class ReadSandboxFile(Struct, frozen=True, tag=True):
    """Like ReadRange, for a path that a user has typed. EXDEV says that it leads out of the sandbox."""

    scratch: str
    path: bytes
    offset: int
    limit: int

    def run(self, channel: Channel) -> Range:
        _enter(self.scratch)
        try:
            path = os.path.realpath(os.fsdecode(self.path))
            if not f"{path}/".startswith(f"{os.getcwd()}/"):
                raise OSError(errno.EXDEV, "")
            if not stat.S_ISREG(mode := os.stat(path).st_mode):
                raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.ESPIPE, "")
            return ReadRange(path, self.offset, self.limit).run(channel)
        except OSError as error:
            return Range(0, b"", error.errno or errno.EIO)
        except Fault as error:
            return Range(0, b"", error.failure.errno)


AccountTask = (
    ReadSandboxFile
    | SendLargeOutputs
    | (InstallSecrets | SendToS3 | Discover | Unpack | Restore | PackResult | PackCheckpoint | ReadRange)
)
