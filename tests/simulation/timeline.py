"""One line of time, which several processes share and any of them can drop out of."""

import heapq
import itertools

from twisted.internet.base import DelayedCall


class Timeline:
    def __init__(self):
        self.now = 1000.0
        self.calls = []
        self._numbers = itertools.count()

    def add(self, clock, call):
        heapq.heappush(self.calls, (call.time, next(self._numbers), clock, call))

    def advance(self, seconds, after_each):
        end = self.now + seconds
        while self.calls and self.calls[0][0] <= end:
            time, _, clock, call = heapq.heappop(self.calls)
            if clock.alive and not call.cancelled:
                self.now, call.called = max(time, self.now), True
                call.func(*call.args, **call.kw)
                after_each()
        self.now = end


class Clock:
    """One process's view of the time. Once it is dead, none of its timers fires."""

    alive = True

    def __init__(self, timeline):
        self._timeline = timeline

    def seconds(self):
        return self._timeline.now

    def callLater(self, delay, work, *arguments, **options):
        due = self.seconds() + delay
        call = DelayedCall(due, work, arguments, options, lambda _: None, None, self.seconds)
        self._timeline.add(self, call)
        return call
