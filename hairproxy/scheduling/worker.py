"""A worker as one upstream knows it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import WorkerEntry, as_list
from hairproxy.scheduling.gputime import LineSpeed
from hairproxy.scheduling.health import Health
from hairproxy.scheduling.slots import Lease, Slots
from hairproxy.scheduling.times import smoothed

# An older measurement is forgotten, so that one slow job does not bench a worker for good.
SPEED_MEMORY_SECONDS = 600

# The names of the models that a worker has; None if it takes any.
Menu = frozenset[str] | None
# What an OpenAI-style server says of each of its models, by name.
Listing = dict[str, dict[str, Any]]


class Worker:
    last_turn = 0

    def __init__(self, clock: IReactorTime, entry: WorkerEntry, slots: Slots, probed: bool) -> None:
        self.address = entry.url
        self.url = str(entry.url)
        self.listed: Listing | None = None
        self.configure(entry)
        self.slots = slots
        self.health = Health(probed)
        self.drained = False
        # What this upstream has running there, whether or not it takes a slot.
        self.leases: dict[Lease, None] = {}
        self.busy_seconds = 0.0
        self.line_speed = LineSpeed()
        # Jobs whose work is done and whose reply is still being read, the oldest first.
        self.replying: dict[Lease, None] = {}
        self._clock = clock
        self._speeds: dict[str, tuple[float, float]] = {}

    def configure(self, entry: WorkerEntry) -> None:
        self.entry = entry
        self.models: Menu = None
        if entry.models is not None:
            self.models = frozenset(as_list(entry.models))
        elif self.listed is not None:
            self.models = frozenset(_names(self.listed))

    def take(self, lease: Lease) -> None:
        self.leases[lease] = None
        lease.holders.append(self._release)

    def _release(self, lease: Lease) -> None:
        del self.leases[lease]
        self.busy_seconds += (lease.vacated_at or self._clock.seconds()) - lease.started
        if lease in self.replying:
            del self.replying[lease]
            self._vacate()

    def read_in_background(self, lease: Lease) -> None:
        self.replying[lease] = None
        self._vacate()

    def _vacate(self) -> None:
        """One reply for each slot. More would pile up on a line that is slower than the GPU."""
        for lease in list(islice(self.replying, self.slots.limit)):
            self.slots.vacate(lease)

    def job_seconds(self, route: str, now: float) -> float | None:
        average, measured = self._speeds.get(route, (None, now))
        return average if now - measured < SPEED_MEMORY_SECONDS else None

    def record_job(self, route: str, seconds: float, now: float) -> None:
        self._speeds[route] = smoothed(self.job_seconds(route, now), seconds), now


def rested(workers: list[Worker], now: float) -> list[Worker]:
    """Those that are not being left alone, after a busy answer or a run of failures."""
    return [one for one in workers if one.health.resting_until <= now]


def _names(listed: Listing) -> Iterator[str]:
    """Ollama takes a name without its usual tag, and llama.cpp lists further names."""
    for name, about in listed.items():
        yield from (name, name.removesuffix(":latest"))
        aliases = about.get("aliases")
        yield from map(str, aliases if isinstance(aliases, list) else ())
