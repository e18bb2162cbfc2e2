"""A Site on our own channel, and the Klein resource that it serves."""

import contextlib
from collections.abc import Awaitable, Mapping
from typing import Any

from klein import Klein
from klein.resource import KleinResource
from twisted.python.failure import Failure
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site
from werkzeug.exceptions import HTTPException

from hairproxy.api.clients import UNIX_PEER, Clients
from hairproxy.api.responder import Responder
from hairproxy.envelopes import error_reply
from hairproxy.errors import Cause, GatewayError, wrong_method
from hairproxy.exchange import Exchange, Reply
from hairproxy.gateway.core import Gateway
from hairproxy.http.channel import Channel
from hairproxy.http.outbox import Outbox
from hairproxy.http.parsing import bad_request
from hairproxy.runtime import warn_once

# This many connections over the cap are told why they are refused; any more are just closed.
COURTESY_CONNECTIONS = 256

Handled = Reply | Awaitable[Reply] | Resource


def require_method(request: Responder, *allowed: bytes) -> None:
    if request.method not in allowed:
        raise wrong_method(allowed)


class Router(KleinResource):
    """Matches the path as it was sent, and takes a Handled from each handler.

    Klein's own resource matches the decoded path, cancels a handler when its client hangs up
    even though a GPU is still busy, and ends a failed reply with HTML.
    """

    def __init__(self, app: Klein, unmatched: str) -> None:
        """`unmatched` is the endpoint for paths that no rule takes."""
        super().__init__(app)
        app.url_map.merge_slashes = False
        self._match = app.url_map.bind("").match
        self._execute = app.execute_endpoint
        self._unmatched = unmatched
        # Most requests match no rule, and this finds that out without running the matcher.
        rules = [rule for rule in app.url_map.iter_rules() if rule.endpoint != unmatched]
        self._rule_starts = tuple(rule.rule.partition("<")[0].encode() for rule in rules)

    def render(self, request: Any) -> Any:
        endpoint = self._unmatched
        arguments: Mapping[str, Any] = {}
        if request.path.startswith(self._rule_starts):
            with contextlib.suppress(HTTPException):
                endpoint, arguments = self._match(request.path.decode("latin-1"))
        answer: Any = self._execute(endpoint, request, **arguments)
        if isinstance(answer, Resource):
            return answer.render(request)
        request.answer(answer)
        return NOT_DONE_YET


class GatewaySite(Site):
    """What the public and the admin listener have in common."""

    protocol: Any = Channel
    noisy = False
    reactor: Any

    def __init__(self, gateway: Gateway, resource: Router) -> None:
        super().__init__(resource, reactor=gateway.reactor, parsePOSTFormSubmission=False)  # type: ignore[no-untyped-call]
        self.gateway = gateway
        self.stopping = False
        self.channels: set[Channel] = set()
        self.outbox = Outbox(gateway.reactor)
        # How many replies are being streamed to clients.
        self.relaying = 0
        self._configure()
        gateway.applied.listen(self._configure)

    def _configure(self) -> None:
        self.limits = self.gateway.config.limits
        self.clients = Clients(self.gateway.config.trusted_proxies)

    def connected(self, channel: Channel) -> bool:
        self.channels.add(channel)
        excess = len(self.channels) - self.limits.max_connections
        if excess > 0:
            warn_once("connections", "refusing connections over limits.max_connections")
            if excess > COURTESY_CONNECTIONS:
                channel.wire.abort()
        return excess <= 0

    def disconnected(self, channel: Channel) -> None:
        self.channels.discard(channel)

    def wind_down(self) -> None:
        self.stopping = True
        for channel in self.channels:
            channel.wind_down()

    @property
    def idle(self) -> bool:
        return not any(channel.busy for channel in self.channels)

    def close_all(self) -> None:
        for channel in list(self.channels):
            if channel.exchange is not None and channel.exchange.websocket:
                channel.wire.close()
            elif channel.busy:
                channel.wire.abort()

    def identify(self, channel: Channel) -> Exchange:
        peer, head = getattr(channel.getPeer(), "host", UNIX_PEER), channel.head
        request = self.clients.request(
            head, peer, channel.wire.secure, lambda: _own_authority(channel.getHost())
        )
        return Exchange(request, head.fields, self.reactor.seconds())

    def serve(self, channel: Channel, exchange: Exchange, refusal: GatewayError | None) -> None:
        request, target = Responder(self, channel, exchange), exchange.request.target
        try:
            if refusal is not None:
                raise refusal
            if not channel.admitted:
                raise GatewayError(Cause.OVERLOADED, "the gateway has too many connections")
            if not target.startswith(b"/") or b"#" in target:
                raise bad_request("the target must be a path or an http URL, with no fragment")
            if not exchange.request.host:
                raise bad_request("the Host header is missing or malformed")
            self.dispatch(request)
        except Exception:
            request.fail(Failure())

    def dispatch(self, request: Responder) -> None:
        self.resource.render(request)

    def refusal(self, exchange: Exchange, error: GatewayError) -> Reply:
        return error_reply(exchange, error)

    def decorate(self, exchange: Exchange, reply: Reply) -> None:
        reply.headers.append((b"X-Request-Id", exchange.request.id.encode()))

    def ended(self, exchange: Exchange, status: int) -> None:
        pass


def _own_authority(address: Any) -> bytes:
    if not hasattr(address, "port"):
        return b"localhost"
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{host}:{address.port}".encode()
