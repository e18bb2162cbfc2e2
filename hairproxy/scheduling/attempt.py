"""One request on one worker: sending it, judging the reply, and ending the lease."""

from typing import Protocol

from hairproxy.errors import UNAVAILABLE_CODE, Cause, GatewayError, client_gone
from hairproxy.exchange import Exchange, Header, Reply
from hairproxy.http.call import (
    Abandoned,
    BadReply,
    Call,
    CallFailed,
    Cut,
    NoDescriptors,
    NotConnected,
    Stale,
    TimedOut,
)
from hairproxy.http.client import request_head, send
from hairproxy.scheduling.pool import Lease, Pool
from hairproxy.scheduling.worker import Worker, token_header

BUSINESS_CODES = range(1001, 1009)
# Requests that change nothing, and so may be sent again even if they were received.
SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"TRACE")


class Content(Protocol):
    """A JSON reply that has been read to its end."""

    @property
    def code(self) -> int | None: ...

    async def reply(self, exchange: Exchange, status: int, headers: list[Header]) -> Reply: ...

    def discard(self) -> None: ...


class Reader(Protocol):
    rewrites: bool

    def require_space(self) -> None: ...

    def can_read(self, call: Call) -> bool: ...

    async def read(self, call: Call) -> Content: ...


class Busy(CallFailed):
    """The worker answered one of `busy_statuses`."""


class Refused(CallFailed):
    """The worker answered 401 or 5xx, with no business code that is final."""


class Attempt:
    call: Call | None = None
    # After a failure, it is kept only if it is the worker's own 1007.
    content: Content | None = None
    # It never ran, and waits for its turn again at no cost in retries.
    put_off = False

    def __init__(
        self, pool: Pool, worker: Worker, exchange: Exchange, target: bytes, headers: list[Header]
    ) -> None:
        self.worker = worker
        self.span_id = exchange.trace.new_span_id() if exchange.trace else None
        self._pool = pool
        self._exchange = exchange
        self._target = worker.base_path + target
        self._headers = headers

    async def run(self, lease: Lease, reader: Reader) -> None:
        """Raise CallFailed for a failed attempt. The lease ends only with the worker's job."""
        exchange = self._exchange
        answered = False
        try:
            reader.require_space()
            if exchange.before_attempt is not None:
                await exchange.before_attempt()
            await self._judge(await self.send(), reader)
            answered = True
        except BaseException as error:
            self.give_up(error)
            # A job waits out a pool that has gone, even one that is not yet known to have.
            absent = isinstance(error, NotConnected) and exchange.patient_until is not None
            self.put_off = absent or isinstance(error, Busy)
            if self.put_off:
                self._pool.rest(self.worker)
            if self._pool.capped and isinstance(error, CallFailed) and not isinstance(error, Busy):
                self._take_worker_out(error)
            raise
        finally:
            if self.call is None:
                lease.release()
            else:
                self.call.when_ended(lambda: self._ended(lease, answered))

    def give_up(self, error: BaseException) -> None:
        """Let go of the call. If the fault is not the worker's, raise whose it is."""
        if self.call is not None:
            # A worker that is still computing, or answering properly, is let finish.
            if not isinstance(error, (TimedOut, Busy, Refused)):
                self.call.grace = 0
            self.call.close()
        if isinstance(error, Abandoned):
            raise client_gone() from None
        if isinstance(error, NoDescriptors):
            raise GatewayError(Cause.OVERLOADED, str(error)) from None
        if isinstance(error, CallFailed) and not isinstance(error, Busy):
            self._exchange.detail = f"{self.worker.url}: {error}"

    def _take_worker_out(self, failure: CallFailed) -> None:
        self._pool.failed(self.worker, f"failed a request: {failure}")

    def _ended(self, lease: Lease, answered: bool) -> None:
        call = self.call
        assert call is not None
        if answered and self._pool.capped:
            if isinstance(call.failure, (Cut, TimedOut)):  # In mid-stream.
                self._take_worker_out(call.failure)
            elif call.failure is None:
                refusal = self.content is not None and self.content.code in BUSINESS_CODES
                self._pool.answered(lease, self._exchange.route, call.status < 300 and not refusal)
        lease.release()

    async def send(self) -> Call:
        """Get the head of a reply, past a stale connection and passwords that are refused."""
        exchange, worker, settings = self._exchange, self.worker, self._pool.settings
        dispatch = settings.dispatch
        exchange.worker = worker.url
        exchange.attempts += 1
        host = exchange.host if settings.preserve_host else worker.origin.authority
        headers = [(b"Host", host), *self._headers]
        if exchange.trace is not None:
            headers += exchange.trace.headers(self.span_id)
        passwords = worker.passwords(settings.shared_password)
        reuse = not exchange.websocket
        while True:
            head = request_head(exchange.method, self._target, headers + token_header(passwords[0]))
            self.call = call = Call(worker.origin, head, dispatch.request_timeout_seconds, reuse)
            if dispatch.on_disconnect == "finish" and not exchange.websocket:
                call.grace = dispatch.request_timeout_seconds
            elif exchange.gone:
                raise Abandoned
            else:
                exchange.on_hang_up = call.close
            try:
                await send(call, exchange.method, exchange.upload)
            except Stale:
                allowed = settings.capped or dispatch.retry_on_failure
                if not allowed and exchange.method not in SAFE_METHODS:
                    raise
                reuse = False
                continue
            if call.status != 401:
                worker.accepted_password = passwords[0]
            if call.status != 401 or len(passwords) == 1:
                return call
            del passwords[0]
            call.grace = 0
            call.close()

    async def _judge(self, call: Call, reader: Reader) -> None:
        """Read the reply if it has to be rewritten or judged; raise if it is a failure."""
        pool, status = self._pool, call.status
        if status == 101:
            raise BadReply("switched protocols unasked")
        if status in pool.settings.dispatch.busy_statuses:
            raise Busy(f"answered {status}")
        doubtful = pool.capped and (status == 401 or status >= 500)
        readable = self._exchange.method != b"HEAD" and status not in (204, 206, 304)
        if (doubtful or reader.rewrites) and readable and reader.can_read(call):
            call.finish_by = call.started + call.timeout
            self.content = await reader.read(call)
        if doubtful:
            code = self.content.code if self.content else None
            if code not in BUSINESS_CODES:
                self.discard()
            if code not in BUSINESS_CODES or code == UNAVAILABLE_CODE:
                raise Refused(f"answered {status}")

    def discard(self) -> None:
        if self.content is not None:
            self.content.discard()
            self.content = None
