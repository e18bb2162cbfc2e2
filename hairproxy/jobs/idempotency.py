"""Idempotency keys: whose a key is, which request it stands for, and which answers it keeps."""

import hashlib
import json
import re

from hairproxy import envelopes
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.headers import is_credential
from hairproxy.runtime import Threads

MAX_KEY_BYTES = 1024

# With these a server says that the same request may fare better later.
_TRY_AGAIN = (401, 402, 403, 408, 409, 423, 425, 429)
_BOUNDARY = re.compile(rb'multipart/.*;\s*boundary\s*=\s*(?:"([^"]+)"|([^\s;]+))', re.IGNORECASE)
_WORTH_A_THREAD = 32 * 1024


def scoped_key(exchange: Exchange) -> str | None:
    """A key belongs to a user or a client or, where there is neither, to the credentials sent.

    The address is no part of it: a phone that retries may have moved to another network.
    """
    given, request = exchange.fields.get(b"idempotency-key"), exchange.request
    if given is None:
        return None
    key = given.strip(b'"')
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise GatewayError(Cause.BAD_REQUEST, f"Idempotency-Key needs 1 to {MAX_KEY_BYTES} bytes")
    scope = [request.user, request.route]
    if request.customer is not None:
        scope.append(request.caller)
    elif exchange.key_hash is not None:
        scope.append(exchange.key_hash.hex())
    elif request.user is None:
        sent = sorted(one for one in exchange.fields.items() if is_credential(one[0]))
        scope += [b": ".join(one).decode("latin-1") for one in sent]
    return hashlib.sha256(json.dumps(scope).encode() + key).hexdigest()


def is_final(reply: Reply) -> bool:
    """Whether a worker's answer is what the same request would get again."""
    if envelopes.is_refusal(reply.code) and reply.status != 429:
        return True
    passing = reply.status >= 500 or reply.status in _TRY_AGAIN
    asks_to_wait = any(name.lower() == b"retry-after" for name, _ in reply.headers)
    return not (passing or envelopes.is_unavailable(reply.code) or asks_to_wait)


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
    if exchange.digest is not None:
        body.update(exchange.digest)
    elif exchange.upload is not None:
        stream = exchange.upload.open()
        while chunk := await stream.read():
            if len(chunk) < _WORTH_A_THREAD:
                body.update(chunk)
            else:
                await threads.run(body.update, chunk)
    request = exchange.request
    return hashlib.sha256(b"%b %b %b" % (request.method, request.target, body.digest())).hexdigest()
