"""Every upstream's live state, which a reload adjusts and never rebuilds."""

from collections.abc import Iterator, Mapping

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import Upstream, WorkerEntry
from hairproxy.runtime import Event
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
        # By upstream and URL. Call `rejoin` or `apply` after a change.
        self.joined: dict[str, dict[str, WorkerEntry]] = {}
        self.workers_changed: Event[[]] = Event()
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
        for name, settings in upstreams.items():
            pool = self.pools.get(name) or self._new_pool(name, settings)
            pool.configure(settings, list(self._workers(pool, settings, before)))
        self._connect_slots()

    def rejoin(self, name: str) -> None:
        pool = self.pools[name]
        before = set(pool.workers)
        pool.configure(pool.settings, list(self._workers(pool, pool.settings, {})))
        self._connect_slots()
        pool.review()
        for worker in pool.workers if pool.settings.health_check else ():
            if worker not in before:
                self._monitor.probe_now(pool, worker)

    def _connect_slots(self) -> None:
        """If two upstreams name one URL, they share the lower cap."""
        caps: dict[Slots, int] = {}
        for slots in self.slots.values():
            slots.wakers = []
        for pool in self.pools.values():
            if (usual := pool.settings.dispatch.per_worker_concurrency) is not None:
                for worker in pool.workers:
                    slots, cap = worker.slots, worker.entry.slots or usual
                    caps[slots] = min(cap, caps.get(slots, cap))
                    slots.wakers.append(pool.scheduler.dispatch)
        for slots, cap in caps.items():
            slots.resize(cap)
        self.workers_changed.fire()

    def tidy(self) -> bool:
        """Forget the workers that have left and have nothing running. Return whether any were."""
        for pool in self.pools.values():
            pool.leaving = [one for one in pool.leaving if one.leases]
        used = {one.url for pool in self.pools.values() for one in pool.all_workers}
        unused = [one for url, one in self.slots.items() if url not in used and not one.leases]
        for slots in unused:
            del self.slots[slots.url]
            self._permits.forget(slots)
        if unused:
            self.workers_changed.fire()
        return bool(unused)

    async def is_busy(self, pool: Pool, url: str) -> bool:
        """Whether any instance has a job on that worker."""
        if any(one.leases for one in pool.all_workers if one.url == url):
            return True
        slots = self.slots_at(url)
        return bool(slots.leases) or await self._permits.busy_elsewhere(slots, 0)

    def _new_pool(self, name: str, settings: Upstream) -> Pool:
        probe = self._monitor.probe_now
        self.pools[name] = Pool(self._clock, name, settings, self._permits, self._times, probe)
        return self.pools[name]

    def _workers(
        self, pool: Pool, settings: Upstream, elsewhere: dict[str, Worker]
    ) -> Iterator[Worker]:
        known = {worker.url: worker for worker in pool.all_workers}
        for entry in [*settings.workers, *self.joined.get(pool.name, {}).values()]:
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
