"""A token bucket for each client."""

import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container, Mapping
from typing import NamedTuple

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import RateLimit
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply

MAX_BUCKETS = 100_000

# Takes a token from the fleet's bucket. Gives the wait, or None if the fleet cannot be reached.
SharedTake = Callable[[str, float, int], Awaitable[float | None]]


class Buckets:
    """A bucket is just the time at which it will be full again. The time is passed in."""

    def __init__(self) -> None:
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._full_at)

    def take(self, key: str, per_second: float, burst: int, now: float) -> float:
        """Take a token and return 0, or return the seconds until there is one."""
        buckets = self._full_at
        interval = 1 / per_second
        # A reload may have made the bucket smaller.
        owed = min(max(buckets.pop(key, now) - now, 0), burst * interval)
        wait = owed - (burst - 1) * interval
        allowed = wait < 1e-9
        buckets[key] = now + owed + (interval if allowed else 0)
        # The least recently seen go first, and a full bucket is the same as none.
        for _ in range(2):
            if buckets and (len(buckets) > MAX_BUCKETS or next(iter(buckets.values())) <= now):
                buckets.popitem(last=False)
        return 0 if allowed else wait


class Limiter(NamedTuple):
    buckets: Buckets
    shared: SharedTake | None
    clock: IReactorTime

    def admit(
        self, key: str, limit: RateLimit, exchange: Exchange, following: Handler
    ) -> Awaitable[Reply]:
        bucket = key, limit.per_second, limit.burst or math.ceil(limit.per_second)
        if self.shared is not None:
            return self._in_fleet(bucket, exchange, following)
        _refuse_if(self.buckets.take(*bucket, self.clock.seconds()))
        return following(exchange)

    async def _in_fleet(
        self, bucket: tuple[str, float, int], exchange: Exchange, following: Handler
    ) -> Reply:
        assert self.shared is not None
        wait = await self.shared(*bucket)
        _refuse_if(self.buckets.take(*bucket, self.clock.seconds()) if wait is None else wait)
        return await following(exchange)


def _refuse_if(wait: float) -> None:
    if wait:
        raise GatewayError(Cause.RATE_LIMITED, "too many requests", wait)


def limit_rate(
    limit: RateLimit, scope: str, exempt: Container[str], limiter: Limiter, following: Handler
) -> Handler:
    """`exempt` has the names of the clients that it leaves alone."""
    by_user = limit.by == "user"

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        request = exchange.request
        if request.customer in exempt:
            return following(exchange)
        key = f"{scope} {request.caller if by_user else request.client}"
        return limiter.admit(key, limit, exchange, following)

    return stage


def limit_clients(limits: Mapping[str, RateLimit], limiter: Limiter, following: Handler) -> Handler:
    """One bucket for each of these clients, over all its keys, addresses and routes."""

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        request = exchange.request
        if (limit := limits.get(request.customer or "")) is None:
            return following(exchange)
        return limiter.admit(request.caller, limit, exchange, following)

    return stage
