"""The URLs of stored images, signed if there is a key."""

import base64
import hmac
import math
import time
from urllib.parse import parse_qsl

from hairproxy.config.schema import Config
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Document, Exchange
from hairproxy.images.names import URL_PREFIX


class Links:
    def __init__(self, config: Config) -> None:
        self._base = str(config.public_base_url).encode() if config.public_base_url else None
        self._keys = config.images.signing_key.values if config.images.signing_key else ()
        self._ttl = config.images.url_ttl_seconds

    def render(self, document: Document, exchange: Exchange) -> bytes:
        base = self._base or exchange.scheme + b"://" + exchange.host
        start = base + URL_PREFIX.encode()
        expires = b"%d" % math.ceil(time.time() + self._ttl)
        parts: list[bytes] = []
        done = 0
        for offset, name in document.links:
            parts += (document.text[done:offset], start, name.encode())
            if self._keys:
                signature = _sign(self._keys[0], name, expires)
                parts.append(b"?expires=%b&signature=%b" % (expires, signature))
            done = offset
        parts.append(document.text[done:])
        return b"".join(parts)

    def seconds_valid(self, name: str, query: bytes, now: float) -> float:
        """How much longer a link works. Raise if it does not."""
        if not self._keys:
            return math.inf
        given = dict(parse_qsl(query.decode("latin-1")))
        expires, signature = (given.get(key, "").encode() for key in ("expires", "signature"))
        if not any(hmac.compare_digest(_sign(key, name, expires), signature) for key in self._keys):
            raise GatewayError(Cause.FORBIDDEN, "the link's signature is missing or wrong")
        if int(expires) <= now:
            raise GatewayError(Cause.FORBIDDEN, "the link has expired")
        return int(expires) - now


def _sign(key: bytes, name: str, expires: bytes) -> bytes:
    digest = hmac.digest(key, name.encode() + b"\n" + expires, "sha256")
    return base64.urlsafe_b64encode(digest).rstrip(b"=")
