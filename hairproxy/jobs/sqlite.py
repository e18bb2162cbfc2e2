"""The ledger of a single instance. One thread owns the database."""

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hairproxy.config.values import ConfigError
from hairproxy.errors import Cause, GatewayError
from hairproxy.jobs.record import FORMAT, Job, decode, encode
from hairproxy.runtime import Reactor, Threads, warn_once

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


class SqliteLedger:
    def __init__(self, reactor: Reactor, folder: Path) -> None:
        self.on_change: Callable[[str, str], None] = lambda job_id, status: None
        self.on_amnesia: Callable[[], None] = lambda: None
        self._path = folder / "jobs.sqlite3"
        self._thread = Threads(reactor, "ledger", 1)
        self._left_over: list[Job] = []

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
            self._left_over = self._select("expires IS NULL ORDER BY created")
        except sqlite3.Error as error:
            hint = "; is another hairproxy using it?" if "locked" in str(error) else ""
            raise ConfigError(f"jobs.dir: cannot open {self._path}: {error}{hint}") from None

    async def close(self) -> None:
        await self._run(self._db.close)

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await self._thread.run(work, *arguments)
        except sqlite3.Error as error:
            warn_once("ledger", f"cannot use {self._path}: {error}")
            raise GatewayError(Cause.STORAGE, "the gateway cannot store jobs at present") from None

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

    async def find(self, key: str) -> Job | None:
        return next(iter(await self._run(self._select, "key = ?", key)), None)

    async def replace(self, job: Job, only_if_queued: bool = False) -> bool:
        condition = "status = 'queued'" if only_if_queued else UNFINISHED
        statement = (
            "UPDATE jobs SET key = ?, status = ?, expires = ?, record = ? "
            f"WHERE id = ? AND {condition}"
        )
        row = (job.key, job.status, job.expires, encode(job), job.id)
        changed = await self._run(lambda: self._db.execute(statement, row).rowcount == 1)
        if changed:
            self.on_change(job.id, job.status)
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

        return await self._run(expire)

    async def position(self, job: Job) -> int:
        statement = (
            "SELECT count(*) FROM jobs "
            "WHERE expires IS NULL AND status = 'queued' AND upstream = ? AND created < ?"
        )
        values = (job.upstream, job.created)
        ahead: int = await self._run(lambda: self._db.execute(statement, values).fetchone()[0])
        return ahead + 1
