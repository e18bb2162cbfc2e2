"""`twistd hairproxy`: its options, and the start and stop of the process."""

import atexit
import contextlib
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.internet.error import ReactorNotRunning
from twisted.internet.task import deferLater
from twisted.logger import ILogObserver
from twisted.python import usage

from hairproxy import process
from hairproxy.admin.api import AdminSite
from hairproxy.api.public import PublicSite
from hairproxy.api.site import GatewaySite
from hairproxy.auth.keys import fetch_key_set
from hairproxy.config.describe import describe_upstreams
from hairproxy.config.values import ConfigError
from hairproxy.gateway.core import Gateway
from hairproxy.gateway.plan import Plan, prepare
from hairproxy.http.internals import report_failed_start
from hairproxy.http.listener import Listener
from hairproxy.observe.logwriter import LogWriter, outlet_for
from hairproxy.runtime import Reactor, Timer, log, run_alone, spawn

STOP_POLL_SECONDS = 0.02
TRIM_SECONDS = 5


class Options(usage.Options):
    synopsis = "--config FILE"
    longdesc = """
        Runs the gateway that the JSON file describes. The smallest file is
        {"workers": ["http://127.0.0.1:28187"]}, which listens on 127.0.0.1:8080.

        twistd's own options go before the word hairproxy: -n stays in the foreground, and
        --logfile and --pidfile name those files. SIGHUP reloads the file. SIGTERM finishes the
        work in hand, then exits. To test a file first, run: hairproxy check --config FILE --probe
    """
    optParameters = (("config", "c", None, "The JSON configuration file (required)."),)

    def postOptions(self) -> None:
        if self["config"] is None:
            raise usage.UsageError("--config FILE is required")


def makeService(options: Options) -> Service:
    """Whatever can fail is tried here, while a fault still reaches the operator's terminal."""
    from twisted.internet import reactor

    path = Path(options["config"]).absolute()
    try:
        with contextlib.chdir(options.parent["rundir"] if options.parent else "."):
            plan = prepare(path)
            if (jwt := plan.config.jwt) and jwt.jwks_url:
                plan.keys = run_alone(lambda own: fetch_key_set(own, jwt, plan.key_set_trust))
            return GatewayService(reactor, path, plan, options.parent)
    except ConfigError as error:
        _refuse_to_start(error)


def _refuse_to_start(error: ConfigError) -> NoReturn:
    sys.exit(f"hairproxy: {error}")


class GatewayService(Service):
    def __init__(self, reactor: Reactor, path: Path, plan: Plan, twistd_options: Any) -> None:
        self._twistd_options = twistd_options
        self._reactor = reactor
        self._gateway = gateway = Gateway(reactor, path, plan)
        self._sites: list[GatewaySite] = [PublicSite(gateway), AdminSite(gateway)]
        self._listeners = [
            Listener(reactor, endpoint.bind(shared), site, context)
            for site, endpoints, shared in (
                (self._sites[0], plan.public, plan.config.reuse_port),
                (self._sites[1], plan.admin, False),
            )
            for endpoint, context in endpoints
        ]
        gateway.applied.listen(self._applied)

    def _applied(self) -> None:
        plan = self._gateway.plan
        for listener, (_, context) in zip(self._listeners, plan.public + plan.admin, strict=True):
            if listener.tls is not None and context is not None:
                listener.tls.context = context
        log.info("{text}", text="\n".join(describe_upstreams(plan.config)))

    def setServiceParent(self, parent: Any) -> None:
        """twistd is about to start its log, with the observer that its application names."""
        Service.setServiceParent(self, parent)
        if self._twistd_options and not self._twistd_options["logger"]:
            try:
                writer = LogWriter(outlet_for(self._twistd_options))
            except ConfigError as error:
                _refuse_to_start(error)
            self._gateway.recorder.log.writer = writer
            parent.setComponent(ILogObserver, writer)
            atexit.register(writer.flush)

    def startService(self) -> None:
        self.running = True
        if writer := self._gateway.recorder.log.writer:
            writer.start(self._reactor)
        process.tune(self._reactor)
        try:
            self._gateway.start()
        except ConfigError as error:
            report_failed_start(self._twistd_options, str(error))
            _refuse_to_start(error)
        signal.signal(signal.SIGHUP, lambda *_: self._reactor.callFromThread(self._reload))
        self._reactor.callWhenRunning(lambda: spawn(self._listen()))

    async def _listen(self) -> None:
        # With Twisted's own handler, a clean stop would end as a death by signal.
        signal.signal(signal.SIGTERM, lambda *_: self._reactor.callFromThread(self._terminate))
        await self._gateway.deployment.start()
        if not self.running:
            return
        plan = self._gateway.plan
        for listener, (endpoint, _) in zip(self._listeners, plan.public + plan.admin, strict=True):
            listener.start()
            log.info("listening on {endpoint}", endpoint=endpoint.description)
        process.notify_systemd("READY=1")
        Timer(self._reactor, self._trim_if_idle).start(TRIM_SECONDS, now=False)

    async def _trim_if_idle(self) -> None:
        if self._gateway.idle:
            await self._gateway.threads.run(process.release_free_memory)

    def _reload(self) -> None:
        if self.running:
            # The gateway has logged why it refused.
            Deferred.fromCoroutine(self._gateway.reload()).addErrback(lambda f: f.trap(ConfigError))

    def _terminate(self) -> None:
        with contextlib.suppress(ReactorNotRunning):
            self._reactor.stop()

    def stopService(self) -> Any:
        self.running = False
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        gateway = self._gateway
        process.notify_systemd("STOPPING=1")
        log.info("stopping: finishing the work in hand")
        for listener in self._listeners:
            listener.stop()
        for site in self._sites:
            site.wind_down()
        if gateway.jobs is not None:
            gateway.jobs.wind_down()
        if not await self._idle_within(gateway.config.limits.stop_seconds):
            log.warn("limits.stop_seconds is up; cutting what is left")
            gateway.forwarder.refuse_waiting()
        for site in self._sites:
            site.close_all()
        await deferLater(self._reactor, STOP_POLL_SECONDS)
        await gateway.stop()

    async def _idle_within(self, seconds: float) -> bool:
        until = self._reactor.seconds() + seconds
        while not (self._gateway.idle and all(site.idle for site in self._sites)):
            if self._reactor.seconds() > until:
                return False
            await deferLater(self._reactor, STOP_POLL_SECONDS)
        return True
