"""How long jobs take, and so how long one that nobody can watch may still be running."""

from collections import deque
from typing import NamedTuple

SMOOTHING = 0.3
JOBS_KEPT = 32
# A job may take this many times the longest one measured, and this much more.
FACTOR, MARGIN_SECONDS = 2, 2


def smoothed(average: float | None, sample: float) -> float:
    return sample if average is None else average + SMOOTHING * (sample - average)


class Estimate(NamedTuple):
    plausible: float
    longest: float

    def seconds(self, elapsed: float) -> float:
        """A job that has run for long is itself a measurement."""
        return min(max(self.plausible, FACTOR * elapsed + MARGIN_SECONDS), self.longest)


class JobTimes:
    """The latest times on each route, over all workers."""

    def __init__(self) -> None:
        self.longest: dict[str, float] = {}
        self._latest: dict[str, deque[float]] = {}

    def add(self, route: str, seconds: float) -> None:
        latest = self._latest.get(route) or self._latest.setdefault(route, deque(maxlen=JOBS_KEPT))
        latest.append(seconds)
        self.longest[route] = max(latest)

    def estimate(self, route: str, timeout: float, stuck_seconds: float) -> Estimate:
        """With nothing measured, the timeout is all that is known."""
        longest = self.longest.get(route)
        plausible = timeout if longest is None else min(FACTOR * longest + MARGIN_SECONDS, timeout)
        return Estimate(plausible, timeout + stuck_seconds)
