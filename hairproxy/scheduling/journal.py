"""The permits of a single instance, which needs nobody's say but tells its successor.

When the gateway is killed, its workers go on with their jobs. So it keeps a note of which slots
are taken and for how long they may plausibly be, and the next process leaves those slots alone.
"""

from collections.abc import Callable

import msgspec
from twisted.internet.interfaces import IReactorTime

from hairproxy.runtime import Deadline, log
from hairproxy.scheduling.slots import Lease, Slots
from hairproxy.scheduling.times import MARGIN_SECONDS, Estimate, JobTimes

# A note that is out of date by less than this is not written again at once.
SLACK_SECONDS = 0.25


class NotedJob(msgspec.Struct):
    worker: str
    request_id: str
    route: str
    age_seconds: float
    seconds_left: float


class Note(msgspec.Struct):
    running: list[NotedJob] = []
    longest_times: dict[str, float] = {}


class LocalPermits:
    reachable = True

    def __init__(self, clock: IReactorTime, times: JobTimes, save: Callable[[Note], None]) -> None:
        self._clock = clock
        self._times = times
        self._save = save
        self._leases: dict[Lease, Slots] = {}
        # By the latest note: for each worker, when each of its jobs may end, the latest first.
        self._noted: dict[Slots, list[float]] = {}
        self._timer = Deadline(clock, self.save)
        self._timer_set = False

    def inherit(self, note: Note, slots_at: Callable[[str], Slots]) -> None:
        """Keep the slots that the last process left taken."""
        now = self._clock.seconds()
        for route, seconds in note.longest_times.items():
            self._times.add(route, seconds)
        for job in note.running:
            seconds = job.age_seconds + job.seconds_left
            lease = Lease(
                job.request_id, job.route, now - job.age_seconds, Estimate(*[seconds] * 2)
            )
            slots_at(job.worker).take(lease)
            why = "it may still run a job from before the restart"
            lease.become_stuck(why, self._clock, job.seconds_left, None)
            text = "worker {url} keeps a slot for {seconds:.0f} s: {why}"
            log.warn(text, url=job.worker, seconds=job.seconds_left, why=why)

    def at_hand(self, slots: Slots) -> bool:
        return True

    def ask(self, slots: Slots, seconds: float, head_start: float) -> bool:
        return False

    def taken(self, slots: Slots, lease: Lease) -> None:
        self._leases[lease] = slots
        noted, count = self._noted.get(slots, ()), len(slots.leases)
        end = lease.plausible_end(self._clock.seconds())
        # Quick jobs follow each other faster than notes could, and the last note fits them too.
        if len(noted) >= count and abs(noted[count - 1] - end) <= 2 * SLACK_SECONDS:
            self._save_soon()
        else:
            self.save()

    def released(self, slots: Slots, lease: Lease) -> None:
        del self._leases[lease]
        now = self._clock.seconds()
        # Or a kill just now would hold the slot for long, though the job is over.
        if lease.plausible_end(now) - now > 2 * MARGIN_SECONDS:
            self.save()
        else:
            self._save_soon()

    def forget(self, slots: Slots) -> None:
        self._noted.pop(slots, None)

    def free_abandoned(self, slots: Slots) -> None:
        pass  # They are stuck leases of this process now.

    async def busy_elsewhere(self, slots: Slots, seconds: float) -> bool:
        return False

    def _save_soon(self) -> None:
        if not self._timer_set:
            self._timer_set = True
            self._timer.after(SLACK_SECONDS)

    def save(self) -> None:
        now, running = self._clock.seconds(), []
        self._noted, self._timer_set = {}, False
        for lease, slots in self._leases.items():
            end, age = lease.plausible_end(now), now - lease.started
            self._noted.setdefault(slots, []).append(end)
            running.append(NotedJob(slots.url, lease.request_id, lease.route, age, end - now))
        for ends in self._noted.values():
            ends.sort(reverse=True)
        self._save(Note(running, dict(self._times.longest)))
        if running:
            self._save_soon()  # A job's plausible end moves on as it runs.

    def stop(self) -> None:
        if self._timer_set:
            self.save()
        self._timer.close()
