"""An upload that goes to a busy worker all but its end, without which the worker cannot begin."""

from typing import Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from hairproxy.headers import Header
from hairproxy.http.body import UploadProducer
from hairproxy.http.client import Relay
from hairproxy.runtime import Reactor, Signal
from hairproxy.spool import Spooled
from hairproxy.streams import CHUNK_BYTES, Stream, read_all

# More than any space after a document's last bracket or boundary, where some parsers stop.
HELD_BYTES = 4096
# A byte of the end goes out this often, so that no server takes the wait for a stalled upload.
TRICKLE_SECONDS = 0.5


class HeldRequest:
    # The worker answered or hung up before it had the end.
    spoilt = False

    def __init__(
        self,
        clock: Reactor,
        relay: Relay,
        method: bytes,
        url: bytes,
        headers: list[Header],
        upload: Spooled,
    ) -> None:
        self.length = upload.length
        self.began = clock.seconds()
        self._upload = upload
        self._held = True
        self._let_go = Signal(clock)
        self._body = upload.open(0, self.length - HELD_BYTES)
        self._end: bytes | None = None
        self.producer = UploadProducer(self, lambda: self._reset_if_killed(True))
        self._request = relay.request(method, url, headers, self.producer)
        self._request.addBoth(self._answered)

    def finish(self) -> Deferred[Any]:
        """Send the end. The result is that of the request."""
        self._held = False
        self._reset_if_killed(False)
        self._let_go.fire()
        return self._request

    def abort(self) -> None:
        """Once it has been finished, it is its call's to abort."""
        if self._held:
            self._request.cancel()
            self._let_go.fire()

    @property
    def late(self) -> bool:
        """Whether more than its end is still on its way."""
        wire = self.producer.wire
        return self._end is None or wire is None or wire.undelivered > HELD_BYTES

    def _reset_if_killed(self, reset: bool) -> None:
        if (wire := self.producer.wire) is not None:
            wire.reset_if_killed(reset and self._held)

    def _answered(self, result: Any) -> Any:
        if not self._held:
            return result
        self.spoilt = True
        if not isinstance(result, Failure):
            result.original.request.stopProducing()
        return None

    # The body, as its producer reads it.

    def open(self) -> Stream:
        return self

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        if self._end is None:
            if chunk := await self._body.read(size):
                return chunk
            self._end = await read_all(self._upload.open(self.length - HELD_BYTES), HELD_BYTES)
        if self._held and not self.spoilt:
            await self._let_go.wait(TRICKLE_SECONDS)
        size = 1 if self._held else HELD_BYTES
        piece, self._end = self._end[:size], self._end[size:]
        return piece

    def close(self) -> None:
        pass
