"""The order in which waiting requests get a worker. Plain state: the time is passed in.

Requests of one priority that can go to the same workers form a *line*. In it each client has a
*debt*: the GPU seconds, divided by its weight, by which it is ahead of the others. The client with
the least debt is next, with its oldest request. A newcomer has none, and whoever is served then has
some, so a newcomer waits behind at most one request of each other client.

Debts shrink only for those who could have had the worker, so nobody saves up while waiting for
another. They shrink together, by moving the line's `time` towards each client's `due`.
"""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator

from sortedcontainers import SortedDict, SortedList

from hairproxy.exchange import Models
from hairproxy.scheduling.ticket import Reach, Ticket

ABSENT_CLIENTS_KEPT = 100_000

_numbers = itertools.count()


class _Client:
    # What its last request cost, which is the best guess at its next.
    seconds: float | None = None

    def __init__(self, due: float) -> None:
        self.place = (due, next(_numbers), self)
        self.tickets: SortedDict[int, Ticket] = SortedDict()
        self.by_models: dict[Models, OrderedDict[Ticket, None]] = {}

    @property
    def due(self) -> float:
        return self.place[0]


class _Line:
    def __init__(self, priority: int, reach: Reach) -> None:
        self.priority, self.reach = priority, reach
        self.time = 0.0
        self.order: SortedList[tuple[float, int, _Client]] = SortedList()
        self.clients: dict[str, _Client] = {}
        # Those with nothing waiting, who must not pass for newcomers while they have a debt.
        self.absent: OrderedDict[str, _Client] = OrderedDict()
        # For each request, how many of its client's are before it.
        self.depths: SortedList[int] = SortedList()

    def add(self, ticket: Ticket) -> None:
        if (client := self.clients.get(ticket.client)) is None:
            client = self.absent.pop(ticket.client, None) or _Client(self.time)
            client.place = (max(client.due, self.time), next(_numbers), client)
            self.clients[ticket.client] = client
            self.order.add(client.place)
        self.depths.add(len(client.tickets))
        client.tickets[ticket.place] = ticket
        client.by_models.setdefault(ticket.models, OrderedDict())[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        client = self.clients[ticket.client]
        del client.tickets[ticket.place], client.by_models[ticket.models][ticket]
        self.depths.remove(len(client.tickets))
        if not client.by_models[ticket.models]:
            del client.by_models[ticket.models]
        if not client.tickets:
            self.order.remove(client.place)
            self.absent[ticket.client] = self.clients.pop(ticket.client)
            for _ in range(2):
                self._forget_one()

    def _forget_one(self) -> None:
        if self.absent:
            name, client = self.absent.popitem(last=False)
            if client.due > self.time and len(self.absent) < ABSENT_CLIENTS_KEPT:
                self.absent[name] = client

    def charge(self, name: str, client: _Client, amount: float) -> None:
        if name in self.clients:
            client = self.clients[name]
            self.order.remove(client.place)
        else:
            client = self.absent.setdefault(name, client)
        client.place = (max(client.due + amount, self.time), next(_numbers), client)
        if client.tickets:
            self.order.add(client.place)

    def by_debt(self) -> Iterator[tuple[float, int, _Client]]:
        return ((due - self.time, number, client) for due, number, client in self.order)

    def ahead_of(self, ticket: Ticket) -> int:
        """Beyond a client's first request this is a guess: that all go on taking turns."""
        client = self.clients[ticket.client]
        depth = client.tickets.index(ticket.place)
        earlier = self.depths.bisect_left(depth)
        beside = self.depths.bisect_right(depth) - earlier - 1
        return earlier + min(self.order.index(client.place), beside)


class Contest:
    """The lines that compete for some workers. It is good until the queue changes."""

    def __init__(self, lines: list[_Line]) -> None:
        self.lines = lines

    def _clients(self) -> Iterator[tuple[float, int, _Client]]:
        if len(self.lines) == 1:
            return self.lines[0].by_debt()
        return heapq.merge(*(line.by_debt() for line in self.lines))

    @property
    def least_debt(self) -> float:
        return next(self._clients())[0]

    @property
    def first(self) -> Ticket:
        return next(self._clients())[2].tickets.peekitem(0)[1]

    def in_order(self) -> Iterator[Ticket]:
        """As if the clients took turns."""
        rounds = (iter(client.tickets.values()) for _, _, client in self._clients())
        while True:
            left = []
            for tickets in rounds:
                if (ticket := next(tickets, None)) is not None:
                    left.append(tickets)
                    yield ticket
            if not left:
                return
            rounds = (tickets for tickets in left)

    def first_for(self, models: Models, clients: int) -> Ticket | None:
        """The first that needs these models or none, of so many clients."""
        for _, _, client in itertools.islice(self._clients(), clients):
            found = [client.by_models.get(models), client.by_models.get(())]
            if any(found):
                return min((next(iter(one)) for one in found if one), key=lambda one: one.place)
        return None


class FairQueue:
    def __init__(self) -> None:
        self.counts: Counter[Models] = Counter()
        self._lines: dict[tuple[int, Reach], _Line] = {}
        self._line_of: dict[Ticket, _Line] = {}
        self._last_served: dict[int, float] = {}
        self._held: Counter[str] = Counter()
        self._evictable: dict[str, dict[Ticket, None]] = {}
        self._by_size: SortedList[tuple[int, str]] = SortedList()

    def __len__(self) -> int:
        return len(self._line_of)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._line_of

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._line_of)

    def push(self, ticket: Ticket, now: float) -> None:
        ticket.place = next(_numbers)
        if all(priority != ticket.priority for priority, _ in self._lines):
            self._last_served[ticket.priority] = now
        self._file(ticket)
        self._count(ticket, +1)
        if ticket.models:
            ticket.found_waiting = (
                max(self.position(ticket), len(self._line_of[ticket].clients)) - 1
            )

    def remove(self, ticket: Ticket) -> None:
        self._unfile(ticket)
        del self._line_of[ticket]
        self._count(ticket, -1)

    def refile(self, ticket: Ticket) -> None:
        """Its reach may have changed."""
        if self._line_of[ticket].reach != ticket.reach:
            self._unfile(ticket)
            self._file(ticket)

    def contest(
        self, wanted: Callable[[Reach], bool], now: float, ageing_seconds: float
    ) -> Contest | None:
        """The highest priority is next, unless one has had no turn for `ageing_seconds`."""
        lines = [line for line in self._lines.values() if wanted(line.reach)]
        if len(lines) > 1:
            priorities = {line.priority for line in lines}
            priority = min(priorities, key=self._last_served.__getitem__)
            if now - self._last_served[priority] < ageing_seconds:
                priority = max(priorities)
            lines = [line for line in lines if line.priority == priority]
        return Contest(lines) if lines else None

    def debt(self, ticket: Ticket) -> float:
        line = self._line_of[ticket]
        return line.clients[ticket.client].due - line.time

    def serve(
        self, ticket: Ticket, contest: Contest, usual_seconds: float, now: float
    ) -> Callable[[float], None]:
        """Take it out, and charge a guess. Call the result with the seconds that it really took."""
        line, name, weight = self._line_of[ticket], ticket.client, ticket.weight
        client = line.clients[name]
        guess = usual_seconds if client.seconds is None else client.seconds
        paid_off = max(contest.least_debt, 0)
        for one in contest.lines:
            one.time += paid_off
        line.charge(name, client, max(line.time - client.due, 0) + guess / weight)
        if client.seconds is None and not paid_off:
            # Or an endless stream of newcomers would keep everyone else's debt as it is.
            share = guess / weight / (sum(len(one.clients) for one in contest.lines) + 1)
            for one in contest.lines:
                one.time += share
        self._last_served[ticket.priority] = now
        self.remove(ticket)

        def took(seconds: float) -> None:
            client.seconds = seconds
            line.charge(name, client, (seconds - guess) / weight)

        return took

    def position(self, ticket: Ticket) -> int:
        """1 is next."""
        lines = self._lines.values()
        higher = sum(len(line.depths) for line in lines if line.priority > ticket.priority)
        return higher + self._line_of[ticket].ahead_of(ticket) + 1

    def to_evict_for(self, client: str) -> Ticket | None:
        """The newest request of whoever holds most, if that is more than `client` would hold."""
        if self._by_size:
            size, largest = self._by_size[-1]
            if size > self._held[client] + 1:
                return next(reversed(self._evictable[largest]))
        return None

    def _file(self, ticket: Ticket) -> None:
        key = ticket.priority, ticket.reach
        line = self._lines.get(key) or self._lines.setdefault(key, _Line(*key))
        self._line_of[ticket] = line
        line.add(ticket)

    def _unfile(self, ticket: Ticket) -> None:
        line = self._line_of[ticket]
        line.remove(ticket)
        if not line.clients:
            del self._lines[line.priority, line.reach]

    def _count(self, ticket: Ticket, change: int) -> None:
        self.counts[ticket.models] += change
        if not self.counts[ticket.models]:
            del self.counts[ticket.models]
        client = ticket.client
        evictable = self._evictable.pop(client, {})
        if evictable:
            self._by_size.remove((self._held[client], client))
        self._held[client] += change
        if change > 0 and ticket.evictable:
            evictable[ticket] = None
        else:
            evictable.pop(ticket, None)
        if evictable:
            self._evictable[client] = evictable
            self._by_size.add((self._held[client], client))
        elif not self._held[client]:
            del self._held[client]
