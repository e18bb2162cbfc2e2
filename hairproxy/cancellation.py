"""Word that nobody wants a request's answer any more."""

from collections.abc import Callable
from enum import Enum

from hairproxy.errors import Cause, GatewayError


class Reason(Enum):
    CLIENT_LEFT = Cause.CLIENT_GONE, "the client hung up"
    JOB_CANCELLED = Cause.CONFLICT, "the job was cancelled"
    JOB_TAKEN_OVER = Cause.CONFLICT, "the job is no longer this instance's"
    REVOKED = Cause.INVALID_TOKEN, "the API key was revoked"
    STOPPING = Cause.STOPPING, "the gateway is stopping"

    def error(self) -> GatewayError:
        return GatewayError(*self.value)


class Cancellation:
    """It happens at most once, and any number of listeners hear of it."""

    reason: Reason | None = None

    def __init__(self) -> None:
        self._listeners: list[Callable[[], None]] = []

    def cancel(self, reason: Reason) -> None:
        if self.reason is None:
            self.reason = reason
            while self._listeners:
                self._listeners.pop()()

    def check(self) -> None:
        if self.reason is not None:
            raise self.reason.error()

    def listen(self, listener: Callable[[], None]) -> None:
        """Only what happens from now on is heard, so `check` first."""
        self._listeners.append(listener)

    def ignore(self, listener: Callable[[], None]) -> None:
        if listener in self._listeners:
            self._listeners.remove(listener)
