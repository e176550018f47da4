"""The broker's records in one SQLite file."""

import logging
import os
import sqlite3
import time
from pathlib import Path

import msgspec

from ec2e.broker.records import Records

log = logging.getLogger(__name__)

# Version 2 has phases and causes that the first release cannot decode. Version 1's rows need no change.
VERSION = 2

# SQLite applies a write-ahead log to whatever file has its name, so the log that a killed broker leaves would
# corrupt a restored backup. So each log starts by raising a number in the file's header, the application id,
# and belongs only to a file that has that number or the one before.
_GENERATION_IN_FILE, _FIRST_PAGE_NUMBER_IN_LOG, _GENERATION_IN_LOG = 68, 32, 32 + 24 + 68
_COMMITS_IN_A_LOG = 200

# INSERT OR REPLACE would move the row, and so write its old page and the index's too.
_PUT = "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body"


class CannotOpen(Exception):
    pass


class Replaced(Exception):
    """Another file has been copied over the open database. The next broker starts from that."""


def _number_at(descriptor: int, offset: int) -> int:
    return int.from_bytes(os.pread(descriptor, 4, offset))


class Database:
    def __init__(self, path: str) -> None:
        self.records = Records()
        self._path = path
        try:
            self._open()
            self._end_drain_of_removal()
        except (sqlite3.OperationalError, OSError) as error:
            raise CannotOpen(
                f"cannot open EC2E_DATABASE = {path} (is another broker using it?): {error}"
            ) from error
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise self._refusal(f"is damaged ({error}). Mend it with sqlite3's .recover") from error
            # It has no record left to protect. The schedd and the cloud's tags say enough to carry on.
            aside = f"{path}.damaged-{int(time.time())}"
            log.error("%s is damaged (%s): moved to %s, and starting afresh", path, error, aside)
            self._disconnect()
            os.rename(path, aside)
            self._open()

    def _open(self) -> None:
        """Reads everything before it writes anything, so that a file which is refused stays as it was."""
        # It stays open, since closing any descriptor of a file gives up the process's locks on it.
        self._file = os.open(self._path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        self._set_foreign_log_aside()
        self._connection = db = sqlite3.connect(self._path, timeout=1)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            self._disconnect()
            raise CannotOpen(
                f"EC2E_DATABASE = {self._path} has format {version}, from a newer EC2E; this one reads up to "
                f"{VERSION}. Install the newer release again"
            )
        if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'records'").fetchone():
            for kind, key, body in db.execute("SELECT kind, key, CAST(body AS BLOB) FROM records").fetchall():
                self._load(kind, key, body or b"")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("CREATE TABLE IF NOT EXISTS records (kind TEXT, key TEXT, body BLOB, UNIQUE (kind, key))")
        db.execute(f"PRAGMA user_version = {VERSION}")
        db.execute("PRAGMA wal_autocheckpoint = 0")
        self._start_log()
        self._start_log()  # so that no log belongs to a copy that was made while no broker ran

    def _set_foreign_log_aside(self) -> None:
        path = Path(f"{self._path}-wal")
        if not path.exists():
            return
        with path.open("rb") as file:
            is_numbered = _number_at(file.fileno(), _FIRST_PAGE_NUMBER_IN_LOG) == 1
            ahead = _number_at(file.fileno(), _GENERATION_IN_LOG) - _number_at(
                self._file, _GENERATION_IN_FILE
            )
        if is_numbered and ahead not in (0, 1):
            log.warning("%s belongs to the database that was replaced: moved to %s.old", path, path)
            path.rename(f"{path}.old")

    def _start_log(self) -> None:
        db = self._connection
        db.execute("PRAGMA wal_checkpoint(RESTART)")
        (self._generation,) = db.execute("PRAGMA application_id").fetchone()
        db.execute(f"PRAGMA application_id = {self._generation + 1}")
        self._commits = 0

    def _check_not_replaced(self) -> None:
        if _number_at(self._file, _GENERATION_IN_FILE) != self._generation:
            raise Replaced(f"EC2E_DATABASE = {self._path} was replaced while in use, so the broker restarts")

    def _end_drain_of_removal(self) -> None:
        """Removing the package drains the broker and leaves this note, so that a reinstall runs jobs."""
        note = Path(f"{self._path}.removed")
        if note.exists():
            for route in list(self.records.drained):
                self.records.drained.drop(route)
            self.save()
            note.unlink()

    def _load(self, kind: str, key: str, body: bytes) -> None:
        try:
            self.records.tables[kind].load(key, body)
        except (KeyError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
            why = "there is no such kind" if isinstance(error, KeyError) else error
            raise self._refusal(
                f"has a row that cannot be read, with kind = {kind!r} and key = {key!r} ({why}). "
                "Mend or delete that row of the table `records` with sqlite3"
            ) from error

    def _refusal(self, problem: str) -> CannotOpen:
        self._disconnect()
        return CannotOpen(
            f"EC2E_DATABASE = {self._path} {problem}. Nothing was changed, and running jobs carry on. If you "
            "restore a backup or move the file away instead, running jobs may have to start again"
        )

    def save(self) -> None:
        if not (changes := self.records.take_changes()):
            return
        self._check_not_replaced()
        with self._connection as db:
            for kind, key, body in changes:
                if body is None:
                    db.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
                else:
                    db.execute(_PUT, (kind, key, body))
        self._commits += 1
        if self._commits >= _COMMITS_IN_A_LOG:
            self._start_log()

    def close(self) -> None:
        self._check_not_replaced()  # closing moves the log into the file
        self._disconnect()

    def _disconnect(self) -> None:
        self._connection.close()
        os.close(self._file)
