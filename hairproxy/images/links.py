"""The URLs of stored images, signed if there is a key."""

import base64
import hmac
import math
import time
from collections import deque

from hairproxy.config.schema import Config
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Link, Reply
from hairproxy.images.names import URL_PREFIX
from hairproxy.streams import CHUNK_BYTES, Stream


class Links:
    def __init__(self, config: Config) -> None:
        self._base = str(config.public_base_url).encode() if config.public_base_url else None
        self._keys = config.images.signing_key.values if config.images.signing_key else ()
        self._ttl = config.images.url_ttl_seconds

    def insert(self, reply: Reply, origin: bytes) -> None:
        """Put the URLs in the body. `origin` is the request's, for want of `public_base_url`."""
        links, reply.links = reply.links or [], None
        if isinstance(reply.body, bytes):
            reply.body = self.render(reply.body, links, origin)
        else:
            reply.body = _Linked(reply.body, self._urls(links, origin))

    def render(self, text: bytes, links: list[Link], origin: bytes) -> bytes:
        return _splice(text, 0, self._urls(links, origin))

    def _urls(self, links: list[Link], origin: bytes) -> deque[tuple[int, bytes]]:
        start = (self._base or origin) + URL_PREFIX.encode()
        expires = b"%d" % math.ceil(time.time() + self._ttl)

        def url(name: str) -> bytes:
            if not self._keys:
                return start + name.encode()
            signature = _sign(self._keys[0], name, expires)
            return b"%b%b?expires=%b&signature=%b" % (start, name.encode(), expires, signature)

        return deque((offset, url(name)) for offset, name in links)

    def seconds_valid(self, name: str, query: dict[str, str], now: float) -> float:
        """How much longer a link works, for any variant too. Raise if it does not."""
        if not self._keys:
            return math.inf
        expires, signature = (query.get(key, "").encode() for key in ("expires", "signature"))
        if not any(hmac.compare_digest(_sign(key, name, expires), signature) for key in self._keys):
            raise GatewayError(Cause.FORBIDDEN, "the link's signature is missing or wrong")
        if int(expires) <= now:
            raise GatewayError(Cause.FORBIDDEN, "the link has expired")
        return int(expires) - now


class _Linked:
    def __init__(self, text: Stream, urls: deque[tuple[int, bytes]]) -> None:
        self.length = text.length and text.length + sum(len(url) for _, url in urls)
        self._text = text
        self._urls = urls
        self._offset = 0

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        piece = await self._text.read(size)
        self._offset += len(piece)
        return _splice(piece, self._offset - len(piece), self._urls)

    def close(self) -> None:
        self._text.close()


def _splice(piece: bytes, start: int, urls: deque[tuple[int, bytes]]) -> bytes:
    """Take out of `urls` those that belong in the piece, which lies at `start` in its text."""
    parts: list[bytes] = []
    done = 0
    while urls and urls[0][0] < start + len(piece):
        offset, url = urls.popleft()
        parts += (piece[done : offset - start], url)
        done = offset - start
    return b"".join([*parts, piece[done:]])


def _sign(key: bytes, name: str, expires: bytes) -> bytes:
    digest = hmac.digest(key, name.encode() + b"\n" + expires, "sha256")
    return base64.urlsafe_b64encode(digest).rstrip(b"=")
