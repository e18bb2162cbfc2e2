"""Workers and queues as an operator sees them, over the whole fleet."""

from collections.abc import Collection
from itertools import islice

import msgspec

from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.slots import Lease
from hairproxy.scheduling.worker import Worker

JOBS_SHOWN = 8


class RunningJob(msgspec.Struct):
    request_id: str
    route: str
    age_seconds: float
    stuck: str | None = None


class Summary(msgspec.Struct):
    """What one instance tells the others."""

    queues: dict[str, int]
    jobs: dict[str, list[RunningJob]]
    ready: dict[str, int] = {}


class FleetView(msgspec.Struct):
    """Empty for a single instance."""

    leases: dict[str, int] = msgspec.field(default_factory=dict)
    others: list[Summary] = msgspec.field(default_factory=list)

    def running(self, pool: Pool, worker: Worker) -> int:
        return max(len(leases_on(pool, worker)), self.leases.get(worker.url, 0))

    def queue_length(self, pool: Pool) -> int:
        return pool.waiting + sum(other.queues.get(pool.name, 0) for other in self.others)

    def ready(self, pool: Pool) -> int:
        return pool.scheduler.ready + sum(other.ready.get(pool.name, 0) for other in self.others)

    def jobs(self, pool: Pool, worker: Worker) -> list[RunningJob]:
        elsewhere = [job for other in self.others for job in other.jobs.get(worker.url, ())]
        return _own_jobs(pool, worker) + (elsewhere if pool.capped else [])

    def state(self, pool: Pool, worker: Worker) -> tuple[str, str | None]:
        """One word, and for a worker that is out the reason."""
        health, running = worker.health, self.running(pool, worker)
        blamed_for = health.blamed_until - pool.clock.seconds()
        if worker in pool.leaving:
            return "draining", "it has left the upstream, and is finishing its job"
        if stuck := next((job.stuck for job in self.jobs(pool, worker) if job.stuck), None):
            return "stuck", stuck
        if worker.drained:
            word = "draining" if running or worker.replying else "drained"
            down = f", and down: {health.reason}" if health.state is State.DOWN else ""
            return word, f"drained by an operator{down}"
        if health.state is State.DOWN:
            return "down", health.reason
        if health.undecided:
            return "checking", health.reason
        if blamed_for > 0:
            return "blamed", f"failed a request that another served; out for {blamed_for:.0f} s"
        if (resting_for := health.resting_until - pool.clock.seconds()) > 0:
            why = "failed several requests in a row" if health.failing else "said that it is busy"
            return "resting", f"{why}; left alone for {resting_for:.0f} s"
        return "busy" if running else "idle", None


def leases_on(pool: Pool, worker: Worker) -> Collection[Lease]:
    """A slot is taken whichever upstream, or earlier process, has taken it."""
    return worker.slots.leases if pool.capped else worker.leases


def _own_jobs(pool: Pool, worker: Worker) -> list[RunningJob]:
    now = pool.clock.seconds()
    return [
        RunningJob(one.request_id, one.route, round(now - one.started, 1), one.stuck)
        for one in islice(leases_on(pool, worker), JOBS_SHOWN)
    ]


def summarise(registry: Registry) -> Summary:
    pools = [pool for pool in registry.pools.values() if pool.capped]
    jobs = {one.url: _own_jobs(pool, one) for pool in pools for one in pool.workers}
    return Summary(
        {pool.name: pool.waiting for pool in pools},
        {url: one for url, one in jobs.items() if one},
        {pool.name: pool.scheduler.ready for pool in pools},
    )
