"""The server's end of one WebSocket, as the body of its 101.

Sending never waits. A client that falls too far behind is cut off rather than spared some
messages, since a binary one may be a result.
"""

import struct
from collections import deque
from collections.abc import Callable

import msgspec
from twisted.internet.interfaces import IReactorTime
from wsproto.frame_protocol import CloseReason, FrameProtocol, Opcode, ParseFailed
from wsproto.utilities import generate_accept_token

from hairproxy.config.schema import KIB, MIB
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.runtime import Event, Signal
from hairproxy.streams import CHUNK_BYTES, SMALL_CHUNK_BYTES

BACKLOG_BYTES = 64 * MIB
ALL_BACKLOGS_BYTES = 256 * MIB
# What a piece counts for however small it is, which bounds their number too.
PIECE_COST_BYTES = 256
# Clients have next to nothing to say, and parsing tiny frames is slow.
INPUT_BYTES_PER_SECOND = 16 * KIB
PING_SECONDS = 20
HOLD_SECONDS = 2


class Backlogs:
    """What all sockets have yet to send."""

    def __init__(self) -> None:
        self.total = 0
        self._sizes: dict[Socket, int] = {}

    def add(self, socket: "Socket", size: int) -> None:
        self.total += size
        self._sizes[socket] = own = self._sizes.get(socket, 0) + size
        if not own:
            del self._sizes[socket]
        elif own > BACKLOG_BYTES:
            socket.close()
        while self.total > ALL_BACKLOGS_BYTES:
            max(self._sizes, key=self._sizes.__getitem__).close()

    def forget(self, socket: "Socket") -> None:
        self.total -= self._sizes.pop(socket, 0)


def switch_protocols(exchange: Exchange, connect: Callable[[], "Socket"]) -> Reply:
    key = exchange.fields.get(b"sec-websocket-key")
    if not (exchange.websocket and key and exchange.fields.get(b"sec-websocket-version") == b"13"):
        version = ((b"Sec-WebSocket-Version", b"13"),)
        raise GatewayError(Cause.BAD_REQUEST, "this path takes only a WebSocket", None, version)
    exchange.cancellation.check()
    headers = [(b"Upgrade", b"websocket"), (b"Connection", b"Upgrade")]
    headers.append((b"Sec-WebSocket-Accept", generate_accept_token(key)))
    reply = Reply(101, headers, socket := connect())
    reply.source = socket
    return reply


class Socket:
    length = None

    def __init__(self, clock: IReactorTime, backlogs: Backlogs, idle_seconds: float) -> None:
        self.closed: Event[[]] = Event()
        # False once the last frame is in the outbox.
        self.open = True
        self._clock = clock
        self._backlogs = backlogs
        self._idle_seconds = idle_seconds
        self._parser = FrameProtocol(client=False, extensions=[])
        # Pieces of frames, and the names of holds, behind which the rest waits.
        self._outbox: deque[memoryview | str] = deque()
        self._holds: dict[str, float] = {}
        self._news = Signal(clock)
        self._active = self._input_since = clock.seconds()
        self._input_bytes = 0
        # The start of the client's first message; None once that is over.
        self._greeting: str | None = ""

    def send(self, kind: str, data: object) -> None:
        self.send_frame(Opcode.TEXT, msgspec.json.encode({"type": kind, "data": data}))

    def send_frame(self, opcode: Opcode, payload: bytes | memoryview) -> None:
        """wsproto would copy the payload, which here is shared by all who are sent it."""
        size, first = len(payload), 0x80 | opcode
        if size < 126:
            self._add(memoryview(struct.pack("!BB", first, size)))
        elif size < 1 << 16:
            self._add(memoryview(struct.pack("!BBH", first, 126, size)))
        else:
            self._add(memoryview(struct.pack("!BBQ", first, 127, size)))
        self._add(memoryview(payload))
        if not opcode.iscontrol():
            self._active = self._clock.seconds()
        self._news.fire()

    def hold(self, name: str) -> None:
        """Keep back what is sent from now on, until `release` or for HOLD_SECONDS."""
        self._holds[name] = self._clock.seconds() + HOLD_SECONDS
        self._add(name)
        self._news.fire()

    def release(self, name: str) -> None:
        if self._holds.pop(name, None) is not None:
            self._news.fire()

    def _add(self, piece: memoryview | str) -> None:
        if self.open:
            self._outbox.append(piece)
            self._backlogs.add(self, len(piece) + PIECE_COST_BYTES)

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        while self.open or self._outbox:
            if ready := self._take():
                return ready
            now = self._clock.seconds()
            if self._outbox and isinstance(name := self._outbox[0], str):
                await self._news.wait(self._holds.get(name, now) - now)
            elif (left := self._active + self._idle_seconds - now) <= 0:
                self.say_goodbye(CloseReason.GOING_AWAY)
            elif self.open and not await self._news.wait(min(PING_SECONDS, left)):
                self.send_frame(Opcode.PING, b"")
        return b""

    def _take(self) -> bytes:
        """Only a little, since the connection keeps what it is given until the client reads."""
        outbox, ready, cost = self._outbox, bytearray(), 0
        while outbox and (room := SMALL_CHUNK_BYTES - len(ready)):
            piece = outbox[0]
            if isinstance(piece, str):
                if self._holds.get(piece, 0) > self._clock.seconds():
                    break
                self._holds.pop(piece, None)
            else:
                ready += piece[:room]
                if len(piece) > room:
                    outbox[0], cost = piece[room:], cost + room
                    break
            cost += len(outbox.popleft()) + PIECE_COST_BYTES
        self._backlogs.add(self, -cost)
        return bytes(ready)

    def write(self, data: bytes) -> None:
        """Take what the client has sent."""
        if not self.open:
            return None
        self._active = now = self._clock.seconds()
        if now - self._input_since >= 1:
            self._input_since, self._input_bytes = now, 0
        self._input_bytes += len(data)
        if self._input_bytes > INPUT_BYTES_PER_SECOND:
            return self.say_goodbye(CloseReason.POLICY_VIOLATION)
        self._parser.receive_bytes(data)
        try:
            for frame in self._parser.received_frames():
                if frame.opcode is Opcode.CLOSE:
                    self.say_goodbye(CloseReason.NORMAL_CLOSURE)
                elif frame.opcode is Opcode.PING and not isinstance(frame.payload, str | tuple):
                    self.send_frame(Opcode.PONG, bytes(frame.payload))
                elif isinstance(frame.payload, str):
                    self._hear(frame.payload, frame.message_finished)
        except ParseFailed as error:
            self.say_goodbye(error.code)

    def _hear(self, text: str, finished: bool) -> None:
        if self._greeting is not None:
            self._greeting = (self._greeting + text)[:KIB]
            if finished:
                if '"feature_flags"' in self._greeting:
                    self.send("feature_flags", {"supports_preview_metadata": False})
                self._greeting = None

    def say_goodbye(self, reason: CloseReason) -> None:
        self.send_frame(Opcode.CLOSE, reason.to_bytes(2))
        self._end()

    def close(self) -> None:
        self._outbox.clear()
        self._backlogs.forget(self)
        self._end()

    def _end(self) -> None:
        if self.open:
            self.open = False
            self.closed.fire()
        self._news.fire()
