"""Every upstream's live state, which a reload adjusts and never rebuilds."""

from collections.abc import Iterator, Mapping

from hairproxy.config.schema import Tls, Upstream
from hairproxy.http.connection import Origin
from hairproxy.http.tls import ClientTls
from hairproxy.runtime import Reactor
from hairproxy.scheduling.monitor import Monitor
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.worker import Permits, Slots, Worker


class Registry:
    def __init__(self, reactor: Reactor, permits: Permits) -> None:
        self.pools: dict[str, Pool] = {}
        self.slots: dict[str, Slots] = {}
        self.drained: set[str] = set()
        self._reactor = reactor
        self._permits = permits
        self._monitors: dict[str, Monitor] = {}
        self._retired: list[Pool] = []
        self._running = False

    def apply(self, upstreams: Mapping[str, Upstream], trusts: Mapping[Tls, ClientTls]) -> None:
        for name in self.pools.keys() - upstreams.keys():
            # What is already queued there is still served.
            self._monitors.pop(name).stop()
            self._retired.append(self.pools.pop(name))
        self._retired = [pool for pool in self._retired if not _idle(pool)]
        caps: dict[str, int] = {}
        for name, settings in upstreams.items():
            if name not in self.pools:
                self.pools[name] = Pool(self._reactor, name, settings, self._permits)
                self._monitors[name] = Monitor(self._reactor, self.pools[name])
            cap = settings.dispatch.per_worker_concurrency
            for url in map(str, settings.workers):
                if url not in self.slots:
                    self.slots[url] = Slots(url)
                if cap is not None:
                    caps[url] = min(cap, caps.get(url, cap))
        for url, slots in self.slots.items():
            slots.wakers = []
            slots.resize(caps.get(url, slots.semaphore.limit))
        for pool in self._retired:
            self._wake_by_slots(pool)
        for name, settings in upstreams.items():
            pool = self.pools[name]
            pool.configure(settings, list(self._workers(pool, settings, trusts.get(settings.tls))))
            self._wake_by_slots(pool)
            if self._running:
                self._monitors[name].start()

    def _workers(self, pool: Pool, settings: Upstream, trust: ClientTls | None) -> Iterator[Worker]:
        known = {worker.url: worker for worker in [*pool.leaving, *pool.workers]}
        for url in settings.workers:
            worker = known.get(str(url))
            if worker is None:
                origin = Origin(self._reactor, url, trust)
                worker = Worker(
                    url, origin, self.slots[str(url)], settings.health_check is not None
                )
            elif url.scheme == "https":
                worker.origin.trust = trust
                worker.origin.close_idle()
            worker.drained = worker.url in self.drained
            yield worker

    @staticmethod
    def _wake_by_slots(pool: Pool) -> None:
        for worker in pool.workers if pool.capped else ():
            worker.slots.wakers.append(pool.dispatch)

    @property
    def all_pools(self) -> list[Pool]:
        return [*self.pools.values(), *self._retired]

    @property
    def idle(self) -> bool:
        return all(map(_idle, self.all_pools))

    def set_drained(self, urls: set[str]) -> None:
        if urls != self.drained:
            self.drained = urls
            for pool in self.pools.values():
                for worker in pool.workers:
                    worker.drained = worker.url in urls
            self.review()

    def review(self) -> None:
        for pool in self.all_pools:
            pool.review()

    def start(self) -> None:
        self._running = True
        for monitor in self._monitors.values():
            monitor.start()

    def stop(self) -> None:
        self._running = False
        for monitor in self._monitors.values():
            monitor.stop()
        for pool in self.all_pools:
            pool.close()


def _idle(pool: Pool) -> bool:
    return not pool.waiting and not any(one.running for one in [*pool.workers, *pool.leaving])
