"""Stops calling an upstream that keeps failing, and tries it again later."""

from collections import deque

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import Breaker
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.runtime import log

CLOSED, OPEN, HALF_OPEN = STATES = ("closed", "open", "half_open")
SLICES = 20
_UPSTREAM_FAULTS = (Cause.RETRIES_SPENT, Cause.UPSTREAM_TIMEOUT)


class Circuit:
    """Plain state: the time is passed in."""

    def __init__(self, name: str, settings: Breaker) -> None:
        self.name = name
        self.settings = settings
        self._opens_until: float | None = None
        self._trial_running = False
        # A request counts only in the period, closed or on trial, that admitted it.
        self._period = 0
        self._slices: deque[list[float]] = deque()
        self._requests = self._failures = 0.0

    def state(self, now: float) -> str:
        if self._opens_until is None:
            return CLOSED
        return OPEN if now < self._opens_until else HALF_OPEN

    def obstacle(self, now: float) -> GatewayError | None:
        """For jobs, which wait while it is open but take no part in its count."""
        wait = (self._opens_until or now) - now
        return _open_for(wait) if wait > 0 else None

    def admit(self, now: float) -> int:
        """Return the period to report the result under, or raise."""
        if self._opens_until is not None:
            if now < self._opens_until or self._trial_running:
                raise _open_for(self._opens_until - now)
            self._trial_running = True
        return self._period

    def report(self, period: int, failed: bool | None, now: float) -> None:
        """`failed` is None if the request says nothing about the upstream."""
        if period != self._period:
            return
        if self._opens_until is not None:
            self._trial_running = False
            if failed is not None:
                self._begin_period(now, opened=failed)
        elif failed is not None:
            self._count(failed, now)
            enough = self._requests >= self.settings.min_requests
            if enough and self._failures >= self.settings.failure_ratio * self._requests:
                self._begin_period(now, opened=True)

    def _count(self, failed: bool, now: float) -> None:
        slices, window = self._slices, self.settings.window_seconds
        if not slices or now - slices[-1][0] >= window / SLICES:
            slices.append([now, 0, 0])
            while now - slices[0][0] > window:
                _, requests, failures = slices.popleft()
                self._requests -= requests
                self._failures -= failures
        slices[-1][1] += 1
        slices[-1][2] += failed
        self._requests += 1
        self._failures += failed

    def _begin_period(self, now: float, opened: bool) -> None:
        self._opens_until = now + self.settings.open_seconds if opened else None
        self._period += 1
        self._slices.clear()
        self._requests = self._failures = 0
        log.warn("breaker {name} is {state}", name=self.name, state=self.state(now))


def _open_for(seconds: float) -> GatewayError:
    message = "the upstream keeps failing, and is being rested"
    return GatewayError(Cause.CIRCUIT_OPEN, message, max(seconds, 1))


def break_circuit(circuit: Circuit, clock: IReactorTime, following: Handler) -> Handler:
    async def stage(exchange: Exchange) -> Reply:
        period = circuit.admit(clock.seconds())
        failed = None
        try:
            reply = await following(exchange)
            failed = reply.status >= 500
            return reply
        except GatewayError as error:
            failed = True if error.cause in _UPSTREAM_FAULTS else None
            raise
        finally:
            circuit.report(period, failed, clock.seconds())

    return stage
