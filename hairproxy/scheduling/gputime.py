"""Where a worker's time goes, and how fast the line to it is. The time is passed in."""

from hairproxy.scheduling.times import smoothed

CAUSES = ("computing", "loading", "transfer", "idle")
# The time of a smaller body says more of the distance than of the line's speed.
TIMED_BYTES = 64 * 1024


class GpuTime:
    """Seconds of one worker's slots. Those of a worker that is out count for nothing."""

    def __init__(self, now: float) -> None:
        self._seconds = dict.fromkeys(CAUSES, 0.0)
        self._idle_slots, self._since = 0.0, now

    def add(self, computing: float, loading: float, transfer: float) -> None:
        self._seconds["computing"] += computing
        self._seconds["loading"] += loading
        self._seconds["transfer"] += transfer

    def set_idle(self, slots: float, now: float) -> None:
        self._seconds["idle"] += self._idle_slots * (now - self._since)
        self._idle_slots, self._since = slots, now

    def seconds(self, now: float) -> dict[str, float]:
        self.set_idle(self._idle_slots, now)
        return dict(self._seconds)


class LineSpeed:
    def __init__(self) -> None:
        self._seconds_per_byte: dict[bool, float] = {}

    def carried(self, size: int, seconds: float, upwards: bool) -> None:
        if size >= TIMED_BYTES:
            before = self._seconds_per_byte.get(upwards)
            self._seconds_per_byte[upwards] = smoothed(before, seconds / size)

    def seconds_for(self, size: int) -> float:
        """By the slower direction, since a tunnel's buffers can make uploads look instant."""
        return size * max(self._seconds_per_byte.values(), default=0)
