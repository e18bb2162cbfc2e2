"""The admin listener's Klein tree. The page is open to all; every call needs the token."""

import hmac
import re
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec
from klein import Klein

from hairproxy.admin import joining
from hairproxy.api.responder import Responder
from hairproxy.api.site import GatewaySite, Handled, Router, require_method
from hairproxy.auth.tokens import bearer_token
from hairproxy.config.values import BaseUrl, ConfigError
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.gateway import reports
from hairproxy.gateway.core import Gateway
from hairproxy.streams import TooLong, read_all
from hairproxy.usage.report import usage_reply

MAX_BODY_BYTES = 16 * 1024
# It checks a token of its own.
JOIN_PATH = re.compile(rb"/api/upstreams/[^/]+/workers")
PAGE = {
    b"/": ("index.html", b"text/html; charset=utf-8"),
    b"/dashboard.js": ("dashboard.js", b"text/javascript; charset=utf-8"),
    b"/dashboard.css": ("dashboard.css", b"text/css; charset=utf-8"),
}
PAGE_HEADERS = (
    (b"Content-Security-Policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'"),
    (b"X-Content-Type-Options", b"nosniff"),
    (b"Referrer-Policy", b"no-referrer"),
    (b"Cache-Control", b"no-cache"),
)


class AdminSite(GatewaySite):
    def __init__(self, gateway: Gateway) -> None:
        folder = resources.files(__package__) / "page"
        self._page = {path: (folder / name).read_bytes() for path, (name, _) in PAGE.items()}
        app: Any = Klein()
        app.route("/")(self.page)
        app.route("/metrics")(self.metrics)
        app.route("/api/state")(self.state)
        app.route("/api/history")(self.history)
        app.route("/api/usage")(self.usage)
        app.route("/api/reload")(self.reload)
        app.route("/api/free")(self.free)
        app.route("/api/upstreams/<upstream>/workers")(self.workers)
        app.route("/api/<any(drain, resume):action>")(self.set_drained)
        super().__init__(gateway, Router(app, unmatched="page"))

    def dispatch(self, request: Responder) -> None:
        if request.path not in PAGE and not JOIN_PATH.fullmatch(request.path):
            self._require_token(request.exchange)
        super().dispatch(request)

    def _require_token(self, exchange: Exchange) -> None:
        admin = self.gateway.config.admin
        assert admin is not None
        given = bearer_token(exchange.fields.get(b"authorization"))
        if not hmac.compare_digest(given, admin.token.value.encode()):
            raise GatewayError(Cause.INVALID_TOKEN, "the admin token is wrong")

    def page(self, request: Responder) -> Handled:
        path = request.path
        if path not in PAGE:
            raise GatewayError(Cause.NOT_FOUND, "the admin API has no such path")
        require_method(request, b"GET", b"HEAD")
        return Reply(200, [(b"Content-Type", PAGE[path][1]), *PAGE_HEADERS], self._page[path])

    def metrics(self, request: Responder) -> Handled:
        require_method(request, b"GET")
        return reports.metrics(self.gateway)

    async def state(self, request: Responder) -> Reply:
        require_method(request, b"GET")
        await self.gateway.deployment.refresh_view()
        return Reply.json(reports.state(self.gateway))

    def history(self, request: Responder) -> Handled:
        require_method(request, b"GET")
        return Reply.json(self.gateway.recorder.history.as_json())

    async def usage(self, request: Responder) -> Reply:
        require_method(request, b"GET")
        query = dict(parse_qsl(request.exchange.request.query.decode(errors="replace")))
        return await usage_reply(self.gateway.accounts, query)

    async def reload(self, request: Responder) -> Reply:
        require_method(request, b"POST")
        try:
            await self.gateway.reload()
        except ConfigError as error:
            raise GatewayError(Cause.BAD_REQUEST, f"nothing changed: {error}") from None
        return Reply.json({"reloaded": True})

    async def set_drained(self, request: Responder, action: str) -> Reply:
        require_method(request, b"POST")
        url = self._worker_url(await _named_worker(request.exchange))
        await self.gateway.set_drained(url, action == "drain")
        return Reply.json({"worker": url, "drained": action == "drain"})

    async def free(self, request: Responder) -> Reply:
        require_method(request, b"POST")
        url = self._worker_url(await _named_worker(request.exchange))
        return Reply.json({"worker": url, "freed": await self.gateway.deployment.free_stuck(url)})

    def workers(self, request: Responder, upstream: str) -> Handled:
        require_method(request, b"PUT", b"DELETE")
        return joining.answer(self.gateway, request.exchange, unquote(upstream))

    def _worker_url(self, given: str) -> str:
        pools = self.gateway.registry.pools.values()
        known = [one.url for pool in pools for one in pool.all_workers]
        try:
            url = str(BaseUrl.parse(given))
        except ValueError as error:
            raise GatewayError(Cause.BAD_REQUEST, f"worker: {error}") from None
        if url not in known and url not in self.gateway.registry.drained:
            raise GatewayError(Cause.NOT_FOUND, f"there is no worker {url}")
        return url


class _Named(msgspec.Struct):
    worker: str


async def _named_worker(exchange: Exchange) -> str:
    if exchange.incoming is None:
        return dict(parse_qsl(exchange.request.query.decode("latin-1"))).get("worker", "")
    try:
        body = await read_all(exchange.incoming, MAX_BODY_BYTES)
        return msgspec.json.decode(body, type=_Named).worker
    except (TooLong, ValueError, msgspec.DecodeError):
        raise GatewayError(Cause.BAD_REQUEST, 'expected {"worker": URL}') from None
