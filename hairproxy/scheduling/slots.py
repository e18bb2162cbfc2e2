"""A worker's slots, and the leases that jobs hold on them.

A lease belongs to the job on the worker, not to any connection. It ends when the worker is known
to be free, or when it has been stuck for so long that the worker is taken to be.
"""

import math
from collections.abc import Callable
from typing import Protocol

from twisted.internet.defer import DeferredSemaphore
from twisted.internet.interfaces import IDelayedCall, IReactorTime

from hairproxy.exchange import Models
from hairproxy.runtime import log
from hairproxy.scheduling.gputime import GpuTime
from hairproxy.scheduling.times import Estimate

BY_OPERATOR = "an operator asked for it"


class Lease:
    # Why it is stuck: nobody waits for the job any more, but the worker may still be at it.
    stuck: str | None = None

    client: str | None = None
    # False for a call that is no work for a GPU.
    needs_slot = True
    # What the worker had loaded before, and how long such a job takes without and with any load.
    previous: Models = ()
    warm_seconds: float | None = None
    usual_seconds: float | None = None
    # When the upload had arrived; when the reply showed the work done; when the slot was given up.
    uploaded_at: float | None = None
    computed_at: float | None = None
    vacated_at: float | None = None
    # Told for how long the slot was held.
    took: Callable[[float], None] | None = None

    _abort: Callable[[], None] | None = None
    _timer: IDelayedCall | None = None

    def __init__(
        self, request_id: str, route: str, started: float, estimate: Estimate, models: Models = ()
    ) -> None:
        self.models = models
        self.request_id = request_id
        self.route = route
        self.started = started
        self.estimate = estimate
        # Those who count the lease, each to be told once that it has ended.
        self.holders: list[Callable[[Lease], None]] = []

    @property
    def switched(self) -> bool:
        return bool(self.models and self.previous) and self.models != self.previous

    @property
    def uploading(self) -> bool:
        return self.uploaded_at is None

    @property
    def usual_end(self) -> float | None:
        usual = self.usual_seconds
        return None if usual is None else (self.uploaded_at or self.started) + usual

    def gpu_seconds(self, now: float) -> float:
        """Its time on the worker, without that of its upload and its reply."""
        return max((self.computed_at or now) - (self.uploaded_at or self.started), 0)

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

    def ask(self, slots: "Slots", seconds: float, head_start: float) -> bool:
        """Ask for a permit that lasts `seconds`. Return whether an answer is on its way.

        The slots are woken when it comes. It counts as asked for `head_start` seconds ago.
        """

    def taken(self, slots: "Slots", lease: Lease) -> None:
        """The lease uses the permit at hand."""

    def released(self, slots: "Slots", lease: Lease) -> None: ...

    def forget(self, slots: "Slots") -> None:
        """The worker has left."""

    def free_abandoned(self, slots: "Slots") -> None:
        """End the leases on this worker of other processes that have died."""

    async def busy_elsewhere(self, slots: "Slots", seconds: float) -> bool:
        """Whether another instance had a job there in the last `seconds`."""


class Slots:
    """The cap of the worker at one URL. It is shared by upstreams, and survives reloads.

    Every lease holds one token of the semaphore. Requests do not wait on it, because its waiters
    would be tied to one worker: they wait in a queue, which takes only a token that is free.
    """

    # The models that the worker ran last, and since when.
    loaded: Models = ()
    loaded_at = freed_at = 0.0
    online = False
    # In a fleet: this instance's share of the slots that no instance is using.
    idle_in_fleet: float | None = None

    def __init__(self, clock: IReactorTime, url: str, permits: Permits) -> None:
        self.url = url
        self.time = GpuTime(clock.seconds())
        self._clock = clock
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

    def usual_end(self, now: float) -> float:
        return min((lease.usual_end or now for lease in self.leases), default=math.inf)

    def seconds_left(self, now: float) -> float:
        """Until a slot is free. A job that has overrun is taken to need as long again."""
        return 0 if self.free else min(abs((one.usual_end or now) - now) for one in self.leases)

    def load(self, models: Models) -> None:
        if models != self.loaded:
            self.loaded, self.loaded_at = models, self._clock.seconds()

    def count_idle(self) -> None:
        """Call whenever the number of idle slots may have changed."""
        idle = self.free if self.idle_in_fleet is None else self.idle_in_fleet
        self.time.set_idle(idle if self.online else 0, self._clock.seconds())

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
        self.load(lease.models or self.loaded)
        self.count_idle()
        self._permits.taken(self, lease)

    def vacate(self, lease: Lease) -> None:
        """The job needs its slot no longer, though its reply is still on its way."""
        if lease in self.leases:
            lease.holders.remove(self._release)
            self._release(lease)

    def _release(self, lease: Lease) -> None:
        del self.leases[lease]
        self._semaphore.release()
        lease.vacated_at = self.freed_at = now = self._clock.seconds()
        lease.needs_slot = False
        held, working = now - lease.started, lease.gpu_seconds(now)
        loading = max(working - (lease.warm_seconds or working), 0) if lease.switched else 0
        self.time.add(working - loading, loading, held - working)
        self.count_idle()
        if lease.took is not None:
            lease.took(held - loading)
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
