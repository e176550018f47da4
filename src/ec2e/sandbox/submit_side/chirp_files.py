"""Chirp's file commands, as the job's owner."""

import errno
import mmap
import os
import shutil
import stat
from fnmatch import fnmatchcase

from msgspec import Struct

from ec2e.protocol.chirp import MAX_READ_BYTES, ChirpAnswer, FileCall
from ec2e.protocol.work import Files
from ec2e.sandbox.file_helper import activity
from ec2e.sandbox.file_helper.channel import Channel
from ec2e.sandbox.format.file_writer import write_all
from ec2e.sandbox.submit_side.directory_limit import DirectoryLimit

_FLAGS = {"a": os.O_APPEND, "t": os.O_TRUNC, "c": os.O_CREAT, "x": os.O_EXCL}
_NEVER_WAIT = os.O_NONBLOCK | os.O_NOCTTY
# What a call meets when its first try has worked, and only the answer was lost.
_DONE_BEFORE = {"mkdir": errno.EEXIST} | dict.fromkeys(("unlink", "rename", "rmdir", "rmall"), errno.ENOENT)


class ChirpFile(Struct, frozen=True, tag=True):
    files: Files
    call: FileCall
    again: bool  # it may have been carried out already

    def run(self, channel: Channel) -> ChirpAnswer:
        try:
            return self._carry_out(self._checked(self.call.path))
        except OSError as error:
            done = self.again and error.errno == _DONE_BEFORE.get(self.call.verb)
            return ChirpAnswer(0 if done else error.errno or errno.EIO)
        except (ValueError, OverflowError):  # a zero byte, or a time that is out of range
            return ChirpAnswer(errno.EINVAL)

    def _checked(self, name: bytes) -> str:
        files = self.files
        path = os.path.join(files.iwd, os.fsdecode(name))
        activity.at(path)
        # Some calls follow a link, and some act on the link itself, so both places must be allowed.
        real, folder = os.path.realpath(path), os.path.realpath(os.path.dirname(path))
        for place in (real, os.path.normpath(os.path.join(folder, os.path.basename(path)))):
            DirectoryLimit(files.allowed).check(place)
            if self._is_secret(place):
                raise OSError(errno.EACCES, "")
        return path

    def _is_secret(self, path: str) -> bool:
        """The keys that sign a job's URLs stay on the submit host, whatever its instance asks for."""
        files, moves = self.files, self.call.verb == "rename"
        keys = files.s3.key_files if files.s3 else ()
        for key in (os.path.realpath(os.path.join(files.iwd, key)) for key in keys):
            if key == path or (moves and key.startswith(f"{path}/")):
                return True
        patterns = (
            (p.lower() if p.startswith("/") else f"*/{p.lower()}" for p in files.chirp.exclude)
            if files.chirp
            else ()
        )
        return any(fnmatchcase(f"{path.lower()}/", f"{pattern}/*") for pattern in patterns)

    def _carry_out(self, path: str) -> ChirpAnswer:
        call = self.call
        match call.verb:
            case "read":
                return _read(path, call.offset, min(call.size, MAX_READ_BYTES))
            case "write":
                return self._write(path)
            case "stat" | "lstat":
                return _described(os.stat(path, follow_symlinks=call.verb == "stat"))
            case "getdir" | "getlongdir":
                return ChirpAnswer(data=_listing(path, with_status=call.verb == "getlongdir"))
            case "access":
                os.stat(path)
                return ChirpAnswer(0 if os.access(path, call.mode & 0o7) else errno.EACCES)
            case "unlink":
                os.unlink(path)
            case "rename":
                os.rename(path, self._checked(call.target))
            case "mkdir":
                os.mkdir(path, call.mode)
            case "rmdir":
                os.rmdir(path)
            case "rmall":
                (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
            case "chmod":
                os.chmod(path, call.mode)
            case "truncate":
                os.truncate(path, call.size)
            case "utime":
                os.utime(path, (call.offset, call.size))
        return ChirpAnswer()

    def _write(self, path: str) -> ChirpAnswer:
        call = self.call
        flags = os.O_WRONLY if "w" in call.flags else os.O_RDONLY
        flags |= sum(_FLAGS.get(letter, 0) for letter in set(call.flags) - ({"x"} if self.again else set()))
        fd = os.open(path, flags | _NEVER_WAIT, call.mode)
        try:
            if call.data and not (self.again and "a" in call.flags and _holds(path, call.data)):
                if "a" not in call.flags:
                    os.lseek(fd, call.offset, os.SEEK_SET)
                write_all(fd, [call.data])
            return _described(os.fstat(fd))
        finally:
            os.close(fd)


def _holds(path: str, data: bytes) -> bool:
    """Says whether `data` is near the file's end. Other jobs may have appended after it."""
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return False
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
            return text.rfind(data, max(0, len(text) - MAX_READ_BYTES)) >= 0


def _read(path: str, offset: int, size: int) -> ChirpAnswer:
    fd = os.open(path, os.O_RDONLY | _NEVER_WAIT)
    try:
        return ChirpAnswer(data=os.pread(fd, size, offset), size=os.fstat(fd).st_size)
    finally:
        os.close(fd)


def _listing(path: str, with_status: bool) -> bytes:
    lines = []
    for name in (".", "..", *os.listdir(path)):
        activity.step()
        status = _described(os.lstat(os.path.join(path, name))).data if with_status else b""
        lines.append(os.fsencode(name) + b"\n" + status)
    return b"".join(lines)


def _described(found: os.stat_result) -> ChirpAnswer:
    numbers = (found.st_dev, found.st_ino, found.st_mode, found.st_nlink, found.st_uid, found.st_gid)
    sizes = (found.st_rdev, found.st_size, found.st_blksize, found.st_blocks)
    times = (found.st_atime, found.st_mtime, found.st_ctime)
    return ChirpAnswer(
        data=b" ".join(b"%d" % n for n in (*numbers, *sizes, *times)) + b"\n", size=found.st_size
    )
