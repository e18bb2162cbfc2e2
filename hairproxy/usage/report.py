"""Usage as the admin API gives it."""

from collections.abc import AsyncIterator, Mapping
from datetime import date, timedelta

import msgspec

from hairproxy.config.clientchecks import ANONYMOUS, OTHERS, USER_PREFIX
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Reply
from hairproxy.longjson import long_json
from hairproxy.usage.accounts import Accounts
from hairproxy.usage.rows import KEPT_DAYS, Row

DEFAULT_DAYS = 31
ROWS_AT_A_TIME = 1000
_EPOCH = date(1970, 1, 1)


class Line(msgspec.Struct, gc=False):
    day: date
    caller: str
    route: str
    requests: int
    gpu_seconds: float
    images: int


class Today(msgspec.Struct, gc=False):
    caller: str
    requests: int = 0
    gpu_seconds: float = 0
    images: int = 0
    # Its quota. A sum of several callers has none.
    gpu_seconds_per_day: float | None = None
    max_open: int | None = None


async def usage_reply(accounts: Accounts, query: Mapping[str, str]) -> Reply:
    """It is read a day at a time as it is sent, so that its size holds nothing up."""
    today, store, caller = accounts.tabs.today(), accounts.meter.store, query.get("caller")
    first, last = _day(query, "from"), _day(query, "to")
    if first is not None and last is not None and first > last:
        raise GatewayError(Cause.BAD_REQUEST, "from is later than to")
    last = today if last is None else last
    first = last - DEFAULT_DAYS + 1 if first is None else first
    days = range(max(first, today - KEPT_DAYS), min(last, today) + 1)
    await accounts.meter.flush()
    # A store that is away is an error, if that is found before the answer has begun.
    opening = await store.read(days[0], caller) if days else []

    async def pieces() -> AsyncIterator[bytes]:
        yield b'{"usage":['
        comma = b""
        for day in days:
            rows = opening if day == days[0] else await store.read(day, caller)
            for start in range(0, len(rows), ROWS_AT_A_TIME):
                yield comma + _lines(day, rows[start : start + ROWS_AT_A_TIME])
                comma = b","
        yield b"]}"

    return long_json(pieces())


def _day(query: Mapping[str, str], name: str) -> int | None:
    try:
        return (date.fromisoformat(query[name]) - _EPOCH).days if name in query else None
    except ValueError:
        raise GatewayError(
            Cause.BAD_REQUEST, f"{name}: expected a day such as 2027-01-31"
        ) from None


def _lines(day: int, rows: list[Row]) -> bytes:
    when = _EPOCH + timedelta(day)
    lines = [
        Line(when, row.caller, row.route, row.requests, round(row.gpu_seconds, 3), row.images)
        for row in rows
    ]
    return msgspec.json.encode(lines)[1:-1]


async def use_today(accounts: Accounts, most: int) -> list[Today]:
    """The callers that have used the most today in the whole fleet, each beside its quota."""
    callers: dict[str, Today] = {}
    for row in await accounts.meter.store.read(accounts.tabs.today(), None):
        one = callers.get(row.caller) or callers.setdefault(row.caller, Today(row.caller))
        one.requests += row.requests
        one.gpu_seconds += row.gpu_seconds
        one.images += row.images
    top = sorted(callers.values(), key=lambda one: (-one.gpu_seconds, -one.requests))[:most]
    for one in top:
        one.gpu_seconds = round(one.gpu_seconds, 3)
        quota = accounts.quota(None if one.caller.startswith(USER_PREFIX) else one.caller)
        if quota is not None and one.caller not in (ANONYMOUS, OTHERS):
            one.gpu_seconds_per_day, one.max_open = quota.gpu_seconds_per_day, quota.max_open
    return top
