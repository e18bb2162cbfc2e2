"""Learns from its body which model a request is for."""

from msgspec.structs import replace

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.lookup import look_up
from hairproxy.runtime import Threads

MAX_NAME_CHARACTERS = 512


def name_model(key: str, threads: Threads, following: Handler) -> Handler:
    async def stage(exchange: Exchange) -> Reply:
        fields, upload = exchange.fields, exchange.upload
        if upload is None:
            return await following(exchange)
        if fields.get(b"content-encoding", b"").strip().lower() not in (b"", b"identity"):
            raise GatewayError(Cause.BAD_REQUEST, f"{key} cannot be read from a compressed body")
        found = await look_up(key, upload, fields.get(b"content-type", b""), threads)
        if name := (found or "").strip():
            if len(name) > MAX_NAME_CHARACTERS:
                message = f"{key} is over {MAX_NAME_CHARACTERS} characters"
                raise GatewayError(Cause.BAD_REQUEST, message)
            exchange.request = replace(exchange.request, models=(name,))
        return await following(exchange)

    return stage
