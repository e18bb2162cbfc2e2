"""One client's connection: it reads requests one at a time, and holds every deadline on them.

A request is handed on as soon as its head is in. Its body stays unread until a stage asks for it,
so a refusal costs no upload and takes the place of `100 Continue`.
"""

from typing import Any
from typing import Protocol as Interface

from twisted.internet.defer import Deferred
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from hairproxy.cancellation import Reason
from hairproxy.config.schema import Limits
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange
from hairproxy.http.parsing import MAX_HEAD_BYTES, REQUEST_LINE, Framing, Head, head_end
from hairproxy.http.wire import Wire
from hairproxy.runtime import Deadline, Reactor
from hairproxy.streams import CHUNK_BYTES

# After our last answer, input is read and dropped for this long, so that a client that is still
# sending gets to read the answer and not a reset.
LINGER_IDLE_SECONDS, LINGER_SECONDS = 5, 60
# At a stop, a request that is already on its way is still served.
STOP_GRACE_SECONDS = 0.5


class Server(Interface):
    reactor: Reactor
    stopping: bool

    @property
    def limits(self) -> Limits: ...

    def connected(self, channel: "Channel") -> bool:
        """Return whether the connection is within the cap."""

    def disconnected(self, channel: "Channel") -> None: ...

    def identify(self, channel: "Channel") -> Exchange:
        """Make an exchange of the channel's head."""

    def serve(
        self, channel: "Channel", exchange: Exchange, refusal: GatewayError | None
    ) -> None: ...


class Channel(Protocol):
    site: Server
    wire: Wire
    exchange: Exchange | None = None

    _buffer = b""
    _searched = 0
    _reader: Deferred[None] | None = None
    _linger_until: float | None = None
    _paused = _between_requests = _settling = False

    def connectionMade(self) -> None:
        site = self.site
        transport: Any = self.transport
        self.head = Head()
        self.wire = Wire(transport, site.reactor, site.limits.write_idle_seconds)
        self._peer, self._host = transport.getPeer(), transport.getHost()
        self._deadline = Deadline(site.reactor, self._expired)
        self._deadline.after(site.limits.header_seconds)
        self.admitted = site.connected(self)

    def getPeer(self) -> Any:
        return self._peer

    def getHost(self) -> Any:
        return self._host

    @property
    def busy(self) -> bool:
        """Whether a stop should wait for this connection."""
        if self._linger_until is not None:
            return self.wire.backlog
        return self.exchange is None or not self.exchange.websocket

    def wind_down(self) -> None:
        if self.exchange is None and not self._buffer and not self._settling:
            self._deadline.after(STOP_GRACE_SECONDS)

    def dataReceived(self, data: bytes) -> None:
        if self._linger_until is not None:
            left = self._linger_until - self.site.reactor.seconds()
            return self._deadline.after(min(left, LINGER_IDLE_SECONDS))
        self._buffer += data
        if self._reader is not None:
            self._wake_reader()
        elif self.exchange is None and not self._settling:
            self._read_head()
        # Reading goes on while a request waits, because that is how a hang-up is seen.
        framing = self.head.framing
        unread = framing is not None and not framing.done and self._reader is None
        if (unread or len(self._buffer) > MAX_HEAD_BYTES) and self._linger_until is None:
            self._paused = True
            self.wire.pause_reading()
        return None

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._deadline.close()
        self._buffer = b""
        self.site.disconnected(self)
        if self.exchange is not None:
            self.exchange.cancellation.cancel(Reason.CLIENT_LEFT)
        self.wire.lost()
        self._wake_reader()

    def _read_head(self) -> None:
        buffer = self._buffer.lstrip(b"\r\n")
        try:
            end = head_end(buffer, self._searched)
            if not end:
                self._buffer, self._searched = buffer, len(buffer)
                if self._between_requests and buffer:
                    self._between_requests = False
                    self._deadline.after(self.site.limits.header_seconds)
                return self._resume()
            self.head.parse(buffer[:end])
        except GatewayError as error:
            return self._refuse_head(error)
        self._buffer, self._searched = buffer[end:], 0
        if len(self._buffer) <= MAX_HEAD_BYTES:
            self._resume()
        return self._begin(None)

    def _refuse_head(self, error: GatewayError) -> None:
        """Whatever can be made out of the request line picks the error's shape."""
        self.head = Head()
        if line := REQUEST_LINE.match(self._buffer):
            self.head.method, self.head.target = line[1], line[2]
        self.head.keep_alive = False
        self._begin(error)

    def _begin(self, refusal: GatewayError | None) -> None:
        self.exchange = exchange = self.site.identify(self)
        if self.head.framing is not None:
            exchange.incoming = Incoming(self, self.head.framing, self.head.expects_continue)
        self.wire.begin_turn()
        self._deadline.clear()
        self.site.serve(self, exchange, refusal)

    def can_keep_alive(self) -> bool:
        framing = self.head.framing
        if framing is not None and framing.length and framing.length <= len(self._buffer):
            if not framing.done:  # It was refused, but all of its body is here to be dropped.
                self._buffer = framing.feed(self._buffer)[1]
        read = framing is None or framing.done
        return self.head.keep_alive and read and self.admitted and not self.site.stopping

    def request_done(self, keep_alive: bool) -> None:
        self.exchange = None
        if not self.wire.open:
            return
        if not keep_alive:
            self._linger()
        elif self._buffer or self.wire.backlog:
            self._settling = True
            self.wire.drained().addCallback(self._await_next)
        else:
            self._await_next()

    def _await_next(self, _: None = None) -> None:
        self._settling = False
        if not self.wire.open:
            return
        self._between_requests = True
        stopping = self.site.stopping
        self._deadline.after(STOP_GRACE_SECONDS if stopping else self.site.limits.keepalive_seconds)
        if self._buffer:
            self._read_head()
        else:
            self._resume()

    def _linger(self) -> None:
        self.wire.send_held()
        self._buffer = b""
        self._linger_until = self.site.reactor.seconds() + LINGER_SECONDS
        self._resume()

        def sent(_: None = None) -> None:
            if self.wire.open:
                self.wire.end_writing()
                self._deadline.after(LINGER_IDLE_SECONDS)

        if self.wire.backlog:
            self.wire.drained().addCallback(sent)
        else:
            sent()

    def _expired(self) -> None:
        if self._linger_until is not None:
            self.wire.close()
        elif self._reader is not None:
            reader, self._reader = self._reader, None
            reader.errback(GatewayError(Cause.CLIENT_TIMEOUT, "the body stopped arriving"))
        elif self._buffer and self.exchange is None:
            self._refuse_head(GatewayError(Cause.CLIENT_TIMEOUT, "the headers took too long"))
        elif self.exchange is None:
            self.wire.close()

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self.wire.resume_reading()

    def _wake_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            self._deadline.clear()
            reader.callback(None)

    async def read_body(self, framing: Framing, size: int, patience: float | None) -> bytes:
        while not framing.done:
            if self._buffer:
                body, self._buffer = framing.feed(self._buffer)
                if framing.done:
                    self.wire.read_up_to(MAX_HEAD_BYTES)
                    self._resume()
                if body:
                    return body
            elif not self.wire.open:
                raise Reason.CLIENT_LEFT.error()
            else:
                self.wire.read_up_to(size)
                self._resume()
                if patience is not None:
                    self._deadline.after(patience)
                self._reader = Deferred()
                await self._reader
        return b""


class Incoming:
    """The body of the request in hand."""

    def __init__(self, channel: Channel, framing: Framing, expects_continue: bool) -> None:
        self.length = framing.length
        self._channel = channel
        self._framing = framing
        self._owes_continue = expects_continue

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        channel = self._channel
        if self._owes_continue:
            self._owes_continue = False
            channel.wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await channel.read_body(self._framing, size, channel.site.limits.body_idle_seconds)

    def close(self) -> None:
        pass
