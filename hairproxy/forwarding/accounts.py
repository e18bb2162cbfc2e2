"""The say that callers' accounts have in forwarding: their shares, their limits, their bills."""

from collections.abc import Callable
from typing import Protocol

from hairproxy.errors import GatewayError
from hairproxy.exchange import Request

# Told once, when a run's cost is known, how many GPU seconds its caller is to pay.
Bill = Callable[[float], None]


class Accounts(Protocol):
    def weight(self, request: Request) -> float: ...

    def obstacle(self, request: Request) -> GatewayError | None:
        """Why its caller may not start GPU work now. A job waits; so does a request, for a 5xx."""

    def started(self, request: Request, usual_seconds: float | None) -> Bill:
        """A run on a GPU begins. A run that fails is billed 0."""
