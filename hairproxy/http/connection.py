"""HTTP/1.1 connections to one server, kept for reuse. httptools parses the replies."""

from typing import Protocol as Interface

import httptools
from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectionDone
from twisted.internet.interfaces import IHandshakeListener
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer

from hairproxy.config.values import Url
from hairproxy.headers import Fields, Header
from hairproxy.http.connect import connect
from hairproxy.http.outbox import Outbox
from hairproxy.http.tls import ClientTls
from hairproxy.http.wire import Wire
from hairproxy.runtime import Deadline, Reactor
from hairproxy.streams import CHUNK_BYTES, chunk_bytes

# Below the keep-alive of the common servers: gunicorn has 2 s, uvicorn and Node 5 s.
IDLE_SECONDS = 1.5
CLOSING_SECONDS = 5
MAX_IDLE = 1024
MAX_HEAD_BYTES = 256 * 1024
# The caller's own deadline is what ends a stalled upload.
NEVER_SECONDS = 1e9

# For a host and port, the address to call, whatever the name resolves to by then.
Pins = dict[tuple[str, int], str]


class User(Interface):
    """Whoever is using a connection."""

    def received(self, chunks: list[bytes], complete: bool) -> None: ...

    def broken(self, reason: str) -> None: ...


class Origin:
    """One server, and the idle connections to it."""

    def __init__(
        self,
        reactor: Reactor,
        url: Url,
        trust: ClientTls | None,
        pins: Pins,
        silence_seconds: float | None,
    ) -> None:
        self.pins = pins
        self.silence_seconds = silence_seconds
        self.reactor = reactor
        self.url = url
        self.trust = trust if url.scheme == "https" else None
        self.authority = url.authority.encode()
        self.idle: dict[Connection, None] = {}
        self.connections = 0
        self.outbox = Outbox(reactor)

    def reuse(self) -> "Connection | None":
        return self.idle.popitem()[0] if self.idle else None

    def connect(self, timeout: float) -> "Deferred[Connection]":
        connection = Connection(self)
        url = self.url
        pin = self.pins.get((url.host, url.port))
        connecting = connect(self.reactor, url.host, url.port, self.trust, connection, timeout, pin)
        connecting.addCallback(lambda _: connection.ready)
        return connecting.addTimeout(timeout, self.reactor)


@implementer(IHandshakeListener)
class Connection(Protocol):
    wire: Wire
    user: User | None = None

    # The reply in hand. `status` is 0 until its head is whole.
    status = 0
    reason = b""
    headers: list[Header]
    fields: Fields
    heard = False

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._bodiless = self._complete = self._reusable = self._tunnel = False
        self._unparsed_left = 0
        self._overhead = 0
        self.ready: Deferred[Connection] = Deferred(lambda _: self.wire.abort())
        self.deadline = Deadline(origin.reactor, self._expired)

    def connectionMade(self) -> None:
        self._origin.connections += 1
        self.wire = Wire(self.transport, self._origin.reactor, NEVER_SECONDS)
        if self._origin.silence_seconds is not None:
            self.wire.keep_asking(self._origin.silence_seconds)
        if not self.wire.secure:
            self.handshakeCompleted()

    def handshakeCompleted(self) -> None:
        self.ready.callback(self)

    def expect_reply(self, user: User, bodiless: bool) -> None:
        self.deadline.clear()
        self.wire.begin_turn()
        self.wire.read_up_to(chunk_bytes(self._origin.connections))
        self.user = user
        self._bodiless = bodiless
        self._complete = self.heard = False
        self._overhead = 0
        self._forget_head()

    def finish(self, reusable: bool) -> None:
        """The user has its whole reply."""
        self.user = None
        self.wire.resume_reading()
        idle = self._origin.idle
        if reusable and self._reusable and self.wire.open and len(idle) < MAX_IDLE:
            idle[self] = None
            self.deadline.after(IDLE_SECONDS)
        else:
            self.close()

    def close(self) -> None:
        self._origin.idle.pop(self, None)
        self._reusable = False
        if self.wire.open:
            self.wire.close()
            self.deadline.after(CLOSING_SECONDS)

    def drop(self) -> None:
        self.user = None
        self.deadline.close()
        self.wire.abort()

    def dataReceived(self, data: bytes) -> None:
        user = self.user
        if user is None:
            # Nobody asked; a server may announce that it is closing with a 408.
            self._origin.idle.pop(self, None)
            return self.wire.abort()
        self.heard = True
        if self._tunnel:
            return user.received([data], False)
        if self._unparsed_left:
            return self._receive_unparsed(user, data)
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._tunnel, self._complete = True, False
            self._chunks = [rest] if (rest := data[upgrade.args[0] :]) else []
        except httptools.HttpParserError as error:
            self._reusable = False
            if not self._complete:
                return user.broken(f"the reply is not HTTP ({error})")
        if self._overhead > MAX_HEAD_BYTES:
            return user.broken(f"the reply has over {MAX_HEAD_BYTES} bytes of headers")
        if not self.status:
            return None
        if self.fields.get(b"transfer-encoding", b"chunked").strip().lower() != b"chunked":
            return user.broken("the reply has a Transfer-Encoding other than chunked")
        chunks, self._chunks = self._chunks, []
        if not self._complete and not self._tunnel and b"content-length" in self.fields:
            # The parser would copy each piece of a long body, so it is left out of the rest.
            self._unparsed_left = int(self.fields[b"content-length"]) - sum(map(len, chunks))
        if self._unparsed_left or self._bodiless:
            self._parser = httptools.HttpResponseParser(self)
        if len(chunks) > 1 and len(data) < len(chunks) * CHUNK_BYTES // 4:
            chunks = [b"".join(chunks)]
        return user.received(chunks, self._complete)

    def _receive_unparsed(self, user: User, data: bytes) -> None:
        if len(data) > self._unparsed_left:
            data, self._reusable = data[: self._unparsed_left], False
        self._unparsed_left -= len(data)
        user.received([data], not self._unparsed_left)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._origin.connections -= 1
        self._origin.idle.pop(self, None)
        self.deadline.close()
        self._reusable = False
        self.wire.lost()
        if not self.ready.called:
            self.ready.errback(reason)
        elif self.user is None:
            pass
        elif self._tunnel or (self._ends_with_close() and reason.check(ConnectionDone)):
            self.user.received([], True)
        elif self.status:
            self.user.broken("the connection closed in mid-reply")
        else:
            self.user.broken("the connection closed before a reply")

    def _ends_with_close(self) -> bool:
        framed = b"transfer-encoding" in self.fields or b"content-length" in self.fields
        return bool(self.status) and not framed

    def _expired(self) -> None:
        if self.user is not None:
            self.user.broken("nobody read the reply")
        elif self._reusable:
            self.close()
        else:
            self.drop()

    def _forget_head(self) -> None:
        self.status, self.reason, self.headers, self.fields = 0, b"", [], {}

    # Callbacks of the parser.

    def on_status(self, reason: bytes) -> None:
        if self._complete:
            raise ValueError("a second reply")
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Trailers are dropped.
            self.headers.append((name, value))
            self.fields[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._complete:
            raise ValueError("a second reply")
        status = self._parser.get_status_code()
        if status < 200 and status != 101:
            return self._forget_head()
        self.status = status
        self._overhead = 0
        self._reusable = self._parser.should_keep_alive()
        self._complete = self._bodiless
        return None

    def on_body(self, chunk: bytes) -> None:
        if self._complete:
            raise ValueError("a body in reply to HEAD")
        self._overhead = 0
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)
