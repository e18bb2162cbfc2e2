"""Gives the slots of scarce workers to the requests that wait for them."""

import itertools
import math

from twisted.internet.interfaces import IReactorTime

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Models
from hairproxy.runtime import Deadline
from hairproxy.scheduling.grouping import LEAD_LOADS, Grouping, Pairing
from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.slots import Lease, Permits
from hairproxy.scheduling.switching import SwitchCost
from hairproxy.scheduling.ticket import Reach, Ticket
from hairproxy.scheduling.times import Estimate, JobTimes, smoothed
from hairproxy.scheduling.waiting import Grant, WaitQueue
from hairproxy.scheduling.worker import Worker, rested

UNMEASURED_JOB_SECONDS = 5
# A worker that is left idle on purpose is thought about again this often.
SECOND_THOUGHT_SECONDS = 0.05


class Scheduler(WaitQueue):
    def __init__(
        self, clock: IReactorTime, roster: Roster, permits: Permits, times: JobTimes
    ) -> None:
        super().__init__(clock, roster)
        self.job_seconds: float | None = None
        self.costs = SwitchCost()
        self._permits = permits
        self._times = times
        self._alarm, self._alarm_at = Deadline(clock, self._think_again), math.inf

    def close(self) -> None:
        super().close()
        self._alarm.close()

    # What it learns, and what it expects.

    def measure(self, worker: Worker, lease: Lease, now: float) -> None:
        """Learn from a job that has just succeeded."""
        held = (lease.vacated_at or now) - lease.started
        if not lease.switched:
            worker.record_job(lease.route, held, now)
        self._times.add(lease.route, held)
        self.job_seconds = smoothed(self.job_seconds, held)
        if lease.previous or not lease.models:  # A worker's first load is no switch, and not warm.
            self.costs.add(lease.route, lease.models, lease.switched, lease.gpu_seconds(now))

    def usual_seconds(self, route: str, models: Models) -> float | None:
        return self.costs.warm_seconds(route, models) or self.job_seconds

    def expected_wait(self, position: int) -> float:
        slots = max(sum(one.slots.limit for one in self._roster.online), 1)
        return math.ceil(position / slots) * (self.job_seconds or UNMEASURED_JOB_SECONDS)

    def likely_next(self, worker: Worker) -> Ticket | None:
        """If the busy workers come free in the order that their usual times suggest."""
        if self._groups:
            pairing = self._pair([worker])
            return pairing and pairing[0]
        now, online = self._clock.seconds(), self._roster.online
        own = worker.slots.usual_end(now)
        sooner = sum(one.slots.usual_end(now) < own and not one.slots.stuck for one in online)
        contest = self._contest([worker])
        waiting = itertools.chain(self._ahead, contest.in_order() if contest else ())
        return next(itertools.islice(waiting, sooner, None), None)

    def estimate(self, route: str) -> Estimate:
        settings = self._roster.settings
        if settings.comfyui:
            return Estimate(0, 0)  # It says itself whether it is busy, so nothing is guessed.
        dispatch = settings.dispatch
        return self._times.estimate(route, dispatch.request_timeout_seconds, dispatch.stuck_seconds)

    # Who gets which worker.

    @property
    def _groups(self) -> bool:
        return self.costs.seconds > 0

    def take_now(self, ticket: Ticket) -> Grant | None:
        ticket.since = self._clock.seconds()  # `_ask` reads it before the ticket has waited.
        # Whether to load a model or to wait for a warm worker is weighed in the queue.
        return None if self._groups and ticket.models else super().take_now(ticket)

    def _serve_queued(self) -> bool:
        free, wanted = self._free(self._roster.online), len(self)
        while free and wanted > 0 and (pairing := self._pair(free)):
            ticket, workers = pairing
            if self._is_blocked(ticket):
                return self._set_aside(ticket)
            if worker := self._permitted(workers):
                self._take_turn(ticket, worker)
                return self._grant(ticket, worker)
            wanted = self._ask(ticket, workers, wanted)
            free = [one for one in free if one not in workers]
        return False

    def _pair(self, free: list[Worker]) -> Pairing | None:
        if (contest := self._contest(free)) is None:
            return None
        now = self._clock.seconds()
        if not self._groups:
            ticket = contest.first
            return ticket, self._best_first(ticket, [one for one in free if ticket.reach.has(one)])
        online = rested(self._roster.online, now)
        grouping = Grouping(self._queued, self._contest, online, self.costs, now)
        pairing = grouping.choose(self._best_first(contest.first, free))
        if pairing is None:
            self._think_again_at(now + max(self.costs.seconds / 8, SECOND_THOUGHT_SECONDS))
        return pairing

    def _choose(self, ticket: Ticket, workers: list[Worker]) -> Worker | None:
        free = self._best_first(ticket, self._free(workers))
        if (worker := self._permitted(free)) is None:
            self._ask(ticket, free, len(self))
        return worker

    def _free(self, workers: list[Worker]) -> list[Worker]:
        return rested([one for one in workers if one.slots.free], self._clock.seconds())

    def _best_first(self, ticket: Ticket, workers: list[Worker]) -> list[Worker]:
        now, route, models = self._clock.seconds(), ticket.route, ticket.models

        def rank(one: Worker) -> tuple[float, ...]:
            cold = bool(models) and one.slots.loaded != models
            ousts = cold and bool(one.slots.loaded)
            # One that has not been measured goes first, or it never would be.
            speed = one.job_seconds(route, now) or 0
            return (
                cold and self._groups,
                len(one.slots.leases) / one.slots.limit,
                cold,
                ousts,
                speed,
            )

        return sorted(workers, key=rank) if len(workers) > 1 else workers

    def _permitted(self, workers: list[Worker]) -> Worker | None:
        return next((one for one in workers if self._permits.at_hand(one.slots)), None)

    def _ask(self, ticket: Ticket, workers: list[Worker], wanted: int) -> int:
        """Ask the fleet for up to `wanted` of these. Return how many more are still wanted."""
        wait = self._roster.settings.dispatch.queue_wait_seconds
        waited = self._clock.seconds() - ticket.since if self._groups else 0
        for slots in (one.slots for one in workers):
            if wanted > 0:
                # Instances that just took turns at a worker would undo each other's loads.
                warm = slots.loaded == ticket.models
                head_start = waited + warm * min(LEAD_LOADS * self.costs.seconds, wait / 3)
                seconds = self.estimate(ticket.route).plausible
                wanted -= self._permits.ask(slots, seconds, head_start)
        return wanted

    def _usual_cost(self, ticket: Ticket) -> float:
        return self.usual_seconds(ticket.route, ticket.models) or UNMEASURED_JOB_SECONDS

    def _lease(self, ticket: Ticket, worker: Worker) -> Lease:
        route, now = ticket.route, self._clock.seconds()
        lease = Lease(ticket.request_id, route, now, self.estimate(route), ticket.models)
        lease.previous, lease.took, ticket.took = worker.slots.loaded, ticket.took, None
        lease.client = ticket.client
        if (usual := self.usual_seconds(route, ticket.models)) is not None:
            lease.warm_seconds = usual
            lease.usual_seconds = usual + lease.switched * self.costs.seconds
        worker.take(lease)
        worker.slots.take(lease)
        return lease

    def _free_slots(self, reach: Reach) -> int:
        return sum(one.slots.free for one in self._roster.online if reach.has(one))

    def _outage(self) -> GatewayError | None:
        if self._roster.hopeful and not self._permits.reachable:
            return GatewayError(Cause.REDIS_DOWN, "the gateway cannot reserve a worker at present")
        return super()._outage()

    def _think_again_at(self, time: float) -> None:
        if time < self._alarm_at:
            self._alarm_at = time
            self._alarm.after(time - self._clock.seconds())

    def _think_again(self) -> None:
        self._alarm_at = math.inf
        self.dispatch()
