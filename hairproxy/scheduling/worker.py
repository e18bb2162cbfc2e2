"""A worker, its slots, and the lease that a job holds on one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from twisted.internet.defer import DeferredSemaphore

from hairproxy.config.values import BaseUrl, Secrets
from hairproxy.exchange import Header
from hairproxy.http.connection import Origin
from hairproxy.scheduling.health import Health

SMOOTHING = 0.3
# An older measurement is forgotten, so that one slow job does not bench a worker for good.
SPEED_MEMORY_SECONDS = 600


def smoothed(average: float | None, sample: float) -> float:
    return sample if average is None else average + SMOOTHING * (sample - average)


def token_header(password: bytes | None) -> list[Header]:
    return [] if password is None else [(b"X-Internal-Token", password)]


class Slots:
    """The cap of the worker at one URL. It is shared by upstreams, and survives reloads.

    Nobody waits on the semaphore: its waiters would be tied to one worker, and its `release`
    recurses. The pools' queues do the waiting, and take only a token that is free.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.semaphore = DeferredSemaphore(1)
        self.taken = 0
        self.wakers: list[Callable[[], None]] = []

    @property
    def running(self) -> int:
        return self.semaphore.limit - self.semaphore.tokens

    def resize(self, limit: int) -> None:
        self.semaphore.tokens += limit - self.semaphore.limit
        self.semaphore.limit = limit

    def take(self) -> None:
        assert self.semaphore.tokens > 0
        self.taken += 1
        self.semaphore.acquire()

    def wake(self) -> None:
        if len(self.wakers) > 1:
            self.wakers.append(self.wakers.pop(0))  # Pools take turns to be first.
        for wake in list(self.wakers):
            wake()


class Permits(Protocol):
    """The say that other instances have in using a slot."""

    @property
    def reachable(self) -> bool: ...

    def at_hand(self, slots: Slots) -> bool: ...

    def ask(self, slots: Slots, timeout: float) -> bool:
        """Return whether an answer is on its way. The slots are woken when it comes."""

    def take(self, slots: Slots) -> Callable[[], None]:
        """Use the permit at hand. Return how to give it back."""

    async def busy_elsewhere(self, slots: Slots, seconds: float) -> bool:
        """Whether another instance had a job there in the last `seconds`."""


class Alone:
    """Permits for a single instance, which needs nobody's."""

    reachable = True

    def at_hand(self, slots: Slots) -> bool:
        return True

    def ask(self, slots: Slots, timeout: float) -> bool:
        return False

    def take(self, slots: Slots) -> Callable[[], None]:
        return lambda: None

    async def busy_elsewhere(self, slots: Slots, seconds: float) -> bool:
        return False


class Running(NamedTuple):
    request_id: str
    route: str
    started: float


class Worker:
    def __init__(self, url: BaseUrl, origin: Origin, slots: Slots, probed: bool) -> None:
        self.url = str(url)
        self.base_path = url.path.encode()
        self.origin = origin
        self.slots = slots
        self.health = Health(probed)
        self.drained = False
        self.running: dict[object, Running] = {}
        self.busy_seconds = 0.0
        self.resting_until = 0.0
        self.rests = 0
        self.accepted_password: bytes | None = None
        self._speeds: dict[str, tuple[float, float]] = {}

    def passwords(self, secrets: Secrets | None) -> list[bytes | None]:
        """What to try, beginning with the one that worked last."""
        if secrets is None:
            return [None]
        if len(secrets.values) == 1:
            return [secrets.values[0]]
        return [*sorted(secrets.values, key=lambda one: one != self.accepted_password)]

    def job_seconds(self, route: str, now: float) -> float | None:
        average, measured = self._speeds.get(route, (None, now))
        return average if now - measured < SPEED_MEMORY_SECONDS else None

    def record_job(self, route: str, seconds: float, now: float) -> None:
        self._speeds[route] = smoothed(self.job_seconds(route, now), seconds), now
