"""Asks for a valid token, and for one of the route's roles."""

from collections.abc import Awaitable, Collection
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from hairproxy.auth.tokens import BEARER, Identity, Verifier
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply


def authenticate(verifier: Verifier, roles: Collection[str], following: Handler) -> Handler:
    def admit(exchange: Exchange, identity: Identity) -> Awaitable[Reply]:
        if roles and identity.roles.isdisjoint(roles):
            raise GatewayError(Cause.FORBIDDEN, "the token has none of this route's roles")
        exchange.request = replace(exchange.request, user=identity.user, identity=identity.headers)
        return following(exchange)

    async def verify(exchange: Exchange, authorization: bytes | None) -> Reply:
        return await admit(exchange, await verifier.verify(authorization))

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        if exchange.public:
            return following(exchange)
        authorization = exchange.fields.get(b"authorization")
        identity = verifier.remembered(authorization)
        return verify(exchange, authorization) if identity is None else admit(exchange, identity)

    return stage


def token_from_query(following: Handler) -> Handler:
    """Moves `access_token` to `fields`, which unlike the target and headers go no further."""

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        kept, given = [], []
        for pair in exchange.request.query.split(b"&"):
            name, _, value = pair.partition(b"=")
            if unquote_to_bytes(name) == b"access_token":
                given.append(unquote_to_bytes(value))
            else:
                kept.append(pair)
        if given:
            target = exchange.request.path + (b"?" + b"&".join(kept) if kept else b"")
            exchange.request = replace(exchange.request, target=target)
            in_header = BEARER.fullmatch(exchange.fields.get(b"authorization", b""))
            if not in_header and not exchange.public:
                exchange.fields[b"authorization"] = b"Bearer " + next(filter(None, given), b"")
        return following(exchange)

    return stage
