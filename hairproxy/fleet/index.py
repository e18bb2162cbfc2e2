"""The index of a fleet: what storage/index.py describes, in Redis."""

import math
from collections.abc import Sequence
from itertools import chain

from hairproxy.fleet.link import RedisLink


class RedisIndex:
    def __init__(self, link: RedisLink) -> None:
        self._link = link

    async def put(
        self, shelf: str, name: str, value: bytes, seconds: float, replace: bool = True
    ) -> bytes | None:
        action, life = "put" if replace else "add", math.ceil(seconds * 1000)
        before: bytes | None = await self._link.run("index", action, shelf, name, value, life)
        return before

    async def get(self, shelf: str, name: str) -> bytes | None:
        value: bytes | None = await self._link.run("index", "get", shelf, name)
        return value

    async def values(self, shelf: str) -> list[bytes]:
        return list(await self._link.run("index", "values", shelf))

    async def remove(self, shelf: str, records: Sequence[tuple[str, bytes]]) -> None:
        await self._link.run("index", "remove", shelf, *chain.from_iterable(records))

    async def tidy(self) -> None:
        pass  # Each use tidies a shelf, and one that is not used expires whole.

    async def close(self) -> None:
        pass
