"""Tells a retried request from another one that reuses its key."""

import hashlib
import re

from hairproxy.exchange import Exchange
from hairproxy.runtime import Threads

_BOUNDARY = re.compile(rb'multipart/.*;\s*boundary\s*=\s*(?:"([^"]+)"|([^\s;]+))', re.IGNORECASE)
_WORTH_A_THREAD = 32 * 1024


class MaskedHash:
    """A hash of text, in which it matters where the boundary stands, but not what it is."""

    def __init__(self, boundary: bytes | None) -> None:
        self._delimiter = b"--" + boundary if boundary else None
        self._content, self._places = hashlib.sha256(), hashlib.sha256()
        self._size = 0
        self._tail = b""

    def update(self, chunk: bytes) -> None:
        if self._delimiter is None:
            return self._content.update(chunk)
        *parts, rest = (self._tail + chunk).split(self._delimiter)
        for part in parts:
            self._add(part)
            self._places.update(b"%d," % self._size)
        # A delimiter may begin in this chunk and end in the next.
        safe = max(len(rest) - len(self._delimiter), 0)
        self._tail = rest[safe:]
        return self._add(rest[:safe])

    def _add(self, text: bytes) -> None:
        self._content.update(text)
        self._size += len(text)

    def digest(self) -> bytes:
        self._add(self._tail)
        return self._content.digest() + self._places.digest()


async def fingerprint(exchange: Exchange, threads: Threads) -> str:
    found = _BOUNDARY.match(exchange.fields.get(b"content-type", b""))
    body = MaskedHash(found[1] or found[2] if found else None)
    if exchange.upload is not None:
        stream = exchange.upload.open()
        while chunk := await stream.read():
            if len(chunk) < _WORTH_A_THREAD:
                body.update(chunk)
            else:
                await threads.run(body.update, chunk)
    return hashlib.sha256(
        b"%b %b %b" % (exchange.method, exchange.target, body.digest())
    ).hexdigest()
