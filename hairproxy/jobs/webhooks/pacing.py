"""When a webhook is tried again, and how many may be on their way at once. No I/O."""

from collections import Counter
from collections.abc import Iterable

from hairproxy.jobs.record import WEBHOOK_SECONDS, Duty, Room

PER_ORIGIN, PER_LANE = 128, 16
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2, 3600
# A receiver in trouble gets nothing for a moment, and then a few at a time.
REST_SECONDS, WARY_SECONDS, WHILE_WARY = 1, 60, 2
TROUBLES_KEPT = 1000
OVERLOADED = (429, 502, 504)


def retry_in(age: float, asked: float | None, chance: float) -> float | None:
    """The wait after a failure `age` seconds from the job's end, or None to give up.

    To wait for as long again doubles the waits, with no count to store. `asked` is the receiver's
    Retry-After, and `chance`, from 0 to 1, spreads out those that failed together.
    """
    left = WEBHOOK_SECONDS - age
    if left <= 0:
        return None
    wait = min(max(age, FIRST_RETRY_SECONDS), LONGEST_RETRY_SECONDS) * (1 - chance / 4)
    return min(max(wait, asked or 0), left)


class Pacing:
    def __init__(self) -> None:
        # When each origin or lane was last in trouble, the earliest first.
        self._troubles: dict[str, float] = {}

    def answered(self, duty: Duty, status: int, now: float) -> None:
        self._troubles.pop(duty.origin, None)
        self._troubles.pop(duty.lane, None)
        if status in OVERLOADED:
            self._note(duty.lane, now)

    def unreachable(self, duty: Duty, now: float) -> None:
        self._note(duty.origin, now)

    def _note(self, name: str, now: float) -> None:
        self._troubles.pop(name, None)
        self._troubles[name] = now
        if len(self._troubles) > TROUBLES_KEPT:
            del self._troubles[next(iter(self._troubles))]

    def room(self, sending: Iterable[Duty], now: float) -> Room:
        limits: dict[str, int] = {}
        taken: Counter[str] = Counter()
        for duty in sending:
            limits[duty.origin], limits[duty.lane] = PER_ORIGIN, PER_LANE
            taken.update((duty.origin, duty.lane))
        for name, since in self._troubles.items():
            if now - since < WARY_SECONDS:
                limits[name] = 0 if now - since < REST_SECONDS else WHILE_WARY
        left = {name: max(limit - taken[name], 0) for name, limit in limits.items()}
        return Room(PER_ORIGIN, PER_LANE, left)
