"""Prometheus metrics. Every label's values come from the config or from a fixed list."""

from collections.abc import Callable, Iterable
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from hairproxy.errors import Cause
from hairproxy.exchange import Exchange

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 20, 30, 60, 120)

_METHODS = {
    name.encode(): name for name in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
}
_AUTH_FAILURES = {
    cause.label
    for cause in (
        Cause.NO_TOKEN,
        Cause.INVALID_TOKEN,
        Cause.INVALID_CLAIMS,
        Cause.FORBIDDEN,
        Cause.KEYS_UNAVAILABLE,
    )
}


class _Snapshot(Collector):
    """Live state, read on the reactor so that a thread can render it."""

    def __init__(self) -> None:
        self.families: list[Metric] = []

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._snapshot = _Snapshot()
        registry.register(self._snapshot)
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(name, text, labels, "hairproxy", registry=registry).labels)

        def histogram(name: str, text: str, *labels: str) -> Callable[..., Histogram]:
            made = Histogram(name, text, labels, "hairproxy", registry=registry, buckets=SECONDS)
            return cache(made.labels)

        self._requests = counter(
            "requests", "Requests that have ended.", "route", "method", "status", "outcome"
        )
        self._request_time = histogram(
            "request_duration_seconds", "From a request's headers to its reply's end.", "route"
        )
        self._auth_failures = counter("auth_failures", "Requests refused access.", "reason")
        self._rate_limited = counter("rate_limited", "Requests over a rate limit.", "route")
        self.upstream_time = histogram(
            "upstream_duration_seconds", "The time of each attempt on a worker.", "upstream"
        )
        self.queue_wait = histogram("queue_wait_seconds", "The wait for a worker.", "upstream")

    def count_request(self, exchange: Exchange, status: int, seconds: float) -> None:
        route, outcome = exchange.request.route, exchange.record.outcome
        self._requests(route, _METHODS.get(exchange.request.method, "other"), status, outcome).inc()
        self._request_time(route).observe(seconds)
        if outcome in _AUTH_FAILURES:
            self._auth_failures(outcome).inc()
        elif outcome == "rate_limited":
            self._rate_limited(route).inc()

    def render(self, live: list[Metric]) -> bytes:
        """Slow with many routes, so call it in a thread."""
        self._snapshot.families = live
        return generate_latest(self._registry)
