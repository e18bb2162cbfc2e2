"""The outbox of a single instance: a table beside the jobs. Its methods block.

No other process can take a duty, so a claim is not written down, and a restart loses no time.
"""

import json
import sqlite3
from collections.abc import Iterator

from hairproxy.jobs.record import Claimed, Duty, Job, Outcome, Room, decode, encode
from hairproxy.jobs.webhooks.address import duty_of

SCHEMA = """
CREATE TABLE IF NOT EXISTS webhooks (
    id TEXT PRIMARY KEY,
    origin TEXT NOT NULL,
    lane TEXT NOT NULL,
    due REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS webhooks_by_due ON webhooks (origin, due, lane);
"""
_DUE = """
SELECT id, origin, lane FROM webhooks WHERE origin = ? AND due <= ?
AND lane NOT IN (SELECT value FROM json_each(?)) AND id NOT IN (SELECT value FROM json_each(?))
ORDER BY due DESC LIMIT ?
"""


def add(db: sqlite3.Connection, job: Job) -> None:
    if duty := duty_of(job):
        db.execute("INSERT INTO webhooks VALUES (?, ?, ?, ?)", (*duty, job.ended))


def claim(db: sqlite3.Connection, sending: list[Duty], room: Room, now: float) -> Claimed:
    counts = db.execute("SELECT origin, count(*) FROM webhooks GROUP BY origin").fetchall()
    due = []
    for origin, _ in counts:
        for duty in _due_at(db, origin, [one.job_id for one in sending], room, now):
            row = db.execute("SELECT record FROM jobs WHERE id = ?", (duty.job_id,)).fetchone()
            due.append((duty, decode(row[0]) if row else None))
    return Claimed(due, sum(count for _, count in counts))


def _due_at(
    db: sqlite3.Connection, origin: str, taken: list[str], room: Room, now: float
) -> Iterator[Duty]:
    left = {origin: room.per_origin, **room.left}
    while left[origin]:
        full = [name for name, places in left.items() if not places]
        values = (origin, now, json.dumps(full), json.dumps(taken), left[origin])
        rows = db.execute(_DUE, values).fetchall()
        if not rows:
            return
        for duty in map(Duty._make, rows):
            if left.setdefault(duty.lane, room.per_lane):
                left[duty.lane] -= 1
                left[origin] -= 1
                taken.append(duty.job_id)
                yield duty


def record(db: sqlite3.Connection, outcomes: list[Outcome], now: float) -> None:
    for duty, retry_in, job in outcomes:
        if retry_in is None:
            db.execute("DELETE FROM webhooks WHERE id = ?", (duty.job_id,))
        else:
            db.execute("UPDATE webhooks SET due = ? WHERE id = ?", (now + retry_in, duty.job_id))
        if job is not None:
            row = (job.expires, encode(job), job.id)
            db.execute("UPDATE jobs SET expires = ?, record = ? WHERE id = ?", row)
