"""Whether a worker may be given work. Plain state: the time is passed in."""

from enum import Enum

from hairproxy.config.schema import HealthCheck

FIRST_BLAME_SECONDS = 5
LONGEST_BLAME_SECONDS = 300
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 0.2, 2
LONGEST_ASKED_REST_SECONDS = 3600
FIRST_BACK_OFF_SECONDS, LONGEST_BACK_OFF_SECONDS = 0.25, 5
FAILED_REQUESTS_KEPT = 8


def doubled(first: float, times: int, longest: float) -> float:
    return float(min(first * 2 ** min(times, 20), longest))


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
        self.resting_until = 0.0
        # A probe that began before the latest failed attempt says nothing about that attempt.
        self.failed_attempts = 0
        self._streak = 0
        self._blames = self._rests = 0
        self._failed_in_a_row: set[int] = set()

    @property
    def failing(self) -> bool:
        """Whether its latest attempt failed."""
        return bool(self._failed_in_a_row)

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

    def attempt_failed(self, reason: str, request: int) -> None:
        """`request` is any number that tells one request from another."""
        self.failed_attempts += 1
        if len(self._failed_in_a_row) < FAILED_REQUESTS_KEPT:
            self._failed_in_a_row.add(request)
        if self.state is not State.DOWN:
            self._become(State.SUSPECT, reason)

    def attempt_answered(self, success: bool) -> None:
        self._failed_in_a_row.clear()
        self._rests = 0
        self._blames = max(0, self._blames - success)

    def back_off(self, now: float) -> None:
        """One request that keeps failing may be at fault itself; several are not."""
        if (others := len(self._failed_in_a_row) - 1) > 0:
            seconds = doubled(FIRST_BACK_OFF_SECONDS, others - 1, LONGEST_BACK_OFF_SECONDS)
            self.resting_until = max(self.resting_until, now + seconds)

    def rest(self, now: float, asked: float | None) -> None:
        """Leave a busy worker alone: for as long as it asked, or else longer each time in a row."""
        usual = doubled(FIRST_REST_SECONDS, self._rests, LONGEST_REST_SECONDS)
        seconds = min(asked, LONGEST_ASKED_REST_SECONDS) if asked else usual
        self.resting_until = max(self.resting_until, now + max(seconds, FIRST_REST_SECONDS))
        self._rests += 1

    def blame(self, now: float) -> float:
        """Keep the worker out, twice as long as last time. Return for how long."""
        if self.blamed_until <= now:
            seconds = doubled(FIRST_BLAME_SECONDS, self._blames, LONGEST_BLAME_SECONDS)
            self.blamed_until = now + seconds
            self._blames += 1
        return self.blamed_until - now

    def _become(self, state: State, reason: str | None) -> None:
        self.state, self.reason, self._streak = state, reason, 0
