"""A job's status and previews as server-sent events.

Each status is whole, so a client that resumes has missed nothing, and one that reads slowly skips
to the latest.
"""

import msgspec

from hairproxy.exchange import Exchange, Reply
from hairproxy.jobs.api import Standing
from hairproxy.jobs.record import Job
from hairproxy.jobs.watch import Watches
from hairproxy.runtime import Signal
from hairproxy.streams import CHUNK_BYTES, Whole

KEEP_ALIVE_SECONDS = 15
LAST_ID = b"end"
CONTENT_TYPE = b"text/event-stream"

_HEADERS = (
    (b"Content-Type", CONTENT_TYPE),
    (b"Cache-Control", b"no-store"),
    (b"X-Accel-Buffering", b"no"),
)


async def events_reply(watches: Watches, exchange: Exchange, job: Job) -> Reply:
    # EventSource connects again whenever a stream ends, until it is answered 204.
    if job.finished and exchange.fields.get(b"last-event-id") == LAST_ID:
        return Reply(204, [])
    events = _Events(watches, job, await watches.jobs.place(job), exchange.request.origin)
    reply = Reply(200, list(_HEADERS), events)
    reply.source = events
    return reply


def come_back_later() -> Reply:
    """EventSource gives up for good on a 503, but comes back after a stream that ends."""
    return Reply(200, list(_HEADERS), b": the job's status is out of reach at present\n\n")


class _Events:
    length = None

    def __init__(self, watches: Watches, job: Job, place: int | None, origin: bytes) -> None:
        self._watches = watches
        self._origin = origin
        self._news = Signal(watches.jobs.runner.clock)
        self._watch = watches.join(job, place, self._news.fire)
        self._unsent = Whole(b"")
        self._standing: Standing | None = None
        self._preview = self._unsent_preview = b""
        self._ended = self._closed = False

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        # A preview goes out in pieces, so that its readers do not each hold a copy.
        while not (piece := await self._unsent.read(size)):
            if self._unsent_preview:
                self._unsent, self._unsent_preview = Whole(self._unsent_preview), b""
            elif self._ended or self._watch.gone or self._watches.jobs.runner.stopping:
                break
            elif not self._catch_up() and not await self._news.wait(KEEP_ALIVE_SECONDS):
                return b":\n\n"
        return piece

    def _catch_up(self) -> bool:
        """Line up the latest status and the latest preview. Return whether either is news."""
        watch, jobs = self._watch, self._watches.jobs
        before, self._standing = self._standing, watch.standing
        if self._standing != before:
            self._ended = watch.job.finished
            event_id = LAST_ID if self._ended else self._standing.status.encode()
            data = msgspec.json.encode(jobs.status_of(watch.job, self._standing, self._origin))
            self._unsent = Whole(b"id: %b\nevent: status\ndata: %b\n\n" % (event_id, data))
        if self._standing.status == "running" and watch.preview is not self._preview:
            self._unsent_preview = self._preview = watch.preview
        return self._standing != before or bool(self._unsent_preview)

    def close(self) -> None:
        self._ended = True
        if not self._closed:
            self._closed = True
            self._watches.leave(self._watch, self._news.fire)
            self._news.fire()
