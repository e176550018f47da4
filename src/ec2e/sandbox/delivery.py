"""A durable landing among the owner's files."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator

from ec2e.protocol.failures import Cause
from ec2e.sandbox import linux
from ec2e.sandbox.landing import Landing, write_all

_FEW_FILES = 16  # past this, one sync of the file system is cheaper than one for each file
_BLOCKS_BETWEEN_WRITEBACKS = 16  # the disk then works during the download, not only after it
_PRIVATE = 0o600


class Delivery(Landing):
    """HTCondor opens a destination and writes to it.

    So a link is followed, a device is written to, and a read-only file is an error. Where a rename would not
    come to the same, the checked bytes are copied in.
    """

    def __init__(self, tag: str, remapped: bool) -> None:
        """A new directory is filled under a temporary name, unless a remap might need to find it."""
        super().__init__(Cause.OUTPUT, tag)
        self._remapped = remapped
        self._hidden: dict[str, str] = {}  # where each new directory is until the commit
        self._in_place: dict[str, int] = {}  # temporary path to the mode that the destination gets
        self._file_systems: dict[int, int] = {}  # a descriptor on each device
        self._touched: set[str] = set()  # directories that have gained a name
        self._filled: set[str] = set()  # those of them that have gained a file
        self._files = 0

    def __exit__(self, *_: object) -> None:
        for temporary, path in self._waiting.items():
            if path in self._hidden:
                shutil.rmtree(temporary, ignore_errors=True)
        self._made = {path: mode for path, mode in self._made.items() if path not in self._hidden}
        super().__exit__()
        for fd in self._file_systems.values():
            os.close(fd)

    def directory(self, path: str, mode: int) -> None:
        with self.noting(path):
            if not (hidden := self._within_hidden(path)):
                hidden = self._temporary(path)
                shutil.rmtree(hidden, ignore_errors=True)  # what a killed try left
                if self._remapped or _exists(path):
                    super().directory(path, mode)
                    return
                self._waiting[hidden] = path
            if path not in self._hidden:
                os.mkdir(hidden, mode | stat.S_IRWXU)
                self._hidden[path], self._made[path] = hidden, mode
                self._touched.add(_directory_of(path))

    def file(self, path: str, mode: int, data: Iterable[bytes], *, in_place: bool = False) -> None:
        try:
            if path.endswith("/"):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            if hidden := self._within_hidden(path):
                self._stage(hidden, path, mode, data)
                del self._waiting[hidden]  # it goes with its directory
            elif _exists(path):
                path = os.path.realpath(path, strict=True) if os.path.islink(path) else path
                self._replace(path, mode, data, in_place)
            else:
                self._stage(self._temporary(path), path, mode, data)
        except OSError as error:
            self.note(path, error)

    def commit(self) -> None:
        many = self._files > _FEW_FILES
        if many:
            self._sync_file_systems()
        super().commit()
        directories = self._touched | self._filled
        if many or not all(os.access(directory, os.R_OK) for directory in directories):
            self._sync_file_systems()
            return
        for directory in directories:
            with self.noting(directory):
                _sync_directory(directory)

    def _within_hidden(self, path: str) -> str | None:
        directory, _, name = path.rpartition("/")
        return f"{self._hidden[directory]}/{name}" if directory in self._hidden else None

    def _replace(self, path: str, mode: int, data: Iterable[bytes], in_place: bool) -> None:
        old = os.stat(path)
        if not stat.S_ISREG(old.st_mode):
            with open(path, "wb") as device:
                device.writelines(data)
            return
        os.close(os.open(path, os.O_WRONLY))
        locked = not os.access(_directory_of(path), os.W_OK)
        if in_place or locked or old.st_nlink > 1 or old.st_uid != os.geteuid():
            temporary = self._temporary(path, tempfile.gettempdir() if locked else None)
            self._write(temporary, path, _PRIVATE, lambda fd: write_all(fd, data))
            self._in_place[temporary] = mode
        else:
            self._stage(self._temporary(path), path, mode, data, old.st_gid)

    def _stage(
        self, temporary: str, path: str, mode: int, data: Iterable[bytes], group: int | None = None
    ) -> None:
        def fill(fd: int) -> None:
            write_all(fd, _written_back(fd, data))
            if group is not None:
                with contextlib.suppress(PermissionError):
                    os.fchown(fd, -1, group)
            with contextlib.suppress(PermissionError):  # not every file system has modes
                os.fchmod(fd, mode)
            self._files += 1
            if self._files <= _FEW_FILES:
                os.fsync(fd)
            if (directory := _directory_of(path)) not in self._filled:
                self._filled.add(directory)
                if (device := os.fstat(fd).st_dev) not in self._file_systems:
                    self._file_systems[device] = os.dup(fd)

        self._write(temporary, path, _PRIVATE, fill)

    def _make(self, path: str, mode: int) -> None:
        super()._make(path, mode)
        self._touched.add(_directory_of(path))

    def _install(self, temporary: str, path: str) -> None:
        if temporary not in self._in_place:
            _move(temporary, path)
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


def _exists(path: str) -> bool:
    """Unlike os.path.lexists, it lets a name that is too long, or any other fault, be told at once."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


def _directory_of(path: str) -> str:
    return os.path.dirname(path) or "."


def _move(source: str, path: str) -> None:
    try:
        os.rename(source, path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        # Another job of the cluster has delivered a directory of that name meanwhile.
        for name in os.listdir(source):
            _move(f"{source}/{name}", f"{path}/{name}")
        os.rmdir(source)


def _written_back(fd: int, data: Iterable[bytes]) -> Iterator[bytes]:
    for count, block in enumerate(data, 1):
        yield block
        if not count % _BLOCKS_BETWEEN_WRITEBACKS:
            linux.start_writing_back(fd)


def _sync_directory(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # the file system has no such thing
            raise
    finally:
        os.close(fd)
