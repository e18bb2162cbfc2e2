"""Finds out who is asking, from a key or a token. Routes and jobs' own paths both ask here."""

from collections.abc import Callable
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from hairproxy.auth.identity import Identity
from hairproxy.auth.tokens import BEARER, Verifier, unauthorized
from hairproxy.config.values import key_digest
from hairproxy.errors import Cause
from hairproxy.exchange import Exchange
from hairproxy.headers import Header

# CGI-style servers would read the third as the second.
_KEY_HEADERS = (b"authorization", b"x-api-key", b"x_api_key")


def take_from_query(exchange: Exchange, wanted: Callable[[bytes], object]) -> list[bytes]:
    """Remove from the target each `access_token` that is wanted, and return them."""
    kept, taken = [], []
    for pair in exchange.request.query.split(b"&"):
        name, _, value = map(unquote_to_bytes, pair.partition(b"="))
        if name == b"access_token" and wanted(value):
            taken.append(value)
        else:
            kept.append(pair)
    if taken:
        target = exchange.request.path + (b"?" + b"&".join(kept) if kept else b"")
        exchange.request = replace(exchange.request, target=target)
    return taken


class Authenticator:
    def __init__(self, clients: dict[bytes, Identity] | None, verifier: Verifier | None) -> None:
        """`clients` has each key's hash."""
        self.takes_keys = clients is not None
        self._clients = clients or {}
        self._verifier = verifier

    def take_key(self, exchange: Exchange) -> None:
        """Take every client's key out of the request. The first names its caller, unless public."""
        if b"token" in exchange.request.target:
            take_from_query(exchange, self._hash_of)
        fields, request = exchange.fields, exchange.request
        if fields.keys().isdisjoint(_KEY_HEADERS):
            return
        kept, found = [], []
        for header in request.headers:
            if header[0].lower() in _KEY_HEADERS and (key := self._hash_of(header[1])):
                found.append(key)
                fields.pop(header[0].lower(), None)
            else:
                kept.append(header)
        # One that came in the query is in `fields` alone.
        if key := self._hash_of(fields.get(b"authorization")):
            found.append(key)
            del fields[b"authorization"]
        if not found:
            return
        exchange.key_hash = found[0]
        if exchange.public:
            exchange.request = replace(request, headers=kept)
            return
        if self._verifier is not None:
            # Where there is `jwt`, a worker may rely on any token having been checked.
            kept = [header for header in kept if not _is_bearer(header)]
        client = self._clients[found[0]]
        exchange.request = replace(
            request, headers=kept, customer=client.customer, identity=client.headers
        )

    def _hash_of(self, value: bytes | None) -> bytes | None:
        """If it is a client's key, with or without `Bearer`."""
        if not value:
            return None
        key = key_digest(bearer[1] if (bearer := BEARER.fullmatch(value)) else value)
        return key if key in self._clients else None

    def known(self, exchange: Exchange) -> Identity | None:
        """Who it is, if that takes no waiting. `take_key` comes first."""
        if exchange.key_hash is not None:
            return self._clients.get(exchange.key_hash)
        if self._verifier is None:
            return None
        return self._verifier.remembered(exchange.fields.get(b"authorization"))

    async def verify(self, exchange: Exchange) -> Identity:
        """For a request that is not `known`."""
        authorization = exchange.fields.get(b"authorization", b"")
        bearer = BEARER.fullmatch(authorization)
        like_a_token = bearer is not None and bearer[1].count(b".") == 2
        if self._verifier is not None and (like_a_token or not self.takes_keys):
            return await self._verifier.verify(authorization)
        wanted = "API key" if self._verifier is None else "API key or token"
        if bearer is None and not exchange.fields.get(b"x-api-key"):
            raise unauthorized(Cause.NO_TOKEN, f"the request has no {wanted}")
        raise unauthorized(Cause.INVALID_TOKEN, f"this is not a valid {wanted}")


def _is_bearer(header: Header) -> bool:
    return header[0].lower() == b"authorization" and BEARER.fullmatch(header[1]) is not None
