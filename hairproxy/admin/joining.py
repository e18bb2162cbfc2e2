"""The calls with which a worker joins and leaves. They take its upstream's join token."""

import hmac
from typing import Annotated
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta

from hairproxy.auth.tokens import bearer_token
from hairproxy.config.values import BaseUrl
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.gateway.core import Gateway
from hairproxy.streams import TooLong, read_all

MAX_BODY_BYTES = 64 * 1024

Name = Annotated[str, Meta(min_length=1, max_length=512)]


class _Worker(msgspec.Struct, forbid_unknown_fields=True):
    url: Annotated[str, Meta(max_length=512)]
    slots: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    models: Annotated[list[Name], Meta(min_length=1)] | None = None


async def answer(gateway: Gateway, exchange: Exchange, upstream: str) -> Reply:
    _require_token(gateway, exchange, upstream)
    worker, url = await _read(exchange)
    joiner, join = gateway.joiner, gateway.joiner.settings(upstream)
    if join is None:
        raise GatewayError(Cause.NOT_FOUND, "workers cannot join that upstream")
    pool = gateway.registry.pools[upstream]
    if exchange.request.method == b"DELETE":
        await joiner.leave(upstream, url)
        return Reply.json({"url": str(url), "busy": await gateway.registry.is_busy(pool, str(url))})
    if pool.settings.comfyui and worker.slots not in (None, 1):
        raise GatewayError(Cause.BAD_REQUEST, "slots: ComfyUI runs 1 prompt at a time")
    await joiner.announce(upstream, url, worker.slots, worker.models)
    known = next((one for one in pool.workers if one.address == url), None)
    state, reason = gateway.view.state(pool, known) if known else ("gone", None)
    about = {"state": state, "reason": reason, "ttl_seconds": join.ttl_seconds}
    return Reply.json({"url": str(url), **about})


def _require_token(gateway: Gateway, exchange: Exchange, upstream: str) -> None:
    """The admin token will do too."""
    admin, join = gateway.config.admin, gateway.joiner.settings(upstream)
    assert admin is not None
    given = bearer_token(exchange.fields.get(b"authorization"))
    tokens = [admin.token.value.encode(), *(join.token.values if join else ())]
    if not any(hmac.compare_digest(given, token) for token in tokens):
        raise GatewayError(Cause.INVALID_TOKEN, "that is not this upstream's join token")


async def _read(exchange: Exchange) -> tuple[_Worker, BaseUrl]:
    try:
        if exchange.incoming is None:
            query = dict(parse_qsl(exchange.request.query.decode("latin-1")))
            worker = msgspec.convert(query, _Worker, strict=False)
        else:
            body = await read_all(exchange.incoming, MAX_BODY_BYTES)
            worker = msgspec.json.decode(body.decode("utf-8-sig"), type=_Worker)
        return worker, BaseUrl.parse(worker.url)
    except (TooLong, ValueError, msgspec.DecodeError) as error:
        message = f'expected {{"url": URL}}, and perhaps "slots" and "models": {error}'
        raise GatewayError(Cause.BAD_REQUEST, message) from None
