"""The public listener's Klein tree: the gateway's own paths, and under them the routes."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

from klein import Klein
from msgspec.structs import replace
from werkzeug.routing import BaseConverter

from hairproxy.api.images import ImageFile
from hairproxy.api.responder import Responder
from hairproxy.api.revoking import end_revoked
from hairproxy.api.site import GatewaySite, Handled, Router, require_method
from hairproxy.drivers.headers import FORWARDING_PREFIXES
from hairproxy.envelopes import error_reply
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.gateway import reports
from hairproxy.gateway.core import Gateway
from hairproxy.images import names
from hairproxy.jobs import prefer, record
from hairproxy.jobs.api import JobApi, no_such_job
from hairproxy.jobs.events import CONTENT_TYPE, come_back_later, events_reply
from hairproxy.jobs.watch import Watches
from hairproxy.jobs.webhooks import address
from hairproxy.routing import readings
from hairproxy.trace import begin_trace

READ = (b"GET", b"HEAD")
EVENTS = f"{record.URL_PREFIX}<id>/events"
# Proxies and CDNs that set none of the usual forwarding headers set one of these.
_RELAYED = (*FORWARDING_PREFIXES, b"via", b"cf-connecting-ip", b"true-client-ip", b"x-client-ip")

# Which of a job's keys opens a path in place of its owner's credential.
KeyOf = Callable[[record.Job], str | None]


class _Rest(BaseConverter):
    regex = ".*"
    part_isolating = False
    weight = 300


class _JobId(BaseConverter):
    regex = record.ID_PATTERN


class PublicSite(GatewaySite):
    def __init__(self, gateway: Gateway) -> None:
        self._images = ImageFile(str(gateway.config.static_dir), gateway)
        app: Any = Klein()
        app.url_map.converters.update(rest=_Rest, job=_JobId)
        app.route("/healthz")(self.healthz)
        app.route("/readyz")(self.readyz)
        app.route("/gateway-health")(self.gateway_health)
        app.route("/metrics")(self.metrics)
        app.route(f"{names.URL_PREFIX}<rest:name>")(self.image)
        if gateway.jobs is not None:
            self._watches = Watches(gateway.jobs, gateway.feed)
            app.route(f"{record.URL_PREFIX}<job:job_id>")(self.job)
            app.route(f"{record.URL_PREFIX}<job:job_id>/result")(self.job_result)
            app.route(f"{record.URL_PREFIX}<job:job_id>/events")(self.job_events)
        app.route("/<rest:_>")(self.proxy)
        super().__init__(gateway, Router(app, unmatched="proxy"))
        gateway.applied.listen(lambda: end_revoked(gateway, self.channels))

    def healthz(self, request: Responder) -> Handled:
        _own_path(request, "/healthz", *READ)
        return Reply.json({"status": "ok"})

    def readyz(self, request: Responder) -> Handled:
        _own_path(request, "/readyz", *READ)
        return reports.readiness(self.gateway)

    def gateway_health(self, request: Responder) -> Handled:
        _own_path(request, "/gateway-health", *READ)
        return reports.health(self.gateway)

    def metrics(self, request: Responder) -> Handled:
        exchange = request.exchange
        peer = self.clients.address(exchange.request.peer)
        relayed = any(name.startswith(_RELAYED) for name in exchange.fields)
        if not self.gateway.config.metrics or relayed or not (peer and peer.internal):
            raise GatewayError(Cause.NOT_FOUND, "no route matches this path")
        _own_path(request, "/metrics", *READ)
        return reports.metrics(self.gateway)

    def image(self, request: Responder, name: str) -> Handled:
        _own_path(request, f"{names.URL_PREFIX}<name>", *READ)
        if not names.SERVED.fullmatch(name):
            list(readings(request.path))  # A dot segment is a 400 here as anywhere.
        return self._images.getChild(name, request)

    async def job(self, request: Responder, job_id: str) -> Reply:
        _own_path(request, f"{record.URL_PREFIX}<id>", *READ, b"DELETE")
        jobs, job = await self._visible_job(request.exchange, job_id)
        answer = jobs.cancel if request.method == b"DELETE" else jobs.status
        return await answer(request.exchange, job)

    async def job_result(self, request: Responder, job_id: str) -> Reply:
        _own_path(request, f"{record.URL_PREFIX}<id>/result", *READ)
        jobs, job = await self._visible_job(request.exchange, job_id, lambda job: job.result_key)
        return await jobs.result(request.exchange, job)

    async def job_events(self, request: Responder, job_id: str) -> Reply:
        _own_path(request, EVENTS, b"GET")
        exchange = request.exchange
        try:
            _, job = await self._visible_job(exchange, job_id, lambda job: job.events_key)
            return await events_reply(self._watches, exchange, job)
        except GatewayError as error:
            if error.cause.status != 503 or exchange.fields.get(b"accept") != CONTENT_TYPE:
                raise
            exchange.record.outcome = error.cause.label
            return come_back_later()

    async def _visible_job(
        self, exchange: Exchange, job_id: str, key_of: KeyOf = lambda _: None
    ) -> tuple[JobApi, record.Job]:
        """The job, if this client may see it, after any wait that it asked for."""
        jobs = self.gateway.jobs
        assert jobs is not None
        self.gateway.authenticator.take_key(exchange)
        job = await jobs.get(job_id)
        exchange.errors = job.errors
        if job.user is not None or job.request.customer is not None:
            await self._require_owner(exchange, job, _has_key(exchange, key_of(job)))
        if exchange.request.method in READ and exchange.request.route != EVENTS:
            job = await jobs.wait(exchange, job, prefer.parse(exchange).wait_seconds)
        return jobs, job

    async def _require_owner(self, exchange: Exchange, job: record.Job, by_link: bool) -> None:
        """A link that the owner was given stands for the owner, unless that client has gone."""
        config, callers = self.gateway.config, self.gateway.authenticator
        asking = owner = job.user, job.request.customer
        if by_link and (job.user is not None or job.request.customer in (config.clients or ())):
            if exchange.key_hash is not None:
                return
        elif config.guarded:
            identity = callers.known(exchange) or await callers.verify(exchange)
            asking = identity.user, identity.customer
        else:
            raise no_such_job()
        exchange.request = replace(exchange.request, user=asking[0], customer=asking[1])
        if asking != owner:
            raise no_such_job()

    def proxy(self, request: Responder, _: str = "") -> Awaitable[Reply]:
        exchange = request.exchange
        match = self.gateway.routes.resolve(request.path)
        exchange.request = replace(exchange.request, route=match.name)
        exchange.errors = match.handler.errors
        exchange.public = not match.guard.token
        exchange.websocket = request.head.wants_websocket and match.handler.tunnels
        if address.HEADER in exchange.fields:
            jobs, pool = self.gateway.config.jobs, match.handler.destination.pool
            # Where there are no jobs it is the upstream's header, like any other.
            if jobs is not None and pool.capped:
                own_protocol = pool.settings.comfyui and match.route.workflow is None
                address.check_use(exchange, jobs.webhooks, not (own_protocol or exchange.websocket))
        return match.handler.handle(exchange)

    def dispatch(self, request: Responder) -> None:
        gateway, exchange = self.gateway, request.exchange
        tracing = gateway.config.tracing
        exchange.record.trace = begin_trace(
            exchange.fields, tracing.sample_ratio if tracing else None
        )
        if gateway.cors is not None and (preflight := gateway.cors.preflight(exchange)):
            request.answer(preflight)
        else:
            self.resource.render(request)

    def wind_down(self) -> None:
        super().wind_down()
        # Event streams end by themselves, but not one whose client has stopped reading.
        for channel in list(self.channels):
            following = channel.exchange is not None and channel.exchange.request.route == EVENTS
            if following and channel.wire.backlog:
                channel.wire.abort()

    def refusal(self, exchange: Exchange, error: GatewayError) -> Reply:
        config = self.gateway.config
        if exchange.errors is None:
            match = self.gateway.routes.find(exchange.request.path)
            unrouted = "numeric" if config.unrouted_numeric else "action_state"
            exchange.errors = match.handler.errors if match else unrouted
        # An <img> or a download cannot read a code out of a 200.
        as_200 = config.numeric_errors_as_200 and not exchange.request.route.startswith(
            names.URL_PREFIX
        )
        return error_reply(exchange, error, as_200)

    def decorate(self, exchange: Exchange, reply: Reply) -> None:
        super().decorate(exchange, reply)
        if reply.links:
            self.gateway.links.insert(reply, exchange.request.origin)
        if self.gateway.cors is not None:
            self.gateway.cors.decorate(exchange, reply)

    def ended(self, exchange: Exchange, status: int) -> None:
        self.gateway.recorder.request_ended(exchange, status)
        self.gateway.accounts.closed(exchange)


def _has_key(exchange: Exchange, key: str | None) -> bool:
    given = dict(parse_qsl(exchange.request.query.decode("latin-1"))).get("key", "")
    return key is not None and hmac.compare_digest(given.encode(), key.encode())


def _own_path(request: Responder, pattern: str, *methods: bytes) -> None:
    request.exchange.request = replace(request.exchange.request, route=pattern)
    require_method(request, *methods)
