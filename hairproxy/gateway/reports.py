"""What the gateway says about itself: probes and live metrics."""

from collections.abc import Iterable, Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from hairproxy.exchange import Reply
from hairproxy.gateway.core import Gateway
from hairproxy.jobs.webhooks.sender import RESULTS
from hairproxy.observe.metrics import CONTENT_TYPE
from hairproxy.scheduling.demand import workers_wanted
from hairproxy.scheduling.view import leases_on
from hairproxy.stages.breaker import STATES


def health(gateway: Gateway) -> Reply:
    pools, view = list(gateway.registry.pools.values()), gateway.view
    pools = [pool for pool in pools if pool.capped] or pools
    return Reply.json(
        {
            "status": "ok",
            "workers_total": len({one.url for pool in pools for one in pool.workers}),
            "workers_online": len({one.url for pool in pools for one in pool.online}),
            "workers_busy": len(
                {w.url for pool in pools for w in pool.workers if view.running(pool, w)}
            ),
            "queue_length": sum(map(view.queue_length, pools)),
        }
    )


async def readiness(gateway: Gateway) -> Reply:
    up = await gateway.readiness.upstreams()
    pools = gateway.registry.pools
    ready = all(up[name] for name in up if pools[name].settings.required)
    parts = {}
    if (link := gateway.deployment.link) is not None:
        parts["redis"] = link.up
    if gateway.jobs is not None:
        parts["job_store"] = gateway.jobs.runner.takes_jobs
    if gateway.config.stores_images:
        parts["image_store"] = gateway.image_store.files.trouble is None
    body = {
        "ready": ready,
        "degraded": not all([*up.values(), *parts.values()]),
        "upstreams": {name: "up" if is_up else "down" for name, is_up in up.items()},
        **{name: "up" if is_up else "down" for name, is_up in parts.items()},
    }
    return Reply.json(body, 200 if ready else 503)


async def metrics(gateway: Gateway) -> Reply:
    text = await gateway.threads.run(gateway.recorder.metrics.render, list(_live(gateway)))
    return Reply(200, [(b"Content-Type", CONTENT_TYPE)], text)


def _family(name: str, text: str, labels: str, rows: Iterable[tuple[object, ...]]) -> Metric:
    """Each row is its labels, then its value."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"hairproxy_{name}", text, labels=labels.split())
    for *values, value in rows:
        assert isinstance(value, (int, float))
        family.add_metric(list(map(str, values)), value)
    return family


def _live(gateway: Gateway) -> Iterator[Metric]:
    pools, image_store, now = gateway.registry.pools, gateway.image_store, gateway.reactor.seconds()
    for name, text, measure in (
        ("queue_length", "Requests waiting for a worker.", lambda pool: pool.waiting),
        ("workers", "Workers in the config, or joined.", lambda pool: len(pool.workers)),
        ("workers_up", "Workers that may be given work.", lambda pool: len(pool.online)),
        (
            "workers_busy",
            "Workers with a job.",
            lambda p: sum(bool(leases_on(p, w)) for w in p.workers),
        ),
        (
            "workers_stuck",
            "Workers with a stuck slot.",
            lambda p: sum(bool(w.slots.stuck) for w in p.workers),
        ),
        ("retries_total", "Requests sent again after a failure.", lambda pool: pool.retries),
    ):
        yield _family(name, text, "upstream", [(key, measure(one)) for key, one in pools.items()])
    capped = [pool for pool in pools.values() if pool.capped]
    spent = [(pool.name, *row) for pool in capped for row in pool.gpu_seconds().items()]
    yield _family("gpu_seconds_total", "The time of workers' slots.", "upstream cause", spent)
    wanted = [(pool.name, workers_wanted(pool, gateway.view)) for pool in capped]
    yield _family("workers_wanted", "Workers that the work in hand calls for.", "upstream", wanted)
    costs = [(pool.name, pool.scheduler.costs.seconds) for pool in capped]
    yield _family("model_switch_seconds", "What a change of model costs.", "upstream", costs)
    breakers = gateway.circuits.items()
    states = [(name, state, one.state(now) == state) for name, one in breakers for state in STATES]
    yield _family("breaker_state", "1 for each breaker's state.", "breaker state", states)
    refreshes = gateway.keys.refreshes.items()
    yield _family("key_refreshes_total", "Fetches of the key set.", "result", refreshes)
    ended = gateway.recorder.jobs_ended.items()
    yield _family("jobs_total", "Jobs that have run to an end.", "status", ended)
    for name, text, value in (
        ("images_stored_total", "Images stored.", image_store.images_stored),
        ("image_stored_bytes_total", "Bytes of images stored.", image_store.bytes_stored),
        ("image_store_used_bytes", "Bytes of images kept.", image_store.usage.bytes),
        ("image_store_free_bytes", "Free space for images.", image_store.files.free_bytes or 0),
        ("image_store_up", "1 if images can be stored.", image_store.files.trouble is None),
        ("upload_held_bytes", "Bytes of uploads in hand.", gateway.uploads.total_bytes),
        ("reply_held_bytes", "Bytes of replies waiting to be read.", gateway.replies.total_bytes),
        ("log_lines_dropped_total", "Lines the log did not take.", gateway.recorder.log.dropped),
    ):
        yield _family(name, text, "", [(value,)])
    if gateway.jobs is not None:
        up = gateway.jobs.runner.takes_jobs
        yield _family("job_store_up", "1 if jobs can be stored.", "", [(up,)])
    webhooks = gateway.webhooks
    attempts = (webhooks.counts if webhooks else dict.fromkeys(RESULTS, 0)).items()
    yield _family("webhook_attempts_total", "Attempts to send a webhook.", "result", attempts)
    pending = webhooks.pending if webhooks else 0
    yield _family("webhooks_pending", "Webhooks that are still owed.", "", [(pending,)])
    if (link := gateway.deployment.link) is not None:
        yield _family("redis_up", "1 if Redis answers.", "", [(link.up,)])
