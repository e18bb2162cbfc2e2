"""Keeps the jobs that clients follow up to date, at a cost that does not grow with their streams.

A change of status or of progress is announced. Nobody announces that a queue has moved, and an
announcement can be lost, so one loop also looks at them all, asking the ledger in batches.
"""

from collections.abc import Callable

from twisted.internet.task import deferLater

from hairproxy.errors import GatewayError
from hairproxy.feed import Feed
from hairproxy.jobs.api import JobApi, Standing
from hairproxy.jobs.progress import preview_topic
from hairproxy.jobs.record import Job
from hairproxy.runtime import spawn

ROUND_SECONDS = 0.25
# Jobs near the front of a queue are looked at in each round, and the rest in one of this many.
NEAR_POSITION, FULL_ROUND = 20, 8
BATCH = 200


class Watch:
    """What all the streams of one job share."""

    gone = False
    # The latest, as an event's text.
    preview = b""

    def __init__(self, job: Job, standing: Standing) -> None:
        self.job = job
        # By the ledger, for a job that is not in a queue of this instance's.
        self.place = standing.position
        self.standing = standing
        self.wakers: dict[Callable[[], None], None] = {}

    @property
    def near(self) -> bool:
        return 0 < (self.standing.position or 0) <= NEAR_POSITION

    def previewed(self, uri: bytes) -> None:
        self.preview = b"event: preview\ndata: %b\n\n" % uri
        self.wake()

    def wake(self) -> None:
        for wake in list(self.wakers):
            wake()


class Watches:
    def __init__(self, jobs: JobApi, feed: Feed) -> None:
        self.jobs = jobs
        self._feed = feed
        self._runner = runner = jobs.runner
        self._watches: dict[str, Watch] = {}
        self._looking = False
        runner.ledger.changed.listen(self._status_changed)
        runner.progress.changed.listen(self._progressed)
        jobs.winding_down.listen(self._wake_all)

    def join(self, job: Job, place: int | None, wake: Callable[[], None]) -> Watch:
        if (watch := self._watches.get(job.id)) is None:
            watch = self._watches[job.id] = Watch(job, self.jobs.standing(job, place))
            self._feed.listen(preview_topic(job.id), watch.previewed)
        elif job.finished:
            watch.job = job
        self._compare(watch)
        watch.wakers[wake] = None
        if not self._looking:
            spawn(self._look())
        return watch

    def leave(self, watch: Watch, wake: Callable[[], None]) -> None:
        del watch.wakers[wake]
        if not watch.wakers:
            del self._watches[watch.job.id]
            self._feed.ignore(preview_topic(watch.job.id), watch.previewed)

    def _wake_all(self) -> None:
        for watch in list(self._watches.values()):
            watch.wake()

    def _status_changed(self, job_id: str, status: str) -> None:
        if (watch := self._watches.get(job_id)) is not None:
            spawn(self._reload(watch))

    def _progressed(self, job_id: str) -> None:
        if (watch := self._watches.get(job_id)) is None:
            return
        if self._runner.progress.of(job_id) is None:
            spawn(self._reload(watch))  # The run is over, and the news is how.
        else:
            self._compare(watch)

    def _compare(self, watch: Watch) -> None:
        standing = self.jobs.standing(watch.job, watch.place)
        # It stands for the moment between a job's leaving the queue and its start.
        watch.place = standing.position or watch.place
        if standing != watch.standing or watch.gone:
            watch.standing = standing
            watch.wake()

    async def _reload(self, watch: Watch) -> None:
        try:
            job = await self._runner.ledger.get(watch.job.id)
            if job is not None and job.status == "queued":
                watch.place = await self.jobs.place(job) or watch.place
        except GatewayError:
            return  # A later round finds out.
        if job is None:
            watch.gone = watch.job.id not in self._runner.open
        elif not watch.job.finished:
            watch.job = job
        self._compare(watch)

    async def _look(self) -> None:
        self._looking, rounds, clock = True, 0, self._runner.clock
        try:
            while self._watches:
                await deferLater(clock, ROUND_SECONDS)
                rounds += 1
                full = rounds % FULL_ROUND == 0
                watches = [one for one in self._watches.values() if full or one.near]
                for start in range(0, len(watches), BATCH):
                    await self._refresh(watches[start : start + BATCH])
                    await deferLater(clock, 0)
        finally:
            self._looking = False

    async def _refresh(self, watches: list[Watch]) -> None:
        unknown = [one for one in watches if not self.jobs.knows_standing(one.job)]
        jobs = [one.job for one in unknown]
        try:
            places = await self._runner.ledger.positions(jobs) if jobs else []
        except GatewayError:
            unknown, places = [], []
        for watch, place in zip(unknown, places, strict=True):
            if place is None or watch.job.status != "queued":
                await self._reload(watch)
            else:
                watch.place = place
        for watch in watches:
            self._compare(watch)
