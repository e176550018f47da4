"""The sandbox format: how files lie in S3.

An object starts with MAGIC, the version and a sealed manifest. An archive may follow, as one zstd frame of
sealed records. A File's record is followed by its data, in blocks with their lengths, an empty block, and the
data's SHA-256. End is the last record. Sealed means: a length, MessagePack, and a SHA-256 of the latter.

Baked images outlive releases, so a new field needs a default, and unknown fields are ignored.
"""

import hashlib
import struct
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from ec2e.protocol.failures import Cause, Failure, fault
from ec2e.protocol.messages import Count, Exit, Stream
from ec2e.protocol.work import Work

MAGIC = b"EC2E"
VERSION = 1
OLDEST_VERSION = 1

MB = 1024 * 1024
MAX_FILES = 200_000  # files and directories, in each direction
MAX_MANIFEST_BYTES = 32 * MB
MAX_RECORD_BYTES = 64 * 1024
BLOCK_BYTES = MB
MAX_CHUNK_BYTES = 4 * MB
DIGEST_BYTES = 32
LENGTH = struct.Struct(">I")

Path = Annotated[bytes, Meta(min_length=1, max_length=4096)]  # bytes, since a name need not be UTF-8
Mode = Annotated[int, Meta(ge=0, le=0o777)]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class File(Struct, frozen=True, tag=True):
    name: Path
    mode: Mode


class Directory(Struct, frozen=True, tag=True):
    name: Path
    mode: Mode


class End(Struct, frozen=True, tag=True):
    records: Count  # before this one
    failure: Failure | None = None  # why the archive lacks something


Record = File | Directory | End


class Shared(Struct, frozen=True):
    """A large input. Its bytes are an object of their own, at Names.shared."""

    file: File
    size: Count
    sha256: Digest


class Input(Struct, frozen=True, tag=True):
    work: Work
    shared: tuple[Shared, ...] = ()


class Result(Struct, frozen=True, tag=True):
    attempt: str
    exit: Exit


class Checkpoint(Struct, frozen=True, tag=True):
    attempt: str


class Chunk(Struct, frozen=True, tag=True):
    """Part of a streamed file. No archive follows."""

    stream: Stream
    offset: Count  # 0 starts the file afresh
    data: Annotated[bytes, Meta(max_length=MAX_CHUNK_BYTES)]


Manifest = Input | Result | Checkpoint | Chunk
Read = Callable[[int], bytes]  # gives fewer bytes than asked for only at the end
M = TypeVar("M", bound=Manifest)

_RECORD: "msgspec.msgpack.Decoder[Record]" = msgspec.msgpack.Decoder(Record)
_MANIFEST: "msgspec.msgpack.Decoder[Manifest]" = msgspec.msgpack.Decoder(Manifest)
T = TypeVar("T")


def seal(value: Manifest | Record) -> bytes:
    body = msgspec.msgpack.encode(value)
    return LENGTH.pack(len(body)) + body + hashlib.sha256(body).digest()


def encode(manifest: Manifest) -> bytes:
    return MAGIC + LENGTH.pack(VERSION) + seal(manifest)


def encoded_size(start: memoryview) -> int:
    """How much of an object `read_manifest` needs, going by its first bytes."""
    at = len(MAGIC) + LENGTH.size
    size: int = LENGTH.unpack_from(start, at)[0]
    return at + LENGTH.size + min(size, MAX_MANIFEST_BYTES) + DIGEST_BYTES


def exactly(read: Read, size: int) -> bytes:
    data = read(size)
    if len(data) != size:
        raise fault(Cause.BAD_RESULT, "the sandbox is cut short")
    return data


def read_block(read: Read, limit: int) -> bytes:
    (size,) = LENGTH.unpack(exactly(read, LENGTH.size))
    if size > limit:
        raise fault(Cause.BAD_RESULT, f"a part of the sandbox has {size} bytes, and the limit is {limit}")
    return exactly(read, size)


def _unseal(read: Read, limit: int, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    body = read_block(read, limit)
    if exactly(read, DIGEST_BYTES) != hashlib.sha256(body).digest():
        raise fault(Cause.BAD_RESULT, "a record of the sandbox fails its SHA-256 check")
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise fault(Cause.BAD_RESULT, f"a record of the sandbox is malformed: {error}") from None


def read_record(read: Read) -> Record:
    return _unseal(read, MAX_RECORD_BYTES, _RECORD)


def read_manifest(read: Read, kind: type[M]) -> M:
    if exactly(read, len(MAGIC)) != MAGIC:
        raise fault(Cause.BAD_RESULT, "the object is not a sandbox")
    (version,) = LENGTH.unpack(exactly(read, LENGTH.size))
    if not OLDEST_VERSION <= version <= VERSION:
        raise fault(
            Cause.BAD_RESULT,
            f"the sandbox has format {version}, and this side reads {OLDEST_VERSION} to {VERSION}",
        )
    manifest = _unseal(read, MAX_MANIFEST_BYTES, _MANIFEST)
    if not isinstance(manifest, kind):
        raise fault(Cause.BAD_RESULT, f"expected {kind.__name__}, and found {type(manifest).__name__}")
    return manifest
