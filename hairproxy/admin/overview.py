"""The admin API's state: every instance's census and the pools, with the verdicts on them."""

import time
from collections.abc import Iterable

from hairproxy.admin import verdicts
from hairproxy.admin.census import ROWS_SHOWN, Census, Waiting, most_waiting, take_census
from hairproxy.admin.gains import gpu_use
from hairproxy.admin.inquiry import Inquiry, paced
from hairproxy.admin.verdicts import Demand, Finding, UpstreamFacts, WorkerFacts
from hairproxy.gateway.core import Gateway, circuit_name
from hairproxy.observe.history import FAILURES_KEPT, FailedRequest
from hairproxy.observe.outcomes import OURS
from hairproxy.scheduling.demand import workers_wanted
from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.view import FleetView
from hairproxy.scheduling.worker import Worker
from hairproxy.stages.breaker import CLOSED, OPEN

ANSWER_SECONDS = 1
WORKERS_AT_A_TIME = 100


class Overview:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._census = Inquiry(
            gateway.reactor, gateway.feed, "census", Census, lambda _: take_census(gateway)
        )

    async def state(self) -> dict[str, object]:
        gateway = self._gateway
        await gateway.deployment.refresh_view()
        view, link = gateway.view, gateway.deployment.link
        parts, silent = await self._census.ask("", len(view.others), ANSWER_SECONDS)
        findings = list(
            verdicts.judge_gateway(
                (text for part in parts for text in part.troubles),
                silent,
                sum(part.jobs_without_route for part in parts),
                gateway.recorder.history.recent_errors(),
            )
        )
        pools = list(gateway.registry.pools.values())
        upstreams = [await self._upstream(pool, parts, findings) for pool in pools]
        now = gateway.reactor.seconds()
        return {
            "time": time.time(),
            "problems": [
                one for one in verdicts.worst_first(findings) if one.level in ("bad", "warn")
            ],
            "instances": 1 + len(view.others),
            "redis": link and ("up" if link.up else "down"),
            "upstreams": upstreams,
            "queue": {"length": sum(map(view.queue_length, pools))},
            "waiting": _waiting(parts),
            "breakers": {name: circuit.state(now) for name, circuit in gateway.circuits.items()},
            "storage": _storage(gateway),
            "jobs": gateway.jobs and _own_jobs(gateway, parts[0]),
            "open_jobs": gateway.jobs and _open_jobs(parts),
            "failures": _failures(parts),
        }

    async def _upstream(
        self, pool: Pool, parts: list[Census], findings: list[Finding]
    ) -> dict[str, object]:
        """Also adds to `findings`."""
        view, history, settings = self._gateway.view, self._gateway.recorder.history, pool.settings
        link = self._gateway.deployment.link
        online, failing, workers = set(pool.online), history.failing(pool), []
        async for some in paced(pool.clock, pool.all_workers, WORKERS_AT_A_TIME):
            workers += [
                _worker(pool, one, view, one in online, failing.get(one.url)) for one in some
            ]
        minute, window = history.recent(pool)
        facts = UpstreamFacts(
            pool.name,
            workers,
            pool.capped,
            settings.health_check is not None,
            settings.join is not None,
            _breaker(pool, parts),
            _demand(part.demand[pool.name] for part in parts if pool.name in part.demand),
            # Another instance may have done all the work.
            pool.scheduler.job_seconds or (window.mean_attempt if view.others else None),
            settings.dispatch.queue_wait_seconds,
            minute,
            window,
            link is not None and not link.up,
        )
        findings += (judged := verdicts.judge(facts))
        overlaps = pool.roster.overlaps or settings.comfyui
        return {
            "name": pool.name,
            "verdict": judged[0],
            "per_worker_concurrency": settings.dispatch.per_worker_concurrency,
            "queue_length": view.queue_length(pool),
            "oldest_wait_seconds": round(facts.demand.oldest_seconds, 1),
            "workers_wanted": workers_wanted(pool, view) if pool.capped else None,
            "job_seconds": pool.scheduler.job_seconds,
            "recent": {
                "requests": window.ended,
                "failed": sum(window.failures.values()),
                "mean_wait_seconds": window.mean_wait,
            },
            "gpu_time": gpu_use(facts, overlaps, pool.scheduler.costs.seconds)
            if pool.capped
            else None,
            "workers": workers,
        }


def _worker(
    pool: Pool, worker: Worker, view: FleetView, online: bool, failure: str | None
) -> WorkerFacts:
    (state, reason), jobs = view.state(pool, worker), view.jobs(pool, worker)
    down = worker.health.state is State.DOWN
    condition, level = verdicts.condition(state, down, failure is not None)
    if condition == "failing":
        reason = f"its latest request failed: {failure}"
    slots = worker.slots.limit if pool.capped else None
    jammed = slots is not None and sum(bool(job.stuck) for job in jobs) >= slots
    return WorkerFacts(
        worker.url,
        state,
        reason,
        worker.drained,
        view.running(pool, worker),
        jobs,
        condition,
        level,
        online and not jammed,
        slots,
        worker.slots.loaded,
        worker.models,
    )


def _breaker(pool: Pool, parts: list[Census]) -> str:
    """Each instance has its own, and this is the worst."""
    if (settings := pool.settings.breaker_settings) is None:
        return CLOSED
    states = {part.breakers.get(circuit_name(pool.name, settings)) for part in parts}
    return OPEN if OPEN in states else next(filter(None, states), CLOSED)


def _demand(parts: Iterable[Demand]) -> Demand:
    whole = Demand()
    for part in parts:
        whole.ready += part.ready
        whole.held += part.held
        whole.oldest_seconds = max(whole.oldest_seconds, part.oldest_seconds)
        whole.models |= part.models
    return whole


def _waiting(parts: list[Census]) -> list[Waiting]:
    rows: dict[tuple[str | None, ...], Waiting] = {}
    for one in (one for part in parts for one in part.waiting):
        key = one.caller, one.address, one.upstream
        row = rows.setdefault(key, Waiting(*key))
        row.count += one.count
        row.held += one.held
        row.oldest_seconds = max(row.oldest_seconds, round(one.oldest_seconds, 1))
        row.reason = row.reason or one.reason
    return most_waiting(list(rows.values()))


def _open_jobs(parts: list[Census]) -> dict[str, object]:
    jobs = [one for part in parts for one in part.jobs]
    jobs.sort(key=lambda one: (one.status != "running", -one.age_seconds))
    return {
        "queued": sum(part.jobs_queued for part in parts),
        "running": sum(part.jobs_running for part in parts),
        "oldest": jobs[:ROWS_SHOWN],
    }


def _own_jobs(gateway: Gateway, own: Census) -> dict[str, int]:
    return {"queued": own.jobs_queued, "running": own.jobs_running, **gateway.recorder.jobs_ended}


def _failures(parts: list[Census]) -> list[FailedRequest]:
    """The latest first. Clients' mistakes have a limit of their own."""
    kinds: dict[bool, list[FailedRequest]] = {True: [], False: []}
    for one in sorted((one for part in parts for one in part.failures), key=lambda one: -one.time):
        kinds[one.outcome in OURS or one.outcome == "retried"].append(one)
    kept = [one for kind in kinds.values() for one in kind[:FAILURES_KEPT]]
    return sorted(kept, key=lambda one: -one.time)


def _storage(gateway: Gateway) -> dict[str, object]:
    store = gateway.image_store
    return {
        "images": store.usage.files,
        "used_bytes": store.usage.bytes,
        "max_bytes": gateway.config.images.max_bytes,
        "free_bytes": store.files.free_bytes,
        "trouble": store.files.trouble,
        "upload_bytes": gateway.uploads.total_bytes,
    }
