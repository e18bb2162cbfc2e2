"""What every driver promises about a run: one request on one worker.

A run has two ends, in either order. Its answer is what the client gets. The moment that the worker
is free ends the slot, whatever the client and the sockets are doing.
"""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Protocol

from hairproxy.errors import GatewayError
from hairproxy.exchange import Answer, Exchange
from hairproxy.scheduling.worker import Worker


class Trouble(Enum):
    ABSENT = auto()  # The worker never saw the request.
    BUSY = auto()  # It saw the request, and put it off.
    TIMED_OUT = auto()  # It may still be computing.
    FAILED = auto()


class RunFailed(Exception):
    """The worker did not serve the request. A fault of ours is a plain GatewayError."""

    def __init__(
        self,
        trouble: Trouble,
        text: str,
        answer: Answer | None = None,
        retry_after: float | None = None,
    ) -> None:
        """`answer` is the worker's own, which the client gets if no other does better."""
        super().__init__(text)
        self.trouble = trouble
        self.answer = answer
        self.retry_after = retry_after


class Rejected(GatewayError):
    """The worker has found the request itself at fault, so no other is tried."""


class Unsuited(Rejected):
    """The worker lacks something that the request needs, and that another may have."""


class RunListener(Protocol):
    def started(self) -> None:
        """The worker has taken the request. Only runs whose reply is `stored` need tell."""

    def uploaded(self, size: int, seconds: float) -> None:
        """The worker has all of the request. `size` is 0 if the line's speed did not show."""

    def computed(self) -> None:
        """The work is done, and what follows is the reply's transfer."""

    def downloaded(self, size: int) -> None: ...

    def vacate(self) -> None:
        """The worker has answered well, and may have its next job while the reply is read."""

    def progress(self, fraction: float) -> None: ...

    def preview(self, content_type: bytes, picture: bytes) -> None: ...

    def upcoming(self) -> Exchange | None:
        """The waiting request that this worker is likely to get next."""

    def failed(self, failure: RunFailed) -> None:
        """Told before `free` if it is known by then, so that no other job follows it."""

    def stuck(self, why: str, abort: Callable[[], None]) -> None:
        """The answer is given up, but the worker may still be computing."""

    def free(self, success: bool | None) -> None:
        """Told exactly once. `success` is None unless the worker gave a proper answer."""


class SentAhead(Protocol):
    """A request that a worker has all but the end of, and so cannot begin."""

    def run(self, listener: RunListener, stored: bool) -> Awaitable[Answer]:
        """Finish it, or if that is no longer possible send it anew."""

    def abort(self) -> None: ...


class Driver(Protocol):
    def send_ahead(self, exchange: Exchange, worker: Worker) -> SentAhead | None: ...

    async def locate(self, exchange: Exchange, workers: list[Worker]) -> Worker | None:
        """The worker that already has this job from an earlier process, if the driver can tell.

        The job is then given to that worker, where `run` picks it up.
        """

    def run(
        self, exchange: Exchange, worker: Worker, listener: RunListener, stored: bool
    ) -> Awaitable[Answer]:
        """A reply that is to be `stored` is read to its end first, within the timeout.

        The run listens to the exchange's cancellation, and stops the worker if it can.
        """
