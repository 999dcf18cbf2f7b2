"""Finished rows in an SQLite file. It is stored data: later versions must keep reading it, under the same keys."""

from __future__ import annotations

import os
import secrets
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from nbinfer.errors import ConfigError, NbinferError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"nbin")
_BUSY_SECONDS = 0.2  # SQLite's own waiting cannot be interrupted
_LOCK_WAIT = 30.0  # seconds, for a lock that keeps us from reading
_RETRY_EVERY = 2.0
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE answers (key BLOB PRIMARY KEY, answer BLOB NOT NULL, checksum INTEGER NOT NULL)",
    "CREATE TABLE salt (value BLOB NOT NULL)",
)
# A key of version 1 has 16 bytes for the prompt and its settings, and 4 that count its repeats.
_HAS_ONE_EARLIER_PROMPT = "SELECT substr(min(key), 1, 16) = substr(max(key), 1, 16) FROM answers WHERE length(key) = 20"
_Result = TypeVar("_Result")


class SavedSample(msgspec.Struct, omit_defaults=True):
    """Fields of a Response."""

    text: str
    generate_token_len: int
    input_token_len: int
    finish_reason: str
    token_ids: list[int]
    logprobs: list[dict[int, float]] | None = None
    truncated: bool = False
    reasoning: str | None = None


class SavedRow(msgspec.Struct):
    samples: list[SavedSample]
    # These matter to few rows, so they are no part of the key.
    session_len: int
    truncate: bool
    cuttable: list[tuple[int, int, int]] | None = None  # as in its request


class Checkpoint:
    """It uses a rollback journal: unlike WAL, that needs no shared memory, and leaves one file to copy."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.problem: str | None = None  # why the last attempt to save failed
        self.failing_since = 0.0
        self._unsaved: list[tuple[bytes, bytes, int]] = []
        self._retry_at = 0.0
        if self.path.is_dir():
            raise ConfigError(f"The checkpoint {self.path} is a folder. Name a file, such as {self.path / 'run.db'}.")
        if not self.path.parent.is_dir():
            raise ConfigError(f"There is no folder {self.path.parent} for the checkpoint. Make it first.")
        with suppress(OSError):  # SQLite takes a file of one byte for an empty database, and would write over it
            if self.path.stat().st_size == 1:
                raise self._foreign()
        self._database = self._with_retries(lambda: sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None))
        try:
            self.salt = self._with_retries(self._prepare)  # from which unseeded rows get their seeds
            self.has_one_earlier_prompt = bool(self._with_retries(lambda: self._value(_HAS_ONE_EARLIER_PROMPT)))
        except BaseException:
            self._database.close()
            raise

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    def load(self, keys: Sequence[bytes]) -> dict[bytes, SavedRow]:
        """A row that is not as it was written counts as missing."""
        query = f"SELECT key, CAST(answer AS BLOB), checksum FROM answers WHERE key IN ({','.join('?' * len(keys))})"
        rows = self._with_retries(lambda: self._database.execute(query, keys).fetchall())
        intact = ((key, answer) for key, answer, checksum in rows if zlib.crc32(key + answer) == checksum)
        return {key: msgspec.msgpack.decode(answer, type=SavedRow) for key, answer in intact}

    def add(self, key: bytes, saved: SavedRow) -> None:
        answer = msgspec.msgpack.encode(saved)
        self._unsaved.append((key, answer, zlib.crc32(key + answer)))

    def save(self) -> None:
        """Rows that cannot be written now are kept for a later attempt."""
        if not self._unsaved or time.monotonic() < self._retry_at:
            return
        try:
            with self._transaction("EXCLUSIVE"):
                self._database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", self._unsaved)
        except sqlite3.Error as error:
            if self.problem is None:
                self.failing_since = time.monotonic()
            self.problem, self._retry_at = str(error), time.monotonic() + _RETRY_EVERY
        else:
            self._unsaved, self.problem = [], None

    def close(self) -> None:
        self._retry_at = 0.0
        try:
            self._database.execute(f"PRAGMA busy_timeout = {_RETRY_EVERY * 1000:.0f}")
            self.save()
        finally:
            self._database.close()

    def _prepare(self) -> bytes:
        """Create or check the tables, and return the salt."""
        with self._transaction("DEFERRED"):
            is_empty = self._is_empty()
        if is_empty:
            with self._transaction("EXCLUSIVE"):
                if self._is_empty():  # another kernel may have been quicker
                    for statement in _SCHEMA:
                        self._database.execute(statement)
                    self._database.execute("INSERT INTO salt VALUES (?)", [secrets.token_bytes(16)])
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise self._foreign()
        if (version := self._value("PRAGMA user_version")) > FORMAT_VERSION:
            raise NbinferError(f"{self.path} has format version {version}, from a newer nbinfer. Upgrade to read it.")
        if (found := self._value("PRAGMA quick_check(1)")) != "ok":
            raise self._damaged(found.splitlines()[-1])
        return bytes(self._value("SELECT coalesce(max(CAST(value AS BLOB)), x'') FROM salt"))

    def _is_empty(self) -> bool:
        return not self._value("SELECT count(*) FROM sqlite_master") and not self._value("PRAGMA application_id")

    def _value(self, query: str) -> Any:
        return self._database.execute(query).fetchall()[0][0]

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        with self._database:
            self._database.execute(f"BEGIN {kind}")
            yield

    def _with_retries(self, action: Callable[[], _Result]) -> _Result:
        deadline = time.monotonic() + _LOCK_WAIT
        while True:
            try:
                return action()
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._explained(error, code) from None
                time.sleep(0.01)  # SQLite does not wait where that could deadlock

    def _explained(self, error: sqlite3.Error, code: int) -> NbinferError:
        if code == sqlite3.SQLITE_NOTADB:
            return self._foreign()
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            return self._damaged(error)
        if code == sqlite3.SQLITE_BUSY:
            return NbinferError(
                f"The checkpoint {self.path} has been locked for {_LOCK_WAIT:.0f} s. Close the program that holds it, "
                "or use a file on a local disk."
            )
        return NbinferError(
            f"The checkpoint {self.path} cannot be used: {error}. Check the free space and the permissions of its "
            "folder, or use a file on a local disk."
        )

    def _foreign(self) -> ConfigError:
        return ConfigError(f"{self.path} is not a checkpoint of nbinfer's, and was left as it is. Name another file.")

    def _damaged(self, cause: object) -> NbinferError:
        return NbinferError(
            f"The checkpoint {self.path} is damaged ({cause}). Restore a copy, or name another file to start over."
        )
