"""Builds each route's chain of stages, and owns their order.

    rate limit by address → token and roles → rate limit by user → body → jobs → breaker → forward

A stage that is off is not in the chain.
"""

from dataclasses import dataclass
from typing import NamedTuple

from twisted.internet.interfaces import IReactorTime

from hairproxy.auth.tokens import Verifier
from hairproxy.config.schema import Config, RateLimit, Route, as_list
from hairproxy.exchange import Handler
from hairproxy.images import rules
from hairproxy.images.links import Links
from hairproxy.images.offload import Offload
from hairproxy.images.store import ImageStore
from hairproxy.jobs.desk import Desk
from hairproxy.jobs.runner import Lane
from hairproxy.observe.recorder import Recorder
from hairproxy.routing import route_name
from hairproxy.scheduling.forward import Forwarder
from hairproxy.scheduling.pool import Pool
from hairproxy.spool import Spool
from hairproxy.stages.auth import authenticate, token_from_query
from hairproxy.stages.body import receive_body
from hairproxy.stages.breaker import Circuit, break_circuit
from hairproxy.stages.jobs import take_jobs
from hairproxy.stages.ratelimit import Buckets, SharedTake, limit_rate


class Chain(NamedTuple):
    handle: Handler
    lane: Lane
    tunnels: bool


@dataclass(frozen=True)
class Pipeline:
    """The live parts that one config's chains are made from."""

    config: Config
    clock: IReactorTime
    pools: dict[str, Pool]
    circuits: dict[str, Circuit]
    buckets: Buckets
    shared_buckets: SharedTake | None
    verifier: Verifier | None
    spool: Spool
    desk: Desk | None
    image_store: ImageStore
    links: Links
    recorder: Recorder

    def chain(self, route: Route, stripped: bytes) -> Chain:
        config, pool = self.config, self.pools[route.upstream]
        offload = Offload(_rules(route), self.image_store, self.links, config.limits)
        handler: Handler = Forwarder(pool, route, stripped, offload, self.recorder, config)
        if circuit := self.circuits.get(route.upstream):
            handler = break_circuit(circuit, self.clock, handler)
        lane = Lane(handler, pool, offload.require_space)
        if self.desk is not None and pool.capped:
            handler = take_jobs(self.desk, lane)
        limit = config.max_body_bytes if route.max_body_bytes is None else route.max_body_bytes
        handler = receive_body(self.spool, limit, handler)
        handler = self._limited(route, "user", handler)
        if self.verifier is not None and route.public is not True:
            handler = authenticate(self.verifier, as_list(route.roles), handler)
        if route.token_in_query:
            handler = token_from_query(handler)
        handler = self._limited(route, "address", handler)
        return Chain(handler, lane, not pool.capped if route.websocket is None else route.websocket)

    def _limited(self, route: Route, by: str, following: Handler) -> Handler:
        if isinstance(route.rate_limit, RateLimit):
            settings, scope = route.rate_limit, route_name(route)
        elif route.rate_limit and self.config.rate_limit:
            settings, scope = self.config.rate_limit, "*"
        else:
            return following
        if settings.by != by:
            return following
        return limit_rate(settings, scope, self.buckets, self.shared_buckets, self.clock, following)


def _rules(route: Route) -> rules.RuleSet:
    if isinstance(route.offload, str):
        return rules.preset(route.offload)
    return rules.RuleSet(route.offload) if route.offload else rules.NO_RULES
