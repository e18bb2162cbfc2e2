"""Adds usage up in memory, and hands it to the store in batches."""

import contextlib
import hashlib
import itertools
from typing import TypeVar

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.clientchecks import OTHERS
from hairproxy.errors import GatewayError
from hairproxy.exchange import Request
from hairproxy.runtime import Deadline, Shared, spawn
from hairproxy.usage.rows import KEPT_DAYS, MAX_DAY_ROWS, Batch, Row, UsageStore

K = TypeVar("K")
V = TypeVar("V")

FLUSH_SECONDS = 0.5
BATCH_ROWS = 500
MAX_NAME_LENGTH = 200


class _Sums:
    __slots__ = ("gpu_seconds", "images", "requests")

    def __init__(self) -> None:
        self.requests = self.images = 0
        self.gpu_seconds = 0.0


class _Day:
    def __init__(self) -> None:
        self.sums: dict[tuple[str, str], _Sums] = {}
        self.spent: dict[str, float] = {}


class Meter:
    def __init__(self, clock: IReactorTime, store: UsageStore) -> None:
        self.store = store
        self._days: dict[int, _Day] = {}
        self._numbers = itertools.count()
        self._unconfirmed: Batch | None = None
        self._due = False
        self._timer = Deadline(clock, lambda: spawn(self._flush_in_time()))
        self._flush = Shared(self._write)

    def add(self, day: int, request: Request, requests: int, seconds: float, images: int) -> None:
        if (pending := self._days.get(day)) is None:
            pending = self._days[day] = _Day()
            self._days.pop(day - KEPT_DAYS, None)
        name = short(request.account)
        if (sums := pending.sums.get((name, request.route))) is None:
            if request.user is not None and self._full():
                name = OTHERS
            sums = pending.sums.setdefault((name, request.route), _Sums())
        sums.requests += requests
        sums.gpu_seconds += seconds
        sums.images += images
        if seconds:
            caller = short(request.caller)
            if caller in pending.spent or request.customer or not self._full():
                pending.spent[caller] = pending.spent.get(caller, 0) + seconds
        if not self._due:
            self._due = True
            self._timer.after(FLUSH_SECONDS)

    def _full(self) -> bool:
        """As when the store has been away for long."""
        return sum(len(one.sums) + len(one.spent) for one in self._days.values()) > MAX_DAY_ROWS

    async def flush(self) -> None:
        """Store what has been added so far, as far as the store will take it."""
        with contextlib.suppress(GatewayError):
            if self._flush.running:
                await self._flush()
            await self._flush()

    async def stop(self) -> None:
        await self.flush()
        self._due = True
        self._timer.close()
        with contextlib.suppress(GatewayError):
            await self.store.close()

    async def _flush_in_time(self) -> None:
        self._due = False
        await self.flush()
        if self._unconfirmed is not None and not self._due:
            self._due = True
            self._timer.after(FLUSH_SECONDS)

    async def _write(self) -> None:
        """What is added meanwhile may be left for the next time, so that this ends under load."""
        await self._confirm()
        for day, pending in list(self._days.items()):
            for _ in range(0, max(len(pending.sums), len(pending.spent)), BATCH_ROWS):
                sums = _take(pending.sums).items()
                rows = [Row(*key, one.requests, one.gpu_seconds, one.images) for key, one in sums]
                self._unconfirmed = Batch(next(self._numbers), day, rows, _take(pending.spent))
                await self._confirm()
            if not pending.sums and not pending.spent:
                self._days.pop(day, None)

    async def _confirm(self) -> None:
        if self._unconfirmed is not None:
            await self.store.add(self._unconfirmed)
            self._unconfirmed = None


def _take(waiting: dict[K, V]) -> dict[K, V]:
    return {key: waiting.pop(key) for key in list(itertools.islice(waiting, BATCH_ROWS))}


def short(name: str) -> str:
    """A token may name its user at any length."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[: MAX_NAME_LENGTH - 35]}...{hashlib.sha256(name.encode()).hexdigest()[:32]}"
