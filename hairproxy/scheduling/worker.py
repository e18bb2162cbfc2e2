"""A worker as one upstream knows it."""

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.values import BaseUrl
from hairproxy.scheduling.health import Health
from hairproxy.scheduling.slots import Lease, Slots
from hairproxy.scheduling.times import smoothed

# An older measurement is forgotten, so that one slow job does not bench a worker for good.
SPEED_MEMORY_SECONDS = 600


class Worker:
    def __init__(self, clock: IReactorTime, address: BaseUrl, slots: Slots, probed: bool) -> None:
        self.address = address
        self.url = str(address)
        self.slots = slots
        self.health = Health(probed)
        self.drained = False
        # What this upstream has running there, whether or not it takes a slot.
        self.leases: dict[Lease, None] = {}
        self.busy_seconds = 0.0
        self._clock = clock
        self._speeds: dict[str, tuple[float, float]] = {}

    def take(self, lease: Lease) -> None:
        self.leases[lease] = None
        lease.holders.append(self._release)

    def _release(self, lease: Lease) -> None:
        del self.leases[lease]
        self.busy_seconds += self._clock.seconds() - lease.started

    def job_seconds(self, route: str, now: float) -> float | None:
        average, measured = self._speeds.get(route, (None, now))
        return average if now - measured < SPEED_MEMORY_SECONDS else None

    def record_job(self, route: str, seconds: float, now: float) -> None:
        self._speeds[route] = smoothed(self.job_seconds(route, now), seconds), now
