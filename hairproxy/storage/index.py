"""Small records that expire, by name, on shelves that can be listed. SQLite holds them here."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from hairproxy.errors import Cause, GatewayError
from hairproxy.runtime import Reactor, Threads, warn_once, within

T = TypeVar("T")

SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = FAST;
CREATE TABLE IF NOT EXISTS records (
    shelf TEXT NOT NULL,
    name TEXT NOT NULL,
    expires REAL NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (shelf, name)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires);
"""
PATIENCE_SECONDS = 60


class Index(Protocol):
    """A method raises GatewayError if the index is out of reach. Its users bound their shelves."""

    async def put(
        self, shelf: str, name: str, value: bytes, seconds: float, replace: bool = True
    ) -> bytes | None:
        """Return what was under the name before, which stays there unless `replace`."""

    async def get(self, shelf: str, name: str) -> bytes | None: ...

    async def values(self, shelf: str) -> list[bytes]:
        """In no particular order."""

    async def remove(self, shelf: str, records: Sequence[tuple[str, bytes]]) -> None:
        """Each is a name and its value. One that has been replaced meanwhile stays."""

    async def tidy(self) -> None:
        """Free the space of what has expired."""

    async def close(self) -> None: ...


class SqliteIndex:
    """The file is made by the first `put`. One thread owns it."""

    def __init__(
        self, reactor: Reactor, path: Path, wall_clock: Callable[[], float] = time.time
    ) -> None:
        self._reactor = reactor
        self._path = path
        self._now = wall_clock
        self._thread = Threads(reactor, "index", 1)
        self._db: sqlite3.Connection | None = None

    async def put(
        self, shelf: str, name: str, value: bytes, seconds: float, replace: bool = True
    ) -> bytes | None:
        def put() -> bytes | None:
            if self._db is None:
                self._path.parent.mkdir(0o700, exist_ok=True)
                self._path.touch(0o600)
            before = self._get(shelf, name)
            if replace or before is None:
                row = (shelf, name, self._now() + seconds, value)
                self._execute("REPLACE INTO records VALUES (?, ?, ?, ?)", *row)
            return before

        return await self._run(put)

    async def get(self, shelf: str, name: str) -> bytes | None:
        return await self._run(self._get, shelf, name)

    async def values(self, shelf: str) -> list[bytes]:
        return await self._run(self._select, "shelf = ?", shelf)

    async def remove(self, shelf: str, records: Sequence[tuple[str, bytes]]) -> None:
        def remove() -> None:
            if db := self._connection():
                with db:
                    statement = "DELETE FROM records WHERE shelf = ? AND name = ? AND value = ?"
                    db.executemany(statement, [(shelf, *record) for record in records])

        await self._run(remove)

    async def tidy(self) -> None:
        await self._run(self._execute, "DELETE FROM records WHERE expires <= ?", self._now())

    async def close(self) -> None:
        if self._db is not None:
            await self._run(self._db.close)

    def _get(self, shelf: str, name: str) -> bytes | None:
        return next(iter(self._select("shelf = ? AND name = ?", shelf, name)), None)

    def _select(self, condition: str, *values: str) -> list[bytes]:
        statement = f"SELECT value FROM records WHERE {condition} AND expires > ?"
        return [value for (value,) in self._execute(statement, *values, self._now())]

    def _execute(self, statement: str, *values: object) -> list[Any]:
        if (db := self._connection()) is None:
            return []
        with db:
            return db.execute(statement, values).fetchall()

    def _connection(self) -> sqlite3.Connection | None:
        if self._db is None and self._path.exists():
            db = sqlite3.connect(self._path, 2, check_same_thread=False)
            try:
                db.executescript(SETUP)
            except sqlite3.Error:
                db.close()
                raise
            self._db = db
        return self._db

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await within(self._reactor, PATIENCE_SECONDS, self._thread.run(work, *arguments))
        except (sqlite3.Error, OSError) as error:
            warn_once("index", f"cannot use {self._path}: {error}")
            raise GatewayError(Cause.STORAGE, "the gateway cannot reach its records") from None
