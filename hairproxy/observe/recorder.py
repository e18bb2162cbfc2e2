"""Where every request ends, however it ended: one log line, one set of metrics, its spans."""

import weakref
from functools import partial
from typing import TYPE_CHECKING

from twisted.internet.interfaces import IReactorTime

from hairproxy.cancellation import Reason
from hairproxy.config.schema import Config, Tracing
from hairproxy.errors import Cause
from hairproxy.exchange import Exchange
from hairproxy.feed import Feed
from hairproxy.observe.archive import Archive
from hairproxy.observe.history import History
from hairproxy.observe.metrics import Metrics
from hairproxy.observe.requestlog import RequestLog
from hairproxy.scheduling.pool import Pool
from hairproxy.trace import Span, random_hex

if TYPE_CHECKING:
    from hairproxy.observe.otlp import Exporter


class Recorder:
    def __init__(self, clock: IReactorTime, feed: Feed, config: Config) -> None:
        self.log = RequestLog(clock)
        self.metrics = Metrics()
        self.history = History(feed)
        self.archive = Archive() if config.admin is not None else None
        # Another instance of a fleet may have a dashboard.
        self.keeps_history = config.admin is not None or config.redis is not None
        self.exporter: Exporter | None = None
        self.jobs_ended = {"done": 0, "failed": 0}
        self._clock = clock

    def start(self, tracing: Tracing | None) -> None:
        if tracing is not None:
            from hairproxy.observe.otlp import Exporter

            self.exporter = Exporter(tracing)

    def request_ended(self, exchange: Exchange, status: int) -> None:
        if status >= 500 and exchange.record.outcome == "ok":
            exchange.record.outcome = "upstream_error"
        seconds = self._record(exchange, status, None)
        self.metrics.count_request(exchange, status, seconds)

    def job_ended(self, exchange: Exchange, status: int, job_status: str) -> None:
        self._record(exchange, status, job_status)
        self.jobs_ended[job_status] += 1

    def job_opened(self, exchange: Exchange) -> None:
        """A job that is cancelled has no result, and so never comes to `job_ended`."""
        if self.archive is not None:
            # Weakly, or only the collector could free the exchange.
            exchange.cancellation.listen(partial(self._job_given_up, weakref.proxy(exchange)))

    def _job_given_up(self, exchange: Exchange) -> None:
        if self.archive is not None and exchange.cancellation.reason is Reason.JOB_CANCELLED:
            seconds = self._clock.seconds() - exchange.record.started
            line = self.log.line(exchange, Cause.CONFLICT.status, seconds, "cancelled")
            line.outcome = "cancelled"
            self.archive.add(line)

    def _record(self, exchange: Exchange, status: int, job: str | None) -> float:
        now = self._clock.seconds()
        line = self.log.line(exchange, status, now - exchange.record.started, job)
        self.log.add(line)
        if self.archive is not None:
            self.archive.add(line)
        if self.keeps_history:
            self.history.note(exchange, status)
        trace = exchange.record.trace
        if self.exporter is not None and trace is not None and trace.spans is not None:
            attributes: dict[str, str | int] = {
                "http.request.method": exchange.request.method.decode(),
                "http.route": exchange.request.route,
                "http.response.status_code": status,
                "request_id": exchange.request.id,
                "outcome": exchange.record.outcome,
            }
            name = "job" if job else "request"
            span = Span(
                name, trace.span_id, exchange.record.started, now, attributes, status >= 500
            )
            self.exporter.export(trace, span)
        return now - exchange.record.started

    def waited(self, pool: Pool, exchange: Exchange, began: float) -> None:
        now = self._clock.seconds()
        exchange.record.queue_seconds += now - began
        self.metrics.queue_wait(pool.name).observe(now - began)
        tally = self.history.tallies[pool.name]
        tally.queue_peak = max(tally.queue_peak, pool.waiting)
        if (trace := exchange.record.trace) is not None and trace.spans is not None:
            trace.spans.append(Span("queue wait", random_hex(8), began, now, {}))

    def attempted(self, pool: Pool, exchange: Exchange, began: float, failed: bool) -> None:
        now = self._clock.seconds()
        self.metrics.upstream_time(pool.name).observe(now - began)
        record = exchange.record
        if self.keeps_history:
            self.history.attempted(pool, record, now - began, failed)
        if (trace := record.trace) is not None and trace.spans is not None:
            about: dict[str, str | int] = {"worker": record.worker or ""}
            if record.worker_status is not None:
                about["http.response.status_code"] = record.worker_status
            trace.spans.append(Span("attempt", trace.attempt_id, began, now, about, failed))
