"""Workers and queues as an operator sees them, over the whole fleet."""

import msgspec

from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.worker import Worker

JOBS_SHOWN = 8


class RunningJob(msgspec.Struct):
    request_id: str
    route: str
    age_seconds: float


class Summary(msgspec.Struct):
    """What one instance tells the others."""

    queues: dict[str, int]
    jobs: dict[str, list[RunningJob]]


class FleetView(msgspec.Struct):
    """Empty for a single instance."""

    leases: dict[str, int] = msgspec.field(default_factory=dict)
    others: list[Summary] = msgspec.field(default_factory=list)

    def running(self, worker: Worker) -> int:
        return max(len(worker.running), self.leases.get(worker.url, 0))

    def queue_length(self, pool: Pool) -> int:
        return pool.waiting + sum(other.queues.get(pool.name, 0) for other in self.others)

    def jobs(self, pool: Pool, worker: Worker) -> list[RunningJob]:
        elsewhere = [job for other in self.others for job in other.jobs.get(worker.url, ())]
        return _own_jobs(pool, worker) + (elsewhere if pool.capped else [])

    def state(self, pool: Pool, worker: Worker) -> tuple[str, str | None]:
        """One word, and for a worker that is out the reason."""
        health, running = worker.health, self.running(worker)
        blamed_for = health.blamed_until - pool.clock.seconds()
        if worker in pool.leaving:
            return "draining", "removed from the config; finishing its job"
        if worker.drained:
            return "draining" if running else "drained", "drained by an operator"
        if health.state is State.DOWN:
            return "down", health.reason
        if health.undecided:
            return "checking", health.reason
        if blamed_for > 0:
            return "blamed", f"failed a request that another served; out for {blamed_for:.0f} s"
        return "busy" if running else "idle", None


def _own_jobs(pool: Pool, worker: Worker) -> list[RunningJob]:
    now = pool.clock.seconds()
    oldest = list(worker.running.values())[:JOBS_SHOWN]
    return [RunningJob(one.request_id, one.route, round(now - one.started, 1)) for one in oldest]


def summarise(registry: Registry) -> Summary:
    pools = [pool for pool in registry.pools.values() if pool.capped]
    return Summary(
        {pool.name: pool.waiting for pool in pools},
        {one.url: _own_jobs(pool, one) for pool in pools for one in pool.workers if one.running},
    )
