"""Where every request ends, however it ended: one log line, one set of metrics, its spans."""

from typing import TYPE_CHECKING

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import Tracing
from hairproxy.exchange import Exchange, Span, random_hex
from hairproxy.observe.history import History
from hairproxy.observe.metrics import Metrics
from hairproxy.observe.requestlog import RequestLog
from hairproxy.scheduling.attempt import Attempt
from hairproxy.scheduling.pool import Pool

if TYPE_CHECKING:
    from hairproxy.observe.otlp import Exporter


class Recorder:
    def __init__(self, clock: IReactorTime) -> None:
        self.log = RequestLog(clock)
        self.metrics = Metrics()
        self.history = History()
        self.exporter: Exporter | None = None
        self.jobs_ended = {"done": 0, "failed": 0}
        self._clock = clock

    def start(self, tracing: Tracing | None) -> None:
        if tracing is not None:
            from hairproxy.observe.otlp import Exporter

            self.exporter = Exporter(tracing)

    def request_ended(self, exchange: Exchange, status: int) -> None:
        if status >= 500 and exchange.outcome == "ok":
            exchange.outcome = "upstream_error"
        seconds = self._record(exchange, status, None)
        self.metrics.count_request(exchange, status, seconds)

    def job_ended(self, exchange: Exchange, status: int, job_status: str) -> None:
        self._record(exchange, status, job_status)
        self.jobs_ended[job_status] += 1

    def _record(self, exchange: Exchange, status: int, job: str | None) -> float:
        now = self._clock.seconds()
        self.log.add(exchange, status, now - exchange.started, job)
        self.history.note(exchange, status)
        trace = exchange.trace
        if self.exporter is not None and trace is not None and trace.spans is not None:
            attributes: dict[str, str | int] = {
                "http.request.method": exchange.method.decode(),
                "http.route": exchange.route,
                "http.response.status_code": status,
                "request_id": exchange.id,
                "outcome": exchange.outcome,
            }
            name = "job" if job else "request"
            span = Span(name, trace.span_id, exchange.started, now, attributes, status >= 500)
            self.exporter.export(trace, span)
        return now - exchange.started

    def waited(self, pool: Pool, exchange: Exchange, began: float) -> None:
        now = self._clock.seconds()
        exchange.queue_seconds += now - began
        self.metrics.queue_wait(pool.name).observe(now - began)
        tally = self.history.tallies[pool.name]
        tally.waits += 1
        tally.wait_seconds += now - began
        tally.queue_peak = max(tally.queue_peak, pool.waiting)
        if exchange.trace is not None and exchange.trace.spans is not None:
            exchange.trace.spans.append(Span("queue wait", random_hex(8), began, now, {}))

    def attempted(
        self, pool: Pool, exchange: Exchange, attempt: Attempt, began: float, failed: bool
    ) -> None:
        now = self._clock.seconds()
        self.metrics.upstream_time(pool.name).observe(now - began)
        tally = self.history.tallies[pool.name]
        tally.attempts += 1
        tally.attempt_seconds += now - began
        if attempt.span_id and exchange.trace is not None and exchange.trace.spans is not None:
            about: dict[str, str | int] = {"worker": attempt.worker.url}
            if attempt.call is not None and attempt.call.status:
                about["http.response.status_code"] = attempt.call.status
            exchange.trace.spans.append(Span("attempt", attempt.span_id, began, now, about, failed))
