"""Workers that answer an HTTP request when its job is done."""

import re
import time
from collections.abc import Awaitable

from twisted.internet.interfaces import IDelayedCall

from hairproxy import envelopes
from hairproxy.drivers.access import Access
from hairproxy.drivers.ahead import HeldRequest
from hairproxy.drivers.headers import Translation, retry_after
from hairproxy.drivers.run import RunFailed, RunListener, Trouble
from hairproxy.drivers.workercall import WorkerCall, as_run_failure
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Answer, Exchange, Reply, Request
from hairproxy.headers import Fields
from hairproxy.http.body import ReplyBody
from hairproxy.http.call import Response
from hairproxy.http.failures import CallFailed, NoDescriptors, Stale
from hairproxy.images.edits import Unusable
from hairproxy.images.offload import Offload
from hairproxy.scheduling.worker import Worker
from hairproxy.spool import Spool
from hairproxy.streams import TooLong

# Requests that change nothing, and so may be sent again even if they were received.
SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"TRACE")
# A worker that is busy says so at once. One that has said nothing for this long has the job.
BUSY_ANSWER_SECONDS = 0.25
# A store that keeps a reply waiting for this long no longer keeps the worker.
STORE_PATIENCE_SECONDS = 0.5
# Servers stop a text between two tokens, but seldom stop one of these.
_MEDIA_CALL = re.compile(rb"/(?:images|audio|videos)(?:/|$)")


class HttpDriver:
    """The workers of one upstream, as one route uses them."""

    def __init__(
        self,
        access: Access,
        translation: Translation,
        offload: Offload,
        replies: Spool,
        tunnel_seconds: float,
    ) -> None:
        self.access = access
        self.translation = translation
        self.offload = offload
        self.replies = replies
        self.tunnel_seconds = tunnel_seconds
        self.capped = access.settings.capped
        self.has_gpus = access.settings.has_gpus
        self.dispatch = access.settings.dispatch

    def runs_on(self, request: Request) -> bool:
        """Whether the worker goes on computing once its connection is closed."""
        media = self.access.settings.kind == "openai" and _MEDIA_CALL.search(request.path)
        return bool(media) or self.dispatch.on_disconnect == "finish"

    async def locate(self, exchange: Exchange, workers: list[Worker]) -> Worker | None:
        return None  # The answer went with the connection.

    def run(
        self, exchange: Exchange, worker: Worker, listener: RunListener, stored: bool
    ) -> Awaitable[Answer]:
        return _Run(self, exchange, worker, listener, stored).answer(None)

    def send_ahead(self, exchange: Exchange, worker: Worker) -> "_SentAhead":
        return _SentAhead(self, exchange, worker)


class _SentAhead:
    def __init__(self, driver: HttpDriver, exchange: Exchange, worker: Worker) -> None:
        assert exchange.upload is not None
        self._about = driver, exchange, worker
        access, request = driver.access, exchange.request
        if exchange.record.trace is not None:
            exchange.record.trace.begin_attempt(ahead=True)
        credentials = access.credentials(worker.url, access.passwords(worker.url)[0])
        headers = driver.translation.for_worker(exchange, credentials, fresh=False)
        url = driver.translation.url(request, worker)
        self._held = HeldRequest(
            access.agent.reactor, access.relay, request.method, url, headers, exchange.upload
        )
        self.abort = self._held.abort

    def run(self, listener: RunListener, stored: bool) -> Awaitable[Answer]:
        return _Run(*self._about, listener, stored).answer(self._held)


class _Run:
    _starting: IDelayedCall | None = None

    def __init__(
        self,
        driver: HttpDriver,
        exchange: Exchange,
        worker: Worker,
        listener: RunListener,
        stored: bool,
    ) -> None:
        self._driver = driver
        self._exchange = exchange
        self._worker = worker
        self._listener = listener
        self._stored = stored
        self._clock = clock = driver.access.agent.reactor
        timeout = driver.dispatch.request_timeout_seconds
        self._finish_by = clock.seconds() + timeout
        runs_on = driver.runs_on(exchange.request) and not exchange.websocket
        self._call = WorkerCall(
            clock, driver.access.relay, timeout, runs_on, driver.has_gpus, listener
        )

    async def answer(self, held: HeldRequest | None) -> Answer:
        cancellation = self._exchange.cancellation
        cancellation.listen(self._cancelled)
        try:
            answer = await self._judge(await self._send(held))
        except BaseException as error:
            raise self._give_up(error) from None
        finally:
            cancellation.ignore(self._cancelled)
            if held is not None:
                held.abort()
            if self._starting is not None and self._starting.active():
                self._starting.cancel()
        self._call.hand_over()
        return answer

    def _cancelled(self) -> None:
        reason = self._exchange.cancellation.reason
        assert reason is not None
        self._call.interrupt(reason.error())

    def _give_up(self, error: BaseException) -> BaseException:
        """Let go of the call, and return the error as the run's caller knows it."""
        unusable = isinstance(error, (Unusable, TooLong))
        if isinstance(error, NoDescriptors):
            error = GatewayError(Cause.OVERLOADED, str(error))
        elif isinstance(error, (CallFailed, Unusable, TooLong)):
            error = as_run_failure(error)
        self._call.abandon(error if isinstance(error, RunFailed) else None, hang_up=unusable)
        if self._call.body is not None:
            self._call.body.close()
        return error

    async def _send(self, held: HeldRequest | None) -> Response:
        """Get the head of a reply, past a stale connection and passwords that are refused."""
        driver, exchange, worker = self._driver, self._exchange, self._worker
        method, url = exchange.request.method, driver.translation.url(exchange.request, worker)
        passwords, fresh = driver.access.passwords(worker.url), False
        connected = self._connected if self._stored else None
        while True:
            exchange.cancellation.check()
            if held is None or held.spoilt:
                credentials = driver.access.credentials(worker.url, passwords[0])
                headers = driver.translation.for_worker(exchange, credentials, fresh)
                head = self._call.send(method, url, headers, exchange.upload, connected)
            else:
                head, held = self._call.finish(held, connected), None
            try:
                response = await head
            except Stale:
                if not (
                    driver.capped or driver.dispatch.retry_on_failure or method in SAFE_METHODS
                ):
                    raise
                fresh = True
                continue
            if response.code != 401:
                driver.access.accepted(worker.url, passwords[0])
            if response.code != 401 or len(passwords) == 1:
                return response
            del passwords[0]
            response.request.stopProducing()

    def _connected(self) -> None:
        if not self._driver.dispatch.busy_statuses:
            self._listener.started()
        elif self._starting is None:
            self._starting = self._clock.callLater(BUSY_ANSWER_SECONDS, self._listener.started)

    async def _judge(self, response: Response) -> Answer:
        """Read as much of the reply as has to be read. Raise if it is a failure."""
        driver, exchange, call, status = self._driver, self._exchange, self._call, response.code
        body = call.open_body(response)
        exchange.record.worker_status = status
        if status in driver.dispatch.busy_statuses:
            wait = retry_after(response.fields, time.time())
            raise RunFailed(Trouble.BUSY, f"answered {status}", retry_after=wait)
        if self._stored:
            self._listener.started()
        exchange.cancellation.check()
        reply = driver.translation.for_client(exchange.request, self._worker, response, body)
        if exchange.websocket and status == 101:
            body.timeout = driver.tunnel_seconds
            call.end()
            return Answer(reply)
        if status == 101:
            raise Unusable("switched protocols unasked")
        if exchange.websocket and driver.capped and status < 300:
            raise Unusable("answered a WebSocket handshake as a plain request")
        # A 401 is about the client's credentials, unless the gateway sent some or has a contract.
        ours = status == 401 and (exchange.numeric_errors or driver.access.sends_credential)
        doubtful = driver.capped and bool(status >= 500 or ours)
        call.success = None if doubtful else status < 300
        if driver.dispatch.overlap_transfers and not doubtful and not body.ended:
            call.vacate()
        answer = await self._read(reply, body, response.fields, whole=doubtful or self._stored)
        exchange.record.worker_code = reply.code or None
        if envelopes.is_refusal(reply.code):
            call.success = False
        elif doubtful:
            raise RunFailed(Trouble.FAILED, f"answered {status}", self._if_of_use(answer))
        return answer

    async def _read(self, reply: Reply, body: ReplyBody, fields: Fields, whole: bool) -> Answer:
        driver, answer = self._driver, Answer(reply)
        if (whole or driver.offload.rewrites) and body.length != 0:
            if driver.capped:
                body.read_ahead(driver.replies, STORE_PATIENCE_SECONDS)
            body.finish_by = self._finish_by
            answer = await driver.offload.read(self._exchange, reply, body, fields, whole)
            body.finish_by = None
        elif (small := body.take_whole()) is not None:
            reply.body = small
        if driver.capped and not body.ended:
            body.read_ahead(driver.replies, 0)
        return answer

    def _if_of_use(self, answer: Answer) -> Answer | None:
        """The answer to a failed attempt, if the client should get it in want of a better one."""
        exchange, reply = self._exchange, answer.reply
        if exchange.numeric_errors:
            useful = envelopes.is_unavailable(reply.code)
        else:
            # A refusal of the gateway's key is not the client's to mend, and may quote the key.
            theirs = b"authorization" in exchange.fields and not self._driver.access.sends_own_key
            useful = reply.status != 401 or theirs
        if not useful:
            answer.discard()
        return answer if useful else None
