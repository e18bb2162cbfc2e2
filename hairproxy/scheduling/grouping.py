"""Pairs waiting requests with free workers so that few models are loaded. The time is passed in.

A worker is *warm* for the models that it ran last. It takes work that it is warm for out of turn,
and a request waits for a warm worker if that is quicker than a load. The bounds on this are
multiples of what a load has been measured to cost, so where that is little, little changes.
"""

import itertools
import math
from collections.abc import Callable

from hairproxy.exchange import Models
from hairproxy.scheduling.fairqueue import Contest, FairQueue
from hairproxy.scheduling.switching import SwitchCost
from hairproxy.scheduling.ticket import Reach, Ticket
from hairproxy.scheduling.worker import Worker

# However overdue others are, a worker may keep a model for this many loads, to earn its load back.
STINT_LOADS = 3
# How far a client may get ahead of its share by being served out of turn, in loads.
LEAD_LOADS = 8
# A request is overdue after this share of its wait if every request before it needed a load.
PATIENCE = 0.75
# How far down the queue a choice looks.
WINDOW = 256

Pairing = tuple[Ticket, list[Worker]]


class Grouping:
    """It serves for one choice."""

    def __init__(
        self,
        queue: FairQueue,
        contest_for: Callable[[list[Worker]], Contest | None],
        online: list[Worker],
        costs: SwitchCost,
        now: float,
    ) -> None:
        self._queue = queue
        self._contest_for = contest_for
        self._costs = costs
        self._load = costs.seconds
        self._slots = max(sum(one.slots.limit for one in online), 1)
        self._now = now
        self._warm: dict[Models, list[Worker]] = {}
        for worker in online:
            self._warm.setdefault(worker.slots.loaded, []).append(worker)

    def choose(self, free: list[Worker]) -> Pairing | None:
        """A request and the workers that it should have, the best first; or None to wait."""
        warm_work = {one: ticket for one in free if (ticket := self._warm_work(one))}
        cold = [one for one in free if one not in warm_work]
        if cold and (ticket := self._best_to_load(cold)):
            return ticket, sorted(filter(ticket.reach.has, cold), key=self._worth_keeping)
        if not warm_work:
            return None
        ticket = min(warm_work.values(), key=lambda one: (self._queue.debt(one), one.place))
        workers = [one for one in warm_work if warm_work[one] is ticket]
        if rival := self._rival_of(ticket, workers[0]):
            return rival, workers[:1]
        return ticket, workers

    def _warm_work(self, worker: Worker) -> Ticket | None:
        contest = self._contest_for([worker])
        return None if contest is None else contest.first_for(worker.slots.loaded, WINDOW)

    def _best_to_load(self, cold: list[Worker]) -> Ticket | None:
        tickets = self._worth_loading(cold)
        stranded = self._stranded(tickets)
        pressing = self._last_chance(stranded) or self._most_overdue(stranded)
        return pressing or max(tickets, key=self._gain, default=None)

    def _rival_of(self, warm: Ticket, worker: Worker) -> Ticket | None:
        """The request, if there is one, that may not be passed over for this one."""
        debt, lead = self._queue.debt, LEAD_LOADS * self._load
        rivals = [one for one in self._worth_loading([worker]) if debt(one) < debt(warm) + lead]
        if not rivals or debt(warm) > debt(rivals[0]) + lead:
            return next(iter(rivals), None)
        stranded = self._stranded(rivals)
        if last := self._last_chance(stranded):
            # In an overload all are short of time, and a load for each would lose the most.
            if warm.until - last.until > min(self._load, (last.until - last.since) / 10):
                return last
        if self._now - worker.slots.loaded_at < STINT_LOADS * self._load:
            return None
        return self._most_overdue(stranded) or self._short_of_workers(rivals, warm, worker)

    def _short_of_workers(self, rivals: list[Ticket], warm: Ticket, own: Worker) -> Ticket | None:
        """One whose warm workers are so far behind that this one should join them."""
        others = [one for one in self._warm_for(warm) if one is not own]
        enough = self._wait(warm, others) + STINT_LOADS * self._load
        behind = (one for one in rivals if self._wait(one, [own, *self._warm_for(one)]) > enough)
        return next(behind, None)

    # The requests that a load would be for.

    def _worth_loading(self, workers: list[Worker]) -> list[Ticket]:
        """In the queue's order, the first request for each model that warm workers are slow at."""
        contest = self._contest_for(workers)
        firsts: dict[tuple[Models, Reach], Ticket] = {}
        for ticket in itertools.islice(contest.in_order(), WINDOW) if contest else ():
            firsts.setdefault((ticket.models, ticket.reach), ticket)
        idle_since = min(one.slots.freed_at if one.slots.free else self._now for one in workers)

        def worth_it(ticket: Ticket) -> bool:
            warm = self._warm_for(ticket)
            if not ticket.models or any(one in workers for one in warm):
                return False
            # The guess at the warm workers may be wrong, so a load's time is the most to lose.
            wait = max(self._now - max(idle_since, ticket.since), self._wait(ticket, warm))
            return wait > min(self._load, (ticket.until - self._now) / 2)

        return list(filter(worth_it, firsts.values()))

    def _stranded(self, tickets: list[Ticket]) -> list[Ticket]:
        return [one for one in tickets if not self._warm_for(one)]

    def _last_chance(self, tickets: list[Ticket]) -> Ticket | None:
        """The first to time out, if any would unless their loads began now."""
        tickets, work = sorted(tickets, key=lambda one: one.until), 0.0
        for ticket in tickets:
            turn = self._load + self._job_seconds(ticket)
            if self._now + work / self._slots + 2 * turn > ticket.until:
                return tickets[0]
            work += turn
        return None

    def _most_overdue(self, tickets: list[Ticket]) -> Ticket | None:
        ticket = min(tickets, key=self._due, default=None)
        return ticket if ticket and self._due(ticket) < self._now else None

    def _due(self, ticket: Ticket) -> float:
        ungrouped = ticket.found_waiting * (self._load + self._job_seconds(ticket)) / self._slots
        patience = PATIENCE * ungrouped + self._load
        return ticket.since + min(patience, (ticket.until - ticket.since) / 2)

    def _gain(self, ticket: Ticket) -> float:
        """How many requests a load would serve, weighed by how long they have waited."""
        warm = len(self._warm_for(ticket))
        served_meanwhile = warm * self._load / (self._job_seconds(ticket) or self._load)
        left = max(self._queue.counts[ticket.models] - served_meanwhile, 0.01) / (warm + 1)
        return left * ((self._now - ticket.since) / (warm + 1) + self._load / 10)

    # The workers.

    def _warm_for(self, ticket: Ticket) -> list[Worker]:
        return [one for one in self._warm.get(ticket.models, ()) if ticket.reach.has(one)]

    def _wait(self, ticket: Ticket, workers: list[Worker]) -> float:
        """Until the last request for its models would start, if only these workers served them."""
        if not workers:
            return math.inf
        running = sum(one.slots.seconds_left(self._now) for one in workers)
        queued = self._job_seconds(ticket) * (self._queue.counts[ticket.models] - 1)
        return (running + queued) / sum(one.slots.limit for one in workers)

    def _job_seconds(self, ticket: Ticket) -> float:
        return self._costs.warm_seconds(ticket.route, ticket.models) or 0

    def _worth_keeping(self, worker: Worker) -> tuple[bool, int, float]:
        """The first to give up its model has none, or shares it, or has not run it for longest."""
        loaded = worker.slots.loaded
        return bool(loaded), -len(self._warm.get(loaded, ())), worker.slots.freed_at
