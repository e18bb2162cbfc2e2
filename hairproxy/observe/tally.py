"""What happened over some stretch of time, as sums that can be added up."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec

N = TypeVar("N", int, float)


def add_to(totals: dict[str, N], more: Mapping[str, N]) -> None:
    for key, value in more.items():
        totals[key] = totals.get(key, 0) + value


class Tally(msgspec.Struct, omit_defaults=True):
    """Of one upstream. A wait is that of a request that has ended, as in the log."""

    ended: int = 0
    waits: int = 0
    wait_seconds: float = 0
    attempts: int = 0
    attempt_seconds: float = 0
    queue_peak: int = 0
    # By outcome, those that were not their client's fault; and why, if the very latest was one.
    failures: dict[str, int] = {}
    latest_failure: str | None = None
    gpu_seconds: dict[str, float] = {}

    @property
    def mean_wait(self) -> float | None:
        return round(self.wait_seconds / self.waits, 4) if self.waits else None

    @property
    def mean_attempt(self) -> float | None:
        return round(self.attempt_seconds / self.attempts, 4) if self.attempts else None


def total(tallies: Iterable[Tally | None]) -> Tally:
    """The oldest comes first."""
    whole = Tally()
    for one in filter(None, tallies):
        whole.ended += one.ended
        whole.waits += one.waits
        whole.wait_seconds += one.wait_seconds
        whole.attempts += one.attempts
        whole.attempt_seconds += one.attempt_seconds
        whole.queue_peak = max(whole.queue_peak, one.queue_peak)
        add_to(whole.failures, one.failures)
        add_to(whole.gpu_seconds, one.gpu_seconds)
        if one.ended:
            whole.latest_failure = one.latest_failure
    return whole
