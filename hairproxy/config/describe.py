"""A config in an operator's words, for the start-up log and `hairproxy check`."""

import json
from collections.abc import Iterator

from hairproxy.config.schema import Config, Route, as_list


def describe_upstreams(config: Config) -> Iterator[str]:
    for name, upstream in config.upstreams.items():
        dispatch, check = upstream.dispatch, upstream.health_check
        shown = ["request_timeout_seconds", "retry_on_failure", "max_retries"]
        if upstream.capped:
            shown = ["per_worker_concurrency", "queue_wait_seconds", "max_queue", *shown]
        settings = " ".join(f"{key}={json.dumps(getattr(dispatch, key))}" for key in shown)
        probing = f"{check.path} every {check.interval_seconds:g} s" if check else "none"
        if upstream.kind != "http":
            settings = f"kind={upstream.kind} {settings}"
        yield f"upstream {name}: {settings}; health check: {probing}"
        for number, worker in enumerate(upstream.workers, 1):
            slots = f"; slots: {worker.slots}" if worker.slots else ""
            models = f"; models: {', '.join(worker.models)}" if worker.models else ""
            yield f"  worker {number}: {worker.url}{slots}{models}"
        if upstream.join:
            yield "  more workers may join"


def describe_routes(config: Config) -> Iterator[str]:
    for route in config.routes:
        notes = ", ".join(_notes(route, config))
        for path in as_list(route.path or route.prefix):
            yield f"{'path' if route.path else 'prefix'} {path} -> {route.upstream} ({notes})"


def _notes(route: Route, config: Config) -> Iterator[str]:
    if not config.guarded or route.public is True:
        yield "no token"
    else:
        needed = ["key"] * (config.clients is not None) + ["token"] * (config.jwt is not None)
        yield f"role {' or '.join(route.roles)}" if route.roles else " or ".join(needed)
        if isinstance(route.public, list):
            yield f"public: {' '.join(route.public)}"
    if route.workflow:
        yield f"workflow {route.workflow.file.name}"
    elif config.upstreams[route.upstream].comfyui:
        yield "ComfyUI's own API"
    if route.model_from:
        yield f"model from {route.model_from}"
    if not route.slot:
        yield "no slot"
    if route.offload:
        yield f"offload {route.offload if isinstance(route.offload, str) else 'by rules'}"
    yield f"{config.errors_of(route)} errors"
