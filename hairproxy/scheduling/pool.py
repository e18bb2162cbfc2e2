"""One upstream at run time: its workers, its two queues, and what attempts report about them."""

import math
from collections.abc import Callable

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import Upstream
from hairproxy.exchange import Request
from hairproxy.runtime import Deadline, Signal, log
from hairproxy.scheduling.balancer import Balancer
from hairproxy.scheduling.bookings import BookingScheduler
from hairproxy.scheduling.gputime import CAUSES
from hairproxy.scheduling.health import State
from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.slots import Lease, Permits
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.times import JobTimes
from hairproxy.scheduling.worker import Worker

JOINED_WAIT_SECONDS = 5


class Pool:
    def __init__(
        self,
        clock: IReactorTime,
        name: str,
        settings: Upstream,
        permits: Permits,
        times: JobTimes,
        probe: Callable[["Pool", Worker], None],
    ) -> None:
        self.clock = clock
        self.name = name
        self.settings = settings
        self.capped = settings.capped
        self.has_gpus = settings.has_gpus
        self.roster = Roster(settings)
        self.scheduler = BookingScheduler(clock, self.roster, permits, times)
        self.balancer = Balancer(clock, self.roster)
        # Those that have left, or were removed by a reload, while they had a job.
        self.leaving: list[Worker] = []
        self.retries = 0
        self._knows_joined = settings.join is None
        self.reviewed = Signal(clock)
        self._probe = probe
        self._gpu_seconds = dict.fromkeys(CAUSES, 0.0)
        self._counted: dict[Worker, dict[str, float]] = {}
        self._alarm = Deadline(clock, self.review)

    @property
    def workers(self) -> list[Worker]:
        return self.roster.workers

    @property
    def all_workers(self) -> list[Worker]:
        return [*self.roster.workers, *self.leaving]

    @property
    def online(self) -> list[Worker]:
        return self.roster.online

    @property
    def waiting(self) -> int:
        return len(self.scheduler) + len(self.balancer)

    def usual_seconds(self, request: Request) -> float | None:
        """How long a worker is likely to take over it, if anything has been measured."""
        return self.scheduler.usual_seconds(request.route, request.models)

    def gpu_seconds(self) -> dict[str, float]:
        """Its workers' time by cause, for as long as each has been its worker."""
        now, counted = self.clock.seconds(), self._counted
        self._counted = {one: one.slots.time.seconds(now) for one in self.workers}
        for worker in counted.keys() & self._counted.keys():
            for cause, seconds in self._counted[worker].items():
                self._gpu_seconds[cause] += seconds - counted[worker][cause]
        return dict(self._gpu_seconds)

    def joined_are_known(self) -> None:
        self._knows_joined = True
        self.reviewed.fire()

    async def known_workers(self) -> list[Worker]:
        """Just after a start, those that had joined are still being read."""
        await self.reviewed.wait_until(lambda: self._knows_joined, JOINED_WAIT_SECONDS)
        self._knows_joined = True
        return self.workers

    @property
    def all_probed(self) -> bool:
        return all(one.health.state is not State.UNKNOWN for one in self.workers)

    async def first_probes(self, seconds: float) -> None:
        """Wait, for so long at most, until every worker has been probed once."""
        await self.reviewed.wait_until(lambda: self.all_probed, seconds)

    def configure(self, settings: Upstream, workers: list[Worker]) -> None:
        """Nothing is dispatched until `review`, so waiting requests can be rerouted first."""
        if settings is not self.settings:
            self.scheduler.unbook_all()  # They were sent by the old settings.
        before, staying = self.all_workers, set(workers)
        self.leaving = [one for one in before if one.leases and one not in staying]
        self.settings = self.roster.settings = settings
        self.capped, self.has_gpus = settings.capped, settings.has_gpus
        # Time is counted up to now for those that leave, and from now for those that come.
        self.gpu_seconds()
        self.roster.workers = workers
        self.gpu_seconds()
        self.roster.update(self.clock.seconds())
        for worker in workers if self.capped else ():
            # What was sent before there was a cap counts against it.
            for lease in worker.leases.keys() - worker.slots.leases.keys():
                if lease.needs_slot:
                    lease.estimate = self.scheduler.estimate(lease.route)
                    worker.slots.take(lease)

    def close(self) -> None:
        for part in (self._alarm, self.scheduler, self.balancer):
            part.close()

    def review(self) -> None:
        """Act on any change in the workers' health."""
        now = self.clock.seconds()
        if (change := self.roster.update(now)) < math.inf:
            self._alarm.after(change - now)
        online = set(self.online)
        for worker in self.workers if self.capped else ():
            worker.slots.online = worker in online
            worker.slots.count_idle()
        self.scheduler.review()
        self.balancer.review()
        self.reviewed.fire()

    def answered(self, worker: Worker, lease: Lease, success: bool) -> None:
        if lease not in worker.replying:  # Or it would count after attempts that followed it.
            worker.health.attempt_answered(success)
        if success and (lease in worker.slots.leases or lease in worker.replying):
            self.scheduler.measure(worker, lease, self.clock.seconds())

    def failed(self, worker: Worker, ticket: Ticket, reason: str) -> None:
        """An upstream that is not capped has a breaker for this."""
        if self.capped:
            worker.health.attempt_failed(reason, ticket.number)
            # The pause is there to spare the queue; with nobody in it, it would only delay.
            if self.waiting:
                worker.health.back_off(self.clock.seconds())
            self.review()
            self._probe(self, worker)

    def busy(self, worker: Worker, retry_after: float | None) -> None:
        worker.health.rest(self.clock.seconds(), retry_after)
        self.review()

    def freed(self, worker: Worker) -> None:
        """A probe could not decide about a suspect worker while it had a job."""
        if worker.health.state is State.SUSPECT:
            self._probe(self, worker)
        if self.roster.overlaps:
            self.scheduler.dispatch()  # Its slot was freed before its time was learnt from.

    def blame(self, worker: Worker) -> None:
        seconds = worker.health.blame(self.clock.seconds())
        log.warn(
            "worker {url} failed a request that another served; it stays out for {seconds:.0f} s",
            url=worker.url,
            seconds=seconds,
        )
        self.review()
