"""Asks for a valid key or token, and for one of the route's roles."""

from collections.abc import Awaitable, Collection

from msgspec.structs import replace

from hairproxy.auth.authenticator import Authenticator, take_from_query
from hairproxy.auth.identity import Identity
from hairproxy.auth.tokens import BEARER
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply


def authenticate(callers: Authenticator, roles: Collection[str], following: Handler) -> Handler:
    def admit(exchange: Exchange, identity: Identity) -> Awaitable[Reply]:
        if identity.customer is None:
            request = exchange.request
            exchange.request = replace(request, user=identity.user, identity=identity.headers)
        if roles and identity.roles.isdisjoint(roles):
            kind = "token" if identity.customer is None else "key"
            raise GatewayError(Cause.FORBIDDEN, f"the {kind} has none of this route's roles")
        return following(exchange)

    async def verify(exchange: Exchange) -> Reply:
        return await admit(exchange, await callers.verify(exchange))

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        if exchange.public:
            return following(exchange)
        identity = callers.known(exchange)
        return verify(exchange) if identity is None else admit(exchange, identity)

    return stage


def take_key(callers: Authenticator, following: Handler) -> Handler:
    """On public routes too, since a client sends its key wherever it goes."""

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        callers.take_key(exchange)
        return following(exchange)

    return stage


def token_from_query(following: Handler) -> Handler:
    """Moves `access_token` to `fields`, which unlike the target and headers go no further."""

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        if given := take_from_query(exchange, lambda _: True):
            in_header = BEARER.fullmatch(exchange.fields.get(b"authorization", b""))
            if not in_header and not exchange.public:
                exchange.fields[b"authorization"] = b"Bearer " + next(filter(None, given), b"")
        return following(exchange)

    return stage
