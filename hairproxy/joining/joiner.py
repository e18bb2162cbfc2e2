"""Keeps the list of joined workers: in memory, in the index for a restart, and over the feed.

Each announcement goes to all three. So an instance that misses one hears the next heartbeat, and
one that misses a worker's leaving sees it fall silent.
"""

import contextlib
import socket
import time
from collections.abc import Callable

import msgspec

from hairproxy.config.schema import Config, Join, WorkerEntry
from hairproxy.config.values import BaseUrl
from hairproxy.errors import Cause, GatewayError
from hairproxy.feed import Feed
from hairproxy.http.connection import Pins
from hairproxy.joining.admission import Admission
from hairproxy.runtime import Reactor, Threads, Timer, log, within
from hairproxy.scheduling.registry import Registry
from hairproxy.storage.index import Index

TOPIC = SHELF = "joined"
SWEEP_SECONDS, TIDY_SECONDS = 0.5, 600
RESOLVE_SECONDS, MAX_RESOLVING = 5, 64


class Announcement(msgspec.Struct, frozen=True):
    upstream: str
    url: str
    # What the URL's host stood for when it was checked. No other address is called.
    address: str = ""
    slots: int | None = None
    models: list[str] | None = None
    # By the wall clock; 0 when it leaves.
    expires: float = 0


class Joiner:
    def __init__(
        self,
        reactor: Reactor,
        registry: Registry,
        index: Index,
        feed: Feed,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.pins: Pins = {}
        self._reactor = reactor
        self._registry = registry
        self._index = index
        self._feed = feed
        self._now = wall_clock
        self._joins: dict[str, Join] = {}
        self._joined: dict[str, dict[str, Announcement]] = {}
        self._resolver = Threads(reactor, "join", 4)
        self._resolving = 0
        self._sweeper = Timer(reactor, self._sweep)
        self._tidier = Timer(reactor, self._tidy_index)
        feed.listen(TOPIC, lambda text: self._hear(_decode(text)))

    def configure(self, config: Config, own_ports: list[int]) -> None:
        """Call before the registry is given the config."""
        self._joins = {name: one.join for name, one in config.upstreams.items() if one.join}
        self._admission = Admission(config, own_ports)
        for name, joined in self._joined.items():
            for url in [url for url, one in joined.items() if self._refusal(one)]:
                del joined[url], self._registry.joined[name][url]
                log.warn("worker {url} may no longer join {name}", url=url, name=name)
        if self._joins and not self._sweeper.running:
            self._sweeper.start(SWEEP_SECONDS, now=False)
            self._tidier.start(TIDY_SECONDS, now=False)

    async def load(self) -> None:
        """Take in those that joined before this process began, or while it was out of touch."""
        with contextlib.suppress(GatewayError):
            for text in await self._index.values(SHELF) if self._joins else ():
                if (one := _decode(text)).url not in self._joined.get(one.upstream, ()):
                    self._hear(one, apply=False)
            for name in self._joins:
                self._registry.rejoin(name)
                self._registry.pools[name].joined_are_known()

    def stop(self) -> None:
        self._sweeper.stop()
        self._tidier.stop()

    def settings(self, upstream: str) -> Join | None:
        return self._joins.get(upstream)

    async def announce(
        self, upstream: str, url: BaseUrl, slots: int | None, models: list[str] | None
    ) -> None:
        ttl = self._joins[upstream].ttl_seconds
        address = await self._resolve(url)
        one = Announcement(upstream, str(url), address, slots, models, self._now() + ttl)
        if error := self._refusal(one):
            raise error
        # It is a worker even if that cannot be stored; the next heartbeat tries again.
        with contextlib.suppress(GatewayError):
            await self._tell(one, ttl)

    async def leave(self, upstream: str, url: BaseUrl) -> None:
        """If this raises, other instances or the next process may not have heard."""
        if url in self._registry.pools[upstream].settings.urls:
            raise GatewayError(Cause.CONFLICT, "that worker is in the config; drain it instead")
        await self._tell(Announcement(upstream, str(url)), 0.001)

    async def _tell(self, one: Announcement, seconds: float) -> None:
        text = msgspec.json.encode(one)
        self._feed.publish(TOPIC, text)
        await self._index.put(SHELF, f"{one.upstream} {one.url}", text, seconds)

    async def _resolve(self, url: BaseUrl) -> str:
        def look_up(flags: int) -> str:
            found = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM, flags=flags)
            return str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])

        with contextlib.suppress(OSError):
            return look_up(socket.AI_NUMERICHOST)
        if self._resolving >= MAX_RESOLVING:
            raise GatewayError(Cause.OVERLOADED, "too many names are being looked up")
        self._resolving += 1
        try:
            work = self._resolver.run(look_up, 0).addBoth(self._resolved)
            return await within(self._reactor, RESOLVE_SECONDS, work)
        except OSError:
            raise GatewayError(Cause.BAD_REQUEST, f"url: cannot find the host {url.host}") from None

    def _resolved(self, result: str) -> str:
        self._resolving -= 1
        return result

    def _refusal(self, one: Announcement) -> GatewayError | None:
        if (join := self._joins.get(one.upstream)) is None:
            return GatewayError(Cause.NOT_FOUND, "workers cannot join that upstream")
        joined = self._joined.get(one.upstream, {})
        if one.url not in joined and len(joined) >= join.max_workers:
            return GatewayError(Cause.CONFLICT, f"{len(joined)} have joined, which is max_workers")
        return self._admission.refusal(join, BaseUrl.parse(one.url), one.address)

    def _hear(self, one: Announcement, apply: bool = True) -> None:
        if one.expires <= self._now():
            return self._remove(one.upstream, [one.url], "has left")
        if self._refusal(one):
            return None
        url = BaseUrl.parse(one.url)
        self._joined.setdefault(one.upstream, {})[one.url] = one
        self.pins[url.host, url.port] = one.address
        entries = self._registry.joined.setdefault(one.upstream, {})
        before, entries[one.url] = entries.get(one.url), WorkerEntry(url, one.slots, one.models)
        if before is None:
            log.info("worker {url} has joined {name}", url=one.url, name=one.upstream)
        if apply and before != entries[one.url]:
            self._registry.rejoin(one.upstream)
        return None

    def _remove(self, upstream: str, urls: list[str], why: str) -> None:
        joined = self._joined.get(upstream, {})
        if urls := [url for url in urls if url in joined]:
            for url in urls:
                del joined[url], self._registry.joined[upstream][url]
                log.info("worker {url} {why}", url=url, why=why)
            self._registry.rejoin(upstream)

    def _sweep(self) -> None:
        now = self._now()
        for name, joined in self._joined.items():
            silent = [url for url, one in joined.items() if one.expires <= now]
            self._remove(name, silent, "has fallen silent")
        if self._registry.tidy():
            pools = self._registry.pools.values()
            used = {(w.address.host, w.address.port) for one in pools for w in one.all_workers}
            for place in self.pins.keys() - used:
                del self.pins[place]

    async def _tidy_index(self) -> None:
        with contextlib.suppress(GatewayError):
            await self._index.tidy()


_decode = msgspec.json.Decoder(Announcement).decode
