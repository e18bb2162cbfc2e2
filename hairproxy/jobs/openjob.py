"""A job that this process holds: its lifecycle, kept in step with its forwarding and the ledger."""

from typing import Protocol

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from hairproxy.cancellation import Reason
from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange
from hairproxy.forwarding.forwarder import Delivery
from hairproxy.jobs.lifecycle import Change, Lifecycle, Step
from hairproxy.jobs.progress import Progress
from hairproxy.jobs.record import Job, Ledger
from hairproxy.runtime import Signal, spawn

RETRY_SECONDS = 0.5

_CANCELS = {
    Change.CANCEL: Reason.JOB_CANCELLED,
    Change.CANCELLED_ELSEWHERE: Reason.JOB_CANCELLED,
    Change.STOP: Reason.STOPPING,
    Change.LOSE: Reason.JOB_TAKEN_OVER,
}


class Holder(Protocol):
    clock: IReactorTime
    ledger: Ledger
    progress: Progress
    stopping: bool

    def obstacle(self) -> GatewayError | None: ...

    def closed(self, job: "OpenJob", saved: bool) -> None:
        """`saved` says whether the ledger holds the job's `record`."""


class OpenJob:
    delivery: Delivery | None = None
    started_at: float | None = None
    running_at: str | None = None

    def __init__(
        self, holder: Holder, job: Job, step: Step, exchange: Exchange, wait_until: float | None
    ) -> None:
        self.id = job.id
        self.lifecycle = Lifecycle(job, step)
        self.exchange = exchange
        self.wait_until = wait_until
        self.interrupted = job.runs > 0
        self.changed = Signal(holder.clock)
        self._holder = holder
        # What the ledger is known to hold: after a write that failed, nothing.
        self._saved: Job | None = job
        self._saving = False

    def apply(self, change: Change, end: Job | None = None) -> bool:
        if not self.lifecycle.apply(change, end):
            return False
        # Also as a run starts: the one before may have died with its instance.
        if self.lifecycle.step is not Step.ENDING:
            self._holder.progress.report(self.id, None)
        if self.lifecycle.step is Step.CLOSED:
            self._holder.closed(self, saved=change is Change.SAVED)
        if change in _CANCELS:
            self.exchange.cancellation.cancel(_CANCELS[change])
        self.changed.fire()
        self.settle()
        return True

    def settle(self) -> None:
        """Do what the present step calls for."""
        step = self.lifecycle.step
        if step is Step.QUEUED and self._holder.stopping and self.wait_until is not None:
            self.apply(Change.STOP)
        elif step not in (Step.ACCEPTING, Step.CLOSED) and not self._saving:
            if self._saved != self.lifecycle.record:
                self._saving = True
                spawn(self._save())
            else:
                self.apply(Change.SAVED)

    async def _save(self) -> None:
        record, kept = self.lifecycle.record, True
        try:
            kept = await self._holder.ledger.replace(record)
            self._saved = record
        except GatewayError:
            self._saved = None
            # The next process can take it up from whichever record stands.
            kept = self.lifecycle.step is not Step.LEAVING
            await deferLater(self._holder.clock, RETRY_SECONDS if kept else 0)
        self._saving = False
        if kept:
            self.settle()
        else:
            self.apply(Change.LOSE)

    # Its say in its forwarding.

    def obstacle(self) -> GatewayError | None:
        return self._holder.obstacle()

    async def offered(self) -> None:
        self.apply(Change.OFFER)
        if not await self._holder.ledger.holds(self.id):
            self.apply(Change.LOSE)
        self.exchange.cancellation.check()

    def started(self) -> None:
        if self.apply(Change.START):
            self.started_at = self._holder.clock.seconds()

    def progress(self, fraction: float) -> None:
        if self.lifecycle.step is Step.RUNNING:
            self._holder.progress.report(self.id, fraction)

    def preview(self, content_type: bytes, picture: bytes) -> None:
        if self.lifecycle.step is Step.RUNNING:
            self._holder.progress.show(self.id, content_type, picture)

    def returned(self) -> None:
        self.started_at = None
        self.apply(Change.RETURN)
