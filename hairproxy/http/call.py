"""One request on one connection: it consumes the request's body, and produces the response's."""

from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.error import ConnectionRefusedError as Refused
from twisted.internet.interfaces import IConsumer, IProtocol, IPushProducer
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http_headers import Headers
from twisted.web.iweb import UNKNOWN_LENGTH, IBodyProducer, IClientRequest, IResponse
from zope.interface import implementer

from hairproxy.headers import Fields, Header
from hairproxy.http.connect import describe, out_of_descriptors
from hairproxy.http.connection import Connection, Origin
from hairproxy.http.failures import Cut, NoDescriptors, NotConnected, NotListening, Stale
from hairproxy.http.wire import Wire
from hairproxy.streams import SMALL_CHUNK_BYTES

STALE_SECONDS = 1
# Nobody reads the body of a redirect that is followed.
UNCLAIMED_SECONDS = 60

_BODY_EXPECTED = (b"POST", b"PUT", b"PATCH")
_DONE = Failure(ResponseDone())


def not_connected(error: BaseException | None) -> NotConnected:
    if out_of_descriptors():
        return NoDescriptors("the gateway is out of file descriptors")
    kind = NotListening if isinstance(error, Refused) else NotConnected
    return kind(f"cannot connect: {describe(error)}")


@implementer(IResponse)
class Response:
    version = (b"HTTP", 1, 1)
    previousResponse: IResponse | None = None
    _headers: Headers | None = None

    def __init__(self, call: "Call", connection: Connection) -> None:
        self.request = call
        self.code, self.phrase = connection.status, connection.reason
        # The headers in the order and the spelling that they came in.
        self.raw_headers: list[Header] = connection.headers
        self.fields: Fields = connection.fields
        self.length: Any = UNKNOWN_LENGTH
        if call.method == b"HEAD" or self.code in (204, 304):
            self.length = 0
        elif b"content-length" in self.fields and self.code != 101:
            self.length = int(self.fields[b"content-length"])

    @property
    def headers(self) -> Headers:
        if self._headers is None:
            self._headers = Headers()
            for name, value in self.raw_headers:
                self._headers.addRawHeader(name, value)
        return self._headers

    @headers.setter
    def headers(self, headers: Headers) -> None:
        self._headers = headers

    def setPreviousResponse(self, response: IResponse) -> None:
        self.previousResponse = response

    def deliverBody(self, protocol: IProtocol) -> None:
        self.request.deliver(protocol)


@implementer(IClientRequest, IConsumer, IPushProducer)
class Call:
    """It is also the transport of the body's protocol, to which a tunnel can `write`."""

    _connection: Connection | None = None
    _connecting: Deferred[Connection] | None = None
    _waiting: Deferred[Any] | None = None
    _protocol: IProtocol | None = None
    _end: Failure | None = None
    _reused_at: float | None = None
    _uploading = _chunked = _paused = False

    def __init__(
        self, method: bytes, uri: bytes, headers: Headers, producer: IBodyProducer | None
    ) -> None:
        self.method, self.absoluteURI, self.headers = method, uri, headers
        self._producer: Any = producer
        self._options = headers.getRawHeaders(b"Connection")
        self._unsent = b""
        self._early: list[bytes] = []

    def start(self, origin: Origin, target: bytes, connect_seconds: float) -> Deferred[Any]:
        self._clock, self._outbox = origin.reactor, origin.outbox
        self._unsent = self._head(origin, target)
        waiting: Deferred[Any] = Deferred(lambda _: self._drop(CancelledError()))
        self._waiting = waiting
        if not self._options and (connection := origin.reuse()):
            self._reused_at = self._clock.seconds()
            self._send(connection)
        else:
            self._connecting = origin.connect(connect_seconds)
            self._connecting.addCallbacks(self._send, self._failed_to_connect)
        return waiting

    def _head(self, origin: Origin, target: bytes) -> bytes:
        headers = self.headers
        lines = [b"%b %b HTTP/1.1" % (self.method, target)]
        if not headers.hasHeader(b"Host"):
            lines.append(b"Host: " + origin.authority)
        lines += [name + b": " + one for name, many in headers.getAllRawHeaders() for one in many]
        length = 0 if self._producer is None else self._producer.length
        if length == UNKNOWN_LENGTH:
            self._chunked = True
            lines.append(b"Transfer-Encoding: chunked")
        elif (length or self.method in _BODY_EXPECTED) and not headers.hasHeader(b"Content-Length"):
            lines.append(b"Content-Length: %d" % length)
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _failed_to_connect(self, failure: Failure) -> None:
        self._connecting = None
        if self._end is None:
            self._drop(not_connected(failure.value))

    def _send(self, connection: Connection) -> None:
        self._connecting, self._connection = None, connection
        connection.expect_reply(self, self.method == b"HEAD")
        if self._producer is not None:
            self._uploading = True
            self._producer.startProducing(self).addCallbacks(self._uploaded, self._upload_failed)
        if self._unsent:
            self.write(b"")

    def _uploaded(self, _: object) -> None:
        self._uploading = False
        self._producer = None  # It refers back, and would leave both to the collector.
        if self._chunked:
            self._chunked = False
            self.write(b"0\r\n\r\n")

    def _upload_failed(self, failure: Failure) -> None:
        self._uploading = False
        self._drop(failure.value or Cut("cannot read the request's body"))

    # The consumer of the request's body.

    def write(self, data: bytes) -> None:
        if self._connection is None:
            return
        wire = self._connection.wire
        if self._chunked and data:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        head, self._unsent = self._unsent, b""
        if head and len(data) <= SMALL_CHUNK_BYTES:
            self._outbox.send(wire, head + data)  # A small request leaves in one packet.
        else:
            if head:
                wire.write(head)
            wire.write(data)
        if wire.congested and self._uploading and not self._paused:
            self._paused = True
            self._producer.pauseProducing()
            wire.drained().addCallback(self._resume_upload)

    def _resume_upload(self, _: None) -> None:
        self._paused = False
        if self._uploading and self._connection is not None and self._connection.wire.open:
            self._producer.resumeProducing()

    def registerProducer(self, producer: object, streaming: bool) -> None:
        """The body's producer is paced whether or not it registers."""

    def unregisterProducer(self) -> None:
        pass

    # The transport of the response's body.

    @property
    def wire(self) -> Wire | None:
        return None if self._connection is None else self._connection.wire

    def deliver(self, protocol: IProtocol) -> None:
        protocol.makeConnection(self)  # type: ignore[arg-type]
        self._protocol = protocol
        if self._connection is not None:
            self._connection.deadline.clear()
            self.resumeProducing()
        early, self._early = self._early, []
        self._pass_on(early)

    def pauseProducing(self) -> None:
        if self._connection is not None:
            self._connection.wire.pause_reading()

    def resumeProducing(self) -> None:
        if self._connection is not None:
            self._connection.wire.resume_reading()

    def stopProducing(self) -> None:
        self._drop(Cut("the call was given up"))

    loseConnection = abortConnection = stopProducing

    # What the connection reports.

    def received(self, chunks: list[bytes], complete: bool) -> None:
        connection, waiting = self._connection, self._waiting
        assert connection is not None
        if complete:
            self._connection, self._end = None, _DONE
            if self._uploading or connection.wire.backlog:
                self._stop_upload()
                connection.drop()
            else:
                connection.finish(reusable=self._options in (None, [b"keep-alive"]))
        self._pass_on(chunks)
        if waiting is not None:
            self._waiting = None
            waiting.callback(Response(self, connection))
        if self._protocol is None and self._connection is not None:
            connection.wire.pause_reading()
            connection.deadline.after(UNCLAIMED_SECONDS)

    def _pass_on(self, chunks: list[bytes]) -> None:
        if (protocol := self._protocol) is None:
            self._early += chunks
            return
        for chunk in chunks:
            if self._protocol is not None:
                protocol.dataReceived(chunk)
        if self._end is not None and self._protocol is not None:
            self._protocol = None
            protocol.connectionLost(self._end)

    def broken(self, reason: str) -> None:
        assert self._connection is not None
        stale = (
            self._reused_at is not None
            and not self._connection.heard
            and self._clock.seconds() - self._reused_at < STALE_SECONDS
        )
        self._drop(Stale(reason) if stale else Cut(reason))

    def _stop_upload(self) -> None:
        if self._uploading:
            self._uploading = False
            self._producer.stopProducing()

    def _drop(self, error: BaseException) -> None:
        if self._end is not None:
            return
        self._end = Failure(error)
        connection, self._connection = self._connection, None
        self._stop_upload()
        if self._connecting is not None:
            self._connecting.cancel()
        elif connection is not None and connection.status == 101:
            connection.finish(reusable=False)  # The client's last words may still be on their way.
        elif connection is not None:
            connection.drop()
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting.errback(self._end)
        self._pass_on([])
