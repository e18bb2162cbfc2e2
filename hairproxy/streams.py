"""Bodies that are read piece by piece. The reader sets the pace, which gives back-pressure."""

import io
from typing import Protocol

CHUNK_BYTES = 512 * 1024


class Stream(Protocol):
    length: int | None

    async def read(self) -> bytes:
        """Return the next piece, or b"" at the end. Raise if the body was cut."""

    def close(self) -> None:
        """Give up whatever is left. Whoever reads a stream closes it, at its end too."""


class Whole:
    """A body that is already in memory."""

    def __init__(self, body: bytes) -> None:
        self.length: int | None = len(body)
        self._body = io.BytesIO(body)

    async def read(self) -> bytes:
        return self._body.read(CHUNK_BYTES)

    def close(self) -> None:
        pass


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
