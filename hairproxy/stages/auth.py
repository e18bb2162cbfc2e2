"""Asks for a valid token, and for one of the route's roles."""

from collections.abc import Awaitable, Collection

from hairproxy.auth.tokens import Identity, Verifier
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply


def authenticate(verifier: Verifier, roles: Collection[str], following: Handler) -> Handler:
    def admit(exchange: Exchange, identity: Identity) -> Awaitable[Reply]:
        if roles and identity.roles.isdisjoint(roles):
            raise GatewayError(Cause.FORBIDDEN, "the token has none of this route's roles")
        exchange.user, exchange.identity = identity.user, identity.headers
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
