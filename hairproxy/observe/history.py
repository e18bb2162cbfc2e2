"""The last hour of the whole fleet. Instances tell each other each sample that they take."""

import time
from collections import Counter, defaultdict, deque
from typing import Any

import msgspec

from hairproxy.exchange import Exchange, Record
from hairproxy.feed import Feed
from hairproxy.observe.outcomes import OURS, PROBES, SERVED
from hairproxy.observe.requestlog import shown_path
from hairproxy.observe.tally import Tally, add_to, total
from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.view import FleetView

SAMPLE_SECONDS = 5
SAMPLES = 3600 // SAMPLE_SECONDS
MINUTE_SAMPLES = 60 // SAMPLE_SECONDS
WINDOW_SECONDS = 300
FAILURES_KEPT = 30
MAX_DETAIL_LENGTH = 300
TOPIC = "sample"
_MARKS = {"down": "x", "blamed": "x", "stuck": "x", "checking": "?", "drained": "-"}
_GAVE_UP = ("queue_timeout", "client_gone")


class FailedRequest(msgspec.Struct):
    time: float
    request_id: str
    method: str
    path: str
    status: int
    outcome: str
    detail: str | None


class _Sample(msgspec.Struct):
    tallies: dict[str, Tally]
    errors: dict[str, int]
    # By upstream and URL: why the latest attempt there failed, or None if it did not.
    attempts: dict[str, dict[str, str | None]]


def _series() -> deque[Any]:
    return deque(maxlen=SAMPLES)


class _Past:
    """Of one upstream."""

    def __init__(self, pool: Pool) -> None:
        self.series: dict[str, deque[float | None]] = defaultdict(_series)
        self.window: deque[Tally] = deque(maxlen=WINDOW_SECONDS // SAMPLE_SECONDS)
        self.minute_sum = self.window_sum = Tally()
        self.gpu_seconds = pool.gpu_seconds()
        self.timelines = {one.url: (one.busy_seconds, "") for one in pool.workers}
        # By URL: when the latest attempt failed, and why.
        self.failing: dict[str, tuple[float, str]] = {}


class History:
    def __init__(self, feed: Feed) -> None:
        # What has happened here, and at other instances, since the last sample.
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self._heard: dict[str, Tally] = {}
        self._errors: Counter[str] = Counter()
        self._heard_errors: dict[str, int] = {}
        self._attempts: dict[str, dict[str, str | None]] = defaultdict(dict)
        # Kept apart, so that a flood of clients' mistakes cannot push out a worker's failure.
        self._ours: deque[FailedRequest] = deque(maxlen=FAILURES_KEPT)
        self._theirs: deque[FailedRequest] = deque(maxlen=FAILURES_KEPT)
        self._times: deque[float] = _series()
        self._error_series: deque[dict[str, int]] = _series()
        self._pasts: dict[str, _Past] = {}
        self._begun = False
        self._feed = feed
        feed.listen(TOPIC, self._hear)

    # What happens.

    def attempted(self, pool: Pool, record: Record, seconds: float, failed: bool) -> None:
        tally = self.tallies[pool.name]
        tally.attempts += 1
        tally.attempt_seconds += seconds
        if not pool.capped:  # A capped pool keeps track of failures itself.
            if record.detail is not None:
                self._note_failed_attempt(pool.name, record.detail)
            if not failed and record.worker is not None:
                self._attempts[pool.name][record.worker] = None

    def _note_failed_attempt(self, upstream: str, detail: str) -> None:
        """The detail of a worker's failure starts with its URL. No other detail does."""
        url, _, why = detail.partition(": ")
        if url.startswith(("http://", "https://")):
            self._attempts[upstream][url] = why[:MAX_DETAIL_LENGTH]

    def note(self, exchange: Exchange, status: int) -> None:
        record = exchange.record
        outcome = record.outcome
        if record.upstream is not None:
            tally = self.tallies[record.upstream]
            tally.ended += 1
            tally.latest_failure = None
            if record.attempts or outcome in _GAVE_UP:
                tally.waits += 1
                tally.wait_seconds += record.queue_seconds
            if outcome in OURS:
                add_to(tally.failures, {outcome: 1})
                why = record.detail or f"{record.worker} answered {status}"
                tally.latest_failure = why[:MAX_DETAIL_LENGTH]
                self._note_failed_attempt(record.upstream, why)
        if (outcome in SERVED and record.detail is None) or exchange.request.route in PROBES:
            return
        outcome = "retried" if outcome in SERVED else outcome
        self._errors[outcome] += 1
        method, path = exchange.request.method.decode(), shown_path(exchange)
        detail = record.detail and record.detail[:MAX_DETAIL_LENGTH]
        failure = FailedRequest(
            time.time(), exchange.request.id, method, path, status, outcome, detail
        )
        (self._ours if outcome in OURS or outcome == "retried" else self._theirs).append(failure)

    def _hear(self, message: bytes) -> None:
        sample = msgspec.json.decode(message, type=_Sample)
        add_to(self._heard_errors, sample.errors)
        for name, past in self._pasts.items():
            if name in sample.tallies:
                self._heard[name] = total([self._heard.get(name), sample.tallies[name]])
            _update_failing(past.failing, sample.attempts.get(name, {}))

    # Sampling it.

    def sample(self, pools: dict[str, Pool], view: FleetView) -> None:
        self._pasts = {name: self._pasts.get(name) or _Past(pool) for name, pool in pools.items()}
        if not self._begun:  # No time has passed yet.
            self._begun = True
            return
        for pool in pools.values():
            self._count_gpu_time(pool)
        own = _Sample(self.tallies, self._errors, self._attempts)
        self.tallies, self._errors = defaultdict(Tally), Counter()
        self._attempts = defaultdict(dict)
        self._feed.publish(TOPIC, msgspec.json.encode(own))  # This instance hears it too.
        heard, self._heard = self._heard, {}
        self._times.append(round(time.time(), 1))
        self._error_series.append(self._heard_errors)
        self._heard_errors = {}
        for name, pool in pools.items():
            past, tally = self._pasts[name], heard.get(name) or Tally()
            past.series["queue"].append(max(tally.queue_peak, view.queue_length(pool)))
            past.series["wait_seconds"].append(tally.mean_wait)
            past.series["waits"].append(tally.waits)
            past.series["job_seconds"].append(tally.mean_attempt)
            past.series["per_minute"].append(tally.attempts * 60 / SAMPLE_SECONDS)
            past.window.append(tally)
            past.window_sum = total(past.window)
            past.minute_sum = total(list(past.window)[-MINUTE_SAMPLES:])
            past.timelines = _timelines(pool, view, past)
            past.failing = {url: one for url, one in past.failing.items() if url in past.timelines}

    def _count_gpu_time(self, pool: Pool) -> None:
        if pool.capped and (past := self._pasts.get(pool.name)):
            before, past.gpu_seconds = past.gpu_seconds, pool.gpu_seconds()
            more = {cause: max(now - before[cause], 0) for cause, now in past.gpu_seconds.items()}
            add_to(self.tallies[pool.name].gpu_seconds, more)

    # Reading it.

    def recent(self, pool: Pool) -> tuple[Tally, Tally]:
        """The last minute and the last WINDOW_SECONDS, up to this moment."""
        self._count_gpu_time(pool)
        past = self._pasts.get(pool.name) or _Past(pool)
        latest = self._heard.get(pool.name), self.tallies.get(pool.name)
        return total([past.minute_sum, *latest]), total([past.window_sum, *latest])

    def recent_errors(self) -> dict[str, int]:
        """Of the last minute, by outcome."""
        errors: dict[str, int] = {}
        for one in (*list(self._error_series)[-MINUTE_SAMPLES:], self._heard_errors, self._errors):
            add_to(errors, one)
        return errors

    def failing(self, pool: Pool) -> dict[str, str]:
        """Why each worker's latest attempt failed. Probes that pass outweigh an old failure."""
        failing = dict(self._pasts[pool.name].failing) if pool.name in self._pasts else {}
        _update_failing(failing, self._attempts.get(pool.name, {}))
        since = time.time() - 60 if pool.settings.health_check else 0
        return {
            url: why for url, (when, why) in failing.items() if when > since and not pool.capped
        }

    def failures(self) -> list[FailedRequest]:
        return [*self._ours, *self._theirs]

    def as_json(self, samples: int = SAMPLES) -> dict[str, object]:
        """Every series ends at the last of `times`; a newer one is shorter."""
        return {
            "sample_seconds": SAMPLE_SECONDS,
            "times": list(self._times)[-samples:],
            "errors": list(self._error_series)[-samples:],
            "upstreams": {
                name: {
                    **{key: list(values)[-samples:] for key, values in past.series.items()},
                    "workers": {url: one[-samples:] for url, (_, one) in past.timelines.items()},
                }
                for name, past in self._pasts.items()
            },
        }


def _update_failing(failing: dict[str, tuple[float, str]], news: dict[str, str | None]) -> None:
    for url, why in news.items():
        if why is None:
            failing.pop(url, None)
        else:
            failing[url] = time.time(), why


def _timelines(pool: Pool, view: FleetView, past: _Past) -> dict[str, tuple[float, str]]:
    """A character a sample: 0 to 9 for idle to always busy, or one of _MARKS."""
    now, timelines = pool.clock.seconds(), {}
    for worker in pool.workers:
        busy = worker.busy_seconds + sum(
            (one.vacated_at or now) - one.started for one in worker.leases
        )
        before, marks = past.timelines.get(worker.url, (busy, ""))
        elsewhere = max(view.running(pool, worker) - len(worker.leases), 0)
        slots = worker.slots.limit if pool.capped else 1
        share = ((busy - before) / SAMPLE_SECONDS + elsewhere) / slots
        mark = _MARKS.get(view.state(pool, worker)[0], str(min(max(round(share * 9), 0), 9)))
        if worker.health.state is State.DOWN or (
            worker.url in past.failing and not (pool.capped or pool.settings.health_check)
        ):
            mark = "x"
        timelines[worker.url] = busy, (marks + mark)[-SAMPLES:]
    return timelines
