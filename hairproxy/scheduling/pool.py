"""One upstream's workers and the queue for them: who runs where, and when. It does no I/O."""

import math
from collections.abc import Callable, Collection

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime

from hairproxy.config.schema import Upstream
from hairproxy.errors import Cause, GatewayError, client_gone
from hairproxy.exchange import Exchange
from hairproxy.runtime import Deadline, Signal, log
from hairproxy.scheduling.fairqueue import FairQueue
from hairproxy.scheduling.health import State
from hairproxy.scheduling.worker import Permits, Running, Worker, smoothed

# A lower priority gets a turn at least this often, and at least twice per queue_wait_seconds.
AGEING_SECONDS = 10
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 0.2, 2
UNMEASURED_JOB_SECONDS = 5


class Lease:
    """A job's hold on a worker. It belongs to the job, not to the client's connection."""

    def __init__(self, pool: "Pool", worker: Worker, exchange: Exchange) -> None:
        self.worker = worker
        self.started = pool.clock.seconds()
        self._pool = pool
        self._give_back: Callable[[], None] | None = None
        if pool.capped:
            worker.slots.take()
            self._give_back = pool.permits.take(worker.slots)
        worker.running[self] = Running(exchange.id, exchange.route, self.started)

    def release(self) -> None:
        worker, pool = self.worker, self._pool
        del worker.running[self]
        worker.busy_seconds += pool.clock.seconds() - self.started
        if self._give_back is not None:
            worker.slots.semaphore.release()
            self._give_back()
            worker.slots.wake()
        elif pool.capped:  # It became capped in a reload.
            pool.dispatch()
        if worker.health.state is State.SUSPECT:
            pool.probe(worker)


class Ticket:
    """A request that waits for a worker other than those it has `tried`."""

    timer: IDelayedCall

    def __init__(self, exchange: Exchange, priority: int, tried: Collection[Worker]) -> None:
        self.exchange = exchange
        self.client = exchange.caller
        self.priority = priority
        self.tried = tried
        self.evictable = exchange.patient_until is None
        self.granted: Deferred[Lease] = Deferred()


class Pool:
    def __init__(
        self, clock: IReactorTime, name: str, settings: Upstream, permits: Permits
    ) -> None:
        self.clock = clock
        self.name = name
        self.permits = permits
        self.settings = settings
        self.capped = settings.capped
        self.workers: list[Worker] = []
        # Removed by a reload while they had a job.
        self.leaving: list[Worker] = []
        self.probe: Callable[[Worker], None] = lambda worker: None
        self.job_seconds: float | None = None
        self.retries = 0
        self.reviewed = Signal(clock)
        # Places promised to jobs that are still being written to disk.
        self.reserved = 0
        self._queue: FairQueue[Ticket] = FairQueue()
        self._ahead: dict[Ticket, None] = {}
        self._tickets: dict[Exchange, Ticket] = {}
        self._impatient: dict[Ticket, None] = {}
        self._online: list[Worker] = []
        self._hopeful: list[Worker] = []
        self._turn = 0
        self._dispatching = self._again = False
        self._alarm = Deadline(clock, self.review)

    def configure(self, settings: Upstream, workers: list[Worker]) -> None:
        before = [*self.workers, *self.leaving]
        self.leaving = [one for one in before if one.running and one not in workers]
        self.settings, self.capped, self.workers = settings, settings.capped, workers
        self.review()

    def close(self) -> None:
        self._alarm.close()

    @property
    def waiting(self) -> int:
        return len(self._tickets)

    @property
    def online(self) -> list[Worker]:
        return self._online

    def review(self) -> None:
        """Work out who is online after any change in health, and act on it."""
        now = self.clock.seconds()
        up = [one for one in self.workers if one.health.state is State.UP and not one.drained]
        if all(one.health.blamed_until > now for one in up):
            for one in up:
                one.health.blamed_until = 0
        self._online = [one for one in up if one.health.blamed_until <= now]
        # Those worth waiting for. A drained worker is expected back.
        self._hopeful = [
            one
            for one in self.workers
            if one.health.state is not State.DOWN and (self.capped or not one.drained)
        ]
        times = [time for one in up for time in (one.health.blamed_until, one.resting_until)]
        if later := [time for time in times if time > now]:
            self._alarm.after(min(later) - now)
        everyone = self._refusal((), False) is not None
        for ticket in [*self._ahead, *(self._impatient if everyone else ())]:
            error = self._refusal(ticket.tried, not ticket.evictable)
            if error is not None:
                self._refuse(ticket, error)
        self.dispatch()
        self.reviewed.fire()

    def _refusal(self, tried: Collection[Worker], patient: bool) -> GatewayError | None:
        """The reason, if there is one, why waiting is of no use."""
        if tried and not any(
            one not in tried and (one in self._online or (one.health.undecided and not one.drained))
            for one in self._hopeful
        ):
            return GatewayError(Cause.RETRIES_SPENT, "no other worker is online")
        if patient:
            return None
        if not self._hopeful:
            check = self.settings.health_check
            wait = check.interval_seconds if check else None
            return GatewayError(Cause.NO_WORKER, "no worker is online", wait)
        if self.capped and not self.permits.reachable:
            return GatewayError(Cause.REDIS_DOWN, "the gateway cannot reserve a worker at present")
        return None

    def try_lease(self, exchange: Exchange) -> Lease | None:
        """A lease, if nobody is waiting and a worker is free."""
        if self._tickets:
            return None
        worker = self._choose(exchange.route, ())
        return None if worker is None else Lease(self, worker, exchange)

    async def any_worker(self) -> Worker:
        """A worker for a tunnel, which takes no slot."""
        until = self.clock.seconds() + self.settings.dispatch.queue_wait_seconds
        while not self._online:
            if not self._hopeful or not await self.reviewed.wait(until - self.clock.seconds()):
                raise GatewayError(Cause.NO_WORKER, "no worker is online")
        self._turn += 1
        return self._online[self._turn % len(self._online)]

    def make_room(self, client: str) -> None:
        """Raise unless the queue can take one more of this client's."""
        excess = len(self._queue) + self.reserved - self.settings.dispatch.max_queue
        if excess < 0 or excess < sum(max(w.slots.semaphore.tokens, 0) for w in self._online):
            return
        error = GatewayError(Cause.QUEUE_FULL, "the queue is full", self.eta(len(self._queue)))
        evicted = self._queue.to_evict_for(client)
        if evicted is None:
            raise error
        self._refuse(evicted, error)

    def wait(
        self,
        exchange: Exchange,
        priority: int,
        until: float,
        tried: Collection[Worker] = (),
        ahead: bool = False,
    ) -> Deferred[Lease]:
        """Queue for a lease. A request that has had its turn once goes `ahead` of the queue."""
        ticket = Ticket(exchange, priority, tried)
        if error := self._refusal(tried, not ticket.evictable):
            raise error
        now = self.clock.seconds()
        if ahead:
            self._ahead[ticket] = None
        else:
            if ticket.evictable:
                self.make_room(ticket.client)
            self._queue.push(ticket, now)
        self._tickets[exchange] = ticket
        if ticket.evictable:
            self._impatient[ticket] = None
        ticket.timer = self.clock.callLater(max(until - now, 0), self._time_out, ticket)
        exchange.on_hang_up = lambda: self._refuse(ticket, client_gone())
        self.dispatch()
        return ticket.granted

    def position(self, exchange: Exchange) -> int | None:
        ticket = self._tickets.get(exchange)
        if ticket is None:
            return None
        return 1 if ticket in self._ahead else len(self._ahead) + self._queue.position(ticket)

    def eta(self, position: int) -> float:
        """The expected wait at this place in the queue, from measured job times."""
        cap = self.settings.dispatch.per_worker_concurrency or 1
        slots = max(len(self._online), 1) * cap
        return math.ceil(position / slots) * (self.job_seconds or UNMEASURED_JOB_SECONDS)

    def refuse_waiting(self, error: GatewayError) -> None:
        for ticket in list(self._tickets.values()):
            self._refuse(ticket, error)

    def dispatch(self) -> None:
        """Hand free workers to waiting requests. A grant can lead back here, so it loops."""
        self._again = True
        if self._dispatching:
            return
        self._dispatching = True
        try:
            while self._again and self._tickets:
                self._again = False
                self._grant_one()
        finally:
            self._dispatching = False

    def _grant_one(self) -> None:
        for ticket in self._ahead:
            if worker := self._choose(ticket.exchange.route, ticket.tried):
                return self._grant(ticket, worker)
        now = self.clock.seconds()
        if self._queue:
            ageing = min(AGEING_SECONDS, self.settings.dispatch.queue_wait_seconds / 2)
            if worker := self._choose(self._queue.peek(now, ageing).exchange.route, ()):
                return self._grant(self._queue.pop(now, ageing), worker)
        return None

    def _choose(self, route: str, tried: Collection[Worker]) -> Worker | None:
        now = self.clock.seconds()
        online = self._online
        if not self.capped:
            for _ in online:
                self._turn += 1
                worker = online[self._turn % len(online)]
                if worker not in tried and worker.resting_until <= now:
                    return worker
            return None
        free = [
            one
            for one in online
            if one.slots.semaphore.tokens > 0
            and len(one.running) < one.slots.semaphore.limit
            and one.resting_until <= now
            and one not in tried
        ]
        if len(free) > 1:
            # One that has not been measured goes first, or it never would be.
            free.sort(key=lambda one: (one.slots.running, one.job_seconds(route, now) or 0))
        for worker in free:
            if self.permits.at_hand(worker.slots):
                return worker
        wanted = self.waiting
        for worker in free:
            if wanted > 0:
                timeout = self.settings.dispatch.request_timeout_seconds
                wanted -= self.permits.ask(worker.slots, timeout)
        return None

    def _grant(self, ticket: Ticket, worker: Worker) -> None:
        self._forget(ticket)
        self._again = True
        ticket.granted.callback(Lease(self, worker, ticket.exchange))

    def _time_out(self, ticket: Ticket) -> None:
        wait = self.eta(len(self._queue))
        self._refuse(ticket, GatewayError(Cause.QUEUE_TIMEOUT, "no worker came free in time", wait))

    def _refuse(self, ticket: Ticket, error: GatewayError) -> None:
        if self._tickets.get(ticket.exchange) is ticket:
            self._forget(ticket)
            # One error may go to thousands of requests; its traceback would grow with each.
            ticket.granted.errback(error.with_traceback(None))

    def _forget(self, ticket: Ticket) -> None:
        del self._tickets[ticket.exchange]
        self._impatient.pop(ticket, None)
        self._ahead.pop(ticket, None)
        if ticket in self._queue:
            self._queue.remove(ticket)
        if ticket.timer.active():
            ticket.timer.cancel()
        ticket.exchange.on_hang_up = None

    # What attempts report.

    def answered(self, lease: Lease, route: str, success: bool) -> None:
        worker = lease.worker
        worker.rests = 0
        if success:
            worker.health.attempt_succeeded()
            now = self.clock.seconds()
            worker.record_job(route, now - lease.started, now)
            self.job_seconds = smoothed(self.job_seconds, now - lease.started)

    def failed(self, worker: Worker, reason: str) -> None:
        worker.health.attempt_failed(reason)
        self.review()
        self.probe(worker)

    def blame(self, worker: Worker) -> None:
        seconds = worker.health.blame(self.clock.seconds())
        log.warn(
            "worker {url} failed a request that another served; it stays out for {seconds:.0f} s",
            url=worker.url,
            seconds=seconds,
        )
        self.review()

    def rest(self, worker: Worker) -> None:
        """Leave the worker alone for a moment, longer each time in a row."""
        seconds = min(FIRST_REST_SECONDS * 2 ** min(worker.rests, 10), LONGEST_REST_SECONDS)
        worker.rests += 1
        worker.resting_until = self.clock.seconds() + seconds
        self.review()
