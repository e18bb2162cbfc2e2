"""Whose fault a failed attempt is, and what follows from that. The time is passed in.

A request on a connection gets each worker once, since its client is waiting. A job has time to
find out whether the fault is its own: it ends only after failing a few more times, further and
further apart, and nothing that the gateway itself lacks can end it.
"""

from enum import Enum, auto

from hairproxy.drivers.run import RunFailed, Trouble
from hairproxy.errors import GatewayError
from hairproxy.scheduling.health import State, doubled
from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.worker import Worker

# A job's runs beyond max_retries, and its pause before each return to a worker that failed it.
EXTRA_JOB_RUNS = 2
REPEAT_PAUSES = (1, 3, 9)
# After a fault of ours the job runs again, which costs GPU time if the fault lasts.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 300


class Fault(Enum):
    REQUEST = auto()  # It has had all its tries.
    WORKER = auto()
    OURS = auto()


class Retries:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._spent = self._repeats = self._pauses = 0
        self._suspects: dict[Worker, Trouble] = {}
        self._unsuited: set[str] = set()

    def judge(
        self, failure: RunFailed | GatewayError, worker: Worker, roster: Roster, now: float
    ) -> Fault:
        """Also get the ticket ready for its next wait."""
        ticket = self._ticket
        ticket.ahead = ticket.admitted = True
        if isinstance(failure, GatewayError):
            self._pause(now)
            return Fault.OURS
        if failure.trouble is Trouble.BUSY:
            return Fault.WORKER
        self._suspects[worker], ticket.running_at = failure.trouble, None
        if failure.trouble is Trouble.ABSENT and ticket.is_job:
            if not roster.has_other_than([one.url for one in self._suspects], ticket.models):
                self._pause(now)
            return Fault.WORKER
        ticket.failures[worker.url] = ticket.failures.get(worker.url, 0) + 1
        others = roster.has_other_than(ticket.failures, ticket.models)
        if not ticket.is_job:
            ticket.until = now + roster.settings.dispatch.queue_wait_seconds
        if failure.trouble is Trouble.ABSENT and others:
            return Fault.WORKER
        self._spent += 1
        return Fault.WORKER if self._may_repeat(failure, roster, others, now) else Fault.REQUEST

    def pass_over(self, worker: Worker, roster: Roster, now: float) -> bool:
        """Whether a request that this worker is not suited to may go to another.

        That is nobody's fault, and uses up no try.
        """
        ticket = self._ticket
        ticket.ahead = ticket.admitted = True
        ticket.running_at = None
        ticket.failures[worker.url] = ticket.failures.get(worker.url, 0) + 1
        if not ticket.is_job:
            ticket.until = now + roster.settings.dispatch.queue_wait_seconds
        if worker.url in self._unsuited:
            self._pause(now)  # A job is back because the others cannot take it yet.
        self._unsuited.add(worker.url)
        return roster.has_other_than(self._unsuited, ticket.models)

    def _may_repeat(self, failure: RunFailed, roster: Roster, others: bool, now: float) -> bool:
        dispatch = roster.settings.dispatch
        allowed = dispatch.max_retries if dispatch.retry_on_failure else 0
        # A job that times out has held a GPU for long, and may still be holding it.
        if not self._ticket.is_job or failure.trouble is Trouble.TIMED_OUT or not allowed:
            # An upstream that is not a pool of GPUs may have only one address to try again.
            return self._spent <= allowed and (others or not roster.settings.capped)
        if not others:
            pause = REPEAT_PAUSES[min(self._repeats, len(REPEAT_PAUSES) - 1)]
            self._ticket.not_before = now + pause
            self._repeats += 1
            self._suspects.clear()
        return self._spent <= allowed + EXTRA_JOB_RUNS

    def _pause(self, now: float) -> None:
        pause = doubled(FIRST_PAUSE_SECONDS, self._pauses, LONGEST_PAUSE_SECONDS)
        self._ticket.not_before = now + pause
        self._pauses += 1
        self._suspects.clear()

    def to_blame(self, served_by: Worker) -> list[Worker]:
        """Those who have just failed it. One that was not running is left to its probes."""
        return [
            worker
            for worker, trouble in self._suspects.items()
            if worker is not served_by
            and not (trouble is Trouble.ABSENT and worker.health.state is State.DOWN)
        ]
