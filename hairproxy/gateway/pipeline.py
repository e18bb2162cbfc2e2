"""Builds each route's chain of stages and its destination, and owns the order of the stages.

    key → rate limit by address → token and roles → rate limit by user or client → quota → body
    → model → jobs → breaker → forward

A stage that is off is not in the chain.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from twisted.internet.interfaces import IReactorTime

from hairproxy.auth.authenticator import Authenticator
from hairproxy.config.schema import Config, RateLimit, Route, as_list
from hairproxy.drivers.access import Access
from hairproxy.drivers.headers import Translation
from hairproxy.drivers.http import HttpDriver
from hairproxy.drivers.run import Driver
from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange, Handler
from hairproxy.forwarding.forwarder import Destination, Forwarder
from hairproxy.images import rules
from hairproxy.images.budget import TextBudget
from hairproxy.images.links import Links
from hairproxy.images.offload import Offload
from hairproxy.images.store import ImageStore
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.idempotency import scoped_key
from hairproxy.routing import route_name
from hairproxy.runtime import Threads
from hairproxy.scheduling.pool import Pool
from hairproxy.spool import Spool
from hairproxy.stages.auth import authenticate, take_key, token_from_query
from hairproxy.stages.body import receive_body
from hairproxy.stages.breaker import Circuit, break_circuit
from hairproxy.stages.jobs import take_jobs, without_jobs
from hairproxy.stages.model import name_model
from hairproxy.stages.openai import list_models
from hairproxy.stages.quota import admit_work
from hairproxy.stages.ratelimit import Buckets, Limiter, SharedTake, limit_clients, limit_rate
from hairproxy.usage.accounts import Accounts, only_reads

if TYPE_CHECKING:
    from hairproxy.comfyui.parts import ComfyParts, SavedWorkflow


class Chain(NamedTuple):
    handle: Handler
    destination: Destination
    tunnels: bool
    errors: str


@dataclass(frozen=True)
class Pipeline:
    """The live parts that one config's chains are made from."""

    config: Config
    clock: IReactorTime
    threads: Threads
    forwarder: Forwarder
    pools: dict[str, Pool]
    accesses: dict[str, Access]
    circuits: dict[str, Circuit]
    buckets: Buckets
    shared_buckets: SharedTake | None
    authenticator: Authenticator
    accounts: Accounts
    uploads: Spool
    replies: Spool
    text_budget: TextBudget
    jobs: JobApi | None
    images: ImageStore
    links: Links
    workflows: dict[str, "SavedWorkflow"]
    comfy: "ComfyParts | None"

    def chain(self, route: Route, stripped: bytes) -> Chain:
        config, pool = self.config, self.pools[route.upstream]
        handler: Handler = self.forwarder.forward
        if circuit := self.circuits.get(route.upstream):
            handler = break_circuit(circuit, self.clock, handler)
        if self.jobs is not None and pool.capped:
            handler = take_jobs(self.jobs, self.threads, handler)
        elif pool.capped and route.slot:
            handler = without_jobs(handler)
        if route.model_from:
            handler = name_model(route.model_from.strip(), self.threads, handler)
        if pool.settings.kind == "openai":
            handler = list_models(pool, stripped, handler)
        comfyui = pool.settings.comfyui
        if comfyui:
            handler = self._comfyui_handler(route, stripped, handler)
        limit = config.max_body_bytes if route.max_body_bytes is None else route.max_body_bytes
        handler = receive_body(self.uploads, limit, handler)
        if self._has_quotas and pool.has_gpus and route.slot:
            handler = self._admitting(route, stripped, handler)
        handler = self._limited(route, "user", handler)
        if config.guarded and route.public is not True:
            handler = authenticate(self.authenticator, as_list(route.roles), handler)
        handler = self._limited(route, "address", handler)
        if config.clients is not None:
            handler = take_key(self.authenticator, handler)
        if route.token_in_query:
            handler = token_from_query(handler)
        tunnels = not pool.capped if route.websocket is None else route.websocket
        tunnels = route.workflow is None if comfyui else tunnels
        return Chain(handler, self._destination(route, stripped), tunnels, config.errors_of(route))

    def _comfyui_handler(self, route: Route, stripped: bytes, following: Handler) -> Handler:
        assert self.comfy is not None
        if route.workflow is not None:
            return self.comfy.endpoint(self.workflows[route_name(route)], following)
        assert self.comfy.server is not None
        pool, access = self.pools[route.upstream], self.accesses[route.upstream]
        return self.comfy.server.handler(route, stripped, pool, access)

    def _admitting(self, route: Route, stripped: bytes, following: Handler) -> Handler:
        pool = self.pools[route.upstream]
        jobs = self.jobs if pool.capped else None

        def is_work(exchange: Exchange) -> bool:
            return not (exchange.websocket or only_reads(exchange.request, pool))

        if not pool.settings.comfyui or route.workflow is not None:
            return admit_work(self.accounts, pool, is_work, jobs, scoped_key, following)
        from hairproxy.comfyui.pooled.submitting import prompt_key
        from hairproxy.comfyui.server import submits

        is_prompt, key_of = (
            partial(submits, stripped=stripped),
            partial(prompt_key, upstream=pool.name),
        )
        return admit_work(self.accounts, pool, is_prompt, jobs, key_of, following)

    def _destination(self, route: Route, stripped: bytes) -> Destination:
        pool, circuit = self.pools[route.upstream], self.circuits.get(route.upstream)
        driver: Driver
        if pool.settings.comfyui:
            assert self.comfy is not None
            driver = self.comfy.workers.driver(self.accesses[pool.name])
        else:
            driver = self._http_driver(route, stripped)
        stores_images = self.config.stores_images_of(route)

        def obstacle() -> GatewayError | None:
            return self.images.files.obstacle() if stores_images else None

        def job_obstacle() -> GatewayError | None:
            return obstacle() or (circuit.obstacle(self.clock.seconds()) if circuit else None)

        return Destination(pool, driver, route.priority, obstacle, job_obstacle, route.slot)

    def _http_driver(self, route: Route, stripped: bytes) -> HttpDriver:
        config, access = self.config, self.accesses[route.upstream]
        offload = Offload(
            self.clock,
            _rules(route),
            self.images,
            self.links,
            self.replies,
            self.text_budget,
            config.limits,
        )
        origin = config.public_base_url.origin.encode() if config.public_base_url else None
        translation = Translation(access.settings, stripped, offload.rewrites, origin)
        tunnel_seconds = config.limits.tunnel_idle_seconds
        return HttpDriver(access, translation, offload, self.replies, tunnel_seconds)

    def _limited(self, route: Route, by: str, following: Handler) -> Handler:
        """A client's own limit takes the place of the gateway's, and adds to a route's."""
        if route.rate_limit is False:
            return following
        limiter = Limiter(self.buckets, self.shared_buckets, self.clock)
        own, common = self._client_limits, self.config.rate_limit
        if own and by == "user":
            following = limit_clients(own, limiter, following)
        if isinstance(route.rate_limit, RateLimit):
            if route.rate_limit.by == by:
                return limit_rate(route.rate_limit, route_name(route), (), limiter, following)
        elif common is not None and common.by == by:
            return limit_rate(common, "*", own, limiter, following)
        return following

    @cached_property
    def _has_quotas(self) -> bool:
        clients = (self.config.clients or {}).values()
        return self.config.quota is not None or any(one.quota for one in clients)

    @cached_property
    def _client_limits(self) -> dict[str, RateLimit]:
        clients = self.config.clients or {}
        return {name: one.rate_limit for name, one in clients.items() if one.rate_limit}


def _rules(route: Route) -> rules.RuleSet:
    if isinstance(route.offload, str):
        return rules.preset(route.offload)
    return rules.RuleSet(route.offload) if route.offload else rules.NO_RULES
