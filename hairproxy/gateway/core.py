"""The running gateway: state that lasts, and the routes of the config that is in force."""

from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING

from twisted.internet.defer import DeferredLock

from hairproxy.auth.authenticator import Authenticator
from hairproxy.auth.keys import KeyRing, fetch_key_set, needs_fetch
from hairproxy.auth.tokens import Verifier
from hairproxy.config import checks
from hairproxy.config.schema import Breaker, Config, as_list
from hairproxy.config.values import ConfigError
from hairproxy.drivers.access import Access
from hairproxy.drivers.probe import probe
from hairproxy.exchange import Request
from hairproxy.forwarding.forwarder import Destination, Forwarder
from hairproxy.gateway import backends
from hairproxy.gateway.pipeline import Chain, Pipeline
from hairproxy.gateway.plan import Plan, needing_restart, prepare
from hairproxy.gateway.readiness import Readiness
from hairproxy.images.budget import TextBudget
from hairproxy.images.links import Links
from hairproxy.images.store import ImageStore
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.files import JobFiles
from hairproxy.jobs.progress import Progress
from hairproxy.jobs.runner import Runner
from hairproxy.jobs.webhooks.sender import Sender
from hairproxy.joining.joiner import Joiner
from hairproxy.observe.history import SAMPLE_SECONDS
from hairproxy.observe.recorder import Recorder
from hairproxy.routing import RouteTable
from hairproxy.runtime import Event, Reactor, Threads, Timer, log, spawn
from hairproxy.scheduling.monitor import Finding
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.view import FleetView
from hairproxy.scheduling.worker import Worker
from hairproxy.spool import Spool
from hairproxy.stages.breaker import Circuit
from hairproxy.stages.cors import CorsPolicy
from hairproxy.stages.ratelimit import Buckets
from hairproxy.storage.asyncstore import AsyncStore

if TYPE_CHECKING:
    from hairproxy.comfyui.parts import ComfyParts


class Gateway:
    # What each config brings anew.
    routes: RouteTable[Chain]
    links: Links
    cors: CorsPolicy | None
    authenticator: Authenticator

    def __init__(self, reactor: Reactor, path: Path, plan: Plan) -> None:
        self.reactor = reactor
        self.plan = plan
        self.config = config = plan.config
        self.applied: Event[[]] = Event()
        self.threads = Threads(reactor, "gateway", 2)
        self.deployment = backends.deployment(reactor, config, self._probe)
        self.registry = self.deployment.registry
        self.feed = self.deployment.feed
        self.joiner = Joiner(reactor, self.registry, self.deployment.index, self.feed)
        if (link := self.deployment.link) is not None:
            link.changed.listen(lambda: spawn(self.joiner.load()) if link.up else None)
        self.recorder = Recorder(reactor, self.feed, config)
        self.accounts = backends.accounts(reactor, config, self.deployment.link, self._destination)
        self.forwarder = Forwarder(reactor, self._destination, self.recorder, self.accounts)
        self.image_store = ImageStore(reactor, backends.image_store(config), config.images)
        spool_threads = Threads(reactor, "spool", 4)
        self.uploads, self.replies = (
            Spool("uploads", spool_threads),
            Spool("replies", spool_threads),
        )
        self.keys = KeyRing(reactor)
        self.circuits: dict[str, Circuit] = {}
        self.jobs = self._job_api(config) if config.jobs else None
        self.webhooks = None if self.jobs is None else Sender(reactor, self.jobs)
        self.comfy: ComfyParts | None = None
        self._path = path
        self._accesses: dict[str, Access] = {}
        self.registry.workers_changed.listen(self._workers_changed)
        self.readiness = Readiness(reactor, self.registry, self._accesses)
        self._text_budget = TextBudget(reactor)
        self._buckets = Buckets()
        self._reloading = DeferredLock()
        self._sampler = Timer(
            reactor, lambda: self.recorder.history.sample(self.registry.pools, self.view)
        )

    def _job_api(self, config: Config) -> JobApi:
        store = AsyncStore(self.reactor, backends.job_store(config), "jobs")
        files = JobFiles(store, self.uploads, self.threads)
        ledger, ended = self.deployment.ledger(), self.recorder.job_ended
        runner = Runner(
            self.reactor,
            lambda: self.config,
            ledger,
            files,
            self.forwarder,
            Progress(self.feed),
            ended,
        )
        runner.opened.listen(self.accounts.job_opened)
        runner.let_go.listen(self.accounts.closed)
        runner.opened.listen(self.recorder.job_opened)
        return JobApi(runner, lambda: self.config)

    def _comfy_parts(self) -> "ComfyParts":
        from hairproxy.comfyui.parts import ComfyParts

        return ComfyParts(
            self.reactor,
            lambda: self.config,
            self.jobs,
            self.feed,
            self.image_store,
            self.uploads,
            self.replies,
            self.threads,
            self.deployment.link,
        )

    def _workers_changed(self) -> None:
        if self.comfy is not None:
            pools = self.registry.pools.items()
            self.comfy.workers.configure([(self._accesses[name], pool) for name, pool in pools])

    def _probe(self, pool: Pool, worker: Worker) -> Awaitable[Finding]:
        return probe(self._accesses[pool.name], worker.entry)

    def _destination(self, request: Request) -> Destination | None:
        """A request that was let in follows its path, but not past a guard that it never met."""
        match = self.routes.find(request.path)
        if match is None:
            return None
        guard = match.guard
        if match.name != request.route and (guard.roles or (guard.token and request.anonymous)):
            return None
        destination, bundled = match.handler.destination, request.kind == "comfyui"
        return destination if destination.pool.settings.comfyui == bundled else None

    @property
    def view(self) -> FleetView:
        return self.deployment.view

    @property
    def idle(self) -> bool:
        open_jobs = self.jobs is not None and self.jobs.runner.open
        return self.registry.idle and not self.forwarder.waiting and not open_jobs

    def start(self) -> None:
        self._apply(self.plan)
        self.recorder.start(self.config.tracing)
        try:
            self.image_store.start()
            self.deployment.prepare()
            self.accounts.start()
            if self.jobs is not None:
                self.jobs.runner.start()
            if self.webhooks is not None:
                self.webhooks.start()
            if self.comfy is not None:
                self.comfy.start()
        except OSError as error:
            raise ConfigError(f"cannot use {error.filename}: {error.strerror}") from None
        if self.recorder.keeps_history:
            self._sampler.start(SAMPLE_SECONDS)

    async def stop(self) -> None:
        for part in (self._sampler, self.joiner, self.registry, self.image_store, self.keys):
            part.stop()
        if self.comfy is not None:
            await self.comfy.stop()
        if self.webhooks is not None:
            await self.webhooks.stop()
        if self.jobs is not None:
            await self.jobs.runner.stop()
        await self.accounts.stop()
        await self.deployment.stop()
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
                if self.comfy is not None:
                    self.comfy.start()
        except ConfigError as error:
            log.error("reload refused, nothing changed: {error}", error=str(error))
            raise
        log.info("reloaded {path}", path=str(self._path))

    async def set_drained(self, url: str, drained: bool) -> None:
        await self.deployment.set_drained(url, drained)
        log.info("worker {url} is {state}", url=url, state="drained" if drained else "resumed")

    def _apply(self, plan: Plan) -> None:
        self.plan = plan
        self.config = config = plan.config
        limits = config.limits
        self.uploads.set_limits(limits.upload_memory_bytes, limits.upload_total_bytes)
        self.replies.set_limits(limits.reply_memory_bytes, limits.reply_total_bytes)
        self._text_budget.limit = limits.reply_memory_bytes
        self.image_store.configure(config.images)
        self.links = Links(config)
        self.cors = CorsPolicy(config.cors) if config.cors else None
        self.keys.configure(config.jwt, plan.key_set_trust, plan.keys if config.jwt else [])
        roles = {role for route in config.routes for role in as_list(route.roles)}
        beside_clients = config.clients is not None
        verifier = Verifier(config.jwt, self.keys, roles, beside_clients) if config.jwt else None
        self.authenticator = Authenticator(plan.clients, verifier)
        self.accounts.configure(config)
        if self.jobs is not None:
            self.jobs.runner.files.store.min_free_bytes = config.images.min_free_bytes
        if self.webhooks is not None:
            self.webhooks.configure(self.links, plan.webhook_trust)
        self._accesses.clear()
        for name, upstream in config.upstreams.items():
            trust = plan.trusts.get(upstream.tls)
            self._accesses[name] = Access(self.reactor, upstream, trust, self.joiner.pins)
        if self.comfy is None and config.uses_comfyui:
            self.comfy = self._comfy_parts()
        self.joiner.configure(config, plan.ports)
        self.registry.apply(config.upstreams)
        link = self.deployment.link
        pipeline = Pipeline(
            config,
            self.reactor,
            self.threads,
            self.forwarder,
            self.registry.pools,
            self._accesses,
            self._circuits_by_upstream(config),
            self._buckets,
            link.take_token if link else None,
            self.authenticator,
            self.accounts,
            self.uploads,
            self.replies,
            self._text_budget,
            self.jobs,
            self.image_store,
            self.links,
            plan.workflows,
            self.comfy,
        )
        self.routes = RouteTable(config, pipeline.chain)
        self.forwarder.reroute()
        self.registry.start()
        spawn(self.joiner.load())
        self.applied.fire()
        for warning in checks.warnings(config):
            log.warn("{warning}", warning=warning)

    def _circuits_by_upstream(self, config: Config) -> dict[str, Circuit]:
        known, self.circuits, by_upstream = self.circuits, {}, {}
        for upstream, settings in config.upstreams.items():
            if breaker := settings.breaker_settings:
                name = circuit_name(upstream, breaker)
                circuit = self.circuits.get(name) or known.get(name) or Circuit(name, breaker)
                circuit.settings = breaker
                by_upstream[upstream] = self.circuits[name] = circuit
        return by_upstream


def circuit_name(upstream: str, breaker: Breaker) -> str:
    return f"group:{breaker.group}" if breaker.group else upstream
