"""Callers' accounts: lets their work in, holds it back, and bills it."""

import time
from collections.abc import Callable

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from hairproxy.cancellation import Reason
from hairproxy.config.schema import Client, Config, Quota
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Request
from hairproxy.forwarding.accounts import Bill
from hairproxy.forwarding.forwarder import Destination
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.times import smoothed
from hairproxy.usage import tab as rules
from hairproxy.usage.meter import Meter, short
from hairproxy.usage.rows import UsageStore
from hairproxy.usage.tab import Load, Run, Tab
from hairproxy.usage.tabs import Share, Tabs

# Thousands of one caller's jobs may ask in one go whether they can start.
VERDICT_SECONDS = 0.1
# Word that work has ended at another instance may still be on its way.
SECOND_LOOK_SECONDS = 0.05

_SERVED = ("ok", Cause.CLIENT_GONE.label)
_CALLERS_OWN = (None, Reason.CLIENT_LEFT, Reason.JOB_CANCELLED)
_CLIENT_REMOVED = GatewayError(Cause.FORBIDDEN, "the client is no longer in the config")
_NOT_KNOWN_YET = GatewayError(Cause.REDIS_DOWN, "the caller's use of its quota is not known yet")


class Accounts:
    # Whether usage is counted.
    enabled = False

    def __init__(
        self,
        clock: IReactorTime,
        find: Callable[[Request], Destination | None],
        store: UsageStore,
        share: Share | None,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.clock = clock
        self.meter = Meter(clock, store)
        self.tabs = Tabs(clock, wall_clock, lambda tab: self.quota(tab.customer) is not None)
        self._find = find
        self._share = share
        self._clients: dict[str, Client] = {}
        self._quota: Quota | None = None
        self._open: dict[Exchange, Tab] = {}
        # By route, for pools that measure nothing themselves.
        self._usual_bills: dict[str, float] = {}

    def configure(self, config: Config) -> None:
        self._clients, self._quota = config.clients or {}, config.quota
        self.enabled = any(one is not None for one in (config.admin, config.clients, config.quota))
        self.tabs.share = self._share if self.enabled else None
        self.tabs.tell_again()

    def start(self) -> None:
        self.tabs.restore(self.meter.store.spent(self.tabs.today()))

    async def stop(self) -> None:
        await self.tabs.stop()
        await self.meter.stop()

    def quota(self, customer: str | None) -> Quota | None:
        client = self._clients.get(customer or "")
        return client.quota if client and client.quota is not None else self._quota

    # Letting work in.

    async def admit(self, exchange: Exchange, pool: Pool) -> GatewayError | None:
        """Count it as open until `closed`, or return why not."""
        tab, error = await self._try_to_admit(exchange, pool)
        if error is not None and tab.elsewhere is not None and tab.elsewhere.open:
            await deferLater(self.clock, SECOND_LOOK_SECONDS)
            _, error = await self._try_to_admit(exchange, pool)
        return error

    async def _try_to_admit(
        self, exchange: Exchange, pool: Pool
    ) -> tuple[Tab, GatewayError | None]:
        """Each instance tells the fleet before it decides, so no two take the same last place."""
        tabs, request = self.tabs, exchange.request
        tab, quota = tabs.of(request), self.quota(request.customer)
        usual = self._usual(request, pool.usual_seconds(request))
        load = tab.load(self.clock.seconds()) if quota else Load()
        self._take_in(exchange, tab, usual)
        if quota is None:
            return tab, None
        error = rules.refusal(quota, tabs.spent(tab), load, usual, tabs.to_midnight)
        if error is None and await tabs.settle([tab]):
            load = load.plus(tab.elsewhere or Load())
            error = rules.refusal(quota, tabs.spent(tab), load, usual, tabs.to_midnight)
        if error is not None:
            self._let_go(exchange)
        return tab, error

    def job_opened(self, exchange: Exchange) -> None:
        """A job is never refused here: it was let in as a request, maybe by another process."""
        request = exchange.request
        destination = self._find(request)
        if destination is None or destination.slot:
            measured = destination.pool.usual_seconds(request) if destination else None
            self._take_in(exchange, self.tabs.of(request), self._usual(request, measured))

    def _usual(self, request: Request, measured: float | None) -> float | None:
        return self._usual_bills.get(request.route) if measured is None else measured

    def _take_in(self, exchange: Exchange, tab: Tab, usual: float | None) -> None:
        self._open[exchange] = tab
        tab.open(exchange, usual or 0)
        self.tabs.changed(tab)

    def _let_go(self, exchange: Exchange) -> None:
        if (tab := self._open.pop(exchange, None)) is not None:
            tab.close(exchange)
            self.tabs.changed(tab)

    def closed(self, exchange: Exchange) -> None:
        """A request or a job counts if a worker served it, or had it when its caller gave up."""
        if self._open:
            self._let_go(exchange)
        record = exchange.record
        if self.enabled and record.attempts and record.outcome in _SERVED:
            if (reason := exchange.cancellation.reason) in _CALLERS_OWN:
                images = 0 if reason is Reason.JOB_CANCELLED else record.images
                self.meter.add(self.tabs.today(), exchange.request, 1, 0, images)

    # The forwarder's questions.

    def weight(self, request: Request) -> float:
        client = self._clients.get(request.customer or "")
        return client.weight if client else 1

    def obstacle(self, request: Request) -> GatewayError | None:
        if request.customer is not None and request.customer not in self._clients:
            return _CLIENT_REMOVED.with_traceback(None)
        quota = self.quota(request.customer)
        if quota is None or quota.gpu_seconds_per_day is None:
            return None
        if (tab := self.tabs.by_caller.get(short(request.caller))) is None:
            return None
        if (now := self.clock.seconds()) >= tab.verdict_until:
            tab.verdict = self._verdict(tab, quota.gpu_seconds_per_day, now)
            tab.verdict_until = now + VERDICT_SECONDS
        if tab.verdict is None or self._only_reads(request):
            return None
        return tab.verdict.with_traceback(None)

    def _verdict(self, tab: Tab, seconds: float, now: float) -> GatewayError | None:
        if tab.elsewhere is None and self.tabs.share is not None:
            return _NOT_KNOWN_YET
        spent, load = self.tabs.spent(tab), tab.load(now).plus(tab.elsewhere or Load())
        return rules.obstacle(seconds, spent, load, self.tabs.to_midnight)

    def _only_reads(self, request: Request) -> bool:
        destination = None if request.method == b"POST" else self._find(request)
        return destination is not None and only_reads(request, destination.pool)

    def started(self, request: Request, usual_seconds: float | None) -> Bill:
        if not self.enabled or self._only_reads(request):
            return _no_bill
        run = None
        if self.quota(request.customer) and (destination := self._find(request)):
            tab, now = self.tabs.of(request), self.clock.seconds()
            dispatch = destination.pool.settings.dispatch
            timeout, usual = dispatch.request_timeout_seconds, self._usual(request, usual_seconds)
            reserved = timeout if usual is None else max(usual, tab.last_bill)
            run = Run(request, now, reserved, now + timeout + dispatch.stuck_seconds)
            tab.start(run)
            self.tabs.changed(tab)
        return lambda seconds: self._bill(request, run, seconds)

    def _bill(self, request: Request, run: Run | None, seconds: float) -> None:
        tab = self.tabs.of(request)
        if run is not None:
            tab.end(run)
        if seconds > 0:
            self.tabs.bill(tab, seconds)
            self.meter.add(self.tabs.today(), request, 0, seconds, 0)
            usual = self._usual_bills.get(request.route)
            self._usual_bills[request.route] = smoothed(usual, seconds)
        self.tabs.changed(tab)


def only_reads(request: Request, pool: Pool) -> bool:
    """OpenAI's API makes nothing on a GET, but another server may."""
    return pool.settings.kind == "openai" and request.method in (b"GET", b"HEAD")


def _no_bill(seconds: float) -> None:
    pass
