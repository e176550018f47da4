"""The broker's records in one SQLite file."""

import logging
import os
import sqlite3
import time

import msgspec

from ec2e.broker.records import Records

log = logging.getLogger(__name__)

# Version 2 has phases and causes that the first release cannot decode. Version 1's rows need no change.
VERSION = 2


class CannotOpen(Exception):
    pass


class Database:
    def __init__(self, path: str) -> None:
        self.records = Records()
        self._path = path
        try:
            self._open()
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
            self._connection.close()
            os.rename(path, aside)
            self._open()

    def _open(self) -> None:
        """Reads everything before it writes anything, so that a file which is refused stays as it was."""
        os.close(os.open(self._path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))
        self._connection = db = sqlite3.connect(self._path, timeout=1)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            db.close()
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
        self._connection.close()
        return CannotOpen(
            f"EC2E_DATABASE = {self._path} {problem}. Nothing was changed, and running jobs carry on. If you "
            "move the file away instead, the broker terminates its instances and their jobs run again"
        )

    def save(self) -> None:
        changes = self.records.take_changes()
        with self._connection as db:
            for kind, key, body in changes:
                if body is None:
                    db.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
                else:
                    db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", (kind, key, body))

    def close(self) -> None:
        self._connection.close()
