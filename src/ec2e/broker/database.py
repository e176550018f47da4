"""The broker's records in one SQLite file."""

import logging
import os
import sqlite3
import time

import msgspec

from ec2e.broker.records import Records

log = logging.getLogger(__name__)

VERSION = 1


class CannotOpen(Exception):
    pass


class Database:
    def __init__(self, path: str) -> None:
        self.records = Records()
        try:
            self._open(path)
        except (sqlite3.OperationalError, OSError) as error:
            raise CannotOpen(
                f"cannot open EC2E_DATABASE = {path} (is another broker using it?): {error}"
            ) from error
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            # The schedd and the cloud's tags say enough to carry on, and a broker that is down ends nothing.
            aside = f"{path}.damaged-{int(time.time())}"
            log.error("%s is damaged (%s): moved to %s, and starting afresh", path, error, aside)
            self._connection.close()
            os.rename(path, aside)
            self.records = Records()
            self._open(path)

    def _open(self, path: str) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))
        self._connection = db = sqlite3.connect(path, timeout=1)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise CannotOpen(
                f"EC2E_DATABASE = {path} has format {version}, from a newer EC2E; this one reads up to "
                f"{VERSION}. Install the newer release again"
            )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("CREATE TABLE IF NOT EXISTS records (kind TEXT, key TEXT, body BLOB, UNIQUE (kind, key))")
        db.execute(f"PRAGMA user_version = {VERSION}")
        for kind, key, body in db.execute("SELECT kind, key, body FROM records"):
            self.records.tables[kind].load(key, body)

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
