"""What a pool's workers say of themselves. They are asked directly, so no slot is waited for."""

import json
import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from hairproxy.comfyui.pooled.nodes import NodeType, combined, read_node_types
from hairproxy.comfyui.workerapi import BadAnswer, WorkerApi
from hairproxy.config.schema import MIB
from hairproxy.drivers.access import Access
from hairproxy.errors import Cause, GatewayError
from hairproxy.http.body import ReplyBody
from hairproxy.http.failures import CallFailed
from hairproxy.runtime import Shared, Threads, gather, warn_once, within
from hairproxy.scheduling.pool import Pool
from hairproxy.streams import TooLong, read_all

T = TypeVar("T")
NodeTypes = dict[str, NodeType]

# A worker with many custom nodes takes seconds to describe them, and serves nobody meanwhile.
NODES_SECONDS, STATS_SECONDS = 30, 5
MAX_NODES_BYTES = 128 * MIB
WORKERS_ASKED, ASKED_AT_ONCE = 16, 4
RETRY_SECONDS = 1

# Whatever else a worker tells, such as its command line, is the operator's business.
_SYSTEM = (
    *("os", "ram_total", "ram_free", "embedded_python"),
    *("comfyui_version", "python_version", "pytorch_version", "required_frontend_version"),
    *("installed_templates_version", "required_templates_version"),
)
_DEVICE = (
    *("name", "type", "index"),
    *("vram_total", "vram_free", "torch_vram_total", "torch_vram_free"),
)


class Cached(Generic[T]):
    """Everyone shares one fetch, which is given the value before."""

    def __init__(
        self, clock: IReactorTime, fetch: Callable[[T | None], Awaitable[T | None]]
    ) -> None:
        self._clock = clock
        self._fetch = fetch
        self._value: T | None = None
        self._asked = -math.inf
        self._refresh = Shared(self._ask)

    async def _ask(self) -> None:
        try:
            self._value = await self._fetch(self._value) or None
        finally:
            self._asked = self._clock.seconds()

    async def get(self, max_age: float, waits: bool = True) -> T:
        """Unless it `waits`, a value that is too old serves while a new one is fetched."""
        age = self._clock.seconds() - self._asked
        if age > (RETRY_SECONDS if self._value is None else max_age):
            if waits or self._value is None:
                await self._refresh()
            elif not self._refresh.running:
                self._refresh()
        if self._value is None:
            raise GatewayError(Cause.NO_WORKER, "no worker can be reached")
        return self._value


class Catalog:
    def __init__(self, pool: Pool, access: Access, threads: Threads) -> None:
        """A reload replaces `pool` and `access`."""
        self.pool = pool
        self.access = access
        self._threads = threads
        self.nodes: Cached[NodeTypes] = Cached(pool.clock, self._all_nodes)
        self.stats: Cached[dict[str, Any]] = Cached(pool.clock, self._first_stats)

    def _urls(self) -> list[str]:
        # Just after a start, none is known to be online.
        return [worker.url for worker in self.pool.online or self.pool.workers][:WORKERS_ASKED]

    async def _all_nodes(self, before: NodeTypes | None) -> NodeTypes | None:
        """Any worker's nodes will do, since a prompt goes on to a worker that has them."""
        urls, heard = self._urls(), 0
        if not urls:
            self.pool.scheduler.turned_away_at = self.pool.clock.seconds()  # One must be started.
        types: NodeTypes = {}
        for start in range(0, len(urls), ASKED_AT_ONCE):
            asking = [
                self._ask(url, "/object_info", NODES_SECONDS, MAX_NODES_BYTES, read_node_types)
                for url in urls[start : start + ASKED_AT_ONCE]
            ]
            for found in filter(None, await gather(*asking)):
                types, heard = await self._threads.run(combined, types, found), heard + 1
        # What a worker that is away has said before still holds.
        return types if heard == len(self.pool.workers) else (before or {}) | types

    async def _first_stats(self, _: object) -> dict[str, Any] | None:
        for url in self._urls()[:ASKED_AT_ONCE]:
            if stats := await self._ask(url, "/system_stats", STATS_SECONDS, MIB, _public_stats):
                return stats
        return None

    async def _ask(
        self, url: str, path: str, seconds: float, limit: int, read: Callable[[bytes], T]
    ) -> T | None:
        clock = self.pool.clock

        async def get() -> bytes:
            finish_by = clock.seconds() + seconds
            response = await WorkerApi(self.access, url).request(path)
            body = ReplyBody(clock, response, seconds)
            if response.code != 200:
                body.close()
                raise BadAnswer(response.code, path)
            body.finish_by = finish_by
            return await read_all(body, limit)

        try:
            text = await within(clock, seconds, Deferred.fromCoroutine(get()))
            return await self._threads.run(read, text)
        except (CallFailed, TimeoutError, TooLong, ValueError, RecursionError) as error:
            warn_once(f"{path} {url}", f"worker {url} gives no {path}: {error}")
            return None


def _public_stats(body: bytes) -> dict[str, Any]:
    def only(found: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: found[key] for key in keys if key in found}

    match json.loads(body):
        case {"system": dict(system), "devices": list(devices)}:
            return {
                "system": only(system, _SYSTEM) | {"argv": []},
                "devices": [only(one, _DEVICE) for one in devices if isinstance(one, dict)],
            }
    raise ValueError("it is not ComfyUI's")
