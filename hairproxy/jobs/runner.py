"""Takes jobs in, runs each through its route, and records how it ended."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from hairproxy import envelopes
from hairproxy.config.schema import Config, Jobs
from hairproxy.errors import Cause, GatewayError, internal_error
from hairproxy.exchange import Exchange, Reply, Request
from hairproxy.forwarding.forwarder import Delivery, Forwarder
from hairproxy.headers import fields_of, is_credential
from hairproxy.jobs import intake, upkeep
from hairproxy.jobs.files import JobFiles, Missing
from hairproxy.jobs.idempotency import is_final
from hairproxy.jobs.lifecycle import Change, Step
from hairproxy.jobs.openjob import RETRY_SECONDS, OpenJob
from hairproxy.jobs.progress import Progress
from hairproxy.jobs.record import Job, Ledger, Result, Status
from hairproxy.runtime import Event, Timer, log, spawn, warn_once

T = TypeVar("T")

TEND_SECONDS = 1


class Runner:
    def __init__(
        self,
        clock: IReactorTime,
        config: Callable[[], Config],
        ledger: Ledger,
        files: JobFiles,
        forwarder: Forwarder,
        progress: Progress,
        ended: Callable[[Exchange, int, Status], None],
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.clock = clock
        self.wall_clock = wall_clock
        self.ledger = ledger
        self.files = files
        self.forwarder = forwarder
        self.progress = progress
        self.open: dict[str, OpenJob] = {}
        self.stopping = False
        # A job's exchange as it is taken up; and that of a job, or of the request that made or
        # joined one, once it stands for no work any more.
        self.opened: Event[Exchange] = Event()
        self.let_go: Event[Exchange] = Event()
        self.let_go.listen(Exchange.release)
        self._config = config
        self._ended = ended
        self._waiting_for_store = 0
        self._timers = (
            (Timer(clock, self._adopt), TEND_SECONDS),
            (Timer(clock, lambda: upkeep.expire(ledger, files, wall_clock())), TEND_SECONDS),
            (Timer(clock, lambda: progress.repeat(list(self.open))), TEND_SECONDS),
            (Timer(clock, self._sweep), upkeep.SWEEP_SECONDS),
        )
        ledger.changed.listen(self._changed_elsewhere)
        ledger.reconnected.listen(lambda: spawn(self._store_again()))

    @property
    def settings(self) -> Jobs:
        settings = self._config().jobs
        assert settings is not None
        return settings

    def start(self) -> None:
        self.files.store.start()
        self.ledger.open()
        for timer, seconds in self._timers:
            timer.start(seconds)

    def wind_down(self) -> None:
        """Start no more jobs that nobody is waiting for. They stay stored for the next process."""
        self.stopping = True
        for timer, _ in self._timers:
            timer.stop()
        # From the back, so that none is handed the place of one that leaves.
        for job in reversed(list(self.open.values())):
            job.settle()

    async def stop(self) -> None:
        self.files.store.stop()
        await self.ledger.close()

    def obstacle(self) -> GatewayError | None:
        """Why no job can be taken or started now: its result could not be kept."""
        return self.ledger.obstacle() or self.files.store.obstacle()

    @property
    def takes_jobs(self) -> bool:
        return not (self.obstacle() or self.ledger.full or self._waiting_for_store)

    # Taking a job in.

    async def accept(
        self,
        exchange: Exchange,
        key: str | None,
        fingerprint: str | None,
        waits: bool,
        webhook_url: str | None = None,
    ) -> tuple[Job, bool]:
        """Return the job once it is durable, and whether another request made it first.

        A job that `waits` does so for as long as jobs may; any other, as long as a request.
        """
        destination = self.forwarder.find(exchange.request)
        if destination is None:
            raise GatewayError(Cause.NOT_FOUND, "no route matches this path")
        if error := destination.job_obstacle() or self.obstacle():
            raise error
        request, upstream = intake.for_worker(exchange.request), destination.pool.name
        credentials = [one for one in request.headers if is_credential(one[0])]
        job = intake.new_job(exchange, upstream, key, fingerprint, webhook_url, self.wall_clock())
        with destination.pool.scheduler.promise(request.caller, request.models):
            try:
                await self.files.save_request(job, credentials, exchange.upload)
            except GatewayError:
                spawn(self.files.remove_request(job))
                raise
            opened = self._open(job, request, Step.ACCEPTING, waits)
            opened.exchange.upload, exchange.upload = exchange.upload, None
            self.let_go.fire(exchange)
            opened.exchange.record.trace = (
                exchange.record.trace and exchange.record.trace.continued()
            )
            try:
                stored = await self.ledger.add(job)
            except GatewayError:
                spawn(self._find_out(opened))
                raise
        self._admit(opened, stored.id == job.id)
        return stored, stored.id != job.id

    def _open(self, job: Job, request: Request, step: Step, waits: bool) -> OpenJob:
        now = self.clock.seconds()
        exchange = Exchange(request, fields_of(request.headers), now)
        exchange.errors, exchange.job_id = job.errors, job.id
        until = now + job.created + self.settings.wait_seconds - self.wall_clock()
        self.open[job.id] = opened = OpenJob(self, job, step, exchange, until if waits else None)
        self.opened.fire(exchange)
        return opened

    def _admit(self, job: OpenJob, stored: bool) -> None:
        if not stored:
            spawn(self.files.remove_request(job.lifecycle.record))
        job.apply(Change.STORED if stored else Change.LOSE)
        spawn(self._run(job))

    async def _find_out(self, job: OpenJob) -> None:
        """The write failed as far as we know, but may have been made. The client got an error."""
        try:
            stored = await self._persevere(lambda: self.ledger.get(job.id), lambda: self.stopping)
        except GatewayError:
            job.apply(Change.LOSE)
            return self.let_go.fire(job.exchange)
        if stored is not None and stored.key is None:
            # The client will send it again. With a key, that would have joined this job.
            untold = replace(stored, webhook_url=None)
            job.apply(Change.CANCEL, self._finished(untold, "cancelled", None))
        job.wait_until = self.clock.seconds() + self.settings.wait_seconds
        return self._admit(job, stored is not None)

    async def _adopt(self) -> None:
        try:
            while not self.stopping and (found := await self.ledger.adopt()):
                log.info("taking up {count} unfinished jobs", count=len(found))
                found.sort(key=lambda job: (not job.runs, job.created))
                jobs = [
                    self._open(job, replace(job.request, user=job.user), Step.QUEUED, waits=True)
                    for job in found
                    if job.id not in self.open
                ]
                for job in jobs:
                    job.settle()
                # One by one, so that they keep their order.
                for job in jobs:
                    spawn(self._run(job, await self._load(job)))
        except GatewayError:
            pass  # The ledger has said why, and the next round tries again.

    async def _load(self, job: OpenJob) -> GatewayError | None:
        """Get an adopted job ready to run, or return why it cannot."""
        record, exchange = job.lifecycle.record, job.exchange
        if destination := self.forwarder.find(exchange.request):
            workers = await destination.pool.known_workers()
            if worker := await destination.driver.locate(exchange, workers):
                job.running_at, job.interrupted = worker.url, True
        if record.runs >= self.settings.max_runs and job.running_at is None:
            return GatewayError(Cause.RETRIES_SPENT, "the job was interrupted too often")
        try:
            exchange.cancellation.check()
            credentials, exchange.upload = await self._persevere(
                lambda: self.files.load_request(record), lambda: self._out_of_time(job)
            )
        except Missing as missing:
            warn_once("job files", f"{missing} is missing or damaged in {self.files.store.store}")
            return GatewayError(Cause.STORAGE, "the job's upload is lost")
        except GatewayError as error:
            return error
        exchange.request = replace(exchange.request, headers=record.request.headers + credentials)
        exchange.fields = fields_of(exchange.request.headers)
        return None

    # Running it.

    async def _run(self, job: OpenJob, refusal: GatewayError | None = None) -> None:
        exchange = job.exchange
        try:
            exchange.cancellation.check()
            if refusal is not None:
                raise refusal
            job.delivery = Delivery(self.forwarder, exchange, job)
            reply = await job.delivery.run()
            try:
                result = await self._save_result(job, reply)
            finally:
                reply.discard()
        except Exception as error:
            if not isinstance(error, GatewayError):
                log.failure("job of request {id} failed", id=exchange.request.id)
                error = internal_error()
            if exchange.cancellation.reason is not None:
                job.apply(Change.RETURN)
                job.apply(Change.STOP)
                return
            reply = envelopes.error_reply(exchange, error, self._config().numeric_errors_as_200)
            result = await self._save_result(job, reply)
        finally:
            job.delivery = None
            self.let_go.fire(exchange)
        served = result.outcome == "ok"
        end = self._finished(job.lifecycle.record, "done" if served else "failed", result)
        if served and is_final(reply):
            end = replace(end, key=job.lifecycle.record.key)
        if not job.apply(Change.FINISH, end):
            await self.files.remove_result(result)

    def _save_result(self, job: OpenJob, reply: Reply) -> Awaitable[Result]:
        outcome = job.exchange.record.outcome
        return self._persevere(
            lambda: self.files.save_result(reply, outcome), lambda: self._out_of_time(job)
        )

    def _out_of_time(self, job: OpenJob) -> bool:
        until = job.lifecycle.record.created + self.settings.wait_seconds
        return job.exchange.cancellation.reason is not None or self.wall_clock() > until

    async def _persevere(self, work: Callable[[], Awaitable[T]], enough: Callable[[], bool]) -> T:
        """Wait out a store that is away."""
        while True:
            try:
                return await work()
            except GatewayError:
                if enough():
                    raise
            self._waiting_for_store += 1
            await deferLater(self.clock, RETRY_SECONDS)
            self._waiting_for_store -= 1

    # Its end.

    def _finished(self, job: Job, status: Status, result: Result | None) -> Job:
        return job.ending(status, result, self.wall_clock(), self.settings.keep_seconds)

    async def cancel(self, job: Job) -> None:
        """Cancel it unless it has ended. The ledger then says so, now or soon."""
        cancelled = self._finished(job, "cancelled", None)
        if (opened := self.open.get(job.id)) is not None:
            opened.apply(Change.CANCEL, cancelled)
        elif await self.ledger.replace(cancelled, by_anyone=True):
            await self.files.remove_request(job)

    def closed(self, job: OpenJob, saved: bool) -> None:
        del self.open[job.id]
        record = job.lifecycle.record
        if not saved:
            spawn(upkeep.tidy(self.ledger, self.files, record))
        elif record.finished:
            spawn(self.files.remove_request(record))
            if record.result is not None:
                self._ended(job.exchange, record.result.status, record.status)

    def _changed_elsewhere(self, job_id: str, status: str) -> None:
        job = self.open.get(job_id)
        if job is not None and status == "cancelled":
            job.apply(Change.CANCELLED_ELSEWHERE)

    async def _store_again(self) -> None:
        """The ledger may have come back empty. A job that is ending is stored by its own write."""
        try:
            for job in list(self.open.values()):
                if job.lifecycle.step in (Step.QUEUED, Step.OFFERED, Step.RUNNING):
                    await self.ledger.add(job.lifecycle.record)
        except GatewayError:
            pass  # It is called again when the ledger is back.

    async def _sweep(self) -> None:
        await self.files.sweep(upkeep.orphan_age(self.settings), lambda: self.stopping)
