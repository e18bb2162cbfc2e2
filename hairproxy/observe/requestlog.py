"""One JSON line for each request, in twistd's log.

Twisted takes longer to format a log event than the gateway takes to relay a small request, so
under load the lines of 20 ms go out as one event.
"""

import re
import time

import msgspec
from twisted.internet.interfaces import IReactorTime
from twisted.logger import Logger

from hairproxy.exchange import Exchange
from hairproxy.images import names
from hairproxy.observe.logwriter import LogWriter
from hairproxy.runtime import Deadline

BATCH_SECONDS = 0.02
MAX_PATH_BYTES = 512

# Whoever knows the name of an image or a job can fetch it, so only its start is logged.
_PRIVATE_PREFIXES = (names.URL_PREFIX, "/jobs/")
_CAPABILITY = re.compile(r"([0-9a-f]{8})[0-9a-f-]{24,}")
# Enough to tell any two open jobs apart. The other 80 bits stay secret.
JOB_NAME_LENGTH = 12

_log = Logger("hairproxy.requests")
_encode_lines = msgspec.json.Encoder().encode_lines


class Line(msgspec.Struct, omit_defaults=True, gc=False):
    time: str
    request_id: str
    client: str
    caller: str
    method: str
    path: str
    route: str
    status: int
    outcome: str
    duration_ms: float
    queue_wait_ms: float
    worker: str | None
    upstream: str | None = None
    attempts: int = 0
    images: int = 0
    trace_id: str | None = None
    detail: str | None = None
    job: str | None = None
    job_id: str | None = None
    worker_code: int | None = None


def shown_path(exchange: Exchange) -> str:
    path = exchange.request.path[:MAX_PATH_BYTES].decode("ascii", "backslashreplace")
    return _CAPABILITY.sub(r"\1...", path) if path.startswith(_PRIVATE_PREFIXES) else path


class RequestLog:
    def __init__(self, clock: IReactorTime) -> None:
        # None if twistd was given an observer of the operator's own.
        self.writer: LogWriter | None = None
        self._lines: list[Line] = []
        self._batching = False
        self._timer = Deadline(clock, self._end_batch)
        self._second, self._stamp = 0, ""

    @property
    def dropped(self) -> int:
        return self.writer.dropped if self.writer else 0

    def stop(self) -> None:
        self._timer.close()
        self._flush()

    def line(self, exchange: Exchange, status: int, seconds: float, job: str | None) -> Line:
        request, record, now = exchange.request, exchange.record, time.time()
        if int(now) != self._second:
            self._second = int(now)
            self._stamp = time.strftime("%Y-%m-%dT%H:%M:%S.%%03dZ", time.gmtime(now))
        return Line(
            self._stamp % (now % 1 * 1000),
            request.id,
            request.client,
            request.account,
            request.method.decode(),
            shown_path(exchange),
            request.route,
            status,
            record.outcome,
            int(seconds * 1e4) / 10,
            int(record.queue_seconds * 1e4) / 10,
            record.worker,
            record.upstream,
            record.attempts,
            record.images,
            record.trace.id.decode() if record.trace else None,
            record.detail,
            job,
            exchange.job_id and exchange.job_id[:JOB_NAME_LENGTH],
            record.worker_code,
        )

    def add(self, line: Line) -> None:
        self._lines.append(line)
        if not self._batching:
            self._end_batch()

    def _end_batch(self) -> None:
        self._batching = bool(self._lines)
        if self._batching:
            self._timer.after(BATCH_SECONDS)
            self._flush()

    def _flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            _log.info("{request_lines}", request_lines=_encode_lines(lines)[:-1].decode())
