"""What a job's chirp commands ask of the submit host."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_LINE = 5120  # HTCondor's CHIRP_LINE_MAX
MAX_DELAYED_VALUE = 993  # likewise
MAX_WRITE_BYTES = 128 * 1024  # with its path, that fits in a message
MAX_READ_BYTES = 4 * 2**20
MAX_ATTRIBUTES = 100  # in one question

Text = Annotated[str, Meta(max_length=MAX_LINE)]
Path = Annotated[bytes, Meta(max_length=MAX_LINE)]
Number = Annotated[int, Meta(ge=0, le=2**62)]
Reading = Literal["read", "stat", "lstat", "access", "getdir", "getlongdir"]
Changing = Literal["write", "unlink", "rename", "mkdir", "rmdir", "rmall", "chmod", "truncate", "utime"]


class FileCall(Struct, frozen=True, omit_defaults=True, tag=True):
    """The submit host keeps no file open, so each call names its path. An open is sent as an empty write."""

    verb: Reading | Changing
    path: Path
    target: Path = b""  # of a rename
    flags: Annotated[str, Meta(pattern=r"^[rwatcx]{0,6}\Z")] = ""  # of a write, in chirp's letters
    mode: Annotated[int, Meta(ge=0, le=0o7777)] = 0
    offset: Number = 0  # for utime, the time of access
    size: Number = 0  # for utime, the time of modification
    data: Annotated[bytes, Meta(max_length=MAX_WRITE_BYTES)] = b""


class SetAttributes(Struct, frozen=True, tag=True):
    sources: Annotated[dict[Text, Text], Meta(max_length=MAX_ATTRIBUTES)]  # name to expression
    delayed: bool = False


class GetAttribute(Struct, frozen=True, tag=True):
    name: Text


class LogText(Struct, frozen=True, tag=True):
    text: Text


ChirpWant = FileCall | SetAttributes | GetAttribute | LogText


class ChirpQuestion(Struct, frozen=True, tag="chirp"):
    """Its answer is a sealed ChirpAnswer. An attempt asks one at a time, so the broker can tell a repeat."""

    sequence: Annotated[int, Meta(ge=1, le=2**53)]
    want: ChirpWant


class ChirpAnswer(Struct, frozen=True):
    errno: int = 0
    data: bytes = b""  # after a write, the file's status as chirp words it
    size: int = 0  # of the file
