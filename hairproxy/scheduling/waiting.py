"""The requests that wait for one upstream's workers: who is next, and who is turned away.

A ticket is in one of three places. It is *queued* for its client's turn, *ahead* because it has
had its turn and lost its worker, or *parked* because a free worker would be of no use to it now.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Models
from hairproxy.runtime import Deadline
from hairproxy.scheduling.fairqueue import Contest, FairQueue
from hairproxy.scheduling.health import State
from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.slots import Lease
from hairproxy.scheduling.ticket import EVERY_WORKER, Reach, Ticket
from hairproxy.scheduling.worker import Worker

# A lower priority gets a turn at least this often, and at least twice per queue_wait_seconds.
AGEING_SECONDS = 10
PARKED_POLL_SECONDS = 0.25
# Places beyond max_queue, one for each newcomer, when jobs that cannot be evicted fill the queue.
NEWCOMER_PLACES = 1000


class Grant(NamedTuple):
    worker: Worker
    lease: Lease


class _Waiter(NamedTuple):
    granted: Deferred[Grant | None]
    timer: IDelayedCall


class WaitQueue(ABC):
    # When a request last came and found no worker.
    turned_away_at = -math.inf

    def __init__(self, clock: IReactorTime, roster: Roster) -> None:
        self._clock = clock
        self._roster = roster
        self._waiters: dict[Ticket, _Waiter] = {}
        self._queued = FairQueue()
        self._ahead: dict[Ticket, None] = {}
        self._parked: dict[Ticket, None] = {}
        self._requests: dict[Ticket, None] = {}
        # The places of each client, those promised to jobs that are still being stored included.
        self._places: Counter[str] = Counter()
        self._promised = 0
        self._dispatching = self._again = False
        # The roster's layout at the last review, and when the queue was last sorted by it.
        self._reviewed = self._filed = roster.layout
        self._poll = Deadline(clock, self._unpark)

    @abstractmethod
    def _choose(self, ticket: Ticket, workers: list[Worker]) -> Worker | None:
        """Pick one of these online workers, if any can take the ticket now."""

    @abstractmethod
    def _serve_queued(self) -> bool:
        """Grant or set aside one queued ticket. Return False if there is nothing to do."""

    @abstractmethod
    def _lease(self, ticket: Ticket, worker: Worker) -> Lease: ...

    @abstractmethod
    def expected_wait(self, position: int) -> float: ...

    def _free_slots(self, reach: Reach) -> int:
        return 0

    def _usual_cost(self, ticket: Ticket) -> float:
        return 1

    def _outage(self) -> GatewayError | None:
        """Why no request can be served at present."""
        return None if self._roster.hopeful else self._no_worker("no worker is online")

    def _no_worker(self, message: str) -> GatewayError:
        check = self._roster.settings.health_check
        return GatewayError(Cause.NO_WORKER, message, check.interval_seconds if check else None)

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def ready(self) -> int:
        """How many wait for nothing but a worker."""
        return len(self._waiters) - len(self._parked)

    @property
    def tickets(self) -> Collection[Ticket]:
        return self._waiters

    @property
    def parked(self) -> Collection[Ticket]:
        return self._parked

    def close(self) -> None:
        self._poll.close()

    def take_now(self, ticket: Ticket) -> Grant | None:
        """A worker, if nobody is waiting and one is free."""
        if self._waiters or self._is_blocked(ticket):
            return None
        worker = self._choose(ticket, self._eligible(ticket))
        return None if worker is None else Grant(worker, self._lease(ticket, worker))

    def wait(self, ticket: Ticket) -> Deferred[Grant | None]:
        """Fire with a worker, or fail with the reason why there will be none."""
        if error := self._refusal(ticket):
            if error.cause is Cause.NO_WORKER:
                self.turned_away_at = self._clock.seconds()
            raise error
        ticket.since = self._clock.seconds()
        if not ticket.admitted:
            self._make_room(ticket.client, self._roster.reach(ticket))
            ticket.admitted = True
        seconds = max(ticket.until - self._clock.seconds(), 0)
        waiter = _Waiter(Deferred(), self._clock.callLater(seconds, self._time_out, ticket))
        self._waiters[ticket] = waiter
        self._places[ticket.client] += 1
        if not ticket.is_job:
            self._requests[ticket] = None
        # What was parked before this one came must not end up behind it.
        if self._parked and not self._is_blocked(next(iter(self._parked))):
            self._unpark()
        if ticket in self._waiters:
            self._line_up(ticket)
        self.dispatch()
        return waiter.granted

    @contextlib.contextmanager
    def promise(self, client: str, models: Models = ()) -> Iterator[None]:
        """Keep a place while a job is being stored, or raise if there is none."""
        if error := self._roster.unknown(models):
            raise error
        self._make_room(client, self._roster.having(models))
        self._places[client] += 1
        self._promised += 1
        try:
            yield
        finally:
            self._promised -= 1
            self._give_up_place(client)

    def withdraw(self, ticket: Ticket) -> Deferred[Grant | None]:
        """Take a waiting ticket out. Return its Deferred, for the caller to fire."""
        granted, timer = self._waiters.pop(ticket)
        self._give_up_place(ticket.client)
        for place in (self._ahead, self._parked, self._requests):
            place.pop(ticket, None)
        if ticket in self._queued:
            self._queued.remove(ticket)
        if timer.active():
            timer.cancel()
        return granted

    def refuse(self, ticket: Ticket, error: GatewayError) -> None:
        if ticket in self._waiters:
            # One error may go to thousands of requests; its traceback would grow with each.
            self.withdraw(ticket).errback(error.with_traceback(None))

    def position(self, ticket: Ticket) -> int | None:
        """1 is next."""
        if ticket in self._queued:
            return len(self._ahead) + self._queued.position(ticket)
        return 1 if ticket.ahead and ticket in self._waiters else None

    def review(self) -> None:
        """Act on a change among the workers."""
        everyone = self._outage() is not None or self._roster.rested_at > self._clock.seconds()
        if self._reviewed != self._roster.layout:
            self._reviewed, everyone = self._roster.layout, True
        for ticket in list(self._requests if everyone else self._ahead):
            if error := self._refusal(ticket):
                self.refuse(ticket, error)
        self.dispatch()

    def dispatch(self) -> None:
        """Hand free workers to waiting requests. A grant can lead back here, so it loops."""
        self._again = True
        if self._dispatching:
            return
        self._dispatching = True
        try:
            while self._again and self._waiters:
                self._again = False
                self._again |= self._serve_one()
        finally:
            self._dispatching = False

    def _serve_one(self) -> bool:
        """Grant or park one ticket. Return False if there is nothing to do."""
        for ticket in self._ahead:
            if self._is_blocked(ticket):
                return self._set_aside(ticket)
            if worker := self._choose(ticket, self._eligible(ticket)):
                return self._grant(ticket, worker)
        return bool(self._queued) and self._serve_queued()

    def _refile(self) -> None:
        """During a reload a worker may come free before the queue has been reviewed."""
        before, self._filed = self._filed, self._roster.layout
        if before is not self._filed and before != self._filed:
            for ticket in list(self._queued):
                ticket.reach = self._roster.reach(ticket)
                self._queued.refile(ticket)

    def _contest(self, workers: list[Worker]) -> Contest | None:
        """Those who wait for any of these workers."""
        self._refile()
        ageing = min(AGEING_SECONDS, self._roster.settings.dispatch.queue_wait_seconds / 2)
        return self._queued.contest(
            lambda reach: any(map(reach.has, workers)), self._clock.seconds(), ageing
        )

    def _take_turn(self, ticket: Ticket, worker: Worker) -> None:
        contest = self._contest([worker])
        assert contest is not None
        cost = self._usual_cost(ticket)
        ticket.took = self._queued.serve(ticket, contest, cost, self._clock.seconds())

    def _grant(self, ticket: Ticket, worker: Worker) -> bool:
        self.withdraw(ticket).callback(Grant(worker, self._lease(ticket, worker)))
        return True

    def _eligible(self, ticket: Ticket) -> list[Worker]:
        """A request goes to a worker once. A job goes to those that have failed it least."""
        roster, failures = self._roster, ticket.failures
        if ticket.running_at and any(one.url == ticket.running_at for one in roster.hopeful):
            there = [one for one in roster.workers if one.url == ticket.running_at]
            return [one for one in there if one.health.state is State.UP]
        online = roster.online_in(roster.reach(ticket))
        if not failures:
            return online
        if not ticket.is_job and roster.settings.capped:
            return [one for one in online if one.url not in failures]
        fewest = 0
        if not roster.has_other_than(failures, ticket.models):
            fewest = min((failures.get(one.url, 0) for one in online), default=0)
        workers = [one for one in online if failures.get(one.url, 0) == fewest]
        # A failing worker is tried with jobs that have not failed yet, so no job uses up its runs.
        spared = ticket.is_job and bool(self._queued)
        return [one for one in workers if not (spared and one.health.failing)]

    def _is_blocked(self, ticket: Ticket) -> bool:
        return ticket.not_before > self._clock.seconds() or ticket.obstacle() is not None

    def _line_up(self, ticket: Ticket) -> None:
        if ticket.ahead:
            self._ahead[ticket] = None
        else:
            ticket.reach = self._roster.reach(ticket)
            self._queued.push(ticket, self._clock.seconds())

    def _set_aside(self, ticket: Ticket) -> bool:
        """Park a blocked ticket, or refuse it if waiting is of no use."""
        if error := self._refusal(ticket):
            self.refuse(ticket, error)
            return True
        self._ahead.pop(ticket, None)
        if ticket in self._queued:
            self._queued.remove(ticket)
        if not self._parked:
            self._poll.after(PARKED_POLL_SECONDS)
        self._parked[ticket] = None
        return True

    def _unpark(self) -> None:
        for ticket in [one for one in self._parked if not self._is_blocked(one)]:
            del self._parked[ticket]
            self._line_up(ticket)
        for ticket in [one for one in self._parked if not one.is_job]:
            if error := self._refusal(ticket):
                self.refuse(ticket, error)
        if self._parked:
            self._poll.after(PARKED_POLL_SECONDS)
        self.dispatch()

    def _refusal(self, ticket: Ticket) -> GatewayError | None:
        """The reason, if there is one, why waiting is of no use."""
        roster = self._roster
        if ticket.is_job:
            return None
        if (error := ticket.obstacle()) is not None and error.cause.status < 500:
            return error  # What its own caller lacks will not come in time.
        if ticket.failures and roster.settings.capped:
            if not roster.has_other_than(ticket.failures, ticket.models):
                return GatewayError(Cause.RETRIES_SPENT, "no other worker is online")
        if roster.rested_at > ticket.until:
            wait = roster.rested_at - self._clock.seconds()
            return GatewayError(Cause.WORKERS_BUSY, "every worker has asked for more time", wait)
        reach = roster.having(ticket.models)
        if reach is not EVERY_WORKER and not any(map(reach.has, roster.hopeful)):
            message = f"no worker that has {' with '.join(ticket.models)} is online"
            return roster.unknown(ticket.models) or self._no_worker(message)
        return self._outage()

    def _make_room(self, client: str, reach: Reach) -> None:
        """Raise unless the queue can take one more of this client's."""
        taken = len(self._waiters) + self._promised
        excess = taken - self._roster.settings.dispatch.max_queue
        if excess < 0 or excess < self._free_slots(reach):
            return
        error = GatewayError(Cause.QUEUE_FULL, "the queue is full", self.expected_wait(taken))
        if evicted := self._queued.to_evict_for(client):
            self.refuse(evicted, error)
        elif client in self._places or taken == len(self._requests) or excess >= NEWCOMER_PLACES:
            raise error

    def _give_up_place(self, client: str) -> None:
        self._places[client] -= 1
        if not self._places[client]:
            del self._places[client]

    def _time_out(self, ticket: Ticket) -> None:
        wait = self.expected_wait(len(self._waiters))
        late = GatewayError(Cause.QUEUE_TIMEOUT, "no worker came free in time", wait)
        self.refuse(ticket, ticket.obstacle() or late)
