"""Stores jobs, runs them through their route, and records how they ended."""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace
from twisted.internet.task import deferLater

from hairproxy.config.schema import KIB, Config, Jobs
from hairproxy.errors import Cause, GatewayError, client_gone, internal_error
from hairproxy.exchange import Exchange, Handler, Header, Reply, add_field
from hairproxy.http.call import CallFailed
from hairproxy.jobs import prefer
from hairproxy.jobs.record import FILE_NAMES, Job, Ledger, Request, Result, Status, new_id
from hairproxy.runtime import Reactor, Threads, Timer, log, spawn, warn_once
from hairproxy.scheduling.pool import Pool
from hairproxy.spool import Spool
from hairproxy.storage.asyncstore import AsyncStore
from hairproxy.storage.cleanup import sweep
from hairproxy.streams import TooLong, Whole

INLINE_RESULT_BYTES = 2 * KIB
TEND_SECONDS = 1
SWEEP_SECONDS = 3600
RETRY_SECONDS = 0.5
_CREDENTIALS = (b"authorization", b"proxy-authorization", b"cookie", b"x-internal-token")


class Lane(NamedTuple):
    """What is left of a route once a request has been let in."""

    forward: Handler
    pool: Pool
    require_space: Callable[[], None]


class Held:
    """A job that this instance is to run."""

    def __init__(self, job: Job, exchange: Exchange) -> None:
        self.job = job
        self.exchange = exchange
        self.pool: Pool | None = None
        self.started: float | None = None


class Runner:
    settings: Jobs

    def __init__(
        self,
        reactor: Reactor,
        ledger: Ledger,
        files: AsyncStore,
        spool: Spool,
        find_lane: Callable[[bytes], Lane | None],
        ended: Callable[[Exchange, int, Status], None],
    ) -> None:
        self.ledger = ledger
        self.files = files
        self.held: dict[str, Held] = {}
        self.threads = Threads(reactor, "jobs", 2)
        self.stopping = False
        self._reactor = reactor
        self._spool = spool
        self._find_lane = find_lane
        self._ended = ended
        self._timers = Timer(reactor, self._adopt), Timer(reactor, self._expire)
        self._sweeper = Timer(reactor, self._sweep)
        ledger.on_amnesia = lambda: spawn(self._store_again())

    def configure(self, config: Config) -> None:
        assert config.jobs is not None
        self.settings, self._config = config.jobs, config
        self.files.min_free_bytes = config.images.min_free_bytes

    def start(self) -> None:
        self.files.start()
        self.ledger.open()
        for timer in self._timers:
            timer.start(TEND_SECONDS)
        self._sweeper.start(SWEEP_SECONDS)

    def wind_down(self) -> None:
        """Start no more jobs that nobody is waiting for. They stay stored for the next process."""
        self.stopping = True
        for timer in (*self._timers, self._sweeper):
            timer.stop()
        for held in list(self.held.values()):
            if held.exchange.patient_until is not None and held.started is None:
                held.exchange.hang_up()

    async def stop(self) -> None:
        self.files.stop()
        await self.ledger.close()

    async def accept(
        self, exchange: Exchange, lane: Lane, key: str | None, content: str | None, patient: bool
    ) -> tuple[Job, bool]:
        """Return the job once it is durable, and whether another request made it first."""
        lane.require_space()
        self.files.require_space()
        lane.pool.make_room(exchange.caller)
        headers = prefer.without_ours(exchange.headers)
        job = Job(
            new_id(),
            _request(exchange, [one for one in headers if one[0].lower() not in _CREDENTIALS]),
            lane.pool.name,
            exchange.user,
            bool(exchange.numeric_errors),
            key,
            content,
            time.time(),
        )
        lane.pool.reserved += 1
        try:
            if exchange.upload is not None:
                await self.files.put(job.upload_file, exchange.upload.open())
            stored = await self.ledger.add(job)
        except GatewayError:
            self.files.remove(job.upload_file)
            raise
        finally:
            lane.pool.reserved -= 1
        if stored.id != job.id:
            self.files.remove(job.upload_file)
            return stored, True
        held = self._hold(job, headers, patient)
        held.exchange.trace = exchange.trace and exchange.trace.continued()
        held.exchange.upload, exchange.upload = exchange.upload, None
        spawn(self._run(held, lane))
        return job, False

    async def cancel(self, job: Job) -> bool:
        cancelled = self._finished(job, "cancelled", None)
        if done := await self.ledger.replace(cancelled, only_if_queued=True):
            await self.files.remove(job.upload_file)
        return done

    def _hold(self, job: Job, headers: list[Header], patient: bool) -> Held:
        request, now = job.request, self._reactor.seconds()
        fields: dict[bytes, bytes] = {}
        for name, value in headers:
            add_field(fields, name, value)
        exchange = Exchange(request.method, request.target, headers, fields, now)
        exchange.id, exchange.user, exchange.identity = request.id, job.user, request.identity
        exchange.peer, exchange.client = request.peer, request.client
        exchange.trusted, exchange.scheme = request.trusted, request.scheme
        exchange.host, exchange.numeric_errors = request.host, job.numeric_errors
        exchange.route = request.route
        exchange.resumed = job.status == "running"
        if patient:
            exchange.patient_until = now + job.created + self.settings.wait_seconds - time.time()
            exchange.gone = self.stopping
        held = self.held[job.id] = Held(job, exchange)
        exchange.before_attempt = lambda: self._mark_running(held)
        return held

    async def _mark_running(self, held: Held) -> None:
        if held.started is None:
            held.started = self._reactor.seconds()
            running = replace(held.job, status="running", runs=held.job.runs + 1)
            if not await self._persist(running):
                raise client_gone()  # It was cancelled, or another instance took it over.
            held.job = running

    async def _persist(self, job: Job) -> bool:
        """Wait out a ledger that is away."""
        until = self._reactor.seconds() + self.settings.wait_seconds
        while True:
            try:
                return await self.ledger.replace(job)
            except GatewayError:
                if self._reactor.seconds() > until:
                    return False
                await deferLater(self._reactor, RETRY_SECONDS)

    async def _run(self, held: Held, lane: Lane | GatewayError) -> None:
        exchange = held.exchange
        try:
            try:
                if isinstance(lane, GatewayError):
                    raise lane
                held.pool = lane.pool
                result = await self._result(exchange, await lane.forward(exchange))
            except GatewayError as error:
                if error.cause in (Cause.CLIENT_GONE, Cause.STOPPING):
                    return
                result = await self._refusal(exchange, error)
            except Exception:
                log.failure("job of request {id} failed", id=exchange.id)
                result = await self._refusal(exchange, internal_error())
            status: Status = "done" if result.outcome == "ok" else "failed"
            if await self._persist(self._finished(held.job, status, result)):
                self.files.remove(held.job.upload_file)
                self._ended(exchange, result.status, status)
            elif result.file:
                self.files.remove(result.file)
        finally:
            exchange.release()
            del self.held[held.job.id]

    async def _refusal(self, exchange: Exchange, error: GatewayError) -> Result:
        reply = exchange.refusal(error, self._config.numeric_errors_as_200)
        return await self._result(exchange, reply)

    async def _result(self, exchange: Exchange, reply: Reply) -> Result:
        body, links = reply.document or (reply.body, [])
        result = Result(reply.status, reply.headers, exchange.outcome, links)
        if isinstance(body, bytes) and len(body) <= INLINE_RESULT_BYTES:
            return replace(result, body=body)
        name = f"{new_id()}.result"
        try:
            stream = Whole(body) if isinstance(body, bytes) else body
            await self.files.put(name, stream, self._config.limits.reply_inflated_bytes)
        except (CallFailed, TooLong) as error:
            exchange.detail = f"{exchange.worker}: {error}"
            raise GatewayError(Cause.RETRIES_SPENT, "the upstream's reply was cut") from None
        return replace(result, file=name)

    def _finished(self, job: Job, status: Status, result: Result | None) -> Job:
        """Only a worker's answer is remembered under the idempotency key."""
        return replace(
            job,
            status=status,
            result=result,
            key=job.key if status == "done" else None,
            expires=time.time() + self.settings.keep_seconds,
            request=replace(job.request, headers=[], identity=[]),
        )

    async def _adopt(self) -> None:
        try:
            while not self.stopping and (jobs := await self.ledger.adopt()):
                log.info("taking up {count} unfinished jobs", count=len(jobs))
                for job in sorted(jobs, key=lambda job: (job.status != "running", job.created)):
                    if job.id not in self.held and not self.stopping:
                        held = self._hold(job, job.request.headers, patient=True)
                        spawn(self._run(held, await self._resume(held)))
        except GatewayError:
            pass  # The ledger has said why, and the next round tries again.

    async def _resume(self, held: Held) -> Lane | GatewayError:
        job, exchange = held.job, held.exchange
        if job.runs >= self.settings.max_runs:
            return GatewayError(Cause.RETRIES_SPENT, "the job was interrupted too often")
        while job.request.has_body and exchange.upload is None and not exchange.gone:
            try:
                stream = await self.files.open(job.upload_file)
                if stream is None:
                    warn_once("job upload", f"an upload is missing from {self.files.store}")
                    return GatewayError(Cause.STORAGE, "the job's upload is lost")
                exchange.upload = await self._spool.collect(stream)
            except GatewayError as error:
                if self._reactor.seconds() > (exchange.patient_until or 0):
                    return error
                await deferLater(self._reactor, RETRY_SECONDS)
        lane = self._find_lane(exchange.path)
        return lane or GatewayError(Cause.NOT_FOUND, "the job's route is gone")

    async def _store_again(self) -> None:
        try:
            for held in list(self.held.values()):
                if held.job.id in self.held:
                    await self.ledger.add(held.job)
        except GatewayError:
            pass  # It is called again when the ledger is back.

    async def _expire(self) -> None:
        try:
            while jobs := await self.ledger.expire(time.time()):
                for job in jobs:
                    if job.result and job.result.file:
                        await self.files.remove(job.result.file)
        except GatewayError:
            pass

    async def _sweep(self) -> None:
        """Remove files whose record was never written, or was lost."""
        age = self.settings.wait_seconds + self.settings.keep_seconds + SWEEP_SECONDS
        try:
            await self.threads.run(
                sweep, self.files.store, FILE_NAMES, time.time(), age, None, lambda: self.stopping
            )
        except OSError as error:
            self.files.error(error)


def _request(exchange: Exchange, headers: list[Header]) -> Request:
    return Request(
        exchange.id,
        exchange.route,
        exchange.method,
        exchange.target,
        headers,
        list(exchange.identity),
        exchange.peer,
        exchange.client,
        exchange.trusted,
        exchange.scheme,
        exchange.host,
        exchange.upload is not None,
    )
