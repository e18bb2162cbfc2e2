"""Writes one reply to a client: whole, streamed, from a file, or as a tunnel."""

import time
from collections.abc import Awaitable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure
from twisted.web import http, server

from hairproxy.api.channel import Channel
from hairproxy.api.parsing import Unframed
from hairproxy.errors import Cause, GatewayError, internal_error
from hairproxy.exchange import Exchange, Reply
from hairproxy.http.call import Call, CallFailed
from hairproxy.runtime import log, spawn
from hairproxy.storage.asyncstore import FileStream
from hairproxy.streams import CHUNK_BYTES, Stream, Whole

if TYPE_CHECKING:
    from hairproxy.api.site import Front


@lru_cache(1)
def _date_line(second: int) -> bytes:
    return b"Date: %b\r\n" % http.datetimeToString(second)


class Request(server.Request):
    """What Klein's handlers are given. The headers and the body are on its `exchange`."""

    def __init__(self, channel: Channel, exchange: Exchange) -> None:
        super().__init__(channel, parsePOSTFormSubmission=False)  # type: ignore[no-untyped-call]
        self.exchange = exchange
        self.method, self.uri, self.path = exchange.method, exchange.target, exchange.path
        self.head = channel.head
        self._channel = channel
        self._front: Front = channel.site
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
            log.failure("request {id} failed", failure, id=self.exchange.id)
            self.refuse(internal_error())

    def refuse(self, error: GatewayError) -> None:
        self._send(self._front.refusal(self.exchange, error))

    def _crashed(self, failure: Failure) -> None:
        log.failure("request {id} failed while it was answered", failure, id=self.exchange.id)
        self._channel.wire.abort()
        if self._channel.exchange is self.exchange:
            self.exchange.outcome = Cause.INTERNAL.label
            self._end(Cause.INTERNAL.status)

    def _send(self, reply: Reply) -> None:
        exchange, body, status = self.exchange, reply.body, reply.status
        self._front.decorate(exchange, reply)
        if exchange.gone or exchange.method == b"HEAD" or status in (204, 304):
            known = len(body) or None if isinstance(body, bytes) else body.length
            if not isinstance(body, bytes):
                body.close()
            if exchange.gone:
                exchange.outcome = Cause.CLIENT_GONE.label
                return self._end(Cause.CLIENT_GONE.status)
            length = known if reply.length is None else reply.length
            self._channel.wire.write(self._head(reply, None if status == 204 else length, False))
        elif isinstance(body, bytes) and len(body) <= CHUNK_BYTES:
            self._channel.wire.write(self._head(reply, len(body), True) + body)
        else:
            stream = Whole(body) if isinstance(body, bytes) else body
            Deferred.fromCoroutine(self._relay(reply, stream)).addErrback(self._crashed)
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
        try:
            wire.write(self._head(reply, body.length, True))
            if isinstance(body, Call):
                exchange.on_hang_up = body.close
                if reply.status == 101:
                    spawn(self._tunnel_up(body))
            if isinstance(body, FileStream) and body.stored.descriptor and not wire.secure:
                await self._send_file(body, body.stored.descriptor)
            else:
                await self._send_pieces(body)
        except (CallFailed, GatewayError, OSError, EOFError) as error:
            if wire.open:
                self._cut(error, framed=self._chunked or body.length is not None)
        finally:
            body.close()
        if not wire.open and exchange.outcome == "ok" and reply.status != 101:
            exchange.outcome = Cause.CLIENT_GONE.label
        self._end(reply.status)

    async def _send_pieces(self, body: Stream) -> None:
        wire = self._channel.wire
        while wire.open and (piece := await body.read()):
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
        self.exchange.outcome = "reply_cut"
        self.exchange.detail = f"{self.exchange.worker or 'storage'}: {error}"
        self._keep_alive = False
        if not framed:
            self._channel.wire.abort()

    async def _tunnel_up(self, call: Call) -> None:
        try:
            while piece := await self._channel.read_body(Unframed(), None):
                if writing := call.write(piece):
                    await writing
        except GatewayError:
            call.close()

    def _end(self, status: int) -> None:
        self.exchange.release()
        self._channel.request_done(self._keep_alive)
        self._front.ended(self.exchange, status)
