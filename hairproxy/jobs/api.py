"""What clients see of jobs: their status, their result, and waiting for either."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from hairproxy.config.schema import Config
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.jobs.files import Missing
from hairproxy.jobs.lifecycle import Step
from hairproxy.jobs.record import URL_PREFIX, Job
from hairproxy.jobs.runner import Runner
from hairproxy.runtime import Event, Signal

# A waiter also looks for itself this often, in case word of a change was lost.
RECHECK_SECONDS = 3
MAX_RETRY_AFTER_SECONDS = 30
# How long a caller is kept waiting to learn whether a worker has taken a job that it was offered.
OFFER_SECONDS = 0.3
CANCEL_SECONDS = 5


class Standing(NamedTuple):
    """The part of a status whose change is news. The estimate changes all the time."""

    status: str
    position: int | None
    progress: float | None


class JobStatus(msgspec.Struct):
    id: str
    status: str
    position: int | None
    eta_seconds: float | None
    progress: float | None
    events_url: str


class JobApi:
    def __init__(self, runner: Runner, config: Callable[[], Config]) -> None:
        self.runner = runner
        self._config = config
        self._clock = runner.clock
        self.winding_down: Event[[]] = Event()
        # For each job, who waits for its end.
        self._watchers: dict[str, set[Signal]] = {}
        runner.ledger.changed.listen(self._changed)

    def _changed(self, job_id: str, status: str) -> None:
        if status not in ("queued", "running"):
            for signal in list(self._watchers.get(job_id, ())):
                signal.fire()

    @contextlib.contextmanager
    def watching(self, job_id: str, signal: Signal) -> Iterator[None]:
        """Start to wait on the signal before looking at the job, so that no change is missed."""
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(signal)
        try:
            yield
        finally:
            signal.fire()
            watchers.remove(signal)
            if not watchers:
                del self._watchers[job_id]

    def wind_down(self) -> None:
        self.runner.wind_down()
        self.winding_down.fire()
        for job_id in list(self._watchers):
            self._changed(job_id, "stopping")

    async def get(self, job_id: str) -> Job:
        await self._while_in(job_id, Step.OFFERED, OFFER_SECONDS)
        job = await self.runner.ledger.get(job_id)
        if job is None or (job.expires is not None and job.expires <= self.runner.wall_clock()):
            raise no_such_job()
        return job

    async def _while_in(self, job_id: str, step: Step, seconds: float) -> bool:
        """Return whether the job has left the step in time."""
        opened = self.runner.open.get(job_id)
        return (
            opened is None
            or opened.lifecycle.step is not step
            or await opened.changed.wait(seconds)
        )

    async def wait(self, exchange: Exchange, job: Job, seconds: float, polling: bool = True) -> Job:
        """Return the job once it has finished, or as it is when the time is up."""
        until = self._clock.seconds() + seconds
        signal = Signal(self._clock)
        exchange.cancellation.listen(signal.fire)
        try:
            while not job.finished and self._clock.seconds() < until:
                exchange.cancellation.check()
                if self.runner.stopping and (polling or job.id not in self.runner.open):
                    return await self.get(job.id)
                with self.watching(job.id, signal):
                    change = signal.wait(min(until - self._clock.seconds(), RECHECK_SECONDS))
                    job = await self.get(job.id)
                    if not job.finished and not await change and self._clock.seconds() >= until:
                        job = await self.get(job.id)
        finally:
            exchange.cancellation.ignore(signal.fire)
        return job

    def url(self, job: Job, origin: bytes) -> str:
        return f"{self._config().public_base_url or origin.decode()}{URL_PREFIX}{job.id}"

    def keyed_url(self, job: Job, origin: bytes, part: str, key: str | None) -> str:
        return f"{self.url(job, origin)}/{part}" + (f"?key={key}" if key else "")

    def standing(self, job: Job, place: int | None) -> Standing:
        """What this instance knows of its own job is newer than the ledger's `job` and `place`."""
        opened = None if job.finished else self.runner.open.get(job.id)
        status = job.status if opened is None else opened.lifecycle.status
        if status == "queued":
            own = opened.delivery.position if opened and opened.delivery else None
            return Standing(status, own or place, None)
        progress = self.runner.progress.of(job.id) if status == "running" else None
        return Standing(status, None, progress)

    def knows_standing(self, job: Job) -> bool:
        """Whether the ledger could add nothing."""
        if job.id not in self.runner.open:
            return job.finished
        status, position, _ = self.standing(job, None)
        return status != "queued" or position is not None

    async def place(self, job: Job) -> int | None:
        """A queued job's position by the ledger, unless this instance knows better."""
        if self.standing(job, None) != ("queued", None, None):
            return None
        (position,) = await self.runner.ledger.positions([job])
        return position or 1  # It has left the queue this moment.

    def status_of(self, job: Job, standing: Standing, origin: bytes) -> JobStatus:
        status, position, progress = standing
        eta = None
        if not job.finished and (destination := self.runner.forwarder.find(job.request)):
            scheduler, opened = destination.pool.scheduler, self.runner.open.get(job.id)
            eta = scheduler.expected_wait(1) + scheduler.expected_wait(position or 0)
            if opened is not None and opened.started_at is not None:
                eta = max(eta - (self._clock.seconds() - opened.started_at), 0)
            eta = round(eta, 1)
        events = self.keyed_url(job, origin, "events", job.events_key)
        return JobStatus(job.id, status, position, eta, progress, events)

    async def describe(self, job: Job, origin: bytes) -> JobStatus:
        return self.status_of(job, self.standing(job, await self.place(job)), origin)

    async def status(self, exchange: Exchange, job: Job, http_status: int = 200) -> Reply:
        status = await self.describe(job, exchange.request.origin)
        reply = Reply.json(status, http_status)
        if status.eta_seconds is not None:
            wait = min(max(status.eta_seconds, 1), MAX_RETRY_AFTER_SECONDS)
            reply.headers.append((b"Retry-After", b"%d" % wait))
        return reply

    async def accepted(self, exchange: Exchange, job: Job, wait_seconds: int, first: bool) -> Reply:
        """The answer to `Prefer: respond-async`: the result if it comes within `wait`."""
        if wait_seconds:
            try:
                job = await self.wait(exchange, job, wait_seconds)
                if job.result is not None:
                    return await self.result(exchange, job, first)
            except GatewayError:
                exchange.cancellation.check()  # Otherwise the client still needs the job's URL.
        exchange.record.outcome = "accepted"
        reply = await self.status(exchange, job, 202)
        base = self._config().public_base_url
        reply.headers += (
            (b"Location", f"{base.path if base else ''}{URL_PREFIX}{job.id}".encode()),
            (b"Preference-Applied", b"respond-async"),
        )
        return reply

    async def outcome(self, exchange: Exchange, job: Job, first: bool) -> Reply:
        """The answer to a plain request that has an idempotency key."""
        opened = self.runner.open.get(job.id)
        job = await self.wait(exchange, job, self.runner.settings.wait_seconds, polling=False)
        if not job.finished:
            cause = Cause.STOPPING if self.runner.stopping else Cause.QUEUE_TIMEOUT
            raise GatewayError(cause, "the job is not done; send the request again")
        if opened is not None:
            exchange.record.worker = opened.exchange.record.worker
            exchange.record.queue_seconds = opened.exchange.record.queue_seconds
        return await self.result(exchange, job, first)

    async def result(self, exchange: Exchange, job: Job, first: bool = False) -> Reply:
        """`first` says that the request that asks is the one that made the job."""
        if not job.finished:
            return await self.status(exchange, job, 202)
        if job.result is None:
            raise GatewayError(Cause.CONFLICT, "the job was cancelled")
        exchange.record.outcome = job.result.outcome
        try:
            reply = await self.runner.files.open_result(job.result)
        except Missing:
            raise no_such_job() from None
        # Whoever has the key can get here, but a cookie was meant for one client.
        if job.fingerprint is not None and not first:
            reply.headers = [one for one in reply.headers if one[0].lower() != b"set-cookie"]
        return reply

    async def cancel(self, exchange: Exchange, job: Job) -> Reply:
        await self.runner.cancel(job)
        if not await self._while_in(job.id, Step.ENDING, CANCEL_SECONDS):
            raise GatewayError(Cause.STORAGE, "the job's end cannot be stored at present")
        job = await self.get(job.id)
        if job.status != "cancelled":
            raise GatewayError(Cause.CONFLICT, f"the job is already {job.status}")
        return await self.status(exchange, job)


def no_such_job() -> GatewayError:
    return GatewayError(Cause.NOT_FOUND, "there is no such job")
