"""This instance as a member of the fleet: its heartbeat, and what it knows of the others."""

import contextlib

import msgspec

from hairproxy.config.schema import Config
from hairproxy.errors import GatewayError
from hairproxy.fleet.ledger import RedisLedger
from hairproxy.fleet.link import Link
from hairproxy.fleet.permits import SharedPermits
from hairproxy.runtime import Reactor, Timer, spawn
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.view import FleetView, Summary, summarise

BEAT_SECONDS = 0.5
PRESUMED_DEAD_SECONDS = 4


class Member:
    registry: Registry

    def __init__(self, reactor: Reactor, config: Config) -> None:
        self.link = Link(reactor, config)
        self.permits = SharedPermits(self.link)
        self.ledger = RedisLedger(self.link)
        self.view = FleetView()
        self._timer = Timer(reactor, self.beat)
        self._epoch = ""
        self._was_up = False
        self.link.on_news = self._hear
        self.link.on_state = self._link_changed

    async def start(self, registry: Registry) -> None:
        """Return after the first try at connecting, whether or not it worked."""
        self.registry = registry
        self._timer.start(BEAT_SECONDS, now=False)
        await self.link.connect()

    async def stop(self) -> None:
        self._timer.stop()
        await self.beat(leaving=True)
        self.link.stop()

    async def take_token(self, key: str, per_second: float, burst: int) -> float | None:
        if self.link.up:
            with contextlib.suppress(GatewayError):
                return int(await self.link.run("bucket", key, repr(per_second), burst)) / 1e6
        return None

    async def set_drained(self, url: str, drained: bool) -> None:
        await self.link.run("drain", url, int(drained))
        await self.beat()

    def _link_changed(self) -> None:
        if self.link.up:
            spawn(self.beat(returned=self._was_up))
            self._was_up = True
        else:
            self.view = FleetView()
        self.registry.review()

    def _hear(self, news: str) -> None:
        match news.split(" "):
            case ["freed", url]:
                self.permits.freed(url)
            case ["job", job_id, status]:
                self.ledger.on_change(job_id, status)
            case ["drained"]:
                spawn(self.beat())

    async def beat(self, returned: bool = False, leaving: bool = False) -> None:
        registry = self.registry
        all_slots = [one for one in registry.slots.values() if one.wakers or one.running]
        report = {
            "returned": returned,
            "leaving": leaving,
            "epoch": self._epoch,
            "lifetime": PRESUMED_DEAD_SECONDS * 1000,
            "drained": registry.drained,
            "summary": msgspec.json.encode(summarise(registry)).decode(),
            "workers": [
                {"url": one.url, "leases": self.permits.lifetimes(one.url)} for one in all_slots
            ],
        }
        try:
            answer = await self.link.run("beat", msgspec.json.encode(report))
        except GatewayError:
            return
        epoch, settling, counts, drained, others = answer
        if returned or self._epoch not in ("", epoch.decode()):
            self.ledger.on_amnesia()
        self._epoch = epoch.decode()
        self.view = FleetView(
            {one.url: count for one, count in zip(all_slots, counts, strict=True)},
            [msgspec.json.decode(other, type=Summary) for other in others],
        )
        registry.set_drained({url.decode() for url in drained})
        # Nobody announces a lease that lapses, or the end of settling.
        for one, count in zip(all_slots, counts, strict=True):
            if not settling and count < one.semaphore.limit:
                self.permits.freed(one.url)
