"""The ledger and the outbox of a single instance. One thread owns the database."""

import json
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hairproxy.config.values import ConfigError
from hairproxy.errors import Cause, GatewayError
from hairproxy.jobs.record import FORMAT, Claimed, Duty, Job, Outcome, Room, decode, encode
from hairproxy.jobs.webhooks import sqlite as outbox
from hairproxy.runtime import Event, Reactor, Threads, warn_once, within

T = TypeVar("T")

SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    key TEXT UNIQUE,
    upstream TEXT NOT NULL,
    status TEXT NOT NULL,
    created REAL NOT NULL,
    expires REAL,
    record BLOB NOT NULL
);
CREATE INDEX jobs_by_expiry ON jobs (expires);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
UNFINISHED = "status IN ('queued', 'running')"
EXPIRE_BATCH = 1000
# After the first it counts as out of order, and after the second a call fails.
SLOW_SECONDS, PATIENCE_SECONDS = 5, 60


class SqliteLedger:
    full = False

    def __init__(self, reactor: Reactor, folder: Path) -> None:
        self.changed: Event[str, str] = Event()
        self.reconnected: Event[[]] = Event()
        self._reactor = reactor
        self._path = folder / "jobs.sqlite3"
        self._thread = Threads(reactor, "ledger", 1)
        self._left_over: list[Job] = []
        self._failing = False
        # When each call that has not returned was made.
        self._calls: deque[float] = deque()

    def open(self) -> None:
        self._path.touch(0o600)
        try:
            self._db = db = sqlite3.connect(
                self._path, 2, isolation_level=None, check_same_thread=False
            )
            # The lock keeps a second gateway from running the same jobs.
            db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; "
                "PRAGMA synchronous = FULL; PRAGMA secure_delete = FAST;"
            )
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                db.close()
                raise ConfigError(f"jobs.dir: {self._path} is from a newer hairproxy")
            if version == 0:
                db.executescript(SCHEMA)
            db.executescript(outbox.SCHEMA)
            self._left_over = self._select("expires IS NULL ORDER BY created")
        except sqlite3.Error as error:
            hint = "; is another hairproxy using it?" if "locked" in str(error) else ""
            raise ConfigError(f"jobs.dir: cannot open {self._path}: {error}{hint}") from None

    def obstacle(self) -> GatewayError | None:
        slow = self._calls and self._reactor.seconds() - self._calls[0] > SLOW_SECONDS
        return _unavailable() if self._failing or slow else None

    async def close(self) -> None:
        await self._run(self._db.close)

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        def returned(result: T) -> T:
            self._calls.popleft()
            return result

        self._calls.append(self._reactor.seconds())
        running = self._thread.run(work, *arguments).addBoth(returned)
        try:
            return await within(self._reactor, PATIENCE_SECONDS, running)
        except (sqlite3.Error, TimeoutError) as error:
            self._failing = True
            warn_once("ledger", f"cannot use {self._path}: {error}")
            raise _unavailable() from None

    async def _run_as_one(self, work: Callable[[], T]) -> T:
        def transaction() -> T:
            with self._db:
                self._db.execute("BEGIN")
                return work()

        return await self._run(transaction)

    def _select(self, condition: str, *values: Any) -> list[Job]:
        rows = self._db.execute(f"SELECT record FROM jobs WHERE {condition}", values)
        return [decode(record) for (record,) in rows]

    async def add(self, job: Job) -> Job:
        def add() -> Job:
            if known := self._select("id = ? OR key = ?", job.id, job.key):
                return known[0]
            row = (job.id, job.key, job.upstream, job.status, job.created, None, encode(job))
            self._db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            return job

        return await self._run(add)

    async def get(self, job_id: str) -> Job | None:
        return next(iter(await self._run(self._select, "id = ?", job_id)), None)

    async def holds(self, job_id: str) -> bool:
        return True  # The file's lock keeps every other process out.

    async def find(self, key: str) -> Job | None:
        return next(iter(await self._run(self._select, "key = ?", key)), None)

    async def replace(self, job: Job, by_anyone: bool = False) -> bool:
        statement = (
            "UPDATE jobs SET key = ?, status = ?, expires = ?, record = ? "
            f"WHERE id = ? AND {UNFINISHED}"
        )
        row = (job.key, job.status, job.expires, encode(job), job.id)

        def write() -> bool:
            if changed := self._db.execute(statement, row).rowcount == 1:
                outbox.add(self._db, job)
            return changed

        changed = await self._run_as_one(write)
        if changed:
            self.changed.fire(job.id, job.status)
        return changed

    async def adopt(self) -> list[Job]:
        jobs, self._left_over = self._left_over, []
        return jobs

    async def expire(self, now: float) -> list[Job]:
        def expire() -> list[Job]:
            condition = f"expires <= ? ORDER BY expires, id LIMIT {EXPIRE_BATCH}"
            if jobs := self._select(condition, now):
                batch = f"SELECT id FROM jobs WHERE {condition}"
                self._db.execute(f"DELETE FROM jobs WHERE id IN ({batch})", (now,))
            return jobs

        if self._failing:
            # Nothing else is written while it fails, so this is how it is found to work again.
            await self._run(self._db.execute, f"PRAGMA user_version = {FORMAT}")
            self._failing = False
        return await self._run(expire)

    async def positions(self, jobs: list[Job]) -> list[int | None]:
        statement = (
            "SELECT * FROM (SELECT id, row_number() OVER (PARTITION BY upstream ORDER BY created) "
            "FROM jobs WHERE expires IS NULL AND status = 'queued') "
            "WHERE id IN (SELECT value FROM json_each(?))"
        )
        ids = [job.id for job in jobs]
        places = await self._run(lambda: dict(self._db.execute(statement, (json.dumps(ids),))))
        return [places.get(one) for one in ids]

    async def claim_webhooks(self, sending: list[Duty], room: Room) -> Claimed:
        return await self._run(lambda: outbox.claim(self._db, sending, room, time.time()))

    async def record_webhooks(self, outcomes: list[Outcome]) -> None:
        await self._run_as_one(lambda: outbox.record(self._db, outcomes, time.time()))


def _unavailable() -> GatewayError:
    return GatewayError(Cause.STORAGE, "the gateway cannot store jobs at present")
