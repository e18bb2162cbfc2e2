"""The usage of a single instance. One thread owns the file, which the first write makes."""

import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from twisted.internet.defer import Deferred

from hairproxy.config.clientchecks import OTHERS, USER_PREFIX
from hairproxy.errors import Cause, GatewayError
from hairproxy.runtime import Reactor, Threads, warn_once, within
from hairproxy.usage.rows import KEPT_DAYS, MAX_DAY_ROWS, Batch, Row

T = TypeVar("T")

# A commit outlives the process at once, and the machine a little later.
SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS usage (
    day INTEGER, caller TEXT, route TEXT, requests INTEGER, gpu_seconds REAL, images INTEGER,
    PRIMARY KEY (day, caller, route)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS spent (
    day INTEGER, caller TEXT, seconds REAL, PRIMARY KEY (day, caller)
) WITHOUT ROWID;
"""
ADD_ROW = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (day, caller, route) DO UPDATE SET
    requests = requests + excluded.requests,
    gpu_seconds = gpu_seconds + excluded.gpu_seconds,
    images = images + excluded.images
"""
ADD_SPENT = """
INSERT INTO spent VALUES (?, ?, ?)
ON CONFLICT (day, caller) DO UPDATE SET seconds = seconds + excluded.seconds
"""
PATIENCE_SECONDS = 10


class SqliteUsage:
    def __init__(self, reactor: Reactor, places: Callable[[], Sequence[Path]]) -> None:
        """The file is the first of `places` that exists, or else the first."""
        self._reactor = reactor
        self._places = places
        self._thread = Threads(reactor, "usage", 1)
        self._db: sqlite3.Connection | None = None
        self._written = -1
        self._stalled = False

    def spent(self, day: int) -> dict[str, float]:
        try:
            db = self._open()
            statement = "SELECT caller, seconds FROM spent WHERE day = ? ORDER BY seconds"
            return dict(db.execute(statement, (day,))) if db else {}
        except (sqlite3.Error, OSError) as error:
            self._warn(error)
            return {}

    async def add(self, batch: Batch) -> None:
        await self._run(self._add, batch)

    async def read(self, day: int, caller: str | None) -> list[Row]:
        return await self._run(self._read, day, caller)

    async def close(self) -> None:
        if self._db is not None:
            await self._run(self._db.close)

    def _add(self, batch: Batch) -> None:
        if batch.number <= self._written:
            return
        db, day = self._open(create=True), batch.day
        assert db is not None
        with db:
            db.execute("DELETE FROM usage WHERE day < ?", (day - KEPT_DAYS,))
            db.execute("DELETE FROM spent WHERE day < ?", (day,))
            db.executemany(ADD_SPENT, [(day, *one) for one in batch.spent.items()])
            room = None
            for row in batch.rows:
                if row.caller.startswith(USER_PREFIX) and not _has(db, day, row):
                    room = MAX_DAY_ROWS - _count(db, day) if room is None else room - 1
                    row = row if room > 0 else row._replace(caller=OTHERS)
                db.execute(ADD_ROW, (day, *row))
        self._written = batch.number

    def _read(self, day: int, caller: str | None) -> list[Row]:
        if (db := self._open()) is None:
            return []
        statement = (
            "SELECT caller, route, requests, gpu_seconds, images FROM usage "
            f"WHERE day = :day {'' if caller is None else 'AND caller = :caller'} ORDER BY 1, 2"
        )
        return list(map(Row._make, db.execute(statement, {"day": day, "caller": caller})))

    def _open(self, create: bool = False) -> sqlite3.Connection | None:
        if self._db is None:
            places = self._places()
            path = next(filter(Path.exists, places), places[0] if create else None)
            if path is None:
                return None
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            db = sqlite3.connect(path, 2, check_same_thread=False)
            try:
                db.executescript(SETUP)
            except sqlite3.Error as error:
                db.close()
                raise sqlite3.Error(f"{path}: {error}") from None
            self._db = db
        return self._db

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        """Nothing more is queued behind a call that the disk has not answered in time."""
        try:
            if self._stalled:
                raise TimeoutError("the disk does not answer")
            running: Deferred[T] = self._thread.run(work, *arguments)
            return await within(self._reactor, PATIENCE_SECONDS, running.addBoth(self._returned))
        except (sqlite3.Error, OSError) as error:
            self._stalled = isinstance(error, TimeoutError)
            self._warn(error)
            raise GatewayError(Cause.STORAGE, "the usage is out of reach at present") from None

    def _returned(self, result: T) -> T:
        self._stalled = False
        return result

    def _warn(self, error: Exception) -> None:
        warn_once("usage", f"cannot use the file of usage, which waits in memory: {error}")


def _has(db: sqlite3.Connection, day: int, row: Row) -> bool:
    statement = "SELECT 1 FROM usage WHERE day = ? AND caller = ? AND route = ?"
    return db.execute(statement, (day, row.caller, row.route)).fetchone() is not None


def _count(db: sqlite3.Connection, day: int) -> int:
    return int(db.execute("SELECT count(*) FROM usage WHERE day = ?", (day,)).fetchone()[0])
