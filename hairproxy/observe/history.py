"""The last hour, for the dashboard."""

import time
from collections import Counter, defaultdict, deque
from typing import Any

import msgspec

from hairproxy.exchange import Exchange
from hairproxy.observe.requestlog import shown_path
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.view import FleetView

SAMPLE_SECONDS = 5
SAMPLES = 3600 // SAMPLE_SECONDS
FAILURES_KEPT = 30
_NOT_FAILURES = ("ok", "accepted", "preflight")
_MARKS = {"down": "x", "blamed": "x", "stuck": "x", "checking": "?", "drained": "-"}


class Tally:
    """What happened on one upstream since the last sample."""

    waits = attempts = queue_peak = 0
    wait_seconds = attempt_seconds = 0.0


class FailedRequest(msgspec.Struct):
    time: float
    request_id: str
    method: str
    path: str
    status: int
    outcome: str
    detail: str | None


def _series() -> deque[Any]:
    return deque(maxlen=SAMPLES)


class History:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self._errors: Counter[str] = Counter()
        # Kept apart, so that a flood of clients' mistakes cannot push out a worker's failure.
        self._ours: deque[FailedRequest] = deque(maxlen=FAILURES_KEPT)
        self._theirs: deque[FailedRequest] = deque(maxlen=FAILURES_KEPT)
        self._times: deque[float] = _series()
        self._error_series: deque[Counter[str]] = _series()
        self._upstreams: dict[str, dict[str, deque[float | None]]] = {}
        self._timelines: dict[str, dict[str, tuple[float, str]]] = {}

    def note(self, exchange: Exchange, status: int) -> None:
        outcome = "retried" if exchange.record.outcome in _NOT_FAILURES else exchange.record.outcome
        if outcome == "retried" and exchange.record.detail is None:
            return
        self._errors[outcome] += 1
        method, path = exchange.request.method.decode(), shown_path(exchange)
        failure = FailedRequest(
            time.time(), exchange.request.id, method, path, status, outcome, exchange.record.detail
        )
        (self._theirs if 400 <= status < 500 else self._ours).append(failure)

    def failures(self) -> list[FailedRequest]:
        return sorted([*self._ours, *self._theirs], key=lambda failure: -failure.time)

    def sample(self, pools: dict[str, Pool], view: FleetView) -> None:
        tallies, self.tallies = self.tallies, defaultdict(Tally)
        self._times.append(round(time.time(), 1))
        self._error_series.append(self._errors)
        self._errors = Counter()
        self._upstreams = {
            name: self._upstreams.get(name) or defaultdict(_series) for name in pools
        }
        for name, pool in pools.items():
            tally, series = tallies[name], self._upstreams[name]
            series["queue"].append(max(tally.queue_peak, view.queue_length(pool)))
            series["wait_seconds"].append(_mean(tally.wait_seconds, tally.waits))
            series["job_seconds"].append(_mean(tally.attempt_seconds, tally.attempts))
            series["per_minute"].append(tally.attempts * 60 / SAMPLE_SECONDS)
        self._timelines = {name: self._timeline(pool, view) for name, pool in pools.items()}

    def _timeline(self, pool: Pool, view: FleetView) -> dict[str, tuple[float, str]]:
        """A character a sample: 0 to 9 for idle to always busy, or one of _MARKS."""
        now, timelines = pool.clock.seconds(), {}
        cap = pool.settings.dispatch.per_worker_concurrency or 1
        for worker in pool.workers:
            busy = worker.busy_seconds + sum(now - one.started for one in worker.leases)
            before, marks = self._timelines.get(pool.name, {}).get(worker.url, (busy, ""))
            elsewhere = view.running(pool, worker) - len(worker.leases)
            share = ((busy - before) / SAMPLE_SECONDS + elsewhere) / cap
            mark = _MARKS.get(view.state(pool, worker)[0], str(min(max(round(share * 9), 0), 9)))
            timelines[worker.url] = busy, (marks + mark)[-SAMPLES:]
        return timelines

    def as_json(self) -> dict[str, object]:
        """Every series ends at the last of `times`; a newer one is shorter."""
        return {
            "sample_seconds": SAMPLE_SECONDS,
            "times": list(self._times),
            "errors": list(self._error_series),
            "upstreams": {
                name: {
                    **{key: list(values) for key, values in series.items()},
                    "workers": {url: marks for url, (_, marks) in self._timelines[name].items()},
                }
                for name, series in self._upstreams.items()
            },
        }


def _mean(total: float, count: int) -> float | None:
    return round(total / count, 4) if count else None
