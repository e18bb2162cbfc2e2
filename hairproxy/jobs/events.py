"""A job's status and previews as server-sent events.

Each status is whole, so a client that resumes has missed nothing, and one that reads slowly skips
to the latest.
"""

import msgspec
from msgspec.structs import replace

from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.feed import Feed
from hairproxy.jobs.api import JobApi, JobStatus
from hairproxy.jobs.progress import preview_topic
from hairproxy.jobs.record import Job
from hairproxy.runtime import Signal
from hairproxy.streams import CHUNK_BYTES

# Nobody announces that a queue has moved. A job far back in one is looked at less often.
NEAR_POSITION, NEAR_SECONDS, FAR_SECONDS = 20, 0.25, 2
KEEP_ALIVE_SECONDS = 15
LAST_ID = b"end"

_HEADERS = (
    (b"Content-Type", b"text/event-stream"),
    (b"Cache-Control", b"no-store"),
    (b"X-Accel-Buffering", b"no"),
)


def events_reply(jobs: JobApi, feed: Feed, exchange: Exchange, job: Job) -> Reply:
    # EventSource connects again whenever a stream ends, until it is answered 204.
    if job.finished and exchange.fields.get(b"last-event-id") == LAST_ID:
        return Reply(204, [])
    reply = Reply(200, list(_HEADERS), events := _Events(jobs, feed, job, exchange.request.origin))
    reply.source = events
    return reply


class _Events:
    length = None

    def __init__(self, jobs: JobApi, feed: Feed, job: Job, origin: bytes) -> None:
        self._jobs = jobs
        self._feed = feed
        self._job = job
        self._origin = origin
        self._clock = jobs.runner.clock
        self._news = Signal(self._clock)
        self._sent: JobStatus | None = None
        self._preview: bytes | None = None
        self._open = True
        feed.listen(preview_topic(job.id), self._previewed)

    def _previewed(self, uri: bytes) -> None:
        self._preview = uri
        self._news.fire()

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        quiet_until = self._clock.seconds() + KEEP_ALIVE_SECONDS
        while self._open and not self._jobs.runner.stopping:
            near = self._sent is None or (self._sent.position or 0) <= NEAR_POSITION
            with self._jobs.watching(self._job.id, self._news, progress=True):
                news = self._news.wait(NEAR_SECONDS if near else FAR_SECONDS)
                if text := await self._changes():
                    return text
                if self._clock.seconds() >= quiet_until:
                    return b":\n\n"
                await news
        return b""

    async def _changes(self) -> bytes:
        text, preview, self._preview = b"", self._preview, None
        if preview is not None:
            text = b"event: preview\ndata: %b\n\n" % preview
        try:
            # Until it ends, what this instance knows of its own job is newer than the ledger.
            if self._job.id not in self._jobs.runner.open:
                self._job = await self._jobs.get(self._job.id)
            status = await self._jobs.describe(self._job, self._origin)
        except GatewayError as error:
            self._open &= error.cause.status == 503  # A store that is away may come back.
            return text
        # The estimate changes all the time, and is no news by itself.
        if self._sent is None or replace(status, eta_seconds=self._sent.eta_seconds) != self._sent:
            self._sent = status
            self._open &= not self._job.finished
            event_id = LAST_ID if self._job.finished else status.status.encode()
            text += b"id: %b\nevent: status\ndata: %b\n\n" % (event_id, msgspec.json.encode(status))
        return text

    def close(self) -> None:
        self._open = False
        self._feed.ignore(preview_topic(self._job.id), self._previewed)
        self._news.fire()
