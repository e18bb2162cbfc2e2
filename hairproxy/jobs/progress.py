"""How far running jobs have come, on whichever instance they run."""

import re
from collections.abc import Iterable

import pybase64

from hairproxy.feed import Feed
from hairproxy.runtime import Event

PROGRESS_TOPIC = "progress"
JOBS_KEPT = 10_000
MAX_PREVIEW_BYTES = 2 << 20

# It is the worker's, and goes into a line of an event.
_PICTURE = re.compile(rb"image/[\w.+-]+")


def preview_topic(job_id: str) -> str:
    return f"preview:{job_id}"


class Progress:
    def __init__(self, feed: Feed) -> None:
        self.changed: Event[str] = Event()
        self._feed = feed
        self._fractions: dict[str, float] = {}
        feed.listen(PROGRESS_TOPIC, self._heard)

    def of(self, job_id: str) -> float | None:
        return self._fractions.get(job_id)

    def report(self, job_id: str, fraction: float | None) -> None:
        """None says that the run is over."""
        fraction = None if fraction is None else round(min(max(fraction, 0), 1), 3)
        if fraction != self.of(job_id):
            self._publish(job_id, fraction)

    def repeat(self, job_ids: Iterable[str]) -> None:
        """For an instance that has only just joined, or has missed the word."""
        for job_id in job_ids:
            if (fraction := self.of(job_id)) is not None:
                self._publish(job_id, fraction)

    def _publish(self, job_id: str, fraction: float | None) -> None:
        self._feed.publish(PROGRESS_TOPIC, f"{job_id} {fraction}".encode())

    def show(self, job_id: str, content_type: bytes, picture: bytes) -> None:
        if len(picture) <= MAX_PREVIEW_BYTES and _PICTURE.fullmatch(content_type):
            uri = b"data:%b;base64,%b" % (content_type, pybase64.b64encode(picture))
            self._feed.publish(preview_topic(job_id), uri)

    def _heard(self, message: bytes) -> None:
        job_id, _, fraction = message.decode().partition(" ")
        self._fractions.pop(job_id, None)
        if fraction != "None":
            self._fractions[job_id] = float(fraction)
        # An instance that dies never says that its runs are over.
        if len(self._fractions) > JOBS_KEPT:
            del self._fractions[next(iter(self._fractions))]
        self.changed.fire(job_id)
