"""A worker's slots, and the leases that jobs hold on them.

A lease belongs to the job on the worker, not to any connection. It ends when the worker is known
to be free, or when it has been stuck for so long that the worker is taken to be.
"""

from collections.abc import Callable
from typing import Protocol

from twisted.internet.defer import DeferredSemaphore
from twisted.internet.interfaces import IDelayedCall, IReactorTime

from hairproxy.runtime import log
from hairproxy.scheduling.times import Estimate

BY_OPERATOR = "an operator asked for it"


class Lease:
    # Why it is stuck: nobody waits for the job any more, but the worker may still be at it.
    stuck: str | None = None

    _abort: Callable[[], None] | None = None
    _timer: IDelayedCall | None = None

    def __init__(self, request_id: str, route: str, started: float, estimate: Estimate) -> None:
        self.request_id = request_id
        self.route = route
        self.started = started
        self.estimate = estimate
        # Those who count the lease, each to be told once that it has ended.
        self.holders: list[Callable[[Lease], None]] = []

    def plausible_end(self, now: float) -> float:
        """If the gateway died now, until when the job would have to be taken for running."""
        return self.started + self.estimate.seconds(now - self.started)

    def become_stuck(
        self, why: str, clock: IReactorTime, seconds: float, abort: Callable[[], None] | None
    ) -> None:
        """`abort` closes what is left of the call, if the lease has to be ended by force."""
        if self.holders and self.stuck is None:
            self.stuck, self._abort = why, abort
            self._timer = clock.callLater(seconds, self.force_release)

    def force_release(self) -> None:
        if self._abort is not None:
            self._abort()
        self.release()

    def release(self) -> None:
        if self._timer is not None and self._timer.active():
            self._timer.cancel()
        self._timer = self._abort = None
        holders, self.holders = self.holders, []
        for ended in holders:
            ended(self)


class Permits(Protocol):
    """The say that other processes have in using a slot: those of a fleet, or the next one."""

    @property
    def reachable(self) -> bool: ...

    def at_hand(self, slots: "Slots") -> bool: ...

    def ask(self, slots: "Slots", seconds: float) -> bool:
        """Ask for a permit that lasts `seconds`. Return whether an answer is on its way.

        The slots are woken when it comes.
        """

    def taken(self, slots: "Slots", lease: Lease) -> None:
        """The lease uses the permit at hand."""

    def released(self, slots: "Slots", lease: Lease) -> None: ...

    def free_abandoned(self, slots: "Slots") -> None:
        """End the leases on this worker of other processes that have died."""

    async def busy_elsewhere(self, slots: "Slots", seconds: float) -> bool:
        """Whether another instance had a job there in the last `seconds`."""


class Slots:
    """The cap of the worker at one URL. It is shared by upstreams, and survives reloads.

    Every lease holds one token of the semaphore. Requests do not wait on it, because its waiters
    would be tied to one worker: they wait in a queue, which takes only a token that is free.
    """

    def __init__(self, url: str, permits: Permits) -> None:
        self.url = url
        self.leases: dict[Lease, None] = {}
        self.times_taken = 0
        # The queues that this worker serves.
        self.wakers: list[Callable[[], None]] = []
        self._permits = permits
        self._semaphore = DeferredSemaphore(1)

    @property
    def limit(self) -> int:
        return self._semaphore.limit

    @property
    def free(self) -> int:
        return self._semaphore.tokens

    @property
    def stuck(self) -> list[Lease]:
        return [lease for lease in self.leases if lease.stuck]

    def resize(self, limit: int) -> None:
        """Leases over a lowered limit wait for their tokens, so that no new one gets any."""
        if limit != self.limit:
            self._semaphore = DeferredSemaphore(limit)
            for _ in self.leases:
                self._semaphore.acquire()

    def take(self, lease: Lease) -> None:
        self._semaphore.acquire()
        self.leases[lease] = None
        self.times_taken += 1
        lease.holders.append(self._release)
        self._permits.taken(self, lease)

    def _release(self, lease: Lease) -> None:
        del self.leases[lease]
        self._semaphore.release()
        self._permits.released(self, lease)
        self.wake()

    def free_stuck(self, why: str) -> int:
        """Return how many of this process's leases were ended."""
        stuck = self.stuck
        if stuck:
            log.warn("freeing the stuck slots of worker {url}: {why}", url=self.url, why=why)
        self._permits.free_abandoned(self)
        for lease in stuck:
            lease.force_release()
        return len(stuck)

    def wake(self) -> None:
        if len(self.wakers) > 1:
            self.wakers.append(self.wakers.pop(0))  # Queues take turns to be first.
        for wake in list(self.wakers):
            wake()
