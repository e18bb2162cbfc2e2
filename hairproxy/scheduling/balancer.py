"""Lets workers take turns at requests that need no slot. They wait only while none is online."""

import itertools

from hairproxy.scheduling.slots import Lease
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.times import Estimate
from hairproxy.scheduling.waiting import WaitQueue
from hairproxy.scheduling.worker import Worker, rested

_NO_ESTIMATE = Estimate(0, 0)
_turns = itertools.count(1)


class Balancer(WaitQueue):
    def expected_wait(self, position: int) -> float:
        return max(self._roster.rested_at - self._clock.seconds(), 1)

    def _serve_queued(self) -> bool:
        if (contest := self._contest(rested(self._roster.online, self._clock.seconds()))) is None:
            return False
        if self._is_blocked(ticket := contest.first):
            return self._set_aside(ticket)
        worker = self._choose(ticket, self._roster.online_in(ticket.reach))
        assert worker is not None
        self._take_turn(ticket, worker)
        return self._grant(ticket, worker)

    def _choose(self, ticket: Ticket, workers: list[Worker]) -> Worker | None:
        workers = rested(workers, self._clock.seconds())
        if len(workers) < 2:
            return workers[0] if workers else None
        if not ticket.needs_slot and self._roster.settings.capped:
            # A control call is about its caller's work, if there is any.
            workers = [one for one in workers if _works_for(one, ticket.client)] or workers
        # Generations differ so much in length that turns would heap them on one worker.
        by_load = self._roster.settings.has_gpus
        return min(workers, key=lambda one: (by_load and len(one.leases), one.last_turn))

    def _lease(self, ticket: Ticket, worker: Worker) -> Lease:
        lease = Lease(ticket.request_id, ticket.route, self._clock.seconds(), _NO_ESTIMATE)
        lease.needs_slot, worker.last_turn = ticket.needs_slot, next(_turns)
        worker.take(lease)
        return lease


def _works_for(worker: Worker, client: str) -> bool:
    return any(lease.client == client for lease in worker.slots.leases)
