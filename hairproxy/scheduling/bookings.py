"""Books a busy worker's next request, so that its upload can travel while the GPU computes.

A booking is not a lease. The request still waits, and whatever becomes of it or of the worker
before the slot is free only ends the booking, which aborts what was sent.
"""

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime

from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.scheduler import SECOND_THOUGHT_SECONDS, Scheduler
from hairproxy.scheduling.slots import Permits
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.times import JobTimes
from hairproxy.scheduling.waiting import Grant
from hairproxy.scheduling.worker import Worker, rested

# A smaller upload is there as soon as its end would be.
WORTH_BOOKING_BYTES = 16 * 1024
# An upload starts this many times its measured length, and this much more, before the job's end.
LEAD_FACTOR, LEAD_SECONDS = 1.5, 0.25
# A booking lapses when the job has overrun by this much.
OVERRUN_SECONDS = 5


class BookingScheduler(Scheduler):
    def __init__(
        self, clock: IReactorTime, roster: Roster, permits: Permits, times: JobTimes
    ) -> None:
        super().__init__(clock, roster, permits, times)
        self._booked: dict[Worker, Ticket] = {}
        self._bookings: dict[Ticket, tuple[Worker, IDelayedCall]] = {}

    def withdraw(self, ticket: Ticket) -> Deferred[Grant | None]:
        self._forget_booking(ticket)
        return super().withdraw(ticket)

    def position(self, ticket: Ticket) -> int | None:
        return 1 if ticket in self._bookings else super().position(ticket)

    def review(self) -> None:
        now = self._clock.seconds()
        for worker, ticket in list(self._booked.items()):
            if worker not in rested(self._eligible(ticket), now):
                self._unbook(ticket)
        super().review()

    def unbook_all(self) -> None:
        for ticket in list(self._bookings):
            self._unbook(ticket)

    def _free(self, workers: list[Worker]) -> list[Worker]:
        free = super()._free(workers)
        return (
            [one for one in free if one.slots.free > (one in self._booked)]
            if self._booked
            else free
        )

    def _serve_one(self) -> bool:
        if not self._roster.overlaps:
            return super()._serve_one()
        return self._serve_booked() or super()._serve_one() or self._move_booked() or self._book()

    def _serve_booked(self) -> bool:
        for worker, ticket in self._booked.items():
            if worker.slots.free:
                if self._is_blocked(ticket):
                    return self._unbook(ticket)
                if self._permitted([worker]):
                    return self._grant(ticket, worker)
                self._ask(ticket, [worker], 1)
        return False

    def _move_booked(self) -> bool:
        """A worker that has nothing to do takes a booked request, if it would start it sooner."""
        if not self._booked or not (free := self._free(self._roster.online)):
            return False
        now = self._clock.seconds()
        for worker, ticket in self._booked.items():
            wait = worker.slots.seconds_left(now) + self._load_seconds(ticket, worker)
            for other in (one for one in self._eligible(ticket) if one in free):
                upload = other.line_speed.seconds_for(ticket.upload_bytes)
                if upload + self._load_seconds(ticket, other) < wait:
                    if self._permitted([other]):
                        return self._unbook(ticket) and self._grant(ticket, other)
                    self._ask(ticket, [other], 1)
        self._think_again_at(now + SECOND_THOUGHT_SECONDS)
        return False

    def _load_seconds(self, ticket: Ticket, worker: Worker) -> float:
        return self.costs.seconds if ticket.models and ticket.models != worker.slots.loaded else 0

    def _book(self) -> bool:
        if not (self._ahead or self._queued):
            return False
        now = self._clock.seconds()
        online = rested(self._roster.online, now)
        ends = {one: end for one in online if (end := self._bookable_end(one, now))}
        for worker in sorted(ends, key=ends.__getitem__):
            ticket = next((one for one in self._ahead if worker in self._eligible(one)), None)
            if ticket is None and (pairing := self._pair([worker])):
                ticket = pairing[0]
            if ticket is None:
                continue
            if ticket.upload_bytes < WORTH_BOOKING_BYTES or self._is_blocked(ticket):
                break
            lead = LEAD_FACTOR * worker.line_speed.seconds_for(ticket.upload_bytes) + LEAD_SECONDS
            if ends[worker] - lead > now:
                self._think_again_at(ends[worker] - lead)
                break
            if ticket in self._queued:
                self._take_turn(ticket, worker)
            self._ahead.pop(ticket, None)
            timer = self._clock.callLater(ends[worker] + OVERRUN_SECONDS - now, self._lapse, ticket)
            self._bookings[ticket], self._booked[worker] = (worker, timer), ticket
            ticket.sender.send_ahead(worker)
            return True
        return False

    def _bookable_end(self, worker: Worker, now: float) -> float | None:
        """When its next slot should be free, if that can be foreseen and its line is clear."""
        slots = worker.slots
        if worker in self._booked:
            return None
        if len(slots.leases) != slots.limit or any(one.uploading for one in slots.leases):
            return None
        ends = (one.usual_end for one in slots.leases if not one.stuck)
        return min((end for end in ends if end and now < end + OVERRUN_SECONDS / 2), default=None)

    def _forget_booking(self, ticket: Ticket) -> None:
        if booking := self._bookings.pop(ticket, None):
            worker, timer = booking
            del self._booked[worker]
            if timer.active():
                timer.cancel()

    def _unbook(self, ticket: Ticket) -> bool:
        """It has had its turn, so it is next for whichever worker comes free."""
        self._forget_booking(ticket)
        ticket.sender.abort_ahead()
        ticket.ahead = True
        self._line_up(ticket)
        return True

    def _lapse(self, ticket: Ticket) -> None:
        self._unbook(ticket)
        self.dispatch()
