"""What one instance has in hand: who waits, its open jobs and its troubles. It is bounded."""

import heapq
import time
from collections.abc import Iterator
from itertools import islice

import msgspec

from hairproxy.admin.inquiry import paced
from hairproxy.admin.verdicts import Demand
from hairproxy.gateway.core import Gateway
from hairproxy.jobs.lifecycle import Step
from hairproxy.jobs.openjob import OpenJob
from hairproxy.observe.history import FailedRequest
from hairproxy.observe.requestlog import JOB_NAME_LENGTH
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.waiting import WaitQueue
from hairproxy.stages.breaker import CLOSED
from hairproxy.usage.meter import short

ROWS_SHOWN = 50
MODELS_KEPT = 20
TICKETS_AT_A_TIME = 500
JOBS_AT_A_TIME = 2000


class Waiting(msgspec.Struct, gc=False):
    """One caller's work in one queue. Anonymous callers are told apart by their address."""

    caller: str
    address: str | None
    # None if their route has left the config.
    upstream: str | None
    count: int = 0
    oldest_seconds: float = 0
    # How many a free worker would be of no use to, and why.
    held: int = 0
    reason: str | None = None


class JobRow(msgspec.Struct):
    # Only its start, since the whole opens the job's result.
    job_id: str
    request_id: str
    caller: str
    route: str
    status: str
    age_seconds: float
    worker: str | None


class Census(msgspec.Struct):
    demand: dict[str, Demand] = {}
    waiting: list[Waiting] = []
    jobs: list[JobRow] = []
    jobs_queued: int = 0
    jobs_running: int = 0
    jobs_without_route: int = 0
    # Those that are not closed.
    breakers: dict[str, str] = {}
    troubles: list[str] = []
    failures: list[FailedRequest] = []


async def take_census(gateway: Gateway) -> Census:
    census, now = Census(), gateway.reactor.seconds()
    for name, pool in list(gateway.registry.pools.items()):
        if pool.waiting:
            census.demand[name] = Demand()
            for queue in (pool.scheduler, pool.balancer):
                census.waiting += await _count(gateway, queue, name, census.demand[name])
    census.waiting += await _count(gateway, gateway.forwarder.nowhere, None, Demand())
    census.waiting = most_waiting(census.waiting)
    census.jobs_without_route = len(gateway.forwarder.nowhere)
    await _count_jobs(gateway, census)
    states = ((name, circuit.state(now)) for name, circuit in gateway.circuits.items())
    census.breakers = {name: state for name, state in states if state != CLOSED}
    census.troubles = list(_troubles(gateway))
    census.failures = gateway.recorder.history.failures()
    return census


def most_waiting(rows: list[Waiting]) -> list[Waiting]:
    return heapq.nlargest(ROWS_SHOWN, rows, lambda row: (row.count, row.oldest_seconds))


def jobs_in_hand(gateway: Gateway) -> list[OpenJob]:
    return list(gateway.jobs.runner.open.values()) if gateway.jobs else []


def is_open(job: OpenJob) -> bool:
    """Whether its client knows of it, and it has not ended."""
    return job.lifecycle.step in (Step.QUEUED, Step.OFFERED, Step.RUNNING)


def job_age(job: OpenJob) -> float:
    """Since it was accepted, which may have been before a restart."""
    return max(time.time() - job.lifecycle.record.created, 0)


async def _count_jobs(gateway: Gateway, census: Census) -> None:
    jobs, running = jobs_in_hand(gateway), []
    async for some in paced(gateway.reactor, jobs, JOBS_AT_A_TIME):
        running += [one for one in some if one.lifecycle.status == "running"]
    census.jobs_running, census.jobs_queued = len(running), len(jobs) - len(running)
    queued = (one for one in jobs if one.lifecycle.status != "running")
    for kind in (running, queued):
        census.jobs += map(_job_row, islice(filter(is_open, kind), ROWS_SHOWN))


async def _count(
    gateway: Gateway, queue: WaitQueue, upstream: str | None, demand: Demand
) -> list[Waiting]:
    rows: dict[str, Waiting] = {}
    waiting, parked = queue.tickets, queue.parked
    jobs = gateway.jobs.runner.open if gateway.jobs else {}
    async for tickets in paced(gateway.reactor, list(waiting), TICKETS_AT_A_TIME):
        now, wall = gateway.reactor.seconds(), time.time()
        for ticket in tickets:
            if ticket not in waiting or (exchange := ticket.exchange) is None:
                continue
            if (row := rows.get(ticket.client)) is None:
                row = rows[ticket.client] = _new_row(ticket, upstream)
            waited = now - ticket.since + exchange.record.queue_seconds
            if job := jobs.get(exchange.job_id or ""):
                waited = wall - job.lifecycle.record.created
            row.count += 1
            if waited > row.oldest_seconds:
                row.oldest_seconds = waited
            if row.reason is not None or ticket in parked:
                row.held += 1
                demand.held += 1
                continue
            demand.ready += 1
            if waited > demand.oldest_seconds:
                demand.oldest_seconds = waited
            if ticket.models and len(demand.models) < MODELS_KEPT:
                demand.models.add(ticket.models)
    return most_waiting(list(rows.values()))


def _new_row(ticket: Ticket, upstream: str | None) -> Waiting:
    """A queue parks work only when its turn comes, so the obstacle is asked for here."""
    assert ticket.exchange is not None
    request, error = ticket.exchange.request, ticket.obstacle()
    address = request.client if request.anonymous else None
    return Waiting(
        short(request.account), address, upstream, reason=error.message if error else None
    )


def _job_row(job: OpenJob) -> JobRow:
    request, status = job.exchange.request, job.lifecycle.status
    worker = job.exchange.record.worker if status == "running" else None
    name, caller = job.id[:JOB_NAME_LENGTH], short(request.account)
    return JobRow(name, request.id, caller, request.route, status, round(job_age(job), 1), worker)


def _troubles(gateway: Gateway) -> Iterator[str]:
    if (link := gateway.deployment.link) is not None and not link.up:
        yield f"Redis is down, so only this instance can be seen: {link.trouble}."
    elif gateway.jobs is not None and not gateway.jobs.runner.takes_jobs:
        yield "Jobs cannot be stored. The log says why."
    if gateway.config.stores_images and (trouble := gateway.image_store.files.trouble):
        yield f"Images cannot be stored: {trouble}."
