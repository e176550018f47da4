"""What the helper does on the submit host, as a job's owner."""

import contextlib
import errno
import itertools
import os
import pwd
import subprocess
import tempfile
from collections.abc import Iterator, Reversible

from msgspec import Struct

from ec2e.as_user import activity, stamps
from ec2e.as_user.errors import READING, WRITING, blame
from ec2e.as_user.pipes import Pipes
from ec2e.as_user.reach import DirectoryLimit
from ec2e.as_user.writer import opened
from ec2e.as_user.zygote import LastTask
from ec2e.protocol import credentials, manifest
from ec2e.protocol.events import Guard
from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.manifest import BLOCK_BYTES, LARGE_BYTES, MB, Chunk, Digest, File
from ec2e.protocol.messages import Count
from ec2e.protocol.shared_paths import PIECE_BYTES
from ec2e.protocol.work import Files, MovedLog
from ec2e.sandbox.format import archive, rules
from ec2e.sandbox.format.listing import Item, Listing
from ec2e.sandbox.submit_side import event_log
from ec2e.sandbox.submit_side.chirp_files import ChirpFile, LookForChirp
from ec2e.sandbox.submit_side.result_tasks import ClearAway, Deliver, TryObstacle
from ec2e.sandbox.submit_side.url_aborts import AbortAtHost
from ec2e.store.codec import InputDigest
from ec2e.store.packs import name_of
from ec2e.system.libc import SEARCH_PATH

_READ = os.O_RDONLY | os.O_NONBLOCK
_MAX_COMPLAINT_BYTES = 500


class Version(Struct, frozen=True):
    """A file's stamp. `as_user/stamps.py` says when it may stand for the content."""

    device: int
    inode: int
    size: Count
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: str) -> "Version":
        activity.at(path)
        with opened(path, _READ) as fd:  # unlike stat, this makes NFS ask its server
            found = os.fstat(fd)
        return cls(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Large(Struct, frozen=True):
    file: File
    path: bytes
    version: Version
    precedes: bytes  # the next file in the list that is not large


class InputSurvey(Struct, frozen=True):
    total_bytes: Count
    large: tuple[Large, ...]
    programs: tuple[Version, ...]
    files: Count


class PackInput(Struct, frozen=True, tag=True):
    """Sends an InputSurvey, is told which of the large files go apart, and sends an archive of the rest."""

    files: Files
    programs: tuple[str, ...]  # names in the sandbox, or absolute paths

    def run(self, pipes: Pipes) -> None:
        with blame(Cause.IWD, path=self.files.iwd):
            activity.enter(self.files.iwd)
            if (shared := self.files.shared_paths) and shared.in_place:
                DirectoryLimit(self.files.allowed).check(self.files.iwd)
        items = self._list()
        total = sum(item.size for item in items.values())
        if total > rules.byte_limit(self.files.max_input_mb):
            limit = self.files.max_input_mb
            raise fault(Cause.INPUT_TOO_LARGE, f"{total / MB:.1f} MB is over max_transfer_input_mb = {limit}")
        with blame(Cause.INPUT, READING):
            large = _large_ones(items.values())
            programs = tuple(Version.of(items[name].source) for name in self.programs if name in items)
            pipes.send(
                InputSurvey(
                    total,
                    large,
                    (*programs, *self._shared_versions()),
                    sum(not item.is_directory for item in items.values()),
                )
            )
            for name in pipes.receive(list[bytes]):
                del items[os.fsdecode(name)]
            with pipes.writing() as sink:
                archive.write(sink, items.values())

    def _shared_versions(self) -> Iterator[Version]:
        """Gives the versions of the shared files that the job needs in order to start.

        A job that could not start gets another try once one of them has changed.
        """
        if shared := self.files.shared_paths:
            streams = self.files.untransferred
            # Each try changes the output files, so only whether their directories are there can count.
            directories = [os.path.dirname(path) for stream, path in streams.items() if stream != "stdin"]
            for path in filter(shared.covers, (*self.programs, streams.get("stdin", ""), *directories)):
                with contextlib.suppress(OSError):
                    found = Version.of(path)
                    yield Version(found.device, found.inode, 0, 0, 0) if path in directories else found

    def _list(self) -> dict[str, Item]:
        files = self.files
        listing = Listing(Cause.INPUT, Cause.INPUT_TOO_LARGE)
        for path in files.inputs:
            if not rules.scheme(path):
                listing.add(path, files.preserve_relative_paths)
        programs = [(program, 0o755) for program in (*files.plugins.values(), files.executable)]
        for source, mode in [(files.stdin, None), (files.proxy, 0o600), *programs]:
            if source and not rules.scheme(source):
                listing.add_file(source, rules.base_name(source), mode)
        if listing.failure:
            raise Fault(listing.failure)
        limit = DirectoryLimit(files.allowed)
        with blame(Cause.INPUT, READING):
            for item in listing.items.values():
                limit.check(item.source)
        sealed = rules.sealed_names(files)
        return {name: item for name, item in listing.items.items() if name not in sealed}


def _large_ones(items: Reversible[Item]) -> tuple[Large, ...]:
    found, following = [], b""
    for item in reversed(items):
        name = os.fsencode(item.name)
        if item.size >= LARGE_BYTES:
            path = os.path.join(os.getcwd(), item.source)
            found.append(Large(File(name, item.mode), os.fsencode(path), Version.of(path), following))
        elif not item.is_directory:
            following = name
    return tuple(reversed(found))


def _changed() -> OSError:
    return OSError(errno.EBUSY, "It changed while it was read")


def _unchanged(large: Large) -> Iterator[bytes]:
    path = os.fsdecode(large.path)
    with blame(Cause.INPUT, READING, path):
        yield from archive.blocks(path, large.version.size)
        if Version.of(path) != large.version:
            raise _changed()


class Hashed(Struct, frozen=True):
    digest: Digest
    settled: bool  # any later change to the file will change its version
    packs: tuple[Digest, ...]  # the name that each piece has as a pack, if those were asked for


class HashLarge(Struct, frozen=True, tag=True):
    """Sends the name of the first piece's pack, and is told whether to work out the other pieces' too."""

    large: Large
    seen: float  # the monotonic time by which the file had its version

    def run(self, pipes: Pipes) -> Hashed:
        settled, digest, blocks = self._arm(), InputDigest(), _unchanged(self.large)

        def next_pack() -> str | None:
            piece = b"".join(itertools.islice(blocks, PIECE_BYTES // BLOCK_BYTES))
            digest.update(piece)
            return name_of(piece) if piece else None

        first = next_pack() or name_of(b"")
        pipes.send(first)
        packs = (first, *iter(next_pack, None)) if pipes.receive(bool) else ()
        for block in blocks:
            digest.update(block)
        return Hashed(digest.hexdigest(), settled, packs)

    def _arm(self) -> bool:
        path, version = os.fsdecode(self.large.path), self.large.version
        activity.at(path)
        with (
            blame(Cause.INPUT, READING, path),
            activity.long_call(os.path.dirname(path)),
            opened(path, _READ) as fd,
        ):
            stamps.wait_for_tick(fd, version.changed_ns, self.seen)
            return stamps.arm(fd, 0, version.size)


class SendLarge(Struct, frozen=True, tag=True):
    """Fails unless it has sent the content that was hashed, since the digest names the object."""

    large: Large
    hashed: Hashed

    def run(self, pipes: Pipes) -> None:
        digest = None if self.hashed.settled else InputDigest()
        with pipes.writing() as sink:
            for block in _unchanged(self.large):
                sink.write(block)
                if digest:
                    digest.update(block)
            if digest and digest.hexdigest() != self.hashed.digest:
                with blame(Cause.INPUT, READING, os.fsdecode(self.large.path)):
                    raise _changed()


class WriteChunk(Struct, frozen=True, tag=True):
    """Is sent one Chunk of a streamed file. Writing it twice does no harm."""

    files: Files

    def run(self, pipes: Pipes) -> None:
        source = pipes.reading()
        chunk = manifest.read_manifest(source.read, Chunk)
        name = rules.stream_name(self.files, chunk.stream)
        if source.read(1) or name not in rules.streamed(self.files):
            raise fault(Cause.BAD_RESULT, f"a piece of {chunk.stream} is not one that the job streams")
        path = os.path.join(self.files.iwd, rules.stream_paths(self.files)[name])
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOCTTY | (0 if chunk.offset else os.O_TRUNC)
        activity.at(path)
        with blame(Cause.CANNOT_OPEN_OUTPUT, WRITING):
            DirectoryLimit(self.files.allowed).check(path)
        with blame(Cause.CANNOT_OPEN_OUTPUT, WRITING, path), open(os.open(path, flags, 0o666), "wb") as out:
            if out.seekable():
                out.seek(min(chunk.offset, out.seek(0, os.SEEK_END)))
            out.write(chunk.data)


class Append(Struct, frozen=True, tag=True):
    path: str
    records: list[bytes]
    unless_present: bool
    guards: dict[bytes, Guard]
    moved: MovedLog | None

    def run(self, pipes: Pipes) -> None:
        with blame(Cause.USER_LOG, path=self.path), event_log.located(self.path, self.moved) as path:
            event_log.append(path, self.records, self.unless_present, self.guards)


class RunProgram(LastTask, frozen=True):
    """A mailer may leave a process behind to send the mail."""

    command: list[str]
    stdin: bytes

    def run(self, pipes: Pipes) -> None:
        activity.at(self.command[0])
        user = pwd.getpwuid(os.getuid())
        environment = {
            "PATH": f"{SEARCH_PATH}:/usr/sbin",  # for sendmail
            "HOME": user.pw_dir,
            "USER": user.pw_name,
            "LOGNAME": user.pw_name,
        }
        # Not a pipe: a mailer may leave a process behind that holds it open.
        with tempfile.TemporaryFile() as errors:
            with blame(Cause.INTERNAL, "running", self.command[0]):
                ended = subprocess.run(
                    self.command, input=self.stdin, stderr=errors, env=environment, check=False
                )
            if ended.returncode:
                complaint = os.pread(errors.fileno(), _MAX_COMPLAINT_BYTES, 0).decode(errors="replace")
                raise fault(
                    Cause.INTERNAL, f"{self.command[0]} ended with status {ended.returncode}: {complaint}"
                )


class ReadSecret(Struct, frozen=True, tag=True):
    """Reads a key, a proxy or a token."""

    path: str

    def run(self, pipes: Pipes) -> bytes:
        with blame(Cause.INPUT, READING, self.path):
            secret = b"".join(archive.blocks(self.path, credentials.MAX_BYTES + 1))
            if len(secret) > credentials.MAX_BYTES:
                raise OSError(errno.EFBIG, credentials.TOO_LARGE)
        return secret


class FindGone(Struct, frozen=True, tag=True):
    """Gives those of the paths that certainly do not exist."""

    paths: tuple[str, ...]

    def run(self, pipes: Pipes) -> list[str]:
        gone = []
        for path in self.paths:
            activity.at(path)
            try:
                os.lstat(path)
            except OSError as error:
                gone += [path] if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG) else []
        return gone


OwnerTask = (
    AbortAtHost
    | FindGone
    | ChirpFile
    | LookForChirp
    | TryObstacle
    | ReadSecret
    | PackInput
    | HashLarge
    | SendLarge
    | Deliver
    | ClearAway
    | WriteChunk
    | Append
    | RunProgram
)
