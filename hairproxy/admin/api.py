"""The admin listener's Klein tree. The page is open to all; every call needs the token."""

import hmac
import math
import re
from datetime import UTC, datetime
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec
from klein import Klein

from hairproxy.admin import joining
from hairproxy.admin.finder import Finder
from hairproxy.admin.overview import Overview
from hairproxy.api.responder import Responder
from hairproxy.api.site import GatewaySite, Handled, Router, require_method
from hairproxy.auth.tokens import bearer_token
from hairproxy.config.values import BaseUrl, ConfigError
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.gateway import reports
from hairproxy.gateway.core import Gateway
from hairproxy.observe.history import SAMPLE_SECONDS
from hairproxy.streams import TooLong, read_all
from hairproxy.usage.report import usage_reply, use_today

MAX_BODY_BYTES = 16 * 1024
# It checks a token of its own.
JOIN_PATH = re.compile(rb"/api/upstreams/[^/]+/workers")
CALLERS_SHOWN = 50
PAGE_TYPES = {"html": b"text/html", "js": b"text/javascript", "css": b"text/css"}
PAGE_HEADERS = (
    (b"Content-Security-Policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'"),
    (b"X-Content-Type-Options", b"nosniff"),
    (b"Referrer-Policy", b"no-referrer"),
    (b"Cache-Control", b"no-cache"),
)


class AdminSite(GatewaySite):
    def __init__(self, gateway: Gateway) -> None:
        self._page = _read_page()
        self._overview = Overview(gateway)
        self._finder = Finder(gateway)
        app: Any = Klein()
        app.route("/")(self.page)
        app.route("/metrics")(self.metrics)
        app.route("/api/state")(self.state)
        app.route("/api/history")(self.history)
        app.route("/api/usage")(self.usage)
        app.route("/api/usage/today")(self.usage_today)
        app.route("/api/lookup")(self.lookup)
        app.route("/api/cancel")(self.cancel)
        app.route("/api/reload")(self.reload)
        app.route("/api/free")(self.free)
        app.route("/api/upstreams/<upstream>/workers")(self.workers)
        app.route("/api/<any(drain, resume):action>")(self.set_drained)
        super().__init__(gateway, Router(app, unmatched="page"))

    def dispatch(self, request: Responder) -> None:
        if request.path not in self._page and not JOIN_PATH.fullmatch(request.path):
            self._require_token(request.exchange)
        super().dispatch(request)

    def _require_token(self, exchange: Exchange) -> None:
        admin = self.gateway.config.admin
        assert admin is not None
        given = bearer_token(exchange.fields.get(b"authorization"))
        if not hmac.compare_digest(given, admin.token.value.encode()):
            raise GatewayError(Cause.INVALID_TOKEN, "the admin token is wrong")

    def page(self, request: Responder) -> Handled:
        if request.path not in self._page:
            raise GatewayError(Cause.NOT_FOUND, "the admin API has no such path")
        require_method(request, b"GET", b"HEAD")
        kind, text = self._page[request.path]
        return Reply(200, [(b"Content-Type", kind + b"; charset=utf-8"), *PAGE_HEADERS], text)

    def metrics(self, request: Responder) -> Handled:
        require_method(request, b"GET")
        return reports.metrics(self.gateway)

    async def state(self, request: Responder) -> Reply:
        require_method(request, b"GET")
        return Reply.json(await self._overview.state())

    def history(self, request: Responder) -> Handled:
        require_method(request, b"GET")
        seconds = _query(request.exchange).get("seconds", "3600")
        if not re.fullmatch("[1-9][0-9]{0,8}", seconds):
            raise GatewayError(Cause.BAD_REQUEST, "seconds: expected a whole number above 0")
        samples = math.ceil(int(seconds) / SAMPLE_SECONDS)
        return Reply.json(self.gateway.recorder.history.as_json(samples))

    async def usage(self, request: Responder) -> Reply:
        require_method(request, b"GET")
        return await usage_reply(self.gateway.accounts, _query(request.exchange))

    async def usage_today(self, request: Responder) -> Reply:
        require_method(request, b"GET")
        await self.gateway.accounts.meter.flush()
        day = datetime.now(UTC).date()
        callers = await use_today(self.gateway.accounts, CALLERS_SHOWN)
        return Reply.json({"day": day, "callers": callers})

    async def lookup(self, request: Responder) -> Reply:
        """A POST, because a job's id opens its result, and proxies log URLs."""
        require_method(request, b"POST")
        return Reply.json(await self._finder.look_up(await _named(request.exchange, "id")))

    async def cancel(self, request: Responder) -> Reply:
        require_method(request, b"POST")
        name = await self._finder.cancel(await _named(request.exchange, "job"))
        return Reply.json({"job": name, "cancelled": True})

    async def reload(self, request: Responder) -> Reply:
        require_method(request, b"POST")
        try:
            await self.gateway.reload()
        except ConfigError as error:
            raise GatewayError(Cause.BAD_REQUEST, f"nothing changed: {error}") from None
        return Reply.json({"reloaded": True})

    async def set_drained(self, request: Responder, action: str) -> Reply:
        require_method(request, b"POST")
        url = self._worker_url(await _named(request.exchange, "worker"))
        await self.gateway.set_drained(url, action == "drain")
        return Reply.json({"worker": url, "drained": action == "drain"})

    async def free(self, request: Responder) -> Reply:
        require_method(request, b"POST")
        url = self._worker_url(await _named(request.exchange, "worker"))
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


def _read_page() -> dict[bytes, tuple[bytes, bytes]]:
    """Each file's type and text, by its path."""
    page = {}
    for file in (resources.files(__package__) / "page").iterdir():
        if kind := PAGE_TYPES.get(file.name.rpartition(".")[2]):
            page[f"/{file.name}".removesuffix("index.html").encode()] = kind, file.read_bytes()
    return page


def _query(exchange: Exchange) -> dict[str, str]:
    return dict(parse_qsl(exchange.request.query.decode(errors="replace")))


async def _named(exchange: Exchange, key: str) -> str:
    """A call's one argument, from its JSON body or else its query."""
    try:
        if exchange.incoming is None:
            return _query(exchange)[key]
        body = await read_all(exchange.incoming, MAX_BODY_BYTES)
        return msgspec.convert(msgspec.json.decode(body, type=dict)[key], str)
    except (TooLong, KeyError, ValueError, msgspec.DecodeError):
        raise GatewayError(Cause.BAD_REQUEST, f'expected {{"{key}": TEXT}}') from None
