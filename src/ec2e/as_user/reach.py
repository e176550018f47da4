"""What a job may reach on the submit host: its `Bounds` and LIMIT_DIRECTORY_ACCESS, on the real files.

It runs in a worker. Directories are opened one name at a time, so that no link or race leads out of bounds.
"""

import contextlib
import errno
import functools
import os
import pwd
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ec2e.as_user import activity, closed_files, devices, dot_names
from ec2e.as_user.bounds import Bounds, DotName, ProtectedError, error, folded, is_below, never_written
from ec2e.as_user.writer import by_descriptor
from ec2e.protocol.work import SharedPaths
from ec2e.system import libc

_DIRECTORY = os.O_PATH | os.O_DIRECTORY
_MAX_LINKS = 40  # as in Linux
_MARKER = b".no-ec2"


class DirectoryLimit:
    """LIMIT_DIRECTORY_ACCESS. As in HTCondor, it goes by where a path leads, and `*` matches any text."""

    def __init__(self, allowed: Iterable[str]) -> None:
        prefixes, above = [], []
        for path in allowed:
            activity.at(path)
            real = path if "*" in path else os.path.realpath(path)
            prefix = re.escape(real if real.endswith(("/", "*")) else f"{real}/")
            prefixes.append(prefix.replace(r"\*", ".*"))
            names = [name.replace(r"\*", "[^/]*") for name in prefix.rstrip("/").split("/")]
            above += ["/".join(names[:count]) for count in range(1, len(names))]
        self._allowed = re.compile("|".join(prefixes), re.S) if prefixes else None
        self._above = re.compile("|".join(above))

    def allows(self, real: str) -> bool:
        return not self._allowed or real == os.devnull or bool(self._allowed.match(f"{real}/"))

    def is_on_the_way(self, real: str) -> bool:
        return bool(self._above.fullmatch(real))

    def check(self, path: str) -> None:
        """For file transfer, which has no other bounds. Raises PermissionError."""
        if self._allowed:
            activity.at(path)
            if not self.allows(os.path.realpath(path)):
                raise PermissionError(errno.EACCES, "LIMIT_DIRECTORY_ACCESS does not allow it", path)


class Place(NamedTuple):
    """A name in a directory that has been checked. If the name is a link, it must not be followed."""

    directory: int  # serves only as a `dir_fd`
    name: bytes

    @property
    def parent(self) -> str:
        return by_descriptor(self.directory)

    @property
    def path(self) -> str:
        return f"{self.parent}/{os.fsdecode(self.name)}"


class _Way(NamedTuple):
    """How the kernel would look a path up. No directory in any of these paths is a link."""

    end: bytes  # empty for the root directory
    passed: list[bytes]
    links: list[bytes]  # those of them that were followed


def _way_to(path: bytes, follow: bool) -> _Way:
    """`follow` is for the last name. One that cannot be looked up is taken to be no link."""
    end, passed, links = b"", [], list[bytes]()
    names = path.rstrip(b"/").split(b"/")[::-1]
    while names:
        name = names.pop()
        if name == b"..":
            end = end.rpartition(b"/")[0]
        elif name not in (b"", b"."):
            passed.append(place := end + b"/" + name)
            if (names or follow) and len(links) < _MAX_LINKS and (target := _target_of(place)):
                links.append(place)
                names += target.split(b"/")[::-1]
                end = b"" if target.startswith(b"/") else end
            else:
                end = place
    return _Way(end, passed, links)


def _target_of(path: bytes) -> bytes | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def _ways_to(home: str, paths: Iterable[str]) -> list[_Way]:
    ways = (_way_to(os.fsencode(os.path.join(home, path)), follow=True) for path in paths)
    return [way for way in ways if way.end != os.fsencode(os.devnull)]


def _is_file(path: str) -> bool:
    """A directory that a job has named as its key by mistake must not be hidden from the others."""
    activity.at(path)
    return os.path.isfile(path)


def is_marked(directory: bytes, dir_fd: int | None = None) -> bool:
    """Says whether it holds the file by which its owner keeps jobs out."""
    return os.access(directory + b"/" + _MARKER, os.F_OK, dir_fd=dir_fd, follow_symlinks=False)


def _dot_entries(home: bytes) -> Iterator[tuple[str, os.DirEntry[bytes]]]:
    """Gives the dot names to which the table gives a use, each with its name from the home directory."""
    found = {""}
    for directory in dot_names.MIXED_DIRECTORIES:
        if directory not in found:
            continue
        with contextlib.suppress(OSError), os.scandir(home + os.fsencode(f"/{directory}")) as entries:
            for entry in entries:
                if directory or entry.name.startswith(b"."):
                    found.add(name := os.path.join(directory, os.fsdecode(entry.name)))
                    yield name.lower(), entry


def _aliases(
    home: bytes, entries: list[tuple[str, os.DirEntry[bytes]]], opened: list[bytes]
) -> Iterator[tuple[str, _Way]]:
    """Gives the dot names whose rule also holds where they lead, as with ~/.pgpass -> dotfiles/pgpass.

    A link that only points at the place where the job works, as ~/.scratch might, does not close that.
    """
    for name, entry in entries:
        use = dot_names.use_of(name)
        if use is dot_names.Use.WRITE and name not in dot_names.MIXED_DIRECTORIES:
            continue
        if entry.is_symlink():
            way = _way_to(entry.path, follow=True)
            kept_open = [home, *(opened if use is dot_names.Use.CLOSED else ())]
            if way.end == os.fsencode(os.devnull) or any(is_below(path, way.end) for path in kept_open):
                continue
            yield name, way
        if use is dot_names.Use.CLOSED:
            for link, way in _ways_out(entry.path, home, opened):
                yield name + os.fsdecode(link[len(entry.path) :]).lower(), way


def _ways_out(directory: bytes, home: bytes, opened: list[bytes]) -> Iterator[tuple[bytes, _Way]]:
    """Gives the links in a protected directory, except to a program or to a directory where the job works."""
    for link in closed_files.inside(directory).links:
        way = _way_to(link, follow=True)
        if os.path.isdir(link):
            is_above = any(is_below(path, way.end) for path in (home, *opened))
            if is_above or any(is_below(way.end, path) for path in opened if not is_below(home, path)):
                continue
        elif not os.path.isfile(link) or os.access(link, os.X_OK):
            continue
        yield link, way


def _file_at(path: str | bytes) -> tuple[int, int, int] | None:
    """Gives the device, inode and count of names of a regular file."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return devices.lasting(found.st_dev), found.st_ino, found.st_nlink


def _is_home(directory: bytes) -> bool:
    """A home belongs to its account, or else has its name."""
    found = os.stat(directory)
    return any(_is_at(home, found) for home in _homes_of(found.st_uid, os.path.basename(directory)))


@functools.lru_cache(maxsize=1024)
def _homes_of(uid: int, name: bytes) -> list[str]:
    homes = []
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(uid).pw_dir)
    with contextlib.suppress(KeyError):
        homes += [pwd.getpwnam(os.fsdecode(name)).pw_dir] if uid == 0 else []
    return homes


def _is_at(path: str, found: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), found)
    except OSError:
        return False


class Reach(Bounds):
    """Also protects the real place of each protected path, since ~/.ssh may link to ~/dotfiles/ssh.

    Only here are other users' homes known, and the directories that a marker closes.
    """

    def __init__(self, shared: SharedPaths) -> None:
        keys = _ways_to(shared.home, filter(_is_file, shared.hidden_secrets))
        activity.at(shared.home)
        hidden, read_only, logs = (
            _ways_to(shared.home, paths) for paths in (shared.exclude, never_written(shared), shared.logs)
        )
        written = os.fsencode(shared.home).rstrip(b"/")
        home = _way_to(written, follow=True).end
        # No other link is followed here, since a job could put one in the place of its own directory.
        opened = [
            home + path[len(written) :] if is_below(path, written) else path
            for path in map(os.fsencode, shared.opened)
        ]
        entries = list(_dot_entries(home))
        aliases = list(_aliases(home, entries, opened))
        hidden += [way for each in hidden for _, way in _ways_out(each.end, home, opened)]
        self._hidden_places = [way.end for way in (*hidden, *keys)]
        self._dot_places = [entry.path for _, entry in entries if not entry.is_symlink()]
        self._dot_places += [way.end for _, way in aliases]
        super().__init__(
            shared,
            hidden=[way.end for way in hidden],
            read_only=[way.end for way in read_only],
            logs=[way.end for way in logs],
            links=[link for way in (*hidden, *keys, *read_only, *logs) for link in way.links],
            key_files=[way.end for way in keys],
        )
        self._real_home = folded(home + b"/").rstrip("/")
        self._aliases = [(folded(way.end), name) for name, way in aliases]
        self._alias_links = {folded(link) for _, way in aliases for link in way.links}
        self._is_home = functools.cache(_is_home)
        self._opened_names |= {name for path in opened for name in self._dot_names_at(path)}
        self._limit = DirectoryLimit(shared.allowed)
        self._real_roots = {root: _way_to(root, follow=True).end for root in self.roots}

    def hides(self, path: bytes) -> bool:
        real = os.fsdecode(self._real(path))
        return super().hides(path) or not (self._limit.allows(real) or self._limit.is_on_the_way(real))

    def is_linked_secret(self, device: int, inode: int, links: int) -> bool:
        """Says whether the file has another name that is protected."""
        return links > 1 and (device, inode) in self._linked_secrets

    def check_append(self, path: bytes) -> None:
        self._check_limit(path)
        super().check_append(path)
        if self._alias_links and folded(self._real(path)) in self._alias_links:
            raise ProtectedError(path)  # Without the link, its target would no longer be recognised.

    def resolve(self, path: bytes, follow: bool) -> bytes:
        """Gives the plain path that an absolute one leads to. Raises OSError if it passes a protected name.

        `follow` is for the last name. An instance's own kernel does this for a path below the shared paths.
        """
        way = _way_to(path, follow)
        for passed in way.passed:
            if (
                super().hides(passed)
                or self.closes(passed)
                or (passed not in way.links and is_marked(passed))
            ):
                raise ProtectedError(way.end)
        self._check_limit(way.end)
        # These give the kernel's errors for missing/../file, for file/, and for a link that it refuses.
        os.stat(os.path.dirname(path.rstrip(b"/")) + b"/.")
        with contextlib.suppress(FileNotFoundError):
            os.stat(path, follow_symlinks=follow)
        return way.end

    @contextlib.contextmanager
    def directory(self, path: bytes) -> Iterator[int]:
        """A descriptor that serves only as a `dir_fd`. The shared path itself may be a link.

        NFS trusts the names that it has cached, and their absence, until it learns that their directory has
        changed, which can take a minute. So it is made to ask about each directory on the way.
        """
        root = self.root_of(path)
        fd = os.open(root or b"/", _DIRECTORY)
        try:
            libc.refresh_attributes(b"", fd)
            names = self._real_roots[root].split(b"/")
            if any(is_marked(b"/".join(names[: count + 1])) for count in range(len(names))):
                raise ProtectedError(path)
            for name in path[len(root) :].split(b"/")[1:]:
                above, fd = fd, os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(above)
                libc.refresh_attributes(b"", fd)
                if is_marked(b".", fd):
                    raise ProtectedError(path)
            yield fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def place(self, path: bytes) -> Iterator[Place]:
        """Raises OSError unless the job may read the path. Before a change, check that too."""
        self.root_of(path)
        self._check_limit(path)
        parent, _, name = path.rpartition(b"/")
        with self.directory(parent) as fd:
            place = Place(fd, name)
            if is_marked(name, fd) and not os.path.islink(place.path):
                raise ProtectedError(path)
            if (found := _file_at(place.path)) and self.is_linked_secret(*found):
                raise ProtectedError(path)
            yield place

    @functools.cached_property
    def _linked_secrets(self) -> set[tuple[int, int]]:
        tops = (*self._hidden_places, *filter(self.closes, self._dot_places))
        paths = (path for top in tops for path in (top, *closed_files.inside(top).files))
        linked = ((path, found) for path in paths if (found := _file_at(path)) and found[2] > 1)
        return {found[:2] for path, found in linked if Bounds.hides(self, path) or self.closes(path)}

    def _is_above_protected(self, path: bytes) -> bool:
        below = f"{folded(self._real(path))}/"
        ways = (*self._alias_links, *(target for target, _ in self._aliases))
        return super()._is_above_protected(path) or any(each.startswith(below) for each in ways)

    def _dot_names(self, path: bytes) -> Iterator[DotName]:
        yield from super()._dot_names(path)
        yield from self._dot_names_at(self._real(path))

    def _dot_names_at(self, real: bytes) -> Iterator[DotName]:
        if not self._aliases and b"/." not in real:
            return
        text = folded(real)
        for target, name in self._aliases:
            if f"{text}/".startswith(f"{target}/"):
                yield DotName(self._home, name + text[len(target) :])
        for dot in re.finditer(rb"(?<=.)/\.", real, re.S):
            directory, name = real[: dot.start()], folded(real[dot.start() + 1 :])
            if folded(directory) == self._real_home:
                yield DotName(self._home, name)
            else:
                with contextlib.suppress(OSError, ValueError):  # Nothing below it can be opened either.
                    if self._is_home(directory):
                        yield DotName(folded(directory), name)

    def _check_limit(self, path: bytes) -> None:
        if not self._limit.allows(os.fsdecode(self._real(path))):
            raise error(errno.EACCES)

    def _real(self, path: bytes) -> bytes:
        for root, real_root in self._real_roots.items():
            if is_below(path, root):
                return real_root + path[len(root) :]
        return path

    def _spellings(self, path: bytes) -> tuple[bytes, ...]:
        real = self._real(path)
        return (path,) if real == path else (path, real)
