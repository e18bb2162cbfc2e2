"""Which upstreams could take a request now."""

from hairproxy.http.call import CallFailed
from hairproxy.http.client import fetch
from hairproxy.runtime import Reactor, Shared, gather
from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.worker import Worker, token_header

CACHE_SECONDS = 1
PING_SECONDS = 2


class Readiness:
    def __init__(self, reactor: Reactor, registry: Registry) -> None:
        self._reactor = reactor
        self._registry = registry
        self._ping_all = Shared(self._ping_pools)
        self._answers: dict[str, bool] = {}
        self._fresh_until = 0.0

    async def upstreams(self) -> dict[str, bool]:
        pools = self._registry.pools
        until = self._reactor.seconds() + PING_SECONDS
        for pool in list(pools.values()):
            while _awaits_first_probe(pool):
                if not await pool.reviewed.wait(until - self._reactor.seconds()):
                    break
        unknown = any(name not in self._answers for name in self._unmonitored())
        if unknown or self._reactor.seconds() >= self._fresh_until:
            await self._ping_all()
        return {
            name: _monitored_up(pool)
            if pool.settings.health_check
            else self._answers.get(name, True)
            for name, pool in pools.items()
        }

    def _unmonitored(self) -> dict[str, Pool]:
        pools = self._registry.pools.items()
        return {name: pool for name, pool in pools if pool.settings.health_check is None}

    async def _ping_pools(self) -> None:
        pools = self._unmonitored()
        answers = await gather(*map(_any_answers, pools.values()))
        self._answers = dict(zip(pools, answers, strict=True))
        self._fresh_until = self._reactor.seconds() + CACHE_SECONDS


def _awaits_first_probe(pool: Pool) -> bool:
    return not pool.online and any(one.health.state is State.UNKNOWN for one in pool.workers)


def _monitored_up(pool: Pool) -> bool:
    alive = (State.UP, State.SUSPECT)
    return any(one.health.state in alive and not one.drained for one in pool.workers)


async def _any_answers(pool: Pool) -> bool:
    return any(await gather(*(_answers(pool, one) for one in pool.workers if not one.drained)))


async def _answers(pool: Pool, worker: Worker) -> bool:
    if worker.slots.running:
        return True  # It may answer nothing else while it computes.
    headers = token_header(worker.passwords(pool.settings.shared_password)[0])
    try:
        target = worker.base_path.decode() + "/healthz"
        status, _ = await fetch(worker.origin, target, PING_SECONDS, headers)
    except CallFailed:
        return False
    # A service that has no /healthz still shows that it is there.
    return status < 500
