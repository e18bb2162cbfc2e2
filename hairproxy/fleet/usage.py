"""The usage of a fleet, and its callers' tabs, in Redis."""

import itertools

import msgspec

from hairproxy.config.clientchecks import OTHERS, USER_PREFIX
from hairproxy.fleet.link import RedisLink
from hairproxy.usage.rows import DAY_SECONDS, KEPT_DAYS, MAX_DAY_ROWS, Batch, Row
from hairproxy.usage.tab import Load
from hairproxy.usage.tabs import Statement

_encode = msgspec.json.encode
_decode_rows = msgspec.json.Decoder(list[Row]).decode
_decode_answers = msgspec.json.Decoder(list[tuple[float, Load]]).decode


class RedisUsage:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._statements = itertools.count(1)

    def spent(self, day: int) -> dict[str, float]:
        return {}  # `share` brings it for each caller.

    async def add(self, batch: Batch) -> None:
        rows = [
            (_field(row.caller, row.route), _field_if_full(row), *row[2:]) for row in batch.rows
        ]
        expires = (batch.day + KEPT_DAYS + 1) * DAY_SECONDS
        await self._link.run(
            "usage", "add", batch.day, batch.number, expires, MAX_DAY_ROWS, _encode(rows)
        )

    async def read(self, day: int, caller: str | None) -> list[Row]:
        # A scan may give a row twice.
        rows: dict[tuple[str, str], Row] = {}
        cursor, start = None, "" if caller is None else _field(caller)
        while cursor != b"0":
            cursor, page = await self._link.run("usage", "read", day, cursor or 0, start)
            rows |= {(row.caller, row.route): row for row in _decode_rows(page)}
        return sorted(rows.values())

    async def close(self) -> None:
        pass

    async def share(self, day: int, statements: list[Statement]) -> list[tuple[float, Load]]:
        told = [(_field(one.caller), one.tab, one.billed, *one.load) for one in statements]
        number = next(self._statements)
        return _decode_answers(await self._link.run("tabs", day, number, _encode(told)))


def _field(*names: str) -> str:
    """The start of a row as JSON, so that a script can put rows together without reading them."""
    return _encode(names)[1:-1].decode()


def _field_if_full(row: Row) -> str:
    return _field(OTHERS if row.caller.startswith(USER_PREFIX) else row.caller, row.route)
