"""Takes a request to a worker, and to another if that fails: the last step of every route."""

from typing import Protocol

from hairproxy.config.schema import Config, Route
from hairproxy.errors import UNAVAILABLE_CODE, Cause, GatewayError, client_gone
from hairproxy.exchange import Exchange, Header, Reply, Span, random_hex
from hairproxy.net.call import (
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
from hairproxy.net.client import request_head, send
from hairproxy.upstream import headers as header_rules
from hairproxy.upstream.health import State
from hairproxy.upstream.pool import Lease, Pool
from hairproxy.upstream.worker import Worker, token_header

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


class Observer(Protocol):
    def waited(self, pool: Pool, seconds: float) -> None: ...

    def attempted(self, pool: Pool, seconds: float) -> None: ...


class _Busy(CallFailed):
    pass


class _Refused(CallFailed):
    """A 401 or a 5xx. `own` is the reply if it carries the worker's own 1007."""

    def __init__(self, call: Call, own: Content | None) -> None:
        super().__init__(f"answered {call.status}")
        self.call = call
        self.own = own


class Forwarder:
    def __init__(
        self,
        pool: Pool,
        route: Route,
        stripped: bytes,
        reader: Reader,
        observer: Observer,
        config: Config,
    ) -> None:
        self._pool = pool
        self._priority = route.priority
        self._stripped = stripped
        self._reader = reader
        self._observer = observer
        self._public_origin = config.public_base_url and config.public_base_url.origin.encode()
        self._tunnel_seconds = config.limits.tunnel_idle_seconds

    async def __call__(self, exchange: Exchange) -> Reply:
        pool = self._pool
        exchange.upstream = pool.name
        headers = header_rules.for_worker(exchange, self._reader.rewrites)
        if exchange.websocket:
            return await self._tunnel(exchange, headers)
        self._reader.require_space()
        failures: dict[Worker, CallFailed] = {}
        retries = 0
        until = self._queue_deadline(exchange)
        lease = pool.try_lease(exchange) if not exchange.gone else None
        if lease is None:
            lease = await self._wait(exchange, until, {}, ahead=exchange.resumed)
        elif pool.capped:
            self._observer.waited(pool, 0)
        while True:
            try:
                call, content = await self._attempt(exchange, lease, headers)
                break
            except _Busy:
                lease = await self._wait(exchange, until, failures, ahead=True)
                continue
            except CallFailed as error:
                failure = failures[lease.worker] = error
            try:
                retries += self._require_retry(exchange, failure, retries, len(failures))
                # An upstream that is not a pool of GPUs may have only one address to try again.
                avoid = failures if pool.capped or len(failures) < len(pool.online) else {}
                until = self._queue_deadline(exchange)
                lease = await self._wait(exchange, until, avoid, ahead=True)
            except GatewayError as error:
                if isinstance(failure, _Refused) and failure.own and not exchange.gone:
                    exchange.outcome = "worker_unavailable"
                    return await self._reply(exchange, failure.call, failure.own)
                raise _final(error, failure) from None
            finally:
                if isinstance(failure, _Refused) and failure.own:
                    failure.own.discard()
            pool.retries += 1
        for worker, failure in failures.items() if pool.capped else ():
            # One that was simply not running is the health check's business.
            if not (isinstance(failure, NotConnected) and worker.health.state is State.DOWN):
                pool.blame(worker)
        return await self._reply(exchange, call, content)

    def _queue_deadline(self, exchange: Exchange) -> float:
        wait = self._pool.settings.dispatch.queue_wait_seconds
        return exchange.patient_until or self._pool.clock.seconds() + wait

    async def _wait(
        self, exchange: Exchange, until: float, tried: dict[Worker, CallFailed], ahead: bool
    ) -> Lease:
        if exchange.gone:
            raise client_gone()
        pool = self._pool
        began = pool.clock.seconds()
        try:
            return await pool.wait(exchange, self._priority, until, tried.keys(), ahead)
        finally:
            now = pool.clock.seconds()
            exchange.queue_seconds += now - began
            self._observer.waited(pool, now - began)
            if exchange.trace is not None and exchange.trace.spans is not None:
                exchange.trace.spans.append(Span("queue wait", random_hex(8), began, now, {}))

    def _require_retry(
        self, exchange: Exchange, failure: CallFailed, retries: int, workers_tried: int
    ) -> int:
        """Raise unless the request may be sent again. Return what that costs in retries."""
        pool, dispatch = self._pool, self._pool.settings.dispatch
        if isinstance(failure, NotConnected) and not pool.capped:
            if workers_tried < len(pool.online):
                return 0
        if dispatch.retry_on_failure and retries < dispatch.max_retries:
            return 1
        raise GatewayError(Cause.RETRIES_SPENT, "the upstream is unavailable")

    async def _attempt(
        self, exchange: Exchange, lease: Lease, headers: list[Header]
    ) -> tuple[Call, Content | None]:
        """Run the request on one worker. However it ends, the lease ends with the worker's job."""
        pool, worker = self._pool, lease.worker
        span_id = random_hex(8) if exchange.trace and exchange.trace.spans is not None else None
        calls: list[Call] = []
        try:
            self._reader.require_space()
            if exchange.before_attempt is not None:
                await exchange.before_attempt()
            exchange.worker = worker.url
            exchange.attempts += 1
            call = await self._send(exchange, worker, headers, span_id, calls)
            if call.status in pool.settings.dispatch.busy_statuses:
                pool.rest(worker)
                raise _Busy(f"answered {call.status}")
            content = await self._judge(exchange, call)
            if pool.capped:
                pool.succeeded(lease, exchange.route, call.status < 300 and content is not None)
            span_failed = False
            return call, content
        except BaseException as error:
            span_failed = True
            if calls:
                if not isinstance(error, (TimedOut, _Busy, _Refused)):
                    calls[-1].grace = 0
                calls[-1].close()
            if isinstance(error, Abandoned):
                raise client_gone() from None
            if isinstance(error, NoDescriptors):
                raise GatewayError(Cause.OVERLOADED, str(error)) from None
            if isinstance(error, CallFailed) and not isinstance(error, _Busy):
                exchange.detail = f"{worker.url}: {error}"
                if pool.capped:
                    pool.failed(worker, f"failed a request: {error}")
            raise
        finally:
            exchange.on_hang_up = None
            if not calls:
                lease.release()
            else:
                now = pool.clock.seconds()
                self._observer.attempted(pool, now - lease.started)
                if span_id and exchange.trace and exchange.trace.spans is not None:
                    about: dict[str, str | int] = {
                        "worker": worker.url,
                        "http.response.status_code": calls[-1].status,
                    }
                    span = Span("attempt", span_id, lease.started, now, about, span_failed)
                    exchange.trace.spans.append(span)
                streaming = pool.capped and not span_failed
                calls[-1].when_ended(lambda: self._ended(lease, calls[-1], streaming))

    def _ended(self, lease: Lease, call: Call, streaming: bool) -> None:
        if streaming and isinstance(call.failure, (Cut, TimedOut)):
            self._pool.failed(lease.worker, f"failed a request: {call.failure}")
        lease.release()

    async def _send(
        self,
        exchange: Exchange,
        worker: Worker,
        headers: list[Header],
        span_id: bytes | None,
        calls: list[Call],
    ) -> Call:
        """Get the head of a reply, past a stale connection and passwords that are refused."""
        settings = self._pool.settings
        dispatch = settings.dispatch
        target = exchange.target[len(self._stripped) :]
        target = worker.base_path + (target if target.startswith(b"/") else b"/" + target)
        host = exchange.host if settings.preserve_host else worker.origin.authority
        headers = [(b"Host", host), *headers]
        if trace := exchange.trace:
            parent = span_id or trace.parent or trace.span_id
            headers.append((b"traceparent", b"00-%b-%b-%b" % (trace.id, parent, trace.flags)))
            if trace.state:
                headers.append((b"tracestate", trace.state))
        passwords = worker.passwords(settings.shared_password)
        reuse = not exchange.websocket
        while True:
            head = request_head(exchange.method, target, headers + token_header(passwords[0]))
            call = Call(worker.origin, head, dispatch.request_timeout_seconds, reuse)
            calls.append(call)
            if dispatch.on_disconnect == "finish" and not exchange.websocket:
                call.grace = dispatch.request_timeout_seconds
            elif exchange.gone:
                raise Abandoned
            else:
                exchange.on_hang_up = call.close
            try:
                await send(call, exchange.method, exchange.upload)
            except Stale:
                if not (settings.capped or dispatch.retry_on_failure):
                    if exchange.method not in SAFE_METHODS:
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

    async def _judge(self, exchange: Exchange, call: Call) -> Content | None:
        """Read the reply if it has to be rewritten or judged; raise if it is a failure."""
        if call.status == 101:
            raise BadReply("switched protocols unasked")
        reader = self._reader
        doubtful = self._pool.capped and (call.status == 401 or call.status >= 500)
        content = None
        readable = exchange.method != b"HEAD" and call.status not in (204, 206, 304)
        if (doubtful or reader.rewrites) and readable and reader.can_read(call):
            call.finish_by = call.started + call.timeout
            content = await reader.read(call)
        if doubtful:
            code = content.code if content else None
            if code == UNAVAILABLE_CODE:
                raise _Refused(call, content)
            if code not in BUSINESS_CODES:
                if content is not None:
                    content.discard()
                raise _Refused(call, None)
        return content

    async def _reply(self, exchange: Exchange, call: Call, content: Content | None) -> Reply:
        if exchange.gone:
            call.close()
            if content is not None:
                content.discard()
            raise client_gone()
        headers = header_rules.for_client(call.headers, call.fields, call.status)
        if b"location" in call.fields or b"content-location" in call.fields:
            origin = self._public_origin or exchange.scheme + b"://" + exchange.host
            headers = header_rules.relocate(headers, self._pool.workers, origin, self._stripped)
        if content is not None:
            reply = await content.reply(exchange, call.status, headers)
        else:
            whole = call.take_whole()
            reply = Reply(call.status, headers, call if whole is None else whole)
            reply.length = call.length
        reply.reason = call.reason
        return reply

    async def _tunnel(self, exchange: Exchange, headers: list[Header]) -> Reply:
        """A WebSocket takes no slot, so nothing else may come of asking for one."""
        pool = self._pool
        worker = await pool.any_worker()
        exchange.worker, exchange.attempts = worker.url, 1
        calls: list[Call] = []
        try:
            call = await self._send(exchange, worker, headers, None, calls)
            if pool.capped and 200 <= call.status < 300:
                raise BadReply("answered a WebSocket handshake as a plain request")
        except CallFailed as failure:
            calls[-1].close()
            exchange.detail = f"{worker.url}: {failure}"
            error = GatewayError(Cause.RETRIES_SPENT, "the upstream is unavailable")
            raise client_gone() if exchange.gone else _final(error, failure) from None
        if call.status == 101:
            call.timeout, call.length = self._tunnel_seconds, None
        return await self._reply(exchange, call, None)


def _final(error: GatewayError, failure: CallFailed) -> GatewayError:
    if error.cause is Cause.RETRIES_SPENT and isinstance(failure, TimedOut):
        return GatewayError(Cause.UPSTREAM_TIMEOUT, "the upstream did not answer in time")
    return error
