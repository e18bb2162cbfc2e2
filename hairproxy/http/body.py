"""Between Twisted's producers and protocols, which push, and our streams, which are read."""

from collections import deque
from collections.abc import Callable
from typing import Any
from typing import Protocol as Shape

from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IReactorTime
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.iweb import UNKNOWN_LENGTH, IBodyProducer, IResponse
from zope.interface import implementer

from hairproxy.errors import GatewayError
from hairproxy.http.failures import CallFailed, Cut, TimedOut
from hairproxy.http.wire import Wire
from hairproxy.runtime import Deadline, spawn
from hairproxy.spool import Spool, Spooled
from hairproxy.streams import CHUNK_BYTES, SMALL_CHUNK_BYTES, Stream


class Replayable(Shape):
    """A body that can be read again, such as a spooled one."""

    @property
    def length(self) -> int: ...

    def open(self) -> Stream: ...


@implementer(IBodyProducer)
class UploadProducer:
    """Sends a body, which stays as it is for the next attempt."""

    consumer: Any = None
    finished = False
    # Called once all of it has been written.
    on_finish: Callable[[], None] | None = None
    _paused: Deferred[None] | None = None
    _stopped = False

    def __init__(self, upload: Replayable | None, on_start: Callable[[], None] | None) -> None:
        """`on_start` is called once there is a connection."""
        self.length = 0 if upload is None else upload.length
        self._upload = upload
        self.on_start = on_start

    @property
    def wire(self) -> Wire | None:
        """The connection, for as long as the call has it."""
        return None if self.consumer is None else self.consumer.wire

    def startProducing(self, consumer: Any) -> Deferred[None]:
        self.consumer = consumer
        if self.on_start is not None:
            self.on_start()
        if self._upload is None:
            self._finish()
            return succeed(None)
        return Deferred.fromCoroutine(self._produce(self._upload, consumer))

    async def _produce(self, upload: Replayable, consumer: Any) -> None:
        body, left = upload.open(), self.length
        while left:
            chunk = await body.read()
            if self._paused is not None:
                await self._paused
            if self._stopped:
                return
            left -= len(chunk)
            consumer.write(chunk)
        self._finish()

    def _finish(self) -> None:
        self.finished = True
        on_finish, self.on_finish = self.on_finish, None
        if on_finish is not None:
            on_finish()

    def pauseProducing(self) -> None:
        self._paused = self._paused or Deferred()

    def resumeProducing(self) -> None:
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.callback(None)

    def stopProducing(self) -> None:
        self._stopped = True
        self.resumeProducing()


class ReplyBody(Protocol):
    """A response's body as a stream. The server is read only as fast as the stream is, unless
    `read_ahead` says otherwise. Time in which the server is not read does not count against it.
    """

    transport: Any
    # If set, the time by which all of it must be in; else `timeout` bounds each silence.
    finish_by: float | None = None
    failure: Exception | None = None
    # The server has sent all that it will; and the reader wants no more.
    ended = closed = False

    _reader: Deferred[None] | None = None
    _paused_at: float | None = None
    _drain_until: float | None = None
    _spool: Spool | None = None
    _spooled: Spooled | None = None
    _spooling = False
    _buffered = 0
    _read_size = CHUNK_BYTES

    def __init__(
        self,
        clock: IReactorTime,
        response: IResponse,
        timeout: float,
        changed: Callable[[], None] | None = None,
    ) -> None:
        """`changed` is called, after the reader, when `failure`, `ended` or `closed` has."""
        self.length: int | None = None if response.length == UNKNOWN_LENGTH else response.length
        self.timeout = timeout
        self._clock = clock
        self._chunks: deque[bytes] = deque()
        self._changed: Callable[[], None] | None = None
        self._deadline = Deadline(clock, self._expired)
        response.deliverBody(self)
        if not self.ended:
            self._changed = changed

    def take_whole(self) -> bytes | None:
        """The body, if it is small and all of it has arrived."""
        whole = self.ended and self.failure is None and self._spooled is None
        return b"".join(self._chunks) if whole and self._buffered <= SMALL_CHUNK_BYTES else None

    def read_ahead(self, spool: Spool, after_seconds: float) -> None:
        """When the reader keeps the server waiting this long, put what comes in the spool."""
        self._spool, self._patience = spool, after_seconds
        self._watch()

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        self._read_size = size
        while True:
            if self._spooled is not None and self._spooled.length:
                return await self._spooled.read(size)
            if not self._spooling:
                if self._chunks:
                    chunk = self._chunks.popleft()
                    self._buffered -= len(chunk)
                    return chunk
                if self.failure is not None:
                    raise self.failure
                if self.closed:
                    raise Cut("the reply was given up")
                if self.ended:
                    return b""
                self._resume()
            self._reader = Deferred()
            await self._reader

    def write(self, data: bytes) -> Deferred[None] | None:
        """Send bytes up a tunnel. A Deferred that is returned must fire before the next call."""
        if (wire := self.transport.wire) is None:
            return None
        self._watch()
        wire.write(data)
        return wire.drained() if wire.congested else None

    def close(self) -> None:
        """Without a `changed` callback to decide otherwise, this drops the connection."""
        if not self.closed:
            self.closed = True
            self._chunks.clear()
            if self._spooled is not None:
                self._spooled.release()
            if self._changed is None:
                self.abort()
            self._notify()

    def fail(self, error: Exception) -> None:
        """The reader gets the error once it has read what has come."""
        if self.failure is None and not self.ended:
            self.failure = error
            self._notify()

    def drain(self) -> None:
        """Let the server finish unheard. One that still writes a timeout from now is cut off."""
        self._drain_until = self._clock.seconds() + self.timeout
        self._deadline.close()
        self.transport.resumeProducing()

    def abort(self) -> None:
        if not self.ended:
            self.transport.stopProducing()

    def dataReceived(self, data: bytes) -> None:
        if self._drain_until is not None and self._clock.seconds() > self._drain_until:
            self.abort()
        if self._drain_until is not None or self.closed:
            return
        self._chunks.append(data)
        self._buffered += len(data)
        self._wake()
        if self._reader is not None or self.closed:
            return
        if self._buffered >= self._read_size and self._paused_at is None:
            self._paused_at = self._clock.seconds()
            self.transport.pauseProducing()
        if self._spool is None:
            self._deadline.clear()  # The next read sets it again.
        else:
            self._watch()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.ended = True
        self._deadline.discard()
        if not isinstance(error := reason.value, ResponseDone) and not self.closed:
            cut = error if isinstance(error, CallFailed) else Cut(reason.getErrorMessage())
            self.failure = self.failure or cut
        self._notify()
        self._changed = None

    def _resume(self) -> None:
        if (wire := self.transport.wire) is not None:
            wire.read_up_to(self._read_size)
            wire.resume_reading()
        if self._paused_at is not None and self.finish_by is not None:
            self.finish_by += self._clock.seconds() - self._paused_at
        self._paused_at = None
        self._watch()

    def _watch(self) -> None:
        if self.ended or self._drain_until is not None:
            return
        if self._paused_at is None:
            now = self._clock.seconds()
            self._deadline.after(self.timeout if self.finish_by is None else self.finish_by - now)
        elif self._spool is not None and not self._spooling:
            self._deadline.after(self._patience)
        else:
            self._deadline.clear()

    def _expired(self) -> None:
        if self._paused_at is None:
            self.fail(TimedOut(f"no answer within {self.timeout:g} s"))
        else:
            spawn(self._move_to_spool())

    async def _move_to_spool(self) -> None:
        """If the spool is full or failing, the reader sets the pace after all."""
        assert self._spool is not None
        spooled = self._spooled = self._spooled or Spooled(self._spool)
        self._spooling = True
        try:
            while self._chunks:
                if writing := spooled.append(self._chunks[0]):
                    await writing
                if not self.closed:
                    self._buffered -= len(self._chunks.popleft())
        except GatewayError:
            self._spool = None
        self._spooling = False
        if self._spool is not None and not self.closed:
            self._patience = 0
            self._resume()
        self._wake()

    def _wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.callback(None)

    def _notify(self) -> None:
        self._wake()
        if self._changed is not None:
            self._changed()
