"""The files that an account's jobs have named as a key, proxy or token, to hide from all of its jobs."""

import itertools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from ec2e.protocol.failures import Fault

log = logging.getLogger(__name__)

VERSION = 1
ALWAYS_KEPT = 200  # an account's latest paths, whose files may yet be made


class _SavedSecrets(msgspec.Struct):
    version: int
    paths: dict[str, list[str]]  # by account, the latest last


class NamedSecrets:
    """Any thread may use it. It makes no file until a job has named one, and a full disk stops no job.

    Each path is looked up whenever one of the account's jobs asks about a file. So whenever their number has
    doubled, the older ones whose files are gone are forgotten.
    """

    def __init__(self, file: Path, find_gone: Callable[[str, tuple[str, ...]], list[str]]) -> None:
        """`find_gone` is given an account and some of its paths. It may wait, or raise Fault."""
        self._file, self._find_gone, self._lock = file, find_gone, threading.Lock()
        self._turns = itertools.count()
        self._paths: dict[str, dict[str, int]] = {}  # by account, with the turn in which each was last named
        self._sorted: dict[str, tuple[str, ...]] = {}
        self._prune_above: dict[str, float] = {}
        self._is_saved = True
        try:
            saved = msgspec.json.decode(file.read_bytes(), type=_SavedSecrets).paths
        except FileNotFoundError:
            return
        except (OSError, msgspec.DecodeError) as error:
            log.warning("%s cannot be read, so the key files of past jobs are not hidden: %s", file, error)
            return
        for account, paths in saved.items():
            self._paths[account] = {path: next(self._turns) for path in paths}
            self._sorted[account] = tuple(sorted(paths))

    def of(self, account: str) -> tuple[str, ...]:
        return self._sorted.get(account, ())

    def note(self, named: Iterable[tuple[str, str]]) -> None:
        """Takes pairs of an account and an absolute path."""
        with self._lock:
            changed = set()
            for account, path in named:
                known = self._paths.setdefault(account, {})
                if known.pop(path, None) is None or not self._is_saved:
                    changed.add(account)
                known[path] = next(self._turns)
            for account in changed:
                self._sorted[account] = tuple(sorted(self._paths[account]))
                if len(self._paths[account]) > self._prune_above.get(account, 2 * ALWAYS_KEPT):
                    self._prune_above[account] = math.inf
                    threading.Thread(target=self._prune, args=(account,), name="keys", daemon=True).start()
            if changed:
                self._save()

    def _prune(self, account: str) -> None:
        with self._lock:
            older = dict(list(self._paths[account].items())[:-ALWAYS_KEPT])
        try:
            gone = self._find_gone(account, tuple(older))
        except Fault as error:
            log.warning("cannot tell which of %s's key files are gone: %s", account, error)
            gone = []
        with self._lock:
            known = self._paths[account]
            for path in older.keys() & gone:
                if known[path] == older[path]:  # or else a job has named it again
                    del known[path]
            self._sorted[account] = tuple(sorted(known))
            self._prune_above[account] = 2 * len(known)
            self._save()

    def _save(self) -> None:
        partial = f"{self._file}.new"
        paths = {account: list(known) for account, known in self._paths.items()}
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(msgspec.json.encode(_SavedSecrets(VERSION, paths)))
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, self._file)
            self._is_saved = True
        except OSError as error:
            if self._is_saved:
                log.warning("%s cannot be written: %s", self._file, error)
            self._is_saved = False
