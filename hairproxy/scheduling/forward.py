"""Takes a request to a worker, and to another if that fails: the last step of every route."""

from collections.abc import Collection
from typing import Protocol

from hairproxy.config.schema import Config, Route
from hairproxy.errors import Cause, GatewayError, client_gone
from hairproxy.exchange import Exchange, Header, Reply
from hairproxy.http.call import BadReply, CallFailed, NotConnected, TimedOut
from hairproxy.scheduling import headers as header_rules
from hairproxy.scheduling.attempt import Attempt, Reader
from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Lease, Pool
from hairproxy.scheduling.worker import Worker


class Observer(Protocol):
    def waited(self, pool: Pool, exchange: Exchange, began: float) -> None: ...

    def attempted(
        self, pool: Pool, exchange: Exchange, attempt: Attempt, began: float, failed: bool
    ) -> None: ...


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
        target = exchange.target[len(self._stripped) :]
        target = target if target.startswith(b"/") else b"/" + target
        headers = header_rules.for_worker(exchange, self._reader.rewrites)
        if exchange.websocket:
            return await self._tunnel(exchange, target, headers)
        self._reader.require_space()
        failures: dict[Worker, CallFailed] = {}
        retries = 0
        until = self._queue_deadline(exchange)
        lease = await self._lease(exchange, until, (), ahead=exchange.resumed)
        while True:
            attempt = Attempt(pool, lease.worker, exchange, target, headers)
            failure = await self._try(exchange, attempt, lease)
            if failure is None:
                self._blame(failures, attempt.worker)
                return await self._reply(exchange, attempt)
            if attempt.put_off:
                lease = await self._lease(exchange, until, failures, ahead=True)
                continue
            failures[attempt.worker] = failure
            try:
                retries += self._retry_cost(failure, retries, len(failures))
                # An upstream that is not a pool of GPUs may have only one address to try again.
                avoid = failures if pool.capped or len(failures) < len(pool.online) else {}
                until = self._queue_deadline(exchange)
                lease = await self._lease(exchange, until, avoid, ahead=True)
            except GatewayError as error:
                if attempt.content is None:
                    raise _final(error, failure) from None
                exchange.outcome = "worker_unavailable"
                return await self._reply(exchange, attempt)
            attempt.discard()
            pool.retries += 1

    def _queue_deadline(self, exchange: Exchange) -> float:
        wait = self._pool.settings.dispatch.queue_wait_seconds
        return exchange.patient_until or self._pool.clock.seconds() + wait

    async def _lease(
        self, exchange: Exchange, until: float, tried: Collection[Worker], ahead: bool
    ) -> Lease:
        if exchange.gone:
            raise client_gone()
        pool = self._pool
        lease = None if ahead else pool.try_lease(exchange)
        if lease is not None and not pool.capped:
            return lease
        began = pool.clock.seconds()
        try:
            return lease or await pool.wait(exchange, self._priority, until, tried, ahead)
        finally:
            self._observer.waited(pool, exchange, began)

    async def _try(self, exchange: Exchange, attempt: Attempt, lease: Lease) -> CallFailed | None:
        failed = True
        try:
            await attempt.run(lease, self._reader)
            failed = False
        except CallFailed as failure:
            return failure
        finally:
            exchange.on_hang_up = None
            if attempt.call is not None:
                self._observer.attempted(self._pool, exchange, attempt, lease.started, failed)
        return None

    def _retry_cost(self, failure: CallFailed, retries: int, workers_tried: int) -> int:
        """Raise unless the request may be sent again. Return what that costs in retries."""
        pool, dispatch = self._pool, self._pool.settings.dispatch
        unseen = isinstance(failure, NotConnected) and not pool.capped
        if unseen and workers_tried < len(pool.online):
            return 0
        if dispatch.retry_on_failure and retries < dispatch.max_retries:
            return 1
        raise _unavailable()

    def _blame(self, failures: dict[Worker, CallFailed], served_by: Worker) -> None:
        for worker, failure in failures.items() if self._pool.capped else ():
            # One that was simply not running is the health check's business.
            absent = isinstance(failure, NotConnected) and worker.health.state is State.DOWN
            if not absent and worker is not served_by:
                self._pool.blame(worker)

    async def _reply(self, exchange: Exchange, attempt: Attempt) -> Reply:
        call = attempt.call
        assert call is not None
        if exchange.gone:
            call.close()
            attempt.discard()
            raise client_gone()
        headers = header_rules.for_client(call.headers, call.fields, call.status)
        if b"location" in call.fields or b"content-location" in call.fields:
            origin = self._public_origin or exchange.scheme + b"://" + exchange.host
            workers = [attempt.worker, *self._pool.workers]
            headers = header_rules.relocate(headers, workers, origin, self._stripped, exchange)
        if attempt.content is not None:
            reply = await attempt.content.reply(exchange, call.status, headers)
        else:
            whole = call.take_whole()
            reply = Reply(call.status, headers, call if whole is None else whole)
            reply.length = call.length
        reply.reason = call.reason
        return reply

    async def _tunnel(self, exchange: Exchange, target: bytes, headers: list[Header]) -> Reply:
        """A WebSocket takes no slot, so nothing else may come of asking for one."""
        pool = self._pool
        attempt = Attempt(pool, await pool.any_worker(), exchange, target, headers)
        began = pool.clock.seconds()
        try:
            call = await attempt.send()
            if pool.capped and 200 <= call.status < 300:
                raise BadReply("answered a WebSocket handshake as a plain request")
        except CallFailed as failure:
            attempt.give_up(failure)
            raise _final(_unavailable(), failure) from None
        self._observer.attempted(pool, exchange, attempt, began, False)
        if call.status == 101:
            call.timeout, call.length = self._tunnel_seconds, None
        return await self._reply(exchange, attempt)


def _unavailable() -> GatewayError:
    return GatewayError(Cause.RETRIES_SPENT, "the upstream is unavailable")


def _final(error: GatewayError, failure: CallFailed) -> GatewayError:
    if error.cause is Cause.RETRIES_SPENT and isinstance(failure, TimedOut):
        return GatewayError(Cause.UPSTREAM_TIMEOUT, "the upstream did not answer in time")
    return error
