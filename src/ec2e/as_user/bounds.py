"""The paths that a job may use. An instance refuses early by these rules, and `Reach` enforces them."""

import errno
import functools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ec2e.as_user import dot_names
from ec2e.as_user.dot_names import Use
from ec2e.protocol.refusals import Refusals
from ec2e.protocol.work import SharedPaths

_WILDCARDS = {r"\*": "[^/]*", r"\?": "[^/]"}
_END, _OR_BELOW = r"\Z", r"(?:/|\Z)"
_READ_AND_SEARCH = stat.S_IRUSR | stat.S_IXUSR

_Paths = tuple[str | bytes, ...]


class DotName(NamedTuple):
    """Both are in lower case."""

    home: str
    name: str  # from there


class PathError(OSError):
    """An error that is meant for the job's own call, unlike one of the instance's own disk."""


class ProtectedError(PathError):
    """These rules refuse a path, whatever its permissions allow."""

    def __init__(self, path: bytes) -> None:
        super().__init__(errno.EACCES, os.strerror(errno.EACCES))
        self.path = path


def error(number: int) -> PathError:
    return PathError(number, os.strerror(number))


def is_below(path: bytes, directory: bytes) -> bool:
    """A directory counts as below itself."""
    return path == directory or path.startswith(directory + b"/")


def never_written(shared: SharedPaths) -> list[str]:
    return [os.path.join(shared.home, name) for name in dot_names.NEVER_WRITTEN]


def _pattern(path: str | bytes, wild: bool) -> list[str]:
    """Gives a regular expression for each name in the path. A relative path matches at any depth."""
    text = os.fsdecode(path)
    parts = [f"/{re.escape(name)}" for name in text.split("/") if name]
    if wild:
        parts = [re.sub(r"\\.", lambda found: _WILDCARDS.get(found[0], found[0]), part) for part in parts]
    return [r"\A" * text.startswith("/") + parts[0], *parts[1:]] if parts else ["(?!)"]


def _any_of(patterns: Iterable[list[str]], end: str) -> re.Pattern[str]:
    alternatives = "|".join(["(?!)", *dict.fromkeys(map("".join, patterns))])
    return re.compile(f"(?:{alternatives}){end}", re.I)  # Case is ignored, as some file systems ignore it.


def folded(path: str | bytes) -> str:
    return os.path.normpath(os.fsdecode(path)).lower()


@functools.lru_cache(maxsize=64)
def _compiled(hidden: _Paths, read_only: _Paths) -> tuple[re.Pattern[str], ...]:
    """Gives the patterns of what is hidden, of what cannot be changed, and of the directories above that."""
    unseen = [_pattern(path, wild=True) for path in hidden]
    fixed = unseen + [_pattern(path, wild=False) for path in read_only]
    above = (names[:count] for names in fixed for count in range(1, len(names)))
    return _any_of(unseen, _OR_BELOW), _any_of(fixed, _OR_BELOW), _any_of(above, _END)


def _directories_above(paths: Iterable[str]) -> set[str]:
    found = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found


class Bounds:
    def __init__(
        self,
        shared: SharedPaths,
        hidden: Iterable[bytes] = (),
        read_only: Iterable[bytes] = (),
        logs: Iterable[bytes] = (),
        links: Iterable[bytes] = (),
        key_files: Iterable[bytes] = (),
        refusals: Refusals | None = None,
    ) -> None:
        """`hidden`, `read_only` and `logs` are other paths to files of those kinds, and `links` lead to them.

        Those links cannot be changed, since the files would then no longer be recognised.
        `key_files` are hidden too. There may be thousands, so neither they nor links are in the patterns.
        """
        self.roots = tuple(os.fsencode(path).rstrip(b"/") for path in shared.paths)
        self._hidden, self._fixed, self._above_fixed = _compiled(
            (*shared.exclude, *hidden), (*never_written(shared), *read_only)
        )
        self._key_files = set(map(folded, key_files))
        # A shared path may lead through such a link, so what is below one is not fixed.
        self._links = set(map(folded, links))
        self._above_named = _directories_above(self._key_files | self._links)
        self._logs = {*map(folded, shared.logs), *map(folded, logs)}
        self._stream_logs = set(map(folded, shared.stream_logs))
        self._refusals = refusals or Refusals()
        self._home = folded(shared.home).rstrip("/")
        self._opened_names = {name for path in shared.opened for name in self._in_own_home(os.fsencode(path))}

    def hides(self, path: bytes) -> bool:
        """Says whether it is excluded. Unlike a closed name, it is then left out of listings."""
        return self._matches(self._hidden, path) or self._is_among(self._key_files, path)

    def closes(self, path: bytes) -> bool:
        return self._use_of(path) is Use.CLOSED

    def refusal(self, path: bytes) -> ProtectedError:
        self._refusals.note(path)
        return ProtectedError(path)

    def root_of(self, path: bytes) -> bytes:
        """Raises OSError unless the path is plain, shared, and neither excluded nor closed."""
        plain = b"\0" not in path and {b"", b".", b".."}.isdisjoint(path.split(b"/")[1:])
        root = next((root for root in self.roots if is_below(path, root)), None)
        if root is None or not plain:
            raise error(errno.EACCES)
        if self.hides(path) or self.closes(path):
            raise self.refusal(path)
        return root

    def is_log(self, path: bytes) -> bool:
        """Says whether it is an event log that takes only appends."""
        spellings = set(map(folded, self._spellings(path)))
        return bool(spellings & self._logs) and not spellings & self._stream_logs

    def check_append(self, path: bytes) -> None:
        """For a change that takes nothing away, such as an append or a new mode. An event log allows it."""
        if path == self.root_of(path):
            raise error(errno.EACCES)
        is_fixed = self._matches(self._fixed, path) or self._is_among(self._links, path)
        if is_fixed or self._use_of(path) is Use.READ:
            raise self.refusal(path)

    def check_write(self, path: bytes) -> None:
        self.check_append(path)
        if self.is_log(path):
            raise error(errno.EACCES)

    def check_link(self, path: bytes) -> None:
        """For a file that is to have a second name."""
        self.check_append(path)
        if self._is_above_protected(path):
            raise self.refusal(path)

    def check_move_away(self, path: bytes) -> None:
        """A directory above a protected file may not be renamed: that would give the file another path."""
        self.check_write(path)
        if self._is_above_protected(path):
            raise self.refusal(path)

    def check_move(self, path: bytes) -> None:
        """For the new name of a rename or a link. One at or above an event log could divert its events."""
        self.check_move_away(path)
        spellings = [f"{folded(each)}/" for each in self._spellings(path)]
        if any(f"{log}/".startswith(each) for each in spellings for log in self._logs):
            raise error(errno.EACCES)

    def check_mode(self, path: bytes, mode: int) -> None:
        """A directory above a protected file must stay readable, or a link in it could not be found."""
        if mode & _READ_AND_SEARCH != _READ_AND_SEARCH and self._is_above_protected(path):
            raise self.refusal(path)

    def _is_above_protected(self, path: bytes) -> bool:
        is_above = self._matches(self._above_fixed, path) or self._is_among(self._above_named, path)
        return is_above or any(
            name in dot_names.MIXED_DIRECTORIES or dot_names.use_of(name, self._opened(home)) is Use.PASS
            for home, name in self._dot_names(path)
        )

    def _use_of(self, path: bytes) -> Use:
        uses = (dot_names.use_of(name, self._opened(home)) for home, name in self._dot_names(path))
        return min(uses, default=Use.WRITE)

    def _opened(self, home: str) -> list[str]:
        return [name for its_home, name in self._opened_names if its_home == home]

    def _dot_names(self, path: bytes) -> Iterator[DotName]:
        """Gives each name that the path has among the dot names of a home directory."""
        return self._in_own_home(path)

    def _in_own_home(self, path: bytes) -> Iterator[DotName]:
        if b"/." in path and (text := folded(path)).startswith(f"{self._home}/."):
            yield DotName(self._home, text[len(self._home) + 1 :])

    def _matches(self, pattern: re.Pattern[str], path: bytes) -> bool:
        return any(pattern.search(os.fsdecode(each)) for each in self._spellings(path))

    def _is_among(self, paths: set[str], path: bytes) -> bool:
        return bool(paths) and not paths.isdisjoint(map(folded, self._spellings(path)))

    def _spellings(self, path: bytes) -> tuple[bytes, ...]:
        """Gives the paths by which the rules may name this file."""
        return (path,)
