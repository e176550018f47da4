"""What the helper does on an instance, in a scratch directory and as the job's account."""

import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Iterable

from msgspec import Struct

from ec2e.protocol import manifest
from ec2e.protocol.failures import Cause, Failure, Fault, fault
from ec2e.protocol.manifest import BLOCK_BYTES, MB, Checkpoint, Directory, Input
from ec2e.protocol.messages import Count, Exit
from ec2e.protocol.work import Files
from ec2e.sandbox.file_helper.channel import Channel
from ec2e.sandbox.format import archive, rules
from ec2e.sandbox.format.errors import READING, blame
from ec2e.sandbox.format.file_writer import FileWriter
from ec2e.sandbox.format.listing import Item, Listing
from ec2e.sandbox.instance_side import plugins
from ec2e.sandbox.instance_side.plugins import Plugin, Plugins, UrlTransfer

Catalog = dict[bytes, tuple[int, int, int]]  # the files at the top of the sandbox: inode, size and mtime


class Unpacked(Struct, frozen=True):
    size: Count
    catalog: Catalog


def _enter(scratch: str) -> None:
    with blame(Cause.INTERNAL, "entering"):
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


class Discover(Struct, frozen=True, tag=True):
    programs: tuple[str, ...]

    def run(self, channel: Channel) -> dict[str, Plugin]:
        return plugins.discover(self.programs)


class Unpack(Struct, frozen=True, tag=True):
    """Is sent the input, and then each of its shared files."""

    scratch: str
    installed: dict[str, Plugin]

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
            if writer.failure and writer.failure.errno == errno.ENOSPC:
                _blame_input(size, contents.work.need.disk_mb)
            _commit(writer)
        return Unpacked(size + self._download(contents.work.files), _catalog())

    def _download(self, files: Files) -> int:
        transfers = [UrlTransfer(url, rules.base_name(url)) for url in rules.input_urls(files)]
        if failure := Plugins(self.installed, files, upload=False).move(transfers):
            raise Fault(failure)
        with blame(Cause.INPUT, READING):
            if files.executable and rules.scheme(files.executable):
                os.chmod(rules.base_name(files.executable), 0o755)
        return sum(os.path.getsize(path) for _, path in transfers if os.path.isfile(path))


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


class _Pack(Struct, frozen=True, tag=True):
    scratch: str
    files: Files
    catalog: Catalog  # as it was before the job, and before a checkpoint was restored

    def _list(self, listing: Listing, paths: Iterable[str], preserve: bool) -> list[Item]:
        for path in paths:
            listing.add(path, preserve)
        hidden = rules.STARTER_FILES | {rules.STDOUT, rules.STDERR}
        return [item for item in listing.items.values() if item.name not in hidden]

    def _outputs(self) -> Iterable[str]:
        if self.files.outputs is not None:
            return self.files.outputs
        changed = {os.fsdecode(name) for name, now in _catalog().items() if now != self.catalog.get(name)}
        return sorted(changed - rules.never_output(self.files) - {rules.STDOUT, rules.STDERR})

    def _streams(self, cause: Cause) -> list[Item]:
        listing = Listing(cause, cause)
        for name in rules.stream_paths(self.files):
            listing.add_file(name, name)
        return list(listing.items.values())


class PackResult(_Pack, frozen=True):
    """Sends what goes to URLs there, and an archive of the rest. What is missing is told in the archive."""

    exit: Exit
    installed: dict[str, Plugin]
    wait_status: bool = False

    def run(self, channel: Channel) -> int:
        _enter(self.scratch)
        listing = Listing(Cause.OUTPUT, Cause.OUTPUT_TOO_LARGE)
        paths = self._outputs() if rules.returns_files(self.files, self.exit) else ()
        try:
            outputs = self._list(listing, paths, self.files.preserve_relative_paths)
        except Fault as too_many:
            outputs, listing.failure = [], too_many.failure
        if listing.failure and listing.failure.errno == errno.EIO:
            raise Fault(listing.failure)  # the disk is at fault, so there must be no result to hold the job
        items, upload_failure = self._upload(self._streams(Cause.OUTPUT) + outputs)
        items, size_failure = self._within_limit(items)
        with blame(Cause.OUTPUT, READING), channel.writing() as sink:
            archive.write(sink, items, listing.failure or upload_failure or size_failure)
        return sum(item.size for item in items)

    def _upload(self, items: list[Item]) -> tuple[list[Item], Failure | None]:
        """Returns the items that are left."""
        if not rules.uses_urls(self.files):
            return items, None
        destinations = rules.Destinations(self.files)
        transfers, left = [], []
        for item in items:
            url = None
            with contextlib.suppress(OSError):  # a cycle of remaps, which the submit side reports
                url = destinations.url(item.name, os.path.normpath(item.source))
            if not url:
                left.append(item)
            elif not item.is_directory:
                transfers.append(UrlTransfer(url, item.source))
        return left, Plugins(self.installed, self.files, upload=True, wait_status=self.wait_status).move(
            transfers
        )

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
            archive.write(sink, self._streams(Cause.CHECKPOINT) + items)


class Range(Struct, frozen=True):
    offset: Count
    data: bytes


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


AccountTask = Discover | Unpack | Restore | PackResult | PackCheckpoint | ReadRange
