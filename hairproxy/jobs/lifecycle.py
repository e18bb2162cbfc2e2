"""What may happen to a job in each state, and what the ledger should hold meanwhile. No I/O.

The state in memory leads and the ledger follows, so no worker ever waits for a write. The ledger
has the last word all the same: it takes one end for each job, and only from the job's holder.
"""

from enum import Enum, auto

from msgspec.structs import replace

from hairproxy.jobs.record import Job, Status


class Step(Enum):
    ACCEPTING = auto()  # It is not known to be in the ledger.
    QUEUED = auto()
    OFFERED = auto()  # It has a slot, but the worker may turn out to be absent or busy.
    RUNNING = auto()
    ENDING = auto()  # Its end is decided, and is being written.
    LEAVING = auto()  # The gateway is stopping, and the next process is to run it.
    CLOSED = auto()  # It is no longer this process's business.


class Change(Enum):
    STORED = auto()
    OFFER = auto()
    START = auto()
    RETURN = auto()
    FINISH = auto()
    CANCEL = auto()
    CANCELLED_ELSEWHERE = auto()
    STOP = auto()
    SAVED = auto()  # The ledger holds `record`.
    LOSE = auto()  # The ledger says that it is not ours: never stored, cancelled, or taken over.


S, C = Step, Change
_ENDS = {C.CANCEL: S.ENDING, C.CANCELLED_ELSEWHERE: S.CLOSED, C.LOSE: S.CLOSED}
# A change that is not listed for a step does not apply to it.
TABLE: dict[Step, dict[Change, Step]] = {
    S.ACCEPTING: {C.STORED: S.QUEUED, **_ENDS},
    S.QUEUED: {C.OFFER: S.OFFERED, C.FINISH: S.ENDING, C.STOP: S.LEAVING, **_ENDS},
    S.OFFERED: {C.START: S.RUNNING, C.RETURN: S.QUEUED, C.FINISH: S.ENDING, **_ENDS},
    S.RUNNING: {C.RETURN: S.QUEUED, C.FINISH: S.ENDING, **_ENDS},
    S.ENDING: {C.SAVED: S.CLOSED, C.LOSE: S.CLOSED},
    S.LEAVING: {C.SAVED: S.CLOSED, **_ENDS},
    S.CLOSED: {},
}


class Lifecycle:
    def __init__(self, job: Job, step: Step) -> None:
        """`job.runs` counts the runs that crashes have cut off."""
        self.step = step
        # What the ledger should hold.
        self.record = self._queued = replace(job, status="queued")
        # What clients are told until the ledger holds an end.
        self.status: Status = "queued"

    def apply(self, change: Change, end: Job | None = None) -> bool:
        """Return whether the change applies. FINISH and CANCEL bring the job as it ends."""
        step = TABLE[self.step].get(change)
        if step is None:
            return False
        self.step = step
        if step is Step.ENDING:
            assert end is not None and end.finished
            self.record = end
        elif step is Step.RUNNING:
            # It counts as a run only if a crash leaves this record standing.
            self.record = replace(self._queued, status="running", runs=self._queued.runs + 1)
            self.status = "running"
        elif step is Step.QUEUED:
            self.record, self.status = self._queued, "queued"
        return True
