"""The job ledger of a fleet. Only records are in Redis; uploads and results are in a store."""

from collections.abc import Callable
from typing import Any

import msgspec

from hairproxy.errors import GatewayError
from hairproxy.fleet.link import RedisLink, unreachable
from hairproxy.jobs.record import Claimed, Duty, Job, Outcome, Room, decode, encode
from hairproxy.jobs.webhooks.address import duty_of
from hairproxy.runtime import Event


class RedisLedger:
    def __init__(
        self, link: RedisLink, reconnected: Event[[]], is_full: Callable[[], bool]
    ) -> None:
        self.changed: Event[str, str] = Event()
        self.reconnected = reconnected
        self._link = link
        self._is_full = is_full
        self._answer_lost = False
        link.news.listen(self._hear)

    @property
    def full(self) -> bool:
        return self._is_full()

    def _hear(self, news: list[str]) -> None:
        if news[0] == "job":
            self.changed.fire(news[1], news[2])

    def obstacle(self) -> GatewayError | None:
        return None if self._link.up else unreachable()

    def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def _with_job(self, action: str, job: Job) -> Any:
        fields = (job.key or "", job.upstream, job.status, job.created, job.expires or "")
        owed = (duty.origin, duty.lane) if (duty := duty_of(job)) else ()
        return await self._link.run("jobs", action, job.id, *fields, encode(job), *owed)

    async def add(self, job: Job) -> Job:
        return decode(await self._with_job("add", job))

    async def holds(self, job_id: str) -> bool:
        return bool(await self._link.run("jobs", "holds", job_id))

    async def get(self, job_id: str) -> Job | None:
        record = await self._link.run("jobs", "get", job_id)
        return decode(record) if record else None

    async def find(self, key: str) -> Job | None:
        record = await self._link.run("jobs", "find", key)
        return decode(record) if record else None

    async def replace(self, job: Job, by_anyone: bool = False) -> bool:
        return bool(await self._with_job("replace-any" if by_anyone else "replace", job))

    async def adopt(self) -> list[Job]:
        # Redis may have given us jobs in a call whose answer never came.
        action = "held" if self._answer_lost else "adopt"
        self._answer_lost = True
        records = await self._link.run("jobs", action)
        self._answer_lost = False
        return [decode(record) for record in records]

    async def expire(self, now: float) -> list[Job]:
        return [decode(record) for record in await self._link.run("jobs", "expire", now)]

    async def positions(self, jobs: list[Job]) -> list[int | None]:
        # One text each way: the client library spends more on an item than Redis does.
        asked = msgspec.json.encode([(job.upstream, job.id) for job in jobs])
        places = await self._link.run("jobs", "positions", asked)
        return [int(place) or None for place in places.split()]

    async def claim_webhooks(self, sending: list[Duty], room: Room) -> Claimed:
        asked = msgspec.json.encode({"sending": sending, **room._asdict()})
        rows, pending = await self._link.run("jobs", "claim", asked)
        due = [
            (Duty(*(name.decode() for name in names)), decode(record) if record else None)
            for *names, record in rows
        ]
        return Claimed(due, pending)

    async def record_webhooks(self, outcomes: list[Outcome]) -> None:
        fields: list[object] = []
        for duty, retry_in, job in outcomes:
            fields += (*duty, "" if retry_in is None else retry_in)
            fields += (job.expires, encode(job)) if job else ("", "")
        await self._link.run("jobs", "record", *fields)
