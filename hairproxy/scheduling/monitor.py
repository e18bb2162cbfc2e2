"""Has workers probed, on a timer and at once after a failed attempt, and decides what it means."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import NamedTuple

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from hairproxy.config.schema import HealthCheck
from hairproxy.runtime import Timer, log, spawn
from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.slots import Permits
from hairproxy.scheduling.worker import Listing, Worker

# Without a health check, only a worker that is out or stuck is probed, by connecting to it.
CONNECT_CHECK = HealthCheck(interval_seconds=1)


class Seen(Enum):
    PASSED = auto()
    # It is silent or says that it is not ready, as many workers do while they compute.
    NOT_READY = auto()
    # Nothing listens at its address, so whatever ran there has ended.
    GONE = auto()
    FAULTY = auto()
    # The gateway could not make the probe.
    NOTHING = auto()


class Finding(NamedTuple):
    seen: Seen = Seen.PASSED
    # It reads on from "worker N".
    problem: str = ""
    listed: Listing | None = None


Probe = Callable[[Pool, Worker], Awaitable[Finding]]


class Monitor:
    def __init__(self, clock: IReactorTime, permits: Permits, probe: Probe) -> None:
        self._clock = clock
        self._permits = permits
        self._probe = probe
        self._timers: dict[Pool, Timer] = {}
        self._probing: set[tuple[Pool, Worker]] = set()

    def watch(self, pool: Pool) -> None:
        """Probe now, and from then on at the interval that the pool has now."""
        self.forget(pool)
        timer = self._timers[pool] = Timer(self._clock, lambda: self._round(pool))
        timer.start((pool.settings.health_check or CONNECT_CHECK).interval_seconds)

    def forget(self, pool: Pool) -> None:
        if timer := self._timers.pop(pool, None):
            timer.stop()

    def probe_now(self, pool: Pool, worker: Worker) -> None:
        if (pool, worker) not in self._probing and pool in self._timers:
            self._probing.add((pool, worker))
            spawn(self._probe_until_decided(pool, worker))

    def _round(self, pool: Pool) -> None:
        checked = pool.settings.health_check is not None
        for worker in pool.workers:
            if checked or worker.health.state is not State.UP or worker.slots.stuck:
                self.probe_now(pool, worker)

    async def _probe_until_decided(self, pool: Pool, worker: Worker) -> None:
        try:
            # Probes start one per reactor turn, so that hundreds do not hold up requests.
            await deferLater(self._clock, (len(self._probing) - 1) * 0.001)
            while pool in self._timers and not await self._decide(pool, worker):
                pass
        finally:
            self._probing.discard((pool, worker))

    async def _decide(self, pool: Pool, worker: Worker) -> bool:
        """Return False if things changed during the probe, so that it must be made again."""
        health, slots, settings = worker.health, worker.slots, pool.settings
        failed_attempts, times_taken = health.failed_attempts, slots.times_taken
        began, was_busy = self._clock.seconds(), bool(slots.leases or worker.replying)
        seen, problem, listed = await self._probe(pool, worker)
        if health.failed_attempts != failed_attempts or (problem and pool.settings != settings):
            return False
        if seen is Seen.NOTHING:
            return True
        if seen is Seen.NOT_READY and pool.capped:
            if was_busy or slots.times_taken != times_taken:
                return bool(slots.leases or worker.replying) or not health.undecided
            if await self._permits.busy_elsewhere(slots, self._clock.seconds() - began):
                return True
        before, check = health.state, settings.health_check or CONNECT_CHECK
        if seen is Seen.PASSED:
            health.probe_passed(check)
        else:
            health.probe_failed(check, problem)
        models = worker.models
        if listed is not None:
            worker.listed = listed
            worker.configure(worker.entry)
        if health.state is not before:
            if health.state is State.DOWN:
                slots.load(())
                log.warn("worker {url} is down: it {why}", url=worker.url, why=health.reason)
            elif before is not State.SUSPECT:
                log.info("worker {url} is up", url=worker.url)
        if health.state is not before or worker.models != models:
            pool.review()
        if seen is Seen.GONE and pool.capped and slots.times_taken == times_taken:
            slots.free_stuck("nothing listens there any more")
        return True
