"""Sends the webhooks that are due. Only those on their way are in memory.

One loop speaks to the outbox, so however many deliveries end at once, they cost the ledger one
write, and jobs never wait behind more than that.
"""

import contextlib
import random
from io import BytesIO

from msgspec.structs import replace
from twisted.internet.defer import Deferred, TimeoutError
from twisted.web.client import FileBodyProducer

from hairproxy.config.schema import KIB
from hairproxy.drivers.headers import retry_after
from hairproxy.errors import GatewayError
from hairproxy.http.agent import Agent
from hairproxy.http.body import ReplyBody
from hairproxy.http.call import Response
from hairproxy.http.client import Relay
from hairproxy.http.failures import CallFailed, NotConnected, TimedOut
from hairproxy.http.tls import ClientTls
from hairproxy.images.links import Links
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.record import Duty, Job, Outcome
from hairproxy.jobs.webhooks import address, message
from hairproxy.jobs.webhooks.pacing import Pacing, retry_in
from hairproxy.runtime import Reactor, Signal, log, spawn, warn_once, within
from hairproxy.streams import TooLong, read_all

POLL_SECONDS = 0.5
ANSWER_SECONDS = 15
# An answer's body means nothing. A short one is read, so that the connection can be used again.
BODY_SECONDS, BODY_BYTES = 1, 64 * KIB
STOP_SECONDS = 1
GONE = 410
RESULTS = ("delivered", "failed", "given_up")


class Sender:
    _links: Links
    _relay: Relay
    _running: Deferred[None] | None = None

    def __init__(self, reactor: Reactor, jobs: JobApi) -> None:
        self.counts = dict.fromkeys(RESULTS, 0)
        self.pending = 0
        self._reactor = reactor
        self._jobs = jobs
        self._runner = jobs.runner
        self._ledger = jobs.runner.ledger
        self._pacing = Pacing()
        # A duty stays here until the outbox has its outcome.
        self._sending: set[Duty] = set()
        self._outcomes: list[Outcome] = []
        self._news = Signal(reactor)
        self._stopping = False
        jobs.runner.ledger.changed.listen(self._job_changed)

    def configure(self, links: Links, trust: ClientTls | None) -> None:
        self._links = links
        self._relay = Relay(Agent(self._reactor, trust))

    def start(self) -> None:
        self._running = Deferred.fromCoroutine(self._run())

    async def stop(self) -> None:
        """Give those on their way a moment, so that the next process need not repeat them."""
        self._stopping = True
        self._news.fire()
        if self._running is not None:
            with contextlib.suppress(OSError):  # The built-in TimeoutError is one.
                await within(self._reactor, STOP_SECONDS, self._running)

    def _job_changed(self, job_id: str, status: str) -> None:
        if status not in ("queued", "running") and self._runner.settings.webhooks is not None:
            self._news.fire()

    async def _run(self) -> None:
        while self._sending or not self._stopping:
            news = self._news.wait(POLL_SECONDS)
            try:
                await self._record()
                if not self._stopping:
                    await self._claim()
                elif not self._sending:
                    self._news.fire()
            except GatewayError:
                pass  # The ledger has said why, and the next round tries again.
            except Exception:
                log.failure("cannot look for webhooks to send")
            await news

    async def _record(self) -> None:
        if outcomes := self._outcomes[:]:
            await self._ledger.record_webhooks(outcomes)
            del self._outcomes[: len(outcomes)]
            self._sending -= {one.duty for one in outcomes}

    async def _claim(self) -> None:
        room = self._pacing.room(self._sending, self._reactor.seconds())
        due, self.pending = await self._ledger.claim_webhooks(list(self._sending), room)
        for duty, job in due:
            self._sending.add(duty)
            spawn(self._deliver(duty, job))

    async def _deliver(self, duty: Duty, job: Job | None) -> None:
        if job is None or job.webhook_url is None:
            outcome = self._give_up(duty, None, "its job has expired")
        else:
            try:
                outcome = await self._attempt(duty, job, job.webhook_url)
            except (CallFailed, GatewayError, OSError, EOFError) as error:
                if isinstance(error, NotConnected):
                    self._pacing.unreachable(duty, self._reactor.seconds())
                outcome = self._failed(duty, job, str(error))
            except Exception:
                log.failure("the webhook of request {id} failed", id=job.request.id)
                outcome = self._failed(duty, job, "the gateway failed")
        self._outcomes.append(outcome)
        self._news.fire()

    async def _attempt(self, duty: Duty, job: Job, url: str) -> Outcome:
        body = await message.body_of(job, self._jobs, self._links)
        settings, now = self._runner.settings.webhooks, self._runner.wall_clock
        if settings is None or not address.is_listed(url, settings):
            # It stays owed: the reload may be a slip, or may not have reached every instance.
            raise NotConnected("its origin is not in jobs.webhooks.origins")
        headers = message.headers_for(job.id, body, settings.secret, now())
        asking = self._relay.request(
            b"POST", url.encode(), headers, FileBodyProducer(BytesIO(body))
        )
        try:
            response: Response = (await asking.addTimeout(ANSWER_SECONDS, self._reactor)).original
        except TimeoutError:
            raise TimedOut(f"no answer within {ANSWER_SECONDS} s") from None
        await self._skip_body(response)
        status = response.code
        self._pacing.answered(duty, status, self._reactor.seconds())
        if 200 <= status < 300:
            self.counts["delivered"] += 1
            return self._over(duty, job)
        if status == GONE:
            return self._give_up(duty, job, f"answered {status}")
        return self._failed(duty, job, f"answered {status}", retry_after(response.fields, now()))

    async def _skip_body(self, response: Response) -> None:
        body = ReplyBody(self._reactor, response, BODY_SECONDS)
        body.finish_by = self._reactor.seconds() + BODY_SECONDS
        with contextlib.suppress(CallFailed, TooLong):
            await read_all(body, BODY_BYTES)

    def _failed(self, duty: Duty, job: Job, why: str, asked: float | None = None) -> Outcome:
        wait = retry_in(self._runner.wall_clock() - job.ended, asked, random.random())
        if wait is None:
            return self._give_up(duty, job, f"a day has passed; {why}")
        self.counts["failed"] += 1
        warn_once(f"webhook {duty.origin}", f"a webhook to {duty.origin} will be retried: {why}")
        return Outcome(duty, wait)

    def _give_up(self, duty: Duty, job: Job | None, why: str) -> Outcome:
        self.counts["given_up"] += 1
        log.warn(
            "gave up the webhook of request {id} to {origin}: {why}",
            id=job.request.id if job else "unknown",
            origin=duty.origin,
            why=why,
        )
        return self._over(duty, job)

    def _over(self, duty: Duty, job: Job | None) -> Outcome:
        """The URL is forgotten, and the receiver has `keep_seconds` to fetch the result."""
        expires = self._runner.wall_clock() + self._runner.settings.keep_seconds
        return Outcome(duty, None, job and replace(job, webhook_url=None, expires=expires))
