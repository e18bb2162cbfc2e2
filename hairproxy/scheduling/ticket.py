"""A request, as far as a queue needs to know it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange, Models
from hairproxy.scheduling.worker import Menu, Worker

_numbers = itertools.count()


class Reach(NamedTuple):
    """The workers that a request may go to, told by their menus so that more of them may join."""

    # None if every worker has its models.
    menus: frozenset[Menu] | None = None
    # The one worker that its client sticks to.
    url: str | None = None

    def has(self, worker: Worker) -> bool:
        return (self.menus is None or worker.models in self.menus) and self.url in (
            None,
            worker.url,
        )


EVERY_WORKER = Reach()


class Sender(Protocol):
    def send_ahead(self, worker: Worker) -> None:
        """Send it to a worker that is still busy, all but its end."""

    def abort_ahead(self) -> None: ...


class Ticket:
    priority = 0
    needs_slot = True
    weight = 1.0
    models: Models = ()
    upload_bytes = 0
    # The start and the end of its wait for a worker.
    since = until = 0.0
    # What a queue notes: where it may go, when it came, behind how many, and
    # whom to tell its cost.
    reach = EVERY_WORKER
    place = found_waiting = 0
    took: Callable[[float], None] | None = None
    # Only while it waits.
    sender: Sender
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
