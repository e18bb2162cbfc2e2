"""The running gateway: state that lasts, and the routes of the config that is in force."""

from collections.abc import Callable
from pathlib import Path

from twisted.internet.defer import DeferredLock

from hairproxy.auth.keys import KeyRing, fetch_key_set, needs_fetch
from hairproxy.auth.tokens import Verifier
from hairproxy.config import checks
from hairproxy.config.schema import Config, as_list
from hairproxy.config.values import ConfigError
from hairproxy.gateway import backends
from hairproxy.gateway.plan import Plan, needing_restart, prepare
from hairproxy.images.links import Links
from hairproxy.images.store import ImageStore
from hairproxy.jobs.desk import Desk
from hairproxy.jobs.runner import Lane, Runner
from hairproxy.observe.history import SAMPLE_SECONDS
from hairproxy.observe.recorder import Recorder
from hairproxy.pipeline import Chain, Pipeline
from hairproxy.routing import RouteTable
from hairproxy.runtime import Reactor, Threads, Timer, log
from hairproxy.scheduling.readiness import Readiness
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.view import FleetView
from hairproxy.scheduling.worker import Alone
from hairproxy.spool import Spool
from hairproxy.stages.breaker import Circuit
from hairproxy.stages.cors import CorsPolicy
from hairproxy.stages.ratelimit import Buckets
from hairproxy.storage.asyncstore import AsyncStore


class Gateway:
    config: Config
    routes: RouteTable[Chain]
    links: Links
    cors: CorsPolicy | None
    verifier: Verifier | None

    def __init__(self, reactor: Reactor, path: Path, plan: Plan) -> None:
        config = plan.config
        self.reactor = reactor
        self.plan = plan
        self.threads = Threads(reactor, "gateway", 2)
        self.member = backends.fleet_member(reactor, config)
        self.registry = Registry(reactor, self.member.permits if self.member else Alone())
        self.readiness = Readiness(reactor, self.registry)
        self.image_store = ImageStore(reactor, backends.image_store(config), config.images)
        self.spool = Spool(config.limits, Threads(reactor, "spool", 4))
        self.recorder = Recorder(reactor)
        self.keys = KeyRing(reactor)
        self.circuits: dict[str, Circuit] = {}
        self.desk = self._job_desk(config) if config.jobs else None
        self.on_applied: list[Callable[[], None]] = []
        self._path = path
        self._buckets = Buckets()
        self._reloading = DeferredLock()
        self._sampler = Timer(
            reactor, lambda: self.recorder.history.sample(self.registry.pools, self.view)
        )

    def _job_desk(self, config: Config) -> Desk:
        runner = Runner(
            self.reactor,
            backends.job_ledger(self.reactor, config, self.member),
            AsyncStore(self.reactor, backends.job_store(config), "jobs"),
            self.spool,
            self._find_lane,
            self.recorder.job_ended,
        )
        return Desk(self.reactor, runner, self.registry.pools)

    def _find_lane(self, path: bytes) -> Lane | None:
        match = self.routes.find(path)
        return match.handler.lane if match else None

    @property
    def view(self) -> FleetView:
        return self.member.view if self.member else FleetView()

    @property
    def idle(self) -> bool:
        return self.registry.idle and not (self.desk and self.desk.runner.held)

    def start(self) -> None:
        self._apply(self.plan)
        self.recorder.start(self.config.tracing)
        try:
            self.image_store.start()
            if self.desk is not None:
                self.desk.runner.start()
        except OSError as error:
            raise ConfigError(f"cannot use {error.filename}: {error.strerror}") from None
        self.registry.start()
        if self.config.admin is not None:
            self._sampler.start(SAMPLE_SECONDS)

    async def join_fleet(self) -> None:
        if self.member is not None:
            await self.member.start(self.registry)

    async def stop(self) -> None:
        for part in (self._sampler, self.registry, self.image_store, self.keys):
            part.stop()
        if self.desk is not None:
            await self.desk.runner.stop()
        if self.member is not None:
            await self.member.stop()
        self.recorder.log.stop()
        if self.recorder.exporter is not None:
            await self.threads.run(self.recorder.exporter.close)

    async def reload(self) -> None:
        """Apply the file as it is now, all of it or, raising ConfigError, none of it."""
        try:
            async with self._reloading:
                plan = await self.threads.run(prepare, self._path)
                if fixed := list(needing_restart(self.plan, plan)):
                    raise ConfigError(f"{', '.join(fixed)}: a change here needs a restart")
                if (jwt := plan.config.jwt) and needs_fetch(jwt, self.config.jwt):
                    plan.keys = await fetch_key_set(self.reactor, jwt, plan.key_set_trust)
                self._apply(plan)
        except ConfigError as error:
            log.error("reload refused, nothing changed: {error}", error=str(error))
            raise
        log.info("reloaded {path}", path=str(self._path))

    async def set_drained(self, url: str, drained: bool) -> None:
        if self.member is not None:
            await self.member.set_drained(url, drained)
        else:
            others = self.registry.drained - {url}
            self.registry.set_drained(others | {url} if drained else others)
        log.info("worker {url} is {state}", url=url, state="drained" if drained else "resumed")

    def _apply(self, plan: Plan) -> None:
        self.plan = plan
        self.config = config = plan.config
        self.spool.limits = config.limits
        self.image_store.configure(config.images)
        self.links = Links(config)
        self.cors = CorsPolicy(config.cors) if config.cors else None
        self.keys.configure(config.jwt, plan.key_set_trust, plan.keys if config.jwt else [])
        roles = {role for route in config.routes for role in as_list(route.roles)}
        self.verifier = Verifier(config.jwt, self.keys, roles) if config.jwt else None
        if self.desk is not None:
            self.desk.links = self.links
            self.desk.runner.configure(config)
        self.registry.apply(config.upstreams, plan.trusts)
        pipeline = Pipeline(
            config,
            self.reactor,
            self.registry.pools,
            self._circuits_by_upstream(config),
            self._buckets,
            self.member.take_token if self.member else None,
            self.verifier,
            self.spool,
            self.desk,
            self.image_store,
            self.links,
            self.recorder,
        )
        self.routes = RouteTable(config, pipeline.chain)
        for notify in self.on_applied:
            notify()
        for warning in checks.warnings(config):
            log.warn("{warning}", warning=warning)

    def _circuits_by_upstream(self, config: Config) -> dict[str, Circuit]:
        known, self.circuits, by_upstream = self.circuits, {}, {}
        for upstream, settings in config.upstreams.items():
            if breaker := settings.breaker_settings:
                name = f"group:{breaker.group}" if breaker.group else upstream
                circuit = self.circuits.get(name) or known.get(name) or Circuit(name, breaker)
                circuit.settings = breaker
                by_upstream[upstream] = self.circuits[name] = circuit
        return by_upstream
