"""Bodies that are read piece by piece. The reader sets the pace, which gives back-pressure."""

from collections import deque
from typing import Protocol

CHUNK_BYTES = 512 * 1024
SMALL_CHUNK_BYTES = 64 * 1024
IN_FLIGHT_BYTES = 16 << 20


def chunk_bytes(readers: int) -> int:
    """Large reads are faster, but each reader may be left holding one."""
    return min(max(IN_FLIGHT_BYTES // (readers + 1), SMALL_CHUNK_BYTES), CHUNK_BYTES)


class Stream(Protocol):
    @property
    def length(self) -> int | None: ...

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        """Return a piece of about `size` at most, or b"" at the end. Raise if the body was cut."""

    def close(self) -> None:
        """Give up whatever is left. Whoever reads a stream closes it, at its end too."""


class Whole:
    """A body that is already in memory."""

    def __init__(self, body: bytes | bytearray) -> None:
        self.length: int | None = len(body)
        self._left = memoryview(body)

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        piece, self._left = self._left[:size], self._left[size:]
        return bytes(piece)

    def close(self) -> None:
        pass


class Peeked:
    """A stream whose start can be looked at before it is read."""

    def __init__(self, source: Stream) -> None:
        self.length = source.length
        self._source = source
        self._seen: deque[bytes] = deque()

    async def peek(self) -> bytes:
        """The next piece that has not been looked at."""
        self._seen.append(await self._source.read())
        return self._seen[-1]

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        return self._seen.popleft() if self._seen else await self._source.read(size)

    def close(self) -> None:
        self._source.close()


def as_stream(body: bytes | Stream) -> Stream:
    return Whole(body) if isinstance(body, bytes) else body


class TooLong(Exception):
    pass


def require_within(size: int, limit: float) -> None:
    if size > limit:
        raise TooLong(f"the body is over the limit of {limit} bytes")


async def read_all(stream: Stream, limit: int) -> bytes:
    whole = bytearray()
    try:
        while chunk := await stream.read():
            whole += chunk
            require_within(len(whole), limit)
    finally:
        stream.close()
    return bytes(whole)
