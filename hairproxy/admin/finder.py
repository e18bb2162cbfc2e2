"""Finds a request or a job by its id, and cancels a job, on whichever instance has it."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
from msgspec.structs import asdict, replace

from hairproxy.admin.census import is_open, job_age, jobs_in_hand
from hairproxy.admin.inquiry import Inquiry, paced
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange
from hairproxy.gateway.core import Gateway
from hairproxy.jobs.api import CANCEL_SECONDS
from hairproxy.jobs.record import ID_PATTERN
from hairproxy.observe.archive import job_start
from hairproxy.observe.requestlog import JOB_NAME_LENGTH, shown_path
from hairproxy.runtime import log

MOST_FOUND = 20
MAX_ID_LENGTH = 128
BLOCKS_AT_A_TIME = 8
ANSWER_SECONDS = 3


class Found(msgspec.Struct, kw_only=True):
    """A line of the log, or as much of one as is known. Only what has ended has a `time`."""

    time: str | None = None
    request_id: str
    outcome: str
    route: str
    job_id: str | None = None
    job: str | None = None
    status: int | None = None
    caller: str | None = None
    client: str | None = None
    method: str | None = None
    path: str | None = None
    upstream: str | None = None
    worker: str | None = None
    attempts: int | None = None
    queue_wait_ms: float | None = None
    duration_ms: float | None = None
    detail: str | None = None
    trace_id: str | None = None
    worker_code: int | None = None


class _Cancelled(msgspec.Struct):
    held: bool = False
    refusal: str | None = None


class Finder:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        clock, feed = gateway.reactor, gateway.feed
        self._lookup = Inquiry(clock, feed, "lookup", list[Found], self._find_here)
        self._cancel = Inquiry(clock, feed, "cancel", _Cancelled, self._cancel_here)

    async def _others(self) -> int:
        await self._gateway.deployment.refresh_view()
        return len(self._gateway.view.others)

    async def look_up(self, text: str) -> dict[str, object]:
        """What is still open comes first, then the latest."""
        if not 0 < len(text := text.strip()) <= MAX_ID_LENGTH:
            raise GatewayError(Cause.BAD_REQUEST, f"id: expected 1 to {MAX_ID_LENGTH} characters")
        answers, silent = await self._lookup.ask(text, await self._others(), ANSWER_SECONDS)
        found = [one for answer in answers for one in answer] or await self._stored(text)
        found.sort(key=lambda one: (one.time is None, one.time), reverse=True)
        link = self._gateway.deployment.link
        return {"found": found[:MOST_FOUND], "complete": not silent and (link is None or link.up)}

    async def _find_here(self, text: str) -> list[Found]:
        found, archive = list(self._in_hand(text))[:MOST_FOUND], self._gateway.recorder.archive
        search = archive.search(text) if archive else ()
        async for blocks in paced(self._gateway.reactor, search, BLOCKS_AT_A_TIME):
            lines = [line for block in blocks for line in block][: MOST_FOUND - len(found)]
            found += [msgspec.convert(asdict(line), Found) for line in lines]
            if len(found) == MOST_FOUND:
                break
        return found

    def _in_hand(self, text: str) -> Iterator[Found]:
        gateway, start = self._gateway, job_start(text)
        now, is_job = gateway.reactor.seconds(), False
        for job in jobs_in_hand(gateway):
            wanted = job.exchange.request.id == text or (start and job.id.startswith(start))
            if wanted and is_open(job):
                status, is_job = job.lifecycle.status, True
                found = _unfinished(job.exchange, status, job_age(job))
                found.job, found.job_id = status, job.id[:JOB_NAME_LENGTH]
                yield found
        for exchange in (one.exchange for one in gateway.forwarder.waiting):
            if exchange.request.id == text and exchange.job_id is None:
                yield _unfinished(exchange, "queued", now - exchange.record.started)
        for pool in () if is_job else gateway.registry.pools.values():
            for worker in pool.all_workers:
                for lease in (one for one in worker.leases if one.request_id == text):
                    yield Found(
                        request_id=text,
                        outcome="stuck" if lease.stuck else "running",
                        route=lease.route,
                        upstream=pool.name,
                        worker=worker.url,
                        duration_ms=round((now - lease.started) * 1000),
                        detail=lease.stuck,
                    )

    async def _stored(self, text: str) -> list[Found]:
        """The ledger outlives a restart, but knows less, and needs the whole id."""
        job, jobs = None, self._gateway.jobs
        if jobs is not None and re.fullmatch(ID_PATTERN, text):
            with contextlib.suppress(GatewayError):
                job = await jobs.get(text)
        if job is None:
            return []
        found = Found(
            request_id=job.request.id,
            outcome=job.result.outcome if job.result else job.status,
            route=job.request.route,
            job_id=job.id[:JOB_NAME_LENGTH],
            job=job.status,
            status=job.result.status if job.result else None,
            caller=replace(job.request, user=job.user).account,
            upstream=job.upstream,
        )
        if job.finished:
            ended = datetime.fromtimestamp(job.ended or job.created, UTC)
            found.time = ended.isoformat(timespec="milliseconds").replace("+00:00", "Z")
            found.duration_ms = round((job.ended - job.created) * 1000) if job.ended else None
        return [found]

    async def cancel(self, text: str) -> str:
        """Return the start of the job's id."""
        if (name := job_start(text)) is None or len(name) < JOB_NAME_LENGTH:
            message = f"job: expected a job's id, or its first {JOB_NAME_LENGTH} characters"
            raise GatewayError(Cause.BAD_REQUEST, message)
        answers, silent = await self._cancel.ask(name, await self._others(), CANCEL_SECONDS + 1)
        holder = next((one for one in answers if one.held), None)
        if holder is None and silent:
            message = "an instance did not answer, so the job may or may not be cancelled"
            raise GatewayError(Cause.UPSTREAM_TIMEOUT, message)
        if holder is None:
            raise GatewayError(Cause.NOT_FOUND, "no such job is open; it may have just ended")
        if holder.refusal is not None:
            raise GatewayError(Cause.CONFLICT, holder.refusal)
        return name

    async def _cancel_here(self, name: str) -> _Cancelled:
        job = next((one for one in jobs_in_hand(self._gateway) if one.id.startswith(name)), None)
        if job is None or not is_open(job) or self._gateway.jobs is None:
            return _Cancelled()
        try:
            await self._gateway.jobs.cancel(job.exchange, job.lifecycle.record)
        except GatewayError as error:
            return _Cancelled(True, error.message)
        log.info("an operator cancelled the job of request {id}", id=job.exchange.request.id)
        return _Cancelled(True)


def _unfinished(exchange: Exchange, outcome: str, seconds: float) -> Found:
    request, record, queued = exchange.request, exchange.record, outcome == "queued"
    return Found(
        request_id=request.id,
        outcome=outcome,
        route=request.route,
        caller=request.account,
        client=request.client,
        method=request.method.decode(),
        path=shown_path(exchange),
        upstream=record.upstream,
        worker=None if queued else record.worker,
        attempts=record.attempts,
        queue_wait_ms=None if queued else round(record.queue_seconds * 1000),
        duration_ms=round(seconds * 1000),
        detail=record.detail,
    )
