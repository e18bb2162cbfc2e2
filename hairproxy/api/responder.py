"""Writes one reply to a client: whole, streamed, from a file, or as a tunnel."""

import time
from collections.abc import Awaitable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure
from twisted.web import http, server

from hairproxy.cancellation import Reason
from hairproxy.errors import Cause, GatewayError, internal_error
from hairproxy.exchange import Exchange, Reply
from hairproxy.http.channel import Channel
from hairproxy.http.failures import CallFailed
from hairproxy.http.parsing import Unframed
from hairproxy.images.edits import Unusable
from hairproxy.runtime import log, spawn
from hairproxy.storage.asyncstore import FileStream
from hairproxy.streams import CHUNK_BYTES, Stream, as_stream, chunk_bytes

if TYPE_CHECKING:
    from hairproxy.api.site import GatewaySite


@runtime_checkable
class Tunnel(Protocol):
    """The body of a 101, which also takes what the client sends."""

    def write(self, data: bytes, /) -> Awaitable[None] | None:
        """What is returned must be waited for before the next call."""

    def close(self) -> None: ...


@lru_cache(1)
def _date_line(second: int) -> bytes:
    return b"Date: %b\r\n" % http.datetimeToString(second)


class Responder(server.Request):
    """The `request` that Klein's handlers are given. What was asked is on its `exchange`."""

    def __init__(self, site: "GatewaySite", channel: Channel, exchange: Exchange) -> None:
        super().__init__(channel, parsePOSTFormSubmission=False)  # type: ignore[no-untyped-call]
        self.exchange = exchange
        request = exchange.request
        self.method, self.uri, self.path = request.method, request.target, request.path
        self.head = channel.head
        self._channel = channel
        self._site = site
        self._keep_alive = self._chunked = False

    def answer(self, answer: Reply | Awaitable[Reply]) -> None:
        if isinstance(answer, Reply):
            return self._send(answer)
        pending: Any = answer
        pending = pending if isinstance(pending, Deferred) else Deferred.fromCoroutine(pending)
        pending.addCallbacks(self._send, self.fail).addErrback(self._crashed)
        return None

    def fail(self, failure: Failure) -> None:
        if isinstance(failure.value, GatewayError):
            self.refuse(failure.value)
        else:
            log.failure("request {id} failed", failure, id=self.exchange.request.id)
            self.refuse(internal_error())

    def refuse(self, error: GatewayError) -> None:
        self._send(self._site.refusal(self.exchange, error))

    def _crashed(self, failure: Failure) -> None:
        log.failure(
            "request {id} failed while it was answered", failure, id=self.exchange.request.id
        )
        self._channel.wire.abort()
        if self._channel.exchange is self.exchange:
            self.exchange.record.outcome = Cause.INTERNAL.label
            self._end(Cause.INTERNAL.status)

    def _send(self, reply: Reply) -> None:
        exchange = self.exchange
        self._site.decorate(exchange, reply)
        body, status = reply.body, reply.status
        gone = exchange.cancellation.reason is Reason.CLIENT_LEFT
        if gone or self.method == b"HEAD" or status in (204, 304):
            known = len(body) or None if isinstance(body, bytes) else body.length
            reply.discard()
            if gone:
                exchange.record.outcome = Cause.CLIENT_GONE.label
                return self._end(Cause.CLIENT_GONE.status)
            length = known if reply.length is None else reply.length
            self._channel.wire.write(self._head(reply, None if status == 204 else length, False))
        elif isinstance(body, bytes) and len(body) <= CHUNK_BYTES:
            self._site.outbox.send(self._channel.wire, self._head(reply, len(body), True) + body)
        else:
            Deferred.fromCoroutine(self._relay(reply, as_stream(body))).addErrback(self._crashed)
            return None
        return self._end(status)

    def _head(self, reply: Reply, length: int | None, has_body: bool) -> bytes:
        status, http_11 = reply.status, self.head.http_11
        reason = reply.reason or http.RESPONSES.get(status, b"")
        lines = b"\r\n".join(map(b": ".join, reply.headers))
        self._keep_alive = self._channel.can_keep_alive() and status != 101
        framing = b""
        if length is not None:
            framing = b"Content-Length: %d\r\n" % length
        elif has_body and status != 101:
            self._chunked = http_11
            self._keep_alive &= http_11
            framing = b"Transfer-Encoding: chunked\r\n" if http_11 else b""
        if not self._keep_alive and status != 101:
            framing += b"Connection: close\r\n"
        elif not http_11:
            framing += b"Connection: keep-alive\r\n"
        if b"\ndate:" not in b"\n" + lines.lower():
            framing += _date_line(int(time.time()))
        return b"HTTP/1.1 %d %b\r\n%b\r\n%b\r\n" % (status, reason, lines, framing)

    async def _relay(self, reply: Reply, body: Stream) -> None:
        exchange, wire = self.exchange, self._channel.wire
        self._site.relaying += 1
        try:
            wire.write(self._head(reply, body.length, True))
            if reply.source is not None:
                exchange.cancellation.listen(reply.source.close)
            if reply.status == 101 and isinstance(body, Tunnel):
                spawn(self._tunnel_up(body))
            if isinstance(body, FileStream) and body.stored.descriptor and not wire.secure:
                await self._send_file(body, body.stored.descriptor)
            else:
                await self._send_pieces(body)
        except (CallFailed, Unusable, GatewayError, OSError, EOFError) as error:
            if wire.open:
                self._cut(error, framed=self._chunked or body.length is not None)
        finally:
            self._site.relaying -= 1
            body.close()
        if not wire.open and exchange.record.outcome == "ok" and reply.status != 101:
            exchange.record.outcome = Cause.CLIENT_GONE.label
        self._end(reply.status)

    async def _send_pieces(self, body: Stream) -> None:
        wire = self._channel.wire
        while wire.open and (piece := await body.read(chunk_bytes(self._site.relaying))):
            wire.write(b"%x\r\n%b\r\n" % (len(piece), piece) if self._chunked else piece)
            if wire.congested:
                await wire.drained()
        if self._chunked:
            wire.write(b"0\r\n\r\n")

    async def _send_file(self, body: FileStream, descriptor: int) -> None:
        wire = self._channel.wire
        while wire.open:
            offset, count = await body.next_extent()
            if not count:
                break
            await wire.send_file(descriptor, offset, count)

    def _cut(self, error: Exception, framed: bool) -> None:
        """A framed body shows that it is short; otherwise only a reset can."""
        self.exchange.record.outcome = "reply_cut"
        self.exchange.record.detail = f"{self.exchange.record.worker or 'storage'}: {error}"
        self._keep_alive = False
        if not framed:
            self._channel.wire.abort()

    async def _tunnel_up(self, tunnel: Tunnel) -> None:
        try:
            while piece := await self._channel.read_body(Unframed(), CHUNK_BYTES, None):
                if writing := tunnel.write(piece):
                    await writing
        except GatewayError:
            tunnel.close()

    def _end(self, status: int) -> None:
        self.exchange.release()
        self._channel.request_done(self._keep_alive)
        self._site.ended(self.exchange, status)
