"""Gives the slots of scarce workers to the requests that wait for them."""

import itertools
import math

from twisted.internet.interfaces import IReactorTime

from hairproxy.errors import Cause, GatewayError
from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.slots import Lease, Permits
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.times import Estimate, JobTimes, smoothed
from hairproxy.scheduling.waiting import WaitQueue
from hairproxy.scheduling.worker import Worker

UNMEASURED_JOB_SECONDS = 5


class Scheduler(WaitQueue):
    def __init__(
        self, clock: IReactorTime, roster: Roster, permits: Permits, times: JobTimes
    ) -> None:
        super().__init__(clock, roster)
        self.job_seconds: float | None = None
        self._permits = permits
        self._times = times

    def measure(self, worker: Worker, lease: Lease) -> None:
        """Learn from a job that has just succeeded."""
        now = self._clock.seconds()
        worker.record_job(lease.route, now - lease.started, now)
        self._times.add(lease.route, now - lease.started)
        self.job_seconds = smoothed(self.job_seconds, now - lease.started)

    def expected_wait(self, position: int) -> float:
        cap = self._roster.settings.dispatch.per_worker_concurrency or 1
        slots = max(len(self._roster.online), 1) * cap
        return math.ceil(position / slots) * (self.job_seconds or UNMEASURED_JOB_SECONDS)

    def likely_next(self, worker: Worker) -> Ticket | None:
        """If the busy workers come free in the order that their usual times suggest."""
        now = self._clock.seconds()

        def free_at(one: Worker) -> float:
            ends = (job.started + (one.job_seconds(job.route, now) or 0) for job in one.leases)
            return min(ends, default=math.inf)

        own = free_at(worker)
        sooner = sum(free_at(one) < own and not one.slots.stuck for one in self._roster.online)
        waiting = itertools.chain(self._ahead, self._queued.in_order())
        return next(itertools.islice(waiting, sooner, None), None)

    def estimate(self, route: str) -> Estimate:
        dispatch = self._roster.settings.dispatch
        if self._roster.settings.kind == "comfyui":
            return Estimate(0, 0)  # It says itself whether it is busy, so nothing is guessed.
        return self._times.estimate(route, dispatch.request_timeout_seconds, dispatch.stuck_seconds)

    def _choose(self, ticket: Ticket, workers: list[Worker]) -> Worker | None:
        now, route = self._clock.seconds(), ticket.route
        free = [one for one in workers if one.slots.free and one.health.resting_until <= now]
        if len(free) > 1:
            # One that has not been measured goes first, or it never would be.
            free.sort(key=lambda one: (len(one.slots.leases), one.job_seconds(route, now) or 0))
        for worker in free:
            if self._permits.at_hand(worker.slots):
                return worker
        wanted = len(self)
        for worker in free:
            if wanted > 0:
                wanted -= self._permits.ask(worker.slots, self.estimate(route).plausible)
        return None

    def _lease(self, ticket: Ticket, worker: Worker) -> Lease:
        route = ticket.route
        lease = Lease(ticket.request_id, route, self._clock.seconds(), self.estimate(route))
        worker.take(lease)
        worker.slots.take(lease)
        return lease

    def _free_slots(self) -> int:
        return sum(one.slots.free for one in self._roster.online)

    def _outage(self) -> GatewayError | None:
        if self._roster.hopeful and not self._permits.reachable:
            return GatewayError(Cause.REDIS_DOWN, "the gateway cannot reserve a worker at present")
        return super()._outage()
