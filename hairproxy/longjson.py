"""A JSON reply that is too long to be held whole."""

from collections.abc import AsyncIterator

from hairproxy.exchange import Reply
from hairproxy.streams import CHUNK_BYTES, SMALL_CHUNK_BYTES


def long_json(pieces: AsyncIterator[bytes]) -> Reply:
    """An answer that is made as it is read, so that its size costs no memory."""
    reply = Reply.json(None)
    reply.body = _Pieces(pieces)
    return reply


class _Pieces:
    length = None

    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces = pieces

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        ready = bytearray()
        while len(ready) < SMALL_CHUNK_BYTES:
            if (piece := await anext(self._pieces, None)) is None:
                break
            ready += piece
        return bytes(ready)

    def close(self) -> None:
        pass
