"""A WebSocket to one ComfyUI server, which comes back by itself.

ComfyUI tells every socket the length of its queue, and tells the rest only to the socket whose
client id came with the prompt. Nothing depends on a socket: it only makes news come sooner.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol

from twisted.internet import protocol
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure
from wsproto import ConnectionType, events
from wsproto.connection import Connection
from wsproto.utilities import generate_accept_token, generate_nonce

from hairproxy.comfyui.workerapi import Json, WorkerApi, as_object, decode_object
from hairproxy.http.failures import CallFailed, NotConnected
from hairproxy.runtime import Deadline, Signal, spawn, warn_once
from hairproxy.scheduling.health import doubled

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5
# A prompt waits this long for a socket that is on its way.
OPENING_SECONDS = 1
PING_SECONDS, PONG_SECONDS = 15, 45
# SaveImageWebsocket sends whole pictures.
MESSAGE_BYTES = 64 << 20


class State(Enum):
    DOWN = auto()  # It may well open as soon as the worker is up.
    REFUSED = auto()  # The worker is up, but something does not let sockets through.
    OPENING = auto()
    OPEN = auto()
    CLOSED = auto()


class Follower(Protocol):
    def heard(self, kind: str, data: Json, text: str) -> None: ...

    def heard_binary(self, frame: bytes) -> None: ...

    def socket_changed(self) -> None:
        """It has opened or dropped, so something may have been missed."""


class WorkerSocket:
    state = State.DOWN
    # How many prompts run or wait there, while the socket is open.
    queue_length: int | None = None

    _frames: "_Frames | None" = None
    # Binary frames carry no id. They belong to the prompt that was spoken of last.
    _current: str | None = None
    _failures = 0
    _opening_until = 0.0
    _retired = False

    def __init__(self, api: WorkerApi, client_id: str) -> None:
        self.api = api
        self.client_id = client_id
        self.followers: dict[str, Follower] = {}
        self._changed = Signal(api.clock)
        self._retry = Deadline(api.clock, self._connect)
        self._retry.after(0)

    async def settle(self) -> None:
        """Give the socket a moment to open, if it is likely to."""
        if self.state is State.DOWN:
            self._connect()
        left = self._opening_until - self.api.clock.seconds()
        if self.state is State.OPENING and left > 0:
            await self._changed.wait(left)

    def unfollow(self, prompt_id: str, follower: Follower) -> None:
        if self.followers.get(prompt_id) is follower:
            del self.followers[prompt_id]
        if self._retired:
            self.retire()

    def retire(self) -> None:
        """Close once no prompt is followed."""
        self._retired = True
        if not self.followers:
            self.close()

    def close(self) -> None:
        self.state, self.queue_length = State.CLOSED, None
        self._retry.close()
        self.renew()

    def renew(self) -> None:
        if self._frames is not None:
            self._frames.drop()

    def _connect(self) -> None:
        self._retry.clear()
        self.state = State.OPENING
        self._opening_until = self.api.clock.seconds() + OPENING_SECONDS
        spawn(self._listen())

    async def _listen(self) -> None:
        after = State.DOWN
        try:
            self._frames = frames = await self._handshake()
            if self.state is State.CLOSED:
                frames.drop()
            await frames.ended
        except NotConnected:
            pass
        except CallFailed as failure:
            after = State.REFUSED
            text = f"worker {self.api.url} takes no WebSocket, so it is polled: {failure}"
            warn_once(f"socket {self.api.url}", text)
        self._frames = self._current = self.queue_length = None
        if self.state is not State.CLOSED:
            self._retry.after(doubled(FIRST_PAUSE_SECONDS, self._failures, LONGEST_PAUSE_SECONDS))
            self._failures += 1
            self._become(after)

    async def _handshake(self) -> "_Frames":
        key = generate_nonce()
        headers = [
            (b"Connection", b"Upgrade"),
            (b"Upgrade", b"websocket"),
            (b"Sec-WebSocket-Version", b"13"),
            (b"Sec-WebSocket-Key", key),
        ]
        response = await self.api.request(f"/ws?clientId={self.client_id}", headers)
        accepted = response.fields.get(b"sec-websocket-accept") == generate_accept_token(key)
        if response.code != 101 or not accepted:
            response.request.stopProducing()
            raise CallFailed(f"answered {response.code} on /ws")
        frames = _Frames(self.api.clock, self._received)
        response.deliverBody(frames)
        return frames

    def _become(self, state: State) -> None:
        before, self.state = self.state, state
        if State.OPEN in (before, state):
            for follower in list(self.followers.values()):
                follower.socket_changed()
        self._changed.fire()

    def _received(self, message: str | bytes) -> None:
        if isinstance(message, bytes):
            if follower := self.followers.get(self._current or ""):
                follower.heard_binary(message)
            return
        document = decode_object(message) or {}
        kind, data = str(document.get("type")), as_object(document.get("data"))
        if kind == "status":
            length = as_object(as_object(data.get("status")).get("exec_info"))
            self.queue_length = length.get("queue_remaining")
            # Only now is the socket sure to be on ComfyUI's list.
            if self.state is State.OPENING:
                self._failures = 0
                self._become(State.OPEN)
        elif isinstance(prompt_id := data.get("prompt_id"), str):
            self._current = prompt_id
            if follower := self.followers.get(prompt_id):
                follower.heard(kind, data, message)


class _Frames(protocol.Protocol):
    """Makes whole messages of an upgraded connection, and drops it if it falls silent."""

    transport: Any

    def __init__(self, clock: Any, received: Callable[[str | bytes], None]) -> None:
        self.ended: Deferred[None] = Deferred()
        self._received = received
        self._codec = Connection(ConnectionType.CLIENT)
        self._pieces: list[Any] = []
        self._size = 0
        self._pinged = False
        self._silence = Deadline(clock, self._fell_silent)
        self._silence.after(PING_SECONDS)

    def drop(self) -> None:
        self.transport.stopProducing()

    def dataReceived(self, data: bytes) -> None:
        self._pinged = False
        self._silence.after(PING_SECONDS)
        self._codec.receive_data(data)
        for event in self._codec.events():
            if isinstance(event, events.Message):
                self._add(event)
            elif isinstance(event, events.Ping):
                self._send(event.response())
            elif isinstance(event, events.CloseConnection):
                self.drop()
            if self.ended.called:
                break

    def _add(self, piece: events.Message[Any]) -> None:
        self._pieces.append(piece.data)
        self._size += len(piece.data)
        if self._size > MESSAGE_BYTES:
            self.drop()
        elif piece.message_finished:
            pieces, self._pieces, self._size = self._pieces, [], 0
            self._received("".join(pieces) if isinstance(piece.data, str) else b"".join(pieces))

    def _send(self, event: events.Event) -> None:
        if (wire := self.transport.wire) is not None and not wire.congested:
            wire.write(self._codec.send(event))

    def _fell_silent(self) -> None:
        if self._pinged:
            return self.drop()
        self._pinged = True
        self._silence.after(PONG_SECONDS)
        return self._send(events.Ping())

    def connectionLost(self, reason: Failure = protocol.connectionDone) -> None:
        self._silence.close()
        self.ended.callback(None)
