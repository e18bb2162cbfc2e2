"""Holds each caller to its quota, before its upload is read."""

from collections.abc import Awaitable, Callable

from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.jobs.api import JobApi
from hairproxy.scheduling.pool import Pool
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
