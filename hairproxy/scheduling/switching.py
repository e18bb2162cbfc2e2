"""Learns from measured times what a job costs, and what it costs to switch a worker's model."""

import math
import statistics
from collections import OrderedDict, deque

from hairproxy.exchange import Models
from hairproxy.scheduling.times import smoothed

SWITCHES_KEPT = 64
KINDS_KEPT = 4096

# Jobs on one route with the same models.
Kind = tuple[str, Models]


class SwitchCost:
    # How much longer a job takes after a switch. 0 unless the times show that it does.
    seconds = 0.0

    def __init__(self) -> None:
        self._warm: OrderedDict[Kind, float] = OrderedDict()
        self._on_route: dict[str, float] = {}
        # Times after a switch, which have nothing to be compared with yet.
        self._unpaired: OrderedDict[Kind, float] = OrderedDict()
        self._excesses: deque[float] = deque(maxlen=SWITCHES_KEPT)

    def warm_seconds(self, route: str, models: Models) -> float | None:
        return self._warm.get((route, models)) or self._on_route.get(route)

    def add(self, route: str, models: Models, switched: bool, seconds: float) -> None:
        kind = route, models
        if not switched:
            _keep(self._warm, kind, smoothed(self._warm.get(kind), seconds))
            self._on_route[route] = smoothed(self._on_route.get(route), seconds)
            if kind in self._unpaired:
                self._learn(self._unpaired.pop(kind) - seconds)
        elif kind in self._warm:
            self._learn(seconds - self._warm[kind])
        else:
            _keep(self._unpaired, kind, seconds)
            if not self._excesses:
                # Without some grouping, a worker might never run one model twice in a row.
                self.seconds = seconds / 2

    def _learn(self, excess: float) -> None:
        self._excesses.append(excess)
        mean, count = statistics.fmean(self._excesses), len(self._excesses)
        spread = math.sqrt(statistics.fmean((one - mean) ** 2 for one in self._excesses))
        # Jobs of uneven length must not pass for a cost.
        self.seconds = mean if mean > 2 * spread / math.sqrt(count) else 0


def _keep(times: OrderedDict[Kind, float], kind: Kind, seconds: float) -> None:
    times[kind] = seconds
    times.move_to_end(kind)
    if len(times) > KINDS_KEPT:
        times.popitem(last=False)
