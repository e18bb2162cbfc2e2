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

from hairproxy.api.channel import Channel
from hairproxy.api.clients import UNIX_PEER, Clients
from hairproxy.api.parsing import bad_request, to_origin_form
from hairproxy.api.request import Request
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.gateway.core import Gateway
from hairproxy.runtime import warn_once

# This many connections over the cap are told why they are refused; any more are just closed.
COURTESY_CONNECTIONS = 256

Answer = Reply | Awaitable[Reply] | Resource


def require_method(request: Request, *allowed: bytes) -> None:
    if request.method not in allowed:
        allow = ((b"Allow", b", ".join(allowed)),)
        raise GatewayError(Cause.WRONG_METHOD, "this path does not take that method", None, allow)


class Router(KleinResource):
    """Matches the path as it was sent, and takes an Answer from each handler.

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


class Front(Site):
    """What the public and the admin listener have in common."""

    protocol: Any = Channel
    noisy = False
    reactor: Any

    def __init__(self, gateway: Gateway, resource: Router) -> None:
        super().__init__(resource, reactor=gateway.reactor, parsePOSTFormSubmission=False)  # type: ignore[no-untyped-call]
        self.gateway = gateway
        self.stopping = False
        self.channels: set[Channel] = set()
        gateway.on_applied.append(self._configure)

    def _configure(self) -> None:
        self.limits = self.gateway.config.limits
        self.clients = Clients(self.gateway.config.trusted_proxies)

    def connected(self, channel: Channel) -> bool:
        """Return whether the connection is within the cap."""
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

    def serve(self, channel: Channel, exchange: Exchange, refusal: GatewayError | None) -> None:
        is_path = exchange.target.startswith(b"/")
        if not is_path:
            to_origin_form(exchange)
            is_path = exchange.target.startswith(b"/")
        request = Request(channel, exchange)
        peer = getattr(channel.getPeer(), "host", UNIX_PEER)
        self.clients.identify(exchange, peer, channel.wire.secure)
        try:
            if refusal is not None:
                raise refusal
            if not channel.admitted:
                raise GatewayError(Cause.OVERLOADED, "the gateway has too many connections")
            if not is_path or b"#" in exchange.target:
                raise bad_request("the target must be a path or an http URL, with no fragment")
            if not exchange.host:
                if channel.head.http_11 or b"host" in exchange.fields:
                    raise bad_request("the Host header is missing or malformed")
                exchange.host = _own_authority(channel.getHost())
            self.dispatch(request)
        except Exception:
            request.fail(Failure())

    def dispatch(self, request: Request) -> None:
        self.resource.render(request)

    def refusal(self, exchange: Exchange, error: GatewayError) -> Reply:
        return exchange.refusal(error, numeric_as_200=False)

    def decorate(self, exchange: Exchange, reply: Reply) -> None:
        reply.headers.append((b"X-Request-Id", exchange.id.encode()))

    def ended(self, exchange: Exchange, status: int) -> None:
        pass


def _own_authority(address: Any) -> bytes:
    if not hasattr(address, "port"):
        return b"localhost"
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{host}:{address.port}".encode()
