"""Lets workers take turns at requests that need no slot. They wait only while none is online."""

from hairproxy.scheduling.slots import Lease
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.times import Estimate
from hairproxy.scheduling.waiting import WaitQueue
from hairproxy.scheduling.worker import Worker

_NO_ESTIMATE = Estimate(0, 0)


class Balancer(WaitQueue):
    _turn = 0

    def expected_wait(self, position: int) -> float:
        return max(self._roster.rested_at - self._clock.seconds(), 1)

    def _choose(self, ticket: Ticket, workers: list[Worker]) -> Worker | None:
        now, online = self._clock.seconds(), self._roster.online
        for _ in online:
            self._turn += 1
            worker = online[self._turn % len(online)]
            if worker.health.resting_until <= now and (workers is online or worker in workers):
                return worker
        return None

    def _lease(self, ticket: Ticket, worker: Worker) -> Lease:
        lease = Lease(ticket.request_id, ticket.route, self._clock.seconds(), _NO_ESTIMATE)
        worker.take(lease)
        return lease
