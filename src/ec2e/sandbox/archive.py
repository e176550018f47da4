"""Writes and reads the archive that protocol.manifest describes, a block at a time."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import IO

import zstandard

from ec2e.protocol import manifest
from ec2e.protocol.failures import Cause, Failure, fault
from ec2e.protocol.manifest import BLOCK_BYTES, DIGEST_BYTES, LENGTH, MAX_FILES, Directory, End, File
from ec2e.sandbox.listing import Item

_LEVEL = 1  # faster than the network, also on data that does not compress
_MAX_WINDOW_BYTES = 8 * manifest.MB
_MAX_RECORDS = MAX_FILES + 2  # with stdout and stderr


def blocks(path: str, size: int, offset: int = 0) -> Iterator[bytes]:
    """At most `size` bytes, so a file that grows still ends, and a FIFO or a device reads as empty."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        end = offset + size
        while offset < end and (block := os.pread(fd, min(end - offset, BLOCK_BYTES), offset)):
            offset += len(block)
            yield block
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


def write(sink: IO[bytes], items: Iterable[Item], failure: Failure | None = None) -> None:
    out = zstandard.ZstdCompressor(level=_LEVEL).stream_writer(sink, closefd=False)
    records = 0
    for item in items:
        records += 1
        out.write(manifest.seal(item.record))
        if item.is_directory:
            continue
        digest = hashlib.sha256()
        for block in blocks(item.source, item.size):
            digest.update(block)
            out.write(LENGTH.pack(len(block)))
            out.write(block)
        out.write(LENGTH.pack(0) + digest.digest())
    out.write(manifest.seal(End(records, failure)))
    out.flush(zstandard.FLUSH_FRAME)


class Reader:
    """Trusts nothing. Only when iteration has ended is the archive known to be whole."""

    def __init__(self, source: IO[bytes]) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)
        self._stream = decompressor.stream_reader(source, read_across_frames=True, closefd=False)
        self.failure: Failure | None = None
        self.size = 0  # of the files so far

    def __iter__(self) -> Iterator[tuple[str, File | Directory, Iterator[bytes]]]:
        records = 0
        while not isinstance(record := manifest.read_record(self._read), End):
            records += 1
            if records > _MAX_RECORDS:
                raise fault(Cause.BAD_RESULT, f"the archive has more than {MAX_FILES} files")
            name = os.fsdecode(record.name)
            if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise fault(Cause.BAD_RESULT, f"{name} is not a path inside the sandbox")
            data = self._data(name) if isinstance(record, File) else iter(())
            yield name, record, data
            for _ in data:  # what the caller could not store
                pass
        if record.records != records or self._read(1):
            raise fault(Cause.BAD_RESULT, "the archive does not end where it says")
        self.failure = record.failure

    def _data(self, name: str) -> Iterator[bytes]:
        digest = hashlib.sha256()
        while block := manifest.read_block(self._read, BLOCK_BYTES):
            digest.update(block)
            self.size += len(block)
            yield block
        if manifest.exactly(self._read, DIGEST_BYTES) != digest.digest():
            raise fault(Cause.BAD_RESULT, f"{name} fails its SHA-256 check")

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size) if size else b""
        except zstandard.ZstdError as error:
            raise fault(Cause.BAD_RESULT, f"the archive cannot be decompressed: {error}") from None
