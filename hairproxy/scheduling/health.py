"""Whether a worker may be given work. Plain state: the time is passed in."""

from enum import Enum

from hairproxy.config.schema import HealthCheck

FIRST_BLAME_SECONDS = 5
LONGEST_BLAME_SECONDS = 300


class State(Enum):
    UNKNOWN = "unknown"  # Not probed yet.
    UP = "up"
    SUSPECT = "suspect"  # An attempt failed, and the next probe decides.
    DOWN = "down"


class Health:
    def __init__(self, probed: bool) -> None:
        self.state = State.UNKNOWN if probed else State.UP
        self.reason: str | None = "not probed yet" if probed else None
        self.blamed_until = 0.0
        # A probe that began before the latest failed attempt says nothing about that attempt.
        self.failed_attempts = 0
        self._streak = 0
        self._blames = 0

    @property
    def undecided(self) -> bool:
        return self.state is State.UNKNOWN or self.state is State.SUSPECT

    def probe_passed(self, check: HealthCheck) -> None:
        self._streak = self._streak + 1 if self.state is State.DOWN else 0
        if self.state is not State.DOWN or self._streak >= check.healthy_threshold:
            self._become(State.UP, None)

    def probe_failed(self, check: HealthCheck, reason: str) -> None:
        self._streak = self._streak + 1 if self.state is State.UP else 0
        if self.state is not State.UP or self._streak >= check.unhealthy_threshold:
            self._become(State.DOWN, reason)

    def attempt_failed(self, reason: str) -> None:
        self.failed_attempts += 1
        if self.state is not State.DOWN:
            self._become(State.SUSPECT, reason)

    def attempt_succeeded(self) -> None:
        self._blames = max(0, self._blames - 1)

    def blame(self, now: float) -> float:
        """Keep the worker out, twice as long as last time. Return for how long."""
        if self.blamed_until <= now:
            seconds = FIRST_BLAME_SECONDS * 2 ** min(self._blames, 10)
            self.blamed_until = now + min(seconds, LONGEST_BLAME_SECONDS)
            self._blames += 1
        return self.blamed_until - now

    def _become(self, state: State, reason: str | None) -> None:
        self.state, self.reason, self._streak = state, reason, 0
