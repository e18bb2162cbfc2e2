"""Holds each caller to its quota, before its upload is read."""

from collections.abc import Awaitable, Callable

from twisted.internet.task import deferLater

from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.jobs.api import JobApi
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.waiting import PARKED_POLL_SECONDS
from hairproxy.usage.accounts import Accounts


def admit_work(
    accounts: Accounts,
    pool: Pool,
    is_work: Callable[[Exchange], bool],
    jobs: JobApi | None,
    key_of: Callable[[Exchange], str | None],
    following: Handler,
) -> Handler:
    """`key_of` gives the idempotency key that a request's job would be stored under."""

    async def admit(exchange: Exchange) -> Reply:
        if error := await accounts.admit(exchange, pool):
            # A retry asks for no new work, and may be the only way to a result that was paid for.
            if not (jobs and (key := key_of(exchange)) and await jobs.runner.ledger.find(key)):
                raise error
        return await following(exchange)

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        limited = accounts.quota(exchange.request.customer) is not None
        return admit(exchange) if limited and is_work(exchange) else following(exchange)

    return stage


def await_bills(accounts: Accounts, pool: Pool, following: Handler) -> Handler:
    """Waits out an obstacle that passes, for which the forwarder would refuse a new request."""
    clock = accounts.clock

    def held_back(exchange: Exchange) -> bool:
        error = accounts.obstacle(exchange.request)
        return error is not None and error.cause.status >= 500

    async def wait(exchange: Exchange) -> Reply:
        began = clock.seconds()
        until = began + pool.settings.dispatch.queue_wait_seconds
        while held_back(exchange) and clock.seconds() < until:
            await deferLater(clock, PARKED_POLL_SECONDS)
            exchange.cancellation.check()
        exchange.record.queue_seconds += clock.seconds() - began
        return await following(exchange)

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        waits = held_back(exchange) and not exchange.websocket
        return wait(exchange) if waits else following(exchange)

    return stage
