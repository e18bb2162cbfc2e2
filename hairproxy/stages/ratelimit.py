"""A token bucket for each client."""

import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable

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


def limit_rate(
    settings: RateLimit,
    scope: str,
    buckets: Buckets,
    shared: SharedTake | None,
    clock: IReactorTime,
    following: Handler,
) -> Handler:
    per_second, by_user = settings.per_second, settings.by == "user"
    burst = settings.burst or math.ceil(per_second)

    def key(exchange: Exchange) -> str:
        request = exchange.request
        return f"{scope} {request.caller if by_user else request.client}"

    def admit(exchange: Exchange, wait: float) -> Awaitable[Reply]:
        if wait:
            raise GatewayError(Cause.RATE_LIMITED, "too many requests", wait)
        return following(exchange)

    def alone(exchange: Exchange) -> Awaitable[Reply]:
        return admit(exchange, buckets.take(key(exchange), per_second, burst, clock.seconds()))

    async def in_fleet(exchange: Exchange) -> Reply:
        assert shared is not None
        wait = await shared(key(exchange), per_second, burst)
        return await (alone(exchange) if wait is None else admit(exchange, wait))

    return alone if shared is None else in_fleet
