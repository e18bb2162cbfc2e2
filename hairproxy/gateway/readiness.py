"""Which upstreams could take a request now."""

from collections.abc import Mapping

from hairproxy.drivers.access import Access
from hairproxy.drivers.probe import ask
from hairproxy.http.failures import CallFailed
from hairproxy.runtime import Reactor, Shared, gather
from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.worker import Worker

CACHE_SECONDS = 1
PING_SECONDS = 2


class Readiness:
    def __init__(
        self, reactor: Reactor, registry: Registry, accesses: Mapping[str, Access]
    ) -> None:
        self._accesses = accesses
        self._reactor = reactor
        self._registry = registry
        self._ping_all = Shared(self._ping_pools)
        self._answers: dict[str, bool] = {}
        self._fresh_until = 0.0

    async def upstreams(self) -> dict[str, bool]:
        pools = self._registry.pools
        await gather(*map(_first_news, pools.values()))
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
        answers = await gather(
            *(_any_answers(one, self._accesses[one.name]) for one in pools.values())
        )
        self._answers = dict(zip(pools, answers, strict=True))
        self._fresh_until = self._reactor.seconds() + CACHE_SECONDS


async def _first_news(pool: Pool) -> None:
    await pool.reviewed.wait_until(lambda: pool.online or pool.all_probed, PING_SECONDS)


def _monitored_up(pool: Pool) -> bool:
    alive = (State.UP, State.SUSPECT)
    return any(one.health.state in alive and not one.drained for one in pool.workers)


async def _any_answers(pool: Pool, access: Access) -> bool:
    return any(await gather(*(_answers(access, one) for one in pool.workers if not one.drained)))


async def _answers(access: Access, worker: Worker) -> bool:
    if worker.slots.leases:
        return True  # It may answer nothing else while it computes.
    try:
        status, _ = await ask(access, worker.address, "/healthz", PING_SECONDS)
    except CallFailed:
        return False
    # A service that has no /healthz still shows that it is there.
    return status < 500
