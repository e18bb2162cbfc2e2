"""One request to a server, and the stream of its reply.

A call outlives the interest in it: after a timeout or a hang-up the worker may still be
computing, so `when_ended` fires only once it has answered or the connection has closed.
"""

from collections import deque
from collections.abc import Callable

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from hairproxy.exchange import Header
from hairproxy.http.connect import describe, out_of_descriptors
from hairproxy.http.connection import Connection, Origin
from hairproxy.runtime import spawn
from hairproxy.spool import SMALL_PIECE, Upload
from hairproxy.streams import CHUNK_BYTES

CONNECT_SECONDS = 5
STALE_SECONDS = 1


class CallFailed(Exception):
    pass


class NotConnected(CallFailed):
    """The server has certainly not seen the request."""


class NoDescriptors(NotConnected):
    pass


class TimedOut(CallFailed):
    pass


class Cut(CallFailed):
    pass


class Stale(Cut):
    """A reused connection closed at once: the server was probably closing it anyway."""


class BadReply(CallFailed):
    """The reply arrived, but cannot be used."""


class Abandoned(CallFailed):
    pass


def _not_connected(error: BaseException | None) -> NotConnected:
    if out_of_descriptors():
        return NoDescriptors("the gateway is out of file descriptors")
    return NotConnected(f"cannot connect: {describe(error)}")


class Call:
    status = 0
    reason = b""
    headers: list[Header]
    fields: dict[bytes, bytes]
    length: int | None = None
    failure: CallFailed | None = None

    # How long `close` lets the server go on before the connection is dropped.
    grace = 0.0
    # False if the request said `Connection: close`, whatever the server answers to that.
    keep_alive = True
    # If set, the time by which the whole reply must be in; else `timeout` bounds each silence.
    finish_by: float | None = None

    _connection: Connection | None = None
    _connecting: Deferred[Connection] | None = None
    _waiter: Deferred[None] | None = None
    _on_end: Callable[[], None] | None = None
    _ended = _complete = _discarding = _uploading = _paused = _reused = False
    _buffered = 0

    def __init__(self, origin: Origin, head: bytes, timeout: float, reuse: bool = True) -> None:
        """`head` is the request line and the headers, up to and with the blank line."""
        self.origin = origin
        self.timeout = timeout
        self.started: float = origin.reactor.seconds()
        self._head = head
        self._reuse = reuse
        self._chunks: deque[bytes] = deque()

    def start(self, upload: Upload | None) -> Deferred[None]:
        """Send the request, and fire once the head of the reply is in."""
        waiter: Deferred[None] = Deferred()
        self._waiter = waiter
        clock = self.origin.reactor
        if self._reuse and (connection := self.origin.reuse()):
            self._reused = True
            self._send(connection, upload, self.timeout)
        else:
            due = self.started + self.timeout
            self._connecting = self.origin.connect(min(self.timeout, CONNECT_SECONDS))
            self._connecting.addCallbacks(
                lambda connection: self._send(connection, upload, due - clock.seconds()),
                self._failed_to_connect,
            )
        return waiter

    async def touch(self) -> None:
        """Only connect, and hang up."""
        try:
            connection = await self.origin.connect(self.timeout)
        except Exception as error:
            raise _not_connected(error) from None
        connection.close()

    def take_whole(self) -> bytes | None:
        """The body, if all of it has already arrived."""
        return b"".join(self._chunks) if self._complete else None

    async def read(self) -> bytes:
        while not self._chunks:
            if self.failure is not None:
                raise self.failure
            if self._connection is None:
                return b""
            self._resume()
            self._watch_silence()
            self._waiter = Deferred()
            await self._waiter
        chunk = self._chunks.popleft()
        self._buffered -= len(chunk)
        return chunk

    def write(self, data: bytes) -> Deferred[None] | None:
        """Send bytes up a tunnel. A Deferred that is returned must fire before the next call."""
        if self._connection is None:
            return None
        if self._waiter is not None:
            self._watch_silence()
        wire = self._connection.wire
        wire.write(data)
        return wire.drained() if wire.congested else None

    def close(self) -> None:
        if self._ended or self._discarding:
            return
        self._discarding = True
        self._chunks.clear()
        if self._connection is None:
            if self._connecting is not None:
                self.failure = Abandoned("the call was given up")
                self._connecting.cancel()
            else:
                self._end()
        elif self.grace and not self._uploading:
            self._resume()
            self._connection.deadline.after(self.grace)
            self._fail(Abandoned("the call was given up"))
        else:
            self._drop(Abandoned("the call was given up"))

    def when_ended(self, callback: Callable[[], None]) -> None:
        if self._ended:
            callback()
        else:
            self._on_end = callback

    def _failed_to_connect(self, failure: Failure) -> None:
        self._connecting = None
        self._drop(_not_connected(failure.value))

    def _send(self, connection: Connection, upload: Upload | None, timeout: float) -> None:
        self._connecting, self._connection = None, connection
        head = self._head
        connection.expect_reply(self, head.startswith(b"HEAD "))
        connection.deadline.after(timeout)
        if upload is None:
            connection.wire.write(head)
        elif upload.length == upload.memory_bytes <= SMALL_PIECE:
            connection.wire.write(b"".join([head, *upload.pieces]))
        else:
            connection.wire.write(head)
            self._uploading = True
            spawn(self._upload(connection, upload))

    async def _upload(self, connection: Connection, upload: Upload) -> None:
        body, wire, left = upload.open(), connection.wire, upload.length
        try:
            while left and wire.open:
                chunk = await body.read()
                if wire.congested:
                    await wire.drained()
                if self._connection is not connection:
                    return
                wire.write(chunk)
                left -= len(chunk)
            self._uploading = bool(left)
        except (OSError, EOFError, ValueError) as error:
            if self._connection is connection:
                self._drop(Cut(f"cannot read the upload back: {error}"))

    def _watch_silence(self) -> None:
        assert self._connection is not None
        if self.finish_by is None:
            self._connection.deadline.after(self.timeout)
        else:
            self._connection.deadline.after(self.finish_by - self.origin.reactor.seconds())

    def _resume(self) -> None:
        if self._paused and self._connection is not None:
            self._paused = False
            self._connection.wire.resume_reading()

    # What the connection reports.

    def received(self, chunks: list[bytes], complete: bool) -> None:
        connection = self._connection
        assert connection is not None
        if not self.status:
            self.status, self.reason = connection.status, connection.reason
            self.headers, self.fields = connection.headers, connection.fields
            declared = self.fields.get(b"content-length")
            self.length = None if declared is None else int(declared)
        if not self._discarding:
            self._chunks += chunks
            self._buffered += sum(map(len, chunks))
            connection.deadline.clear()
        if complete:
            self._complete = True
            self._resume()
            self._connection = None
            if self._uploading or connection.wire.backlog:
                connection.drop()
            else:
                connection.finish(self.keep_alive)
            self._end()
        self._wake()
        if self._buffered >= CHUNK_BYTES and self._connection and not self._discarding:
            self._paused = True
            connection.wire.pause_reading()

    def broken(self, reason: str) -> None:
        assert self._connection is not None
        stale = (
            self._reused
            and not self._connection.heard
            and self.origin.reactor.seconds() - self.started < STALE_SECONDS
        )
        self._drop(Stale(reason) if stale else Cut(reason))

    def timed_out(self) -> None:
        failure = TimedOut(f"no answer within {self.timeout:g} s")
        if self._discarding:
            self._drop(failure)
        else:
            self._fail(failure)

    def _drop(self, failure: CallFailed) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and self.status == 101:
            connection.finish(reusable=False)  # The client's last words may still be on their way.
        elif connection is not None:
            connection.drop()
        # The reader goes first, so a failed worker is taken out before its slot is freed.
        self._ended = True
        self._fail(failure)
        self._end()

    def _fail(self, failure: CallFailed) -> None:
        self.failure = self.failure or failure
        self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is None:
            return
        if self.failure is not None:
            waiter.errback(self.failure)
        else:
            waiter.callback(None)

    def _end(self) -> None:
        self._ended = True
        callback, self._on_end = self._on_end, None
        if callback is not None:
            callback()
