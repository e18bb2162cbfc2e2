"""Every upstream's live state, which a reload adjusts and never rebuilds."""

from collections.abc import Iterator, Mapping

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import Upstream
from hairproxy.scheduling.monitor import Monitor, Probe
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.slots import Permits, Slots
from hairproxy.scheduling.times import JobTimes
from hairproxy.scheduling.worker import Worker


class Registry:
    def __init__(
        self, clock: IReactorTime, permits: Permits, times: JobTimes, probe: Probe
    ) -> None:
        self.pools: dict[str, Pool] = {}
        self.slots: dict[str, Slots] = {}
        self.drained: set[str] = set()
        self._clock = clock
        self._permits = permits
        self._times = times
        self._monitor = Monitor(clock, permits, probe)

    def slots_at(self, url: str) -> Slots:
        return self.slots.get(url) or self.slots.setdefault(
            url, Slots(self._clock, url, self._permits)
        )

    def apply(self, upstreams: Mapping[str, Upstream]) -> None:
        """Call `start` once the routes have been changed to match."""
        before = {one.url: one for pool in self.pools.values() for one in pool.workers}
        for name in self.pools.keys() - upstreams.keys():
            pool = self.pools.pop(name)
            self._monitor.forget(pool)
            pool.configure(pool.settings, [])
            pool.close()
        for slots in self.slots.values():
            slots.wakers = []
        for url, cap in _caps(upstreams).items():
            self.slots_at(url).resize(cap)
        for name, settings in upstreams.items():
            pool = self.pools.get(name) or self._new_pool(name, settings)
            pool.configure(settings, list(self._workers(pool, settings, before)))
            for worker in pool.workers if pool.capped else ():
                worker.slots.wakers.append(pool.scheduler.dispatch)

    def _new_pool(self, name: str, settings: Upstream) -> Pool:
        probe = self._monitor.probe_now
        self.pools[name] = Pool(self._clock, name, settings, self._permits, self._times, probe)
        return self.pools[name]

    def _workers(
        self, pool: Pool, settings: Upstream, elsewhere: dict[str, Worker]
    ) -> Iterator[Worker]:
        known = {worker.url: worker for worker in [*pool.leaving, *pool.workers]}
        for entry in settings.workers:
            worker = known.get(url := str(entry.url))
            if worker is None:
                probed = settings.health_check is not None
                worker = Worker(self._clock, entry, self.slots_at(url), probed)
                # Under a new name it is still the worker that asked for a rest, or was blamed.
                if url in elsewhere:
                    worker.health.resting_until = elsewhere[url].health.resting_until
                    worker.health.blamed_until = elsewhere[url].health.blamed_until
            worker.configure(entry)
            worker.drained = url in self.drained
            yield worker

    @property
    def idle(self) -> bool:
        """Nobody waits for a stuck job, so it does not count."""
        leases = (lease for slots in self.slots.values() for lease in slots.leases)
        return all(lease.stuck for lease in leases)

    def set_drained(self, urls: set[str]) -> None:
        if urls != self.drained:
            self.drained = urls
            for pool in self.pools.values():
                for worker in pool.workers:
                    worker.drained = worker.url in urls
                pool.roster.update(self._clock.seconds())
            self.review()

    def review(self) -> None:
        for pool in list(self.pools.values()):
            pool.review()

    def start(self) -> None:
        self.review()
        for pool in self.pools.values():
            self._monitor.watch(pool)

    def stop(self) -> None:
        for pool in self.pools.values():
            self._monitor.forget(pool)
            pool.close()


def _caps(upstreams: Mapping[str, Upstream]) -> dict[str, int]:
    """If two upstreams name one URL, they share the lower cap."""
    caps: dict[str, int] = {}
    for settings in upstreams.values():
        if (usual := settings.dispatch.per_worker_concurrency) is not None:
            for entry in settings.workers:
                url, cap = str(entry.url), entry.slots or usual
                caps[url] = min(cap, caps.get(url, cap))
    return caps
