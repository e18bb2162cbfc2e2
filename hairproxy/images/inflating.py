"""Undoes a reply's Content-Encoding as it is read."""

from typing import Any

from isal import isal_zlib as zlib  # It inflates 1.6 times as fast.
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from hairproxy.images.edits import Unusable
from hairproxy.streams import CHUNK_BYTES, Stream

_NOT_COMPRESSED: Any = zlib.error
ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def inflated_start(head: bytes, size: int) -> bytes | None:
    """What the first bytes of a body inflate to, or None if they are not compressed."""
    try:
        return zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, size)
    except _NOT_COMPRESSED:
        return None


class Inflated:
    length: int | None = None

    def __init__(self, clock: IReactorTime, source: Stream, limit: int) -> None:
        self._clock = clock
        self._source = source
        self._limit = limit
        self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = b""
        self._size = 0
        self._has_more = False

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        while True:
            if self._has_more:
                await deferLater(self._clock, 0)  # One chunk can inflate a thousandfold.
            elif not self._input:
                self._input = await self._source.read(size)
                if not self._input:
                    if not self._zlib.eof:
                        raise Unusable("the reply's gzip stream ends too soon")
                    return b""
            if piece := self._inflate(size):
                return piece

    def _inflate(self, size: int) -> bytes:
        if self._zlib.eof:
            self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)  # Another gzip member follows.
        try:
            piece = self._zlib.decompress(self._input, size)
        except _NOT_COMPRESSED:
            raise Unusable("the reply is not valid gzip") from None
        self._input = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
        self._has_more = len(piece) == size and not self._zlib.eof
        self._size += len(piece)
        if self._size > self._limit:
            raise Unusable(f"the reply inflates to over {self._limit} bytes")
        return piece

    def close(self) -> None:
        self._source.close()
