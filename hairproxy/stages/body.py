"""Reads the request's body. Every stage before this one refuses a request without reading it."""

from collections.abc import Awaitable

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.spool import Spool
from hairproxy.streams import Stream, TooLong


def receive_body(spool: Spool, limit: int, following: Handler) -> Handler:
    async def receive(exchange: Exchange, incoming: Stream) -> Reply:
        try:
            exchange.upload = await spool.collect(incoming, limit)
        except TooLong as error:
            raise GatewayError(Cause.TOO_LARGE, str(error)) from None
        return await following(exchange)

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        incoming = exchange.incoming
        return following(exchange) if incoming is None else receive(exchange, incoming)

    return stage
