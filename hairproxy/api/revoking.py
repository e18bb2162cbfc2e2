"""Ends what is open in the name of a key or a client that a reload has taken away."""

from collections.abc import Iterable

from hairproxy.cancellation import Reason
from hairproxy.exchange import Exchange
from hairproxy.gateway.core import Gateway
from hairproxy.http.channel import Channel


def end_revoked(gateway: Gateway, channels: Iterable[Channel]) -> None:
    revoked = [
        (channel, channel.exchange)
        for channel in channels
        if channel.exchange is not None and _is_revoked(gateway, channel.exchange)
    ]
    waiting = {one.exchange for one in gateway.forwarder.waiting} if revoked else set()
    for channel, exchange in revoked:
        if exchange in waiting:
            exchange.cancellation.cancel(Reason.REVOKED)
        else:
            # From here on it is a hang-up, which every stream, tunnel and driver knows.
            exchange.record.detail = Reason.REVOKED.error().message
            channel.wire.abort()


def _is_revoked(gateway: Gateway, exchange: Exchange) -> bool:
    name = exchange.request.customer
    if name is None:
        return False
    if exchange.key_hash is None:  # It came by a link to one of the client's jobs.
        return name not in (gateway.config.clients or ())
    holder = (gateway.plan.clients or {}).get(exchange.key_hash)
    return holder is None or holder.customer != name
