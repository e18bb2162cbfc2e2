"""One run as the scheduler sees it: what the driver tells goes to the pool and the lease."""

from collections.abc import Callable
from typing import Protocol

from hairproxy.drivers.run import RunFailed, Trouble
from hairproxy.exchange import Exchange
from hairproxy.forwarding.accounts import Bill
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.waiting import Grant


class Follower(Protocol):
    """Whoever wants to know how a run is going."""

    def started(self) -> None: ...

    def progress(self, fraction: float) -> None: ...

    def preview(self, content_type: bytes, picture: bytes) -> None: ...


class Attempt:
    bill: Bill | None = None

    _reported = False
    # The bill goes out once both are known: whether the caller pays, and for how long.
    _billed: bool | None = None
    _gpu_seconds: float | None = None

    def __init__(self, pool: Pool, grant: Grant, ticket: Ticket, follower: Follower | None) -> None:
        self._follower = follower
        self._pool = pool
        self._worker, self._lease = grant
        self._ticket = ticket

    def started(self) -> None:
        if self._follower is not None:
            self._follower.started()

    def uploaded(self, size: int, seconds: float) -> None:
        if self._pool.has_gpus:
            self._lease.uploaded_at = self._pool.clock.seconds()
            self._worker.line_speed.carried(size, seconds, upwards=True)
            if self._pool.roster.overlaps:
                self._pool.scheduler.dispatch()  # The line is free for the next upload.

    def computed(self) -> None:
        self._lease.computed_at = self._pool.clock.seconds()

    def downloaded(self, size: int) -> None:
        if (began := self._lease.computed_at) is not None:
            self._worker.line_speed.carried(size, self._pool.clock.seconds() - began, upwards=False)

    def vacate(self) -> None:
        if self._lease in self._worker.slots.leases:
            self._worker.health.attempt_answered(True)
            self._worker.read_in_background(self._lease)

    def progress(self, fraction: float) -> None:
        if self._follower is not None:
            self._follower.progress(fraction)

    def preview(self, content_type: bytes, picture: bytes) -> None:
        if self._follower is not None:
            self._follower.preview(content_type, picture)

    def upcoming(self) -> Exchange | None:
        ticket = self._pool.scheduler.likely_next(self._worker)
        return None if ticket is None else ticket.exchange

    def failed(self, failure: RunFailed) -> None:
        if self._reported:
            return
        self._reported = True
        if failure.trouble in (Trouble.BUSY, Trouble.ABSENT):
            self._forget_load()
        if failure.trouble is Trouble.BUSY:
            self._pool.busy(self._worker, failure.retry_after)
        else:
            self._pool.failed(self._worker, self._ticket, f"failed a request: {failure}")

    def stuck(self, why: str, abort: Callable[[], None]) -> None:
        seconds = self._pool.settings.dispatch.stuck_seconds
        self._lease.become_stuck(why, self._pool.clock, seconds, abort)

    def free(self, success: bool | None) -> None:
        if self._pool.capped:
            if success is not None:
                self._pool.answered(self._worker, self._lease, success)
            self._lease.release()
            self._pool.freed(self._worker)
        else:
            self._lease.release()
        self._gpu_seconds = self._lease.gpu_seconds(self._pool.clock.seconds())
        self._send_bill()

    def never_began(self) -> None:
        self._gpu_seconds = 0
        self._forget_load()
        self._lease.release()

    def _forget_load(self) -> None:
        """The worker never began it."""
        lease, slots = self._lease, self._worker.slots
        if lease.models and slots.loaded == lease.models:
            slots.load(lease.previous)

    def settle(self, billed: bool) -> None:
        self._billed = billed
        self._send_bill()

    def _send_bill(self) -> None:
        if self.bill is not None and self._billed is not None and self._gpu_seconds is not None:
            bill, self.bill = self.bill, None
            bill(self._gpu_seconds if self._billed and not self._reported else 0)
