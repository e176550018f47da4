"""Writes files so that they appear whole, and only once all have arrived."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Self

from ec2e.protocol.failures import Cause, Failure
from ec2e.sandbox import linux
from ec2e.sandbox.errors import WRITING, describe

_FEW_FILES = 16  # past this, one sync of the file system is cheaper than one for each file
_BLOCKS_BETWEEN_WRITEBACKS = 16  # the disk then works during the download, not only after it


class Landing:
    """Replaces what is there. A file that cannot be written is noted, and the rest go on.

    Temporary names follow from `tag`, so a second try clears away what a killed one left.
    """

    def __init__(self, cause: Cause, tag: str) -> None:
        self._cause = cause
        self._names = (f".ec2e-{tag}-{number}" for number in itertools.count())
        self._waiting: dict[str, str] = {}  # temporary path to destination
        self._made: list[tuple[str, int]] = []
        self.failure: Failure | None = None  # the first

    def __enter__(self) -> Self:
        self._umask = os.umask(0)
        return self

    def __exit__(self, *_: object) -> None:
        os.umask(self._umask)
        for temporary in self._waiting:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        for path, _mode in reversed(self._made):
            with contextlib.suppress(OSError):
                os.rmdir(path)

    def directory(self, path: str, mode: int) -> None:
        """One that exists keeps its mode, and a file in the way is removed."""
        with self.noting(path):
            if os.path.isdir(path) or path == os.devnull:
                return
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            self._make(path, mode)

    def parents(self, path: str) -> None:
        parent = os.path.dirname(path.rstrip("/"))
        if parent and not os.path.lexists(parent):
            self.parents(parent)
            with self.noting(parent):
                self._make(parent, stat.S_IRWXU)

    def file(self, path: str, mode: int, data: Iterable[bytes]) -> None:
        with self.noting(path), self._temporary(os.path.dirname(path), path) as out:
            out.writelines(data)
            os.fchmod(out.fileno(), mode)

    def commit(self) -> None:
        for temporary, path in list(self._waiting.items()):
            with self.noting(path):
                self._install(temporary, path)
                del self._waiting[temporary]
        while self._made:
            path, mode = self._made.pop()
            if mode & stat.S_IRWXU != stat.S_IRWXU:
                with self.noting(path):
                    os.chmod(path, mode)

    @contextlib.contextmanager
    def noting(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or describe(self._cause, WRITING, os.path.abspath(path), error)

    def _make(self, path: str, mode: int) -> None:
        try:
            os.mkdir(path, mode | stat.S_IRWXU)
        except FileExistsError:  # another job of the cluster came first
            return
        self._made.append((path, mode))

    def _install(self, temporary: str, path: str) -> None:
        os.rename(temporary, path)

    @contextlib.contextmanager
    def _temporary(self, directory: str, path: str) -> Iterator[IO[bytes]]:
        temporary = os.path.join(directory, next(self._names))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        self._waiting[temporary] = path
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as out:
                yield out
        except OSError:
            del self._waiting[temporary]
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise


class Delivery(Landing):
    """A durable landing among the owner's files.

    HTCondor opens a destination and writes to it. So a link is followed, a device is written to, and a
    read-only file is an error. Where a rename would not come to the same, the checked bytes are copied in.
    """

    def __init__(self, tag: str) -> None:
        super().__init__(Cause.OUTPUT, tag)
        self._in_place: dict[str, int] = {}  # temporary path to the mode that the destination gets
        self._file_systems: dict[int, int] = {}  # a descriptor on each device
        self._touched: set[str] = set()  # directories
        self._files = 0

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for fd in self._file_systems.values():
            os.close(fd)

    def file(self, path: str, mode: int, data: Iterable[bytes], *, in_place: bool = False) -> None:
        with self.noting(path):
            if path.endswith("/"):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            path = os.path.realpath(path, strict=True) if os.path.islink(path) else path
            directory = os.path.dirname(path) or "."
            try:
                old = os.stat(path)
            except FileNotFoundError:
                self._stage(directory, path, mode, data, None)
                return
            if not stat.S_ISREG(old.st_mode):
                with open(path, "wb") as device:
                    device.writelines(data)
                return
            os.close(os.open(path, os.O_WRONLY))
            if not os.access(directory, os.W_OK):
                directory, in_place = tempfile.gettempdir(), True
            if in_place or old.st_nlink > 1 or old.st_uid != os.geteuid():
                with self._temporary(directory, path) as out:
                    out.writelines(data)
                self._in_place[next(reversed(self._waiting))] = mode
            else:
                self._stage(directory, path, mode, data, old.st_gid)

    def commit(self) -> None:
        many = self._files > _FEW_FILES
        if many:
            self._sync_file_systems()
        super().commit()
        if many or not all(os.access(directory, os.R_OK) for directory in self._touched):
            self._sync_file_systems()
            return
        for directory in self._touched:
            with self.noting(directory):
                _sync_directory(directory)

    def _stage(self, directory: str, path: str, mode: int, data: Iterable[bytes], group: int | None) -> None:
        with self._temporary(directory, path) as out:
            for count, block in enumerate(data, 1):
                out.write(block)
                if not count % _BLOCKS_BETWEEN_WRITEBACKS:
                    linux.start_writing_back(out.fileno())
            out.flush()
            if group is not None:
                with contextlib.suppress(PermissionError):
                    os.fchown(out.fileno(), -1, group)
            with contextlib.suppress(PermissionError):  # not every file system has modes
                os.fchmod(out.fileno(), mode)
            self._files += 1
            if self._files <= _FEW_FILES:
                os.fsync(out.fileno())
            if (device := os.fstat(out.fileno()).st_dev) not in self._file_systems:
                self._file_systems[device] = os.dup(out.fileno())
        self._touched.add(directory)

    def _make(self, path: str, mode: int) -> None:
        super()._make(path, mode)
        self._touched.add(os.path.dirname(path) or ".")

    def _install(self, temporary: str, path: str) -> None:
        if temporary not in self._in_place:
            super()._install(temporary, path)
            return
        # Not truncated first, so that `tail -f` on a streamed file sees it only grow.
        with open(temporary, "rb") as source, open(os.open(path, os.O_WRONLY), "wb") as out:
            shutil.copyfileobj(source, out)
            out.truncate()
            with contextlib.suppress(PermissionError):
                os.fchmod(out.fileno(), self._in_place[temporary])
            os.fsync(out.fileno())
        os.unlink(temporary)

    def _sync_file_systems(self) -> None:
        for fd in self._file_systems.values():
            with self.noting("."):
                linux.sync_file_system(fd)


def _sync_directory(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # the file system has no such thing
            raise
    finally:
        os.close(fd)
