"""The sending side of one connection, plain or TLS, with back-pressure and a stall deadline."""

import contextlib
import fcntl
import os
import socket
import struct
import termios
from collections import deque
from itertools import islice
from typing import Any, cast

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.protocols.tls import TLSMemoryBIOProtocol

from hairproxy.http.internals import give_back_writes, take_over_writes
from hairproxy.runtime import Deadline

# A sender whose peer keeps up still lets other connections have a turn after this much.
TURN_BYTES = 4 << 20
TLS_TURN_BYTES = 1 << 20
MAX_BUFFERS_PER_SEND = 256
# Silence proves nothing, since the network may be cut, so it is borne for as long as Linux allows.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 127}


class Wire:
    def __init__(self, transport: Any, clock: IReactorTime, stall_seconds: float) -> None:
        self._tls = transport if isinstance(transport, TLSMemoryBIOProtocol) else None
        self._tcp = cast(Any, self._tls.transport if self._tls else transport)
        self._socket: socket.socket = self._tcp.getHandle()
        self._queue: deque[bytes | memoryview] = deque()
        self._held = b""
        self._waiters: list[Deferred[None]] = []
        self._corked = self._paused = False
        self._turn_left = TURN_BYTES
        self._stall_seconds = stall_seconds
        self._stall = Deadline(clock, self._check_stall)
        self._unacknowledged: int | None = None
        self._open = True
        self.secure = self._tls is not None
        if self._socket.family != socket.AF_UNIX:
            self._tcp.setTcpNoDelay(True)
        take_over_writes(self._tcp, self._send, self._writable)

    @property
    def open(self) -> bool:
        # TLS still writes and delivers after TCP has gone, and before it tells the protocol.
        return self._open and bool(self._tcp.connected)

    @property
    def backlog(self) -> bool:
        return bool(self._queue)

    @property
    def congested(self) -> bool:
        """Whether a sender with more to write should wait for `drained` first."""
        return bool(self._queue) or self._turn_left <= 0

    @property
    def undelivered(self) -> int:
        """How many of the bytes written the peer has not acknowledged."""
        try:
            (in_kernel,) = struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        except (OSError, ValueError):
            return 0
        return int(in_kernel) + sum(map(len, self._queue))

    def write(self, data: bytes) -> None:
        self.send_held()
        if self.secure:
            self._encrypt(data)
        else:
            self._send(data)

    def hold(self, data: bytes) -> None:
        """Keep it back until `send_held`, or until anything that has to follow it."""
        self.send_held()
        self._held = data

    def send_held(self) -> None:
        if held := self._held:
            self._held = b""
            self.write(held)

    def reset_if_killed(self, reset: bool) -> None:
        """A plain close in mid-request looks to some servers like the end of a whole one."""
        if self.open:
            self._socket.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0)
            )

    def begin_turn(self) -> None:
        """What earlier messages sent does not count against the next."""
        self._turn_left = TURN_BYTES

    def drained(self) -> Deferred[None]:
        """Fire once all that was written has left, or the connection has closed."""
        self.send_held()
        waiter: Deferred[None] = Deferred()
        if not self.open:
            waiter.callback(None)
            return waiter
        self._waiters.append(waiter)
        self._wait_for_room()
        return waiter

    async def send_file(self, descriptor: int, offset: int, count: int) -> None:
        """Send part of a file without copying it, which doubles downloads. Not for TLS."""
        end = offset + count
        while offset < end:
            if self.congested:
                await self.drained()
            if not self.open:
                return None
            try:
                sent = os.sendfile(self._socket.fileno(), descriptor, offset, end - offset)
            except BlockingIOError:
                self._turn_left = 0
                continue
            except ConnectionError:
                return self.abort()
            if not sent:
                raise EOFError("the file is shorter than it was")
            offset += sent
            self._turn_left = self._turn_left - sent if offset == end else 0

    def read_up_to(self, size: int) -> None:
        """Twisted reads 64 KiB at a time. Eight times that makes images 1.4 times as fast."""
        self._tcp.bufferSize = size

    def pause_reading(self) -> None:
        if self.open and not self._paused:
            self._paused = True
            self._tcp.pauseProducing()

    def resume_reading(self) -> None:
        if self._paused and self.open:
            self._paused = False
            self._tcp.resumeProducing()

    def keep_asking(self, give_up_seconds: float | None = None) -> None:
        """Have TCP ask after a silent peer, so that a machine that has restarted says so."""
        if self.open:
            self._tcp.setTcpKeepAlive(True)
            options = dict(_KEEPALIVE)
            if give_up_seconds is not None:
                options[socket.TCP_USER_TIMEOUT] = int(min(give_up_seconds, 86400) * 1000)
            for option, value in options.items():
                self._socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def end_writing(self) -> None:
        """Tell the peer that nothing more follows, but go on reading. Call once drained."""
        if self._tls is not None:
            self._tls.loseConnection()
        elif self.open:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Close once all that was written has left."""
        self.send_held()
        if self._tls is not None and self.open:
            self._tls.loseConnection()
        if self.open:
            self._tcp.loseConnection()
            self._stall.after(self._stall_seconds / 2)

    def abort(self) -> None:
        self.send_held()
        if self.open:
            self._open = False
            self._tcp.abortConnection()

    def lost(self) -> None:
        """The protocol calls this from `connectionLost`."""
        self._open = False
        self._queue.clear()
        self._stall.close()
        give_back_writes(self._tcp)
        self._wake()

    def _encrypt(self, data: bytes) -> None:
        assert self._tls is not None
        if self.open:
            self._turn_left -= len(data) * (TURN_BYTES // TLS_TURN_BYTES - 1)
            # All of the records leave in one system call.
            self._corked = True
            self._tls.write(data)
            self._corked = False
            if not self._flush():
                self._wait_for_room()

    def _send(self, data: bytes) -> None:
        if not self.open:
            return
        self._turn_left -= len(data)
        if self._queue or self._corked:
            self._queue.append(data)
            return
        try:
            sent = self._socket.send(data)
        except OSError:
            sent = 0
        if sent < len(data):
            self._queue.append(memoryview(data)[sent:])
            self._wait_for_room()

    def _flush(self) -> bool:
        queue = self._queue
        while queue:
            try:
                sent = self._socket.sendmsg(islice(queue, MAX_BUFFERS_PER_SEND))
            except BlockingIOError:
                return False
            except OSError:
                # The peer has gone, but what it sent before it went may still be unread.
                # The reading side will deliver that, and then report the loss.
                queue.clear()
                self._paused = False
                self._tcp.resumeProducing()
                self._tcp.stopWriting()
                self._open = self._tcp.disconnecting
                return True
            while queue and sent >= len(queue[0]):
                sent -= len(queue.popleft())
            if sent:
                queue[0] = memoryview(queue[0])[sent:]
        return True

    def _wait_for_room(self) -> None:
        self._tcp.startWriting()
        self._unacknowledged = None
        self._stall.after(self._stall_seconds / 2)

    def _writable(self) -> bool:
        if not self._flush():
            self._wait_for_room()
            return False
        self._stall.clear()
        self.begin_turn()
        self._wake()
        return not self._queue and not self._waiters

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.callback(None)

    def _check_stall(self) -> None:
        # The kernel reports room only when a third of its buffer is free, which takes a slow
        # reader long. Its count of unacknowledged bytes tells slow from stalled.
        unacknowledged = self.undelivered
        if unacknowledged == self._unacknowledged:
            self.abort()
        else:
            self._unacknowledged = unacknowledged
            self._stall.after(self._stall_seconds / 2)
