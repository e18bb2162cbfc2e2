"""A request, as far as a queue needs to know it."""

import itertools
from collections.abc import Callable

from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange

_numbers = itertools.count()


class Ticket:
    priority = 0
    # The end of its wait for a worker.
    until = 0.0
    # Whether it has had a place in a queue, which a full queue then does not take away.
    admitted = False
    # Whether it has had its turn, and so goes ahead of the queue.
    ahead = False
    not_before = 0.0
    # The URL of a worker that already has it. It goes to no other while that one may be alive.
    running_at: str | None = None
    # For a driver that looks ahead. The queue never reads it.
    exchange: Exchange | None = None

    def __init__(
        self,
        request_id: str,
        route: str,
        client: str,
        is_job: bool,
        obstacle: Callable[[], GatewayError | None],
    ) -> None:
        """A job waits out any trouble; a client on a connection is told as soon as there is any.

        `obstacle` says why the request could not be served now even by a free worker.
        """
        self.number = next(_numbers)
        self.request_id = request_id
        self.route = route
        self.client = client
        self.is_job = is_job
        self.evictable = not is_job
        self.obstacle = obstacle
        # How often each worker, by its URL, has failed it.
        self.failures: dict[str, int] = {}
