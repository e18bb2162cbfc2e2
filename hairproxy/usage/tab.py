"""One caller's open work, and what its quota says of more. No I/O; the time is passed in."""

import itertools
from typing import NamedTuple

from hairproxy.config.schema import Quota
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Request

UNMEASURED_RETRY_SECONDS = 5

_numbers = itertools.count()


class Load(NamedTuple):
    open: int = 0
    # The GPU seconds that all open work is likely to take. What is not measured counts nothing.
    expected: float = 0
    # And those that the running work may take. What is not measured counts its whole timeout.
    reserved: float = 0

    def plus(self, other: "Load") -> "Load":
        return Load(
            self.open + other.open, self.expected + other.expected, self.reserved + other.reserved
        )


class Run(NamedTuple):
    request: Request
    began: float
    reserved: float
    # By then even a stuck run has been given up.
    over: float


class Tab:
    """It lasts while its caller has something open."""

    # In a fleet: the load at the other instances, and the seconds billed today on this tab.
    elsewhere: Load | None = None
    billed = 0.0
    last_bill = 0.0
    # The last answer to whether a run may start, and until when it stands.
    verdict: GatewayError | None = None
    verdict_until = 0.0

    def __init__(self, caller: str, customer: str | None) -> None:
        self.number = next(_numbers)
        self.caller = caller
        self.customer = customer
        self._open: dict[Exchange, float] = {}
        self._expected = 0.0
        # By the id() of their request. A run that its caller has given up may go on for a while.
        self._runs: dict[int, Run] = {}
        self._given_up: dict[int, Run] = {}

    @property
    def idle(self) -> bool:
        return not (self._open or self._runs or self._given_up)

    def open(self, exchange: Exchange, usual_seconds: float) -> None:
        self._open[exchange] = usual_seconds
        self._expected += usual_seconds

    def close(self, exchange: Exchange) -> None:
        usual_seconds = self._open.pop(exchange)
        self._expected = self._expected - usual_seconds if self._open else 0
        run = self._runs.pop(id(exchange.request), None)
        if run is not None and exchange.cancellation.reason is not None:
            self._given_up[id(run.request)] = run

    def start(self, run: Run) -> None:
        """It takes the place of any earlier run of its request, which has failed."""
        self._runs[id(run.request)] = run

    def end(self, run: Run) -> None:
        for runs in (self._runs, self._given_up):
            if runs.get(id(run.request)) is run:
                del runs[id(run.request)]

    def load(self, now: float) -> Load:
        """At this instance."""
        for run in [one for one in self._given_up.values() if one.over < now]:
            self.end(run)
        elapsed = reserved = 0.0
        for run in itertools.chain(self._runs.values(), self._given_up.values()):
            elapsed += now - run.began
            reserved += max(now - run.began, run.reserved)
        return Load(len(self._open) + len(self._given_up), max(self._expected, elapsed), reserved)


def refusal(
    quota: Quota, spent: float, load: Load, usual: float | None, to_midnight: float
) -> GatewayError | None:
    """Why one more request or job is not let in beside this load."""
    seconds, most = quota.gpu_seconds_per_day, quota.max_open
    if seconds is not None and spent >= seconds:
        return _used_up(seconds, to_midnight)
    if most is not None and load.open >= most:
        why = "is reached; wait for a request or a job to end"
        return _exceeded("max_open", most, why, usual or UNMEASURED_RETRY_SECONDS)
    if seconds is not None and spent + load.expected >= seconds:
        why = "is taken up by the requests and jobs that are open"
        return _exceeded("gpu_seconds_per_day", seconds, why, min(load.expected, to_midnight))
    return None


def obstacle(seconds: float, spent: float, load: Load, to_midnight: float) -> GatewayError | None:
    """Why what was let in may not start. A 503 passes once the running work has been billed."""
    if spent >= seconds:
        return _used_up(seconds, to_midnight)
    if spent + load.reserved >= seconds:
        message = "work that is running may use up the quota gpu_seconds_per_day"
        return GatewayError(Cause.QUEUE_TIMEOUT, message)
    return None


def _used_up(seconds: float, to_midnight: float) -> GatewayError:
    return _exceeded("gpu_seconds_per_day", seconds, "is used up until 00:00 UTC", to_midnight)


def _exceeded(name: str, limit: float, why: str, wait: float) -> GatewayError:
    message, details = f"the quota {name} ({limit:.12g}) {why}", {"quota": name, "limit": limit}
    return GatewayError(Cause.QUOTA_EXCEEDED, message, wait, details=details)
