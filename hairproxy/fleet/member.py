"""This instance as a member of the fleet: its heartbeat, and what it knows of the others."""

import msgspec

from hairproxy.config.schema import Config
from hairproxy.errors import GatewayError
from hairproxy.exchange import Models
from hairproxy.feed import Feed
from hairproxy.fleet.index import RedisIndex
from hairproxy.fleet.ledger import RedisLedger
from hairproxy.fleet.link import RedisLink
from hairproxy.fleet.permits import LOADED, SharedPermits
from hairproxy.runtime import Event, Reactor, Timer, spawn
from hairproxy.scheduling.monitor import Probe
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.slots import BY_OPERATOR
from hairproxy.scheduling.times import JobTimes
from hairproxy.scheduling.view import FleetView, Summary, summarise

BEAT_SECONDS = 0.5
PRESUMED_DEAD_SECONDS = 4


class Member:
    def __init__(self, reactor: Reactor, config: Config, probe: Probe) -> None:
        self.link = RedisLink(reactor, config)
        self.feed = Feed(self.link.broadcast)
        self.link.broadcasts.listen(self.feed.deliver)
        self.permits = SharedPermits(self.link)
        self.registry = Registry(reactor, self.permits, JobTimes(), probe)
        self.index = RedisIndex(self.link)
        self.view = FleetView()
        self._reconnected: Event[[]] = Event()
        self._timer = Timer(reactor, self.beat)
        self._epoch = ""
        self._was_up = self._full = False
        self.feed.listen(LOADED, self._hear_loaded)
        self.link.news.listen(self._hear)
        self.link.changed.listen(self._link_changed)

    def ledger(self) -> RedisLedger:
        return RedisLedger(self.link, self._reconnected, lambda: self._full)

    def prepare(self) -> None:
        pass

    async def start(self) -> None:
        """Return after the first try at connecting, whether or not it worked."""
        self._timer.start(BEAT_SECONDS, now=False)
        await self.link.connect()
        await self.beat()  # It brings the drains, which must be known before any request comes.

    async def stop(self) -> None:
        self._timer.stop()
        await self.beat(leaving=True)
        self.link.stop()

    async def refresh_view(self) -> None:
        await self.beat()

    async def set_drained(self, url: str, drained: bool) -> None:
        await self.link.run("drain", url, int(drained))
        await self.beat()

    async def free_stuck(self, url: str) -> int:
        await self.beat()
        elsewhere = [job for other in self.view.others for job in other.jobs.get(url, ())]
        stuck = len(self.registry.slots_at(url).stuck) + sum(bool(job.stuck) for job in elsewhere)
        return stuck + int(await self.link.run("free", url, 1))

    def _link_changed(self) -> None:
        if self.link.up:
            spawn(self.beat(returned=self._was_up))
            self._was_up = True
        else:
            self.view = FleetView()
        self.registry.review()

    def _hear(self, news: list[str]) -> None:
        match news:
            case ["freed", url]:
                self.permits.freed(url)
            case ["free", url] if url in self.registry.slots:
                self.registry.slots[url].free_stuck(BY_OPERATOR)
            case ["drained"]:
                spawn(self.beat())

    def _hear_loaded(self, message: bytes) -> None:
        url, models = msgspec.json.decode(message, type=tuple[str, Models])
        if slots := self.registry.slots.get(url):
            slots.load(models)

    async def beat(self, returned: bool = False, leaving: bool = False) -> None:
        registry = self.registry
        all_slots = [one for one in registry.slots.values() if one.wakers or one.leases]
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
        epoch, settling, counts, drained, others, full = answer
        self._full = bool(full)
        if returned or self._epoch not in ("", epoch.decode()):
            self._reconnected.fire()
        self._epoch = epoch.decode()
        self.view = FleetView(
            {one.url: count for one, count in zip(all_slots, counts, strict=True)},
            [msgspec.json.decode(other, type=Summary) for other in others],
        )
        registry.set_drained({url.decode() for url in drained})
        # Nobody announces a lease that lapses, or the end of settling.
        for one, count in zip(all_slots, counts, strict=True):
            one.idle_in_fleet = max(one.limit - count, 0) / (len(others) + 1)
            one.count_idle()
            if not settling and count < one.limit:
                self.permits.freed(one.url)
