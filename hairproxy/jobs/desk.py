"""What clients see of jobs: their status, their result, and waiting for either."""

import time
from collections.abc import Mapping

from hairproxy.config.schema import GIB
from hairproxy.errors import Cause, GatewayError, client_gone
from hairproxy.exchange import Document, Exchange, Reply
from hairproxy.images.links import Links
from hairproxy.jobs.record import URL_PREFIX, Job
from hairproxy.jobs.runner import Runner
from hairproxy.runtime import Reactor, Signal
from hairproxy.scheduling.pool import Pool
from hairproxy.streams import read_all

# A waiter also looks for itself this often, in case word of a change was lost.
RECHECK_SECONDS = 3
MAX_RETRY_AFTER_SECONDS = 30


class Desk:
    links: Links

    def __init__(self, reactor: Reactor, runner: Runner, pools: Mapping[str, Pool]) -> None:
        self.runner = runner
        self._reactor = reactor
        self._pools = pools
        self._watchers: dict[str, set[Signal]] = {}
        runner.ledger.on_change = self._changed

    def _changed(self, job_id: str, status: str) -> None:
        if status == "cancelled" and (held := self.runner.held.get(job_id)):
            held.exchange.hang_up()
        if status != "running":
            for signal in self._watchers.pop(job_id, ()):
                signal.fire()

    def wind_down(self) -> None:
        self.runner.wind_down()
        for signals in list(self._watchers.values()):
            for signal in list(signals):
                signal.fire()

    async def get(self, job_id: str) -> Job:
        job = await self.runner.ledger.get(job_id)
        if job is None or (job.expires is not None and job.expires <= time.time()):
            raise no_such_job()
        return job

    async def wait(self, exchange: Exchange, job: Job, seconds: float, polling: bool = True) -> Job:
        """Return the job once it has finished, or as it is when the time is up."""
        until = self._reactor.seconds() + seconds
        signal = Signal(self._reactor)
        exchange.on_hang_up = signal.fire
        try:
            while not job.finished and self._reactor.seconds() < until:
                if exchange.gone:
                    raise client_gone()
                if self.runner.stopping and (polling or job.id not in self.runner.held):
                    break
                # Watching starts before the look, so that no change falls between the two.
                self._watchers.setdefault(job.id, set()).add(signal)
                change = signal.wait(min(until - self._reactor.seconds(), RECHECK_SECONDS))
                job = await self.get(job.id)
                if not job.finished and not await change and self._reactor.seconds() >= until:
                    job = await self.get(job.id)
        finally:
            signal.fire()
            exchange.on_hang_up = None
            self._watchers.get(job.id, set()).discard(signal)
            if not self._watchers.get(job.id):
                self._watchers.pop(job.id, None)
        return job

    async def status(self, job: Job, http_status: int = 200) -> Reply:
        position = eta = None
        held, pool = self.runner.held.get(job.id), self._pools.get(job.upstream)
        status = job.status
        if status == "queued" and held is not None and held.started is not None:
            status = "running"
        if status == "queued":
            position = held.pool.position(held.exchange) if held and held.pool else None
            position = position or await self.runner.ledger.position(job)
        if pool is not None and not job.finished:
            eta = pool.eta(1) + pool.eta(position or 0)
            if held is not None and held.started is not None:
                eta = max(eta - (self._reactor.seconds() - held.started), 0)
            eta = round(eta, 1)
        body = {"id": job.id, "status": status, "position": position, "eta_seconds": eta}
        reply = Reply.json(body, http_status)
        if eta is not None:
            reply.headers.append(
                (b"Retry-After", b"%d" % min(max(eta, 1), MAX_RETRY_AFTER_SECONDS))
            )
        return reply

    async def accepted(self, exchange: Exchange, job: Job, wait_seconds: int) -> Reply:
        """The answer to `Prefer: respond-async`: the result if it comes within `wait`."""
        if wait_seconds:
            job = await self.wait(exchange, job, wait_seconds)
            if job.result is not None:
                return await self.result(exchange, job)
        exchange.outcome = "accepted"
        reply = await self.status(job, 202)
        reply.headers += (
            (b"Location", f"{URL_PREFIX}{job.id}".encode()),
            (b"Preference-Applied", b"respond-async"),
        )
        return reply

    async def outcome(self, exchange: Exchange, job: Job) -> Reply:
        """The answer to a plain request that has an idempotency key."""
        held = self.runner.held.get(job.id)
        job = await self.wait(exchange, job, self.runner.settings.wait_seconds, polling=False)
        if not job.finished:
            cause = Cause.STOPPING if self.runner.stopping else Cause.QUEUE_TIMEOUT
            raise GatewayError(cause, "the job is not done; send the request again")
        if held is not None:
            exchange.worker = held.exchange.worker
            exchange.queue_seconds = held.exchange.queue_seconds
        return await self.result(exchange, job)

    async def result(self, exchange: Exchange, job: Job) -> Reply:
        if not job.finished:
            return await self.status(job, 202)
        if (result := job.result) is None:
            raise GatewayError(Cause.CONFLICT, "the job was cancelled")
        exchange.outcome = result.outcome
        reply = Reply(result.status, list(result.headers), result.body)
        if result.file is not None:
            stream = await self.runner.files.open(result.file)
            if stream is None:
                raise no_such_job()
            reply.body = await read_all(stream, GIB) if result.links else stream
        if isinstance(reply.body, bytes):
            reply.body = self.links.render(Document(reply.body, result.links), exchange)
        return reply

    async def cancel(self, job: Job) -> Reply:
        if not await self.runner.cancel(job):
            job = await self.get(job.id)
            if job.status != "cancelled":
                raise GatewayError(Cause.CONFLICT, f"the job is {job.status}, no longer queued")
        return await self.status(await self.get(job.id))


def no_such_job() -> GatewayError:
    return GatewayError(Cause.NOT_FOUND, "there is no such job")
