"""The port on loopback that `condor_chirp` and `htchirp` call, in place of a starter's."""

import contextlib
import errno
import itertools
import os
import re
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from ec2e.protocol.chirp import (
    MAX_DELAYED_VALUE,
    MAX_LINE,
    MAX_READ_BYTES,
    MAX_WRITE_BYTES,
    ChirpAnswer,
    ChirpWant,
    FileCall,
    GetAttribute,
    LogText,
)
from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.ports import Cancelled
from ec2e.services.chirp_line import JobChirp, as_fault

_COOKIE_SECONDS = 10.0
_MAX_CONNECTIONS = 64  # of one job
_NOT_AUTHENTICATED, _TOO_BIG, _UNKNOWN = -1, -5, -127
_ERRORS = {
    **dict.fromkeys((errno.EPERM, errno.EACCES), -2),
    errno.ENOENT: -3,
    errno.EEXIST: -4,
    errno.EFBIG: _TOO_BIG,
    errno.ENOSPC: -6,
    errno.ENOMEM: -7,
    errno.EINVAL: -8,
    errno.EMFILE: -9,
    errno.EBUSY: -10,
    errno.EAGAIN: -11,
    errno.EBADF: -12,
    errno.EISDIR: -13,
    errno.ENOTDIR: -14,
    errno.ENOTEMPTY: -15,
    errno.EXDEV: -16,
    errno.ETIMEDOUT: -17,
}
_VERSION = 2
_MAX_OPEN = 256
_BUFFER_BYTES = 128 * 1024
# More than a connection's buffers hold. A client that has exited leaves the end of its data in them, and the
# kernel drops that if it waits for some minutes. So the end is read at once.
_TAIL_BYTES = 8 * 2**20
_OTHER_GATHERING_PLACES = (b"", b"/var/tmp")  # The first is the job's initial directory.
_MODE_BITS = 0o7777
_WORD = re.compile(rb"(?:\\.|[^\s\\])+", re.S)


class ChirpServer:
    """Each job has a port of its own, so one that floods it delays no other. Only the job has its cookie."""

    def __init__(self, chirp: JobChirp) -> None:
        self._chirp = chirp
        self._cookie = secrets.token_hex(16)
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)  # or it grows
        self.config = f"127.0.0.1 {self._listener.getsockname()[1]} {self._cookie}\n".encode()
        threading.Thread(target=self._accept, name="chirp", daemon=True).start()

    def close(self) -> None:
        self._chirp.close()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            try:
                while self._room.acquire():
                    connection, _ = self._listener.accept()
                    threading.Thread(
                        target=self._serve, args=(connection,), name="chirp", daemon=True
                    ).start()
            except (OSError, RuntimeError) as error:  # It is shut down, or lacks descriptors or threads.
                if not self._chirp.halted.is_set():
                    self._chirp.fail(as_fault(error))

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as reader:
            try:
                self._converse(connection, reader)
            except (OSError, Cancelled):  # Its client has gone, or the attempt is over.
                pass
            except Exception as error:  # before the connection closes, so that the job cannot act on that
                self._chirp.fail(as_fault(error))
            finally:
                self._room.release()

    def _converse(self, connection: socket.socket, reader: IO[bytes]) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_COOKIE_SECONDS)
        if not secrets.compare_digest(reader.readline(MAX_LINE).strip(), b"cookie " + self._cookie.encode()):
            return connection.sendall(b"%d\n" % _NOT_AUTHENTICATED)
        connection.sendall(b"0\n")
        connection.settimeout(None)
        _Connection(self._chirp, reader, connection.sendall).serve()


@dataclass
class _OpenFile:
    path: bytes
    flags: str
    position: int = 0


class _Connection:
    """The chirp protocol: a line of words, and a number in answer, with any data after each."""

    def __init__(self, job: JobChirp, reader: IO[bytes], send: Callable[[bytes], None]) -> None:
        self._job, self._reader, self._send = job, reader, send
        self._open: dict[int, _OpenFile] = {}

    def serve(self) -> None:
        while line := self._line():
            if len(line) > MAX_LINE:
                return self._answer(_TOO_BIG)
            if not line.endswith(b"\n"):  # its client was killed
                return None
            try:
                self._obey([re.sub(rb"\\(.)", rb"\1", word, flags=re.S) for word in _WORD.findall(line)])
            except _Refused as refusal:
                self._answer(_ERRORS.get(refusal.number, _UNKNOWN))

    def _line(self) -> bytes:
        return self._reader.readline(MAX_LINE + 1)

    def _answer(self, number: int, data: bytes = b"") -> None:
        self._send(b"%d\n%b" % (number, data))

    def _give(self, data: bytes) -> None:
        self._answer(len(data), data)

    def _ask(self, want: ChirpWant) -> ChirpAnswer:
        return _checked(self._job.ask(want))

    def _obey(self, words: list[bytes]) -> None:
        """The delayed commands never wait. What they set is sent in its turn."""
        job, terms = self._job, self._job.terms
        match words:
            case [b"set_job_attr_delayed", name, value, *_] if terms.delayed:
                if len(value) > MAX_DELAYED_VALUE:
                    raise _Refused(errno.ENAMETOOLONG)
                self._answer(0 if job.set_delayed(_text(name), _text(value)) else 1)  # a starter's refusal
            case [b"get_job_attr_delayed", name] if terms.delayed:
                if (source := job.get_delayed(_text(name))) is None:
                    raise _Refused(errno.ENOENT)
                self._give(os.fsencode(source))
            case _:
                with job.turn:
                    self._in_turn(words)

    def _in_turn(self, words: list[bytes]) -> None:
        job, terms = self._job, self._job.terms
        match words:
            case [b"set_job_attr", name, value, *_] if terms.updates:
                _checked(job.set_now(_text(name), _text(value)))
                self._answer(0)
            case [b"get_job_attr", name] if terms.updates:
                self._give(self._ask(GetAttribute(_text(name))).data)
            case [b"ulog", text, *_] if terms.updates:
                self._ask(LogText(_text(text)))
                self._answer(0)
            case [b"version"] if terms.updates:
                self._answer(_VERSION)
            case [b"close" | b"fsync" | b"fstat" | b"lseek" | b"read" | b"pread" | b"write" | b"pwrite", *_]:
                self._on_open_file(words[0], *map(_number, words[1:] or [b""]))
            case [b"swrite", _, size, *_]:
                self._skip(_count(size))
                raise _Refused(errno.EINVAL)
            case _ if terms.files:
                self._on_path(words)
            case _:
                raise _Refused(errno.EINVAL)

    def _on_path(self, words: list[bytes]) -> None:
        verb: Any = _text(words[0]) if words else ""
        match words:
            case [b"open", path, flags, mode]:
                self._open_file(path, "".join(sorted(set(_text(flags)) & set("rwatcx"))), _mode(mode))
            case [b"getfile", path]:
                self._get_file(path)
            case [b"putfile", path, mode, size]:
                self._put_file(path, _mode(mode), _count(size))
            case [b"whoami", _]:
                self._give(b"CONDOR")
            case [b"getdir" | b"getlongdir", path]:
                self._give(self._ask(FileCall(verb, path)).data)
            case [b"stat" | b"lstat" | b"unlink" | b"rmdir" | b"rmall", path]:
                self._answer(0, self._ask(FileCall(verb, path)).data)
            case [b"mkdir" | b"chmod" | b"access", path, mode]:
                self._answer(0, self._ask(FileCall(verb, path, mode=_mode(mode))).data)
            case [b"rename", path, target]:
                self._answer(0, self._ask(FileCall(verb, path, target)).data)
            case [b"truncate", path, size]:
                self._answer(0, self._ask(FileCall(verb, path, size=_count(size))).data)
            case [b"utime", path, accessed, modified]:
                call = FileCall(verb, path, offset=_count(accessed), size=_count(modified))
                self._answer(0, self._ask(call).data)
            case _:
                raise _Refused(errno.EINVAL)

    def _open_file(self, path: bytes, flags: str, mode: int) -> None:
        if len(self._open) >= _MAX_OPEN:
            raise _Refused(errno.EMFILE)
        status = self._ask(FileCall("write", path, flags=flags, mode=mode)).data
        fd = next(number for number in itertools.count(3) if number not in self._open)
        self._open[fd] = _OpenFile(path, flags)
        self._answer(fd, status)

    def _on_open_file(self, verb: bytes, fd: int, *numbers: int) -> None:
        if verb != b"lseek" and not all(0 <= number < 2**60 for number in numbers):
            raise _Refused(errno.EINVAL)
        file = self._open.get(fd)
        match verb, numbers, file:
            case b"write" | b"pwrite", [size, *at], _:
                self._write_open_file(file, size, at[0] if at else None)
            case _, _, None:
                raise _Refused(errno.EBADF)
            case b"close", [], _:
                del self._open[fd]
                self._answer(0)
            case b"fsync", [], _:
                self._answer(0)
            case b"fstat", [], _OpenFile(path):
                self._answer(0, self._ask(FileCall("stat", path)).data)
            case b"lseek", [offset, os.SEEK_SET | os.SEEK_CUR | os.SEEK_END as whence], _OpenFile() as file:
                end = self._ask(FileCall("stat", file.path)).size if whence == os.SEEK_END else 0
                if not 0 <= (position := offset + (0, file.position, end)[whence]) < 2**60:
                    raise _Refused(errno.EINVAL)
                file.position = position
                self._answer(position)
            case b"read" | b"pread", [size, *at], _OpenFile() as file:
                data = self._ask(
                    FileCall("read", file.path, offset=at[0] if at else file.position, size=size)
                ).data
                file.position += 0 if at else len(data)
                self._give(data)
            case _:
                raise _Refused(errno.EINVAL)

    def _write_open_file(self, file: _OpenFile | None, size: int, at: int | None) -> None:
        if not file or "w" not in file.flags:
            self._skip(size)
            raise _Refused(errno.EBADF)
        if "a" in file.flags:
            self._append(file.path, size)
        else:
            self._write(file.path, "w", file.position if at is None else at, size)
        file.position += size if at is None else 0
        self._answer(size)

    def _get_file(self, path: bytes) -> None:
        first = self._ask(FileCall("read", path, size=MAX_READ_BYTES))
        size = max(first.size, sent := len(first.data))
        self._answer(size, first.data)
        while sent < size:
            if not (data := self._job.ask(FileCall("read", path, offset=sent, size=size - sent)).data):
                raise ConnectionAbortedError  # the size has been promised, so only this can show the failure
            self._send(data)
            sent += len(data)

    def _put_file(self, path: bytes, mode: int, size: int) -> None:
        """`condor_chirp` reads only the first answer, and reports success once it has sent its data.

        The file stays writable until it is whole, since each piece opens it again.
        """
        self._ask(FileCall("write", path, flags="wct", mode=mode | 0o200, size=size))
        with self._job.putting(path):
            self._answer(0)
            try:
                self._write(path, "w", 0, size)
                if not mode & 0o200:
                    self._ask(FileCall("chmod", path, mode=mode))
            except _Refused as refusal:
                raise fault(Cause.OUTPUT, os.strerror(refusal.number), refusal.number) from None
        self._answer(size)

    def _append(self, path: bytes, size: int) -> None:
        """A long one is gathered in a file and made in one write, so that no other gets into it."""
        if size <= MAX_WRITE_BYTES:
            return self._write(path, "wa", 0, size)
        numbers = []
        for directory in dict.fromkeys((os.path.dirname(path), *_OTHER_GATHERING_PLACES)):
            gathered = os.path.join(directory, b"ec2e-append-" + secrets.token_hex(8).encode())
            try:
                opened = self._job.ask(FileCall("write", gathered, flags="wcx", mode=0o600, size=size))
                if not opened.errno:
                    self._write(gathered, "w", 0, size)
                    self._ask(FileCall("write", path, gathered, flags="wa", size=size))
                    return None
                numbers.append(opened.errno)
            finally:
                self._job.ask(FileCall("unlink", gathered))
        self._skip(size)
        raise _Refused(numbers[0])

    def _write(self, path: bytes, flags: str, offset: int, size: int) -> None:
        number = 0
        for data in self._pieces(size):  # The client sends all of its data, whatever the answer will be.
            call = FileCall("write", path, flags=flags, offset=offset, data=data)
            number = number or self._job.ask(call).errno
            offset += len(data)
        if number:
            raise _Refused(number)

    def _skip(self, size: int) -> None:
        for _ in self._pieces(size):
            pass

    def _pieces(self, size: int) -> Iterator[bytes]:
        piece = MAX_WRITE_BYTES
        while size:
            wanted = size if size <= _TAIL_BYTES else piece
            if len(data := self._reader.read(wanted)) < wanted:
                raise ConnectionAbortedError  # its client was killed
            size -= wanted
            yield from (data[start : start + piece] for start in range(0, wanted, piece))


class _Refused(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


def _checked(answer: ChirpAnswer) -> ChirpAnswer:
    if answer.errno:
        raise _Refused(answer.errno)
    return answer


def _text(word: bytes) -> str:
    return word.decode(errors="replace")


def _number(word: bytes) -> int:
    if not re.fullmatch(rb"-?\d{1,18}", word):
        raise _Refused(errno.EINVAL)
    return int(word)


def _count(word: bytes) -> int:
    if (number := _number(word)) < 0:
        raise _Refused(errno.EINVAL)
    return number


def _mode(word: bytes) -> int:
    return _number(word) & _MODE_BITS
