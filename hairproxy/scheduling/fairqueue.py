"""The order in which waiting requests get a worker. Plain state: the time is passed in.

Within one level of priority every request gives its client one *turn*, a point in virtual
time. A client's turns lie a round apart, and a newcomer's first lies half a round ahead, so at
most one turn of each other client comes before it. A turn serves its client's oldest request.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from sortedcontainers import SortedDict, SortedList

ROUND = 2


class Waiting(Protocol):
    client: str
    priority: int
    evictable: bool


T = TypeVar("T", bound=Waiting)
Turn = tuple[int, int, str]


class _Level(Generic[T]):
    def __init__(self, now: float) -> None:
        self.last_served = now
        self.turns: SortedList[Turn] = SortedList()
        self._time = 0
        self._items: dict[str, SortedDict[int, T]] = {}
        self._own_turns: dict[str, deque[Turn]] = {}
        # Clients served at the present time, who must not pass for newcomers.
        self._just_served: set[str] = set()

    def push(self, item: T, number: int) -> None:
        client = item.client
        if client not in self._items:
            self._items[client], self._own_turns[client] = SortedDict(), deque()
        own = self._own_turns[client]
        if own:
            time = own[-1][0] + ROUND
        else:
            time = self._time + (ROUND if client in self._just_served else ROUND // 2)
        own.append(turn := (time, number, client))
        self.turns.add(turn)
        self._items[client][number] = item

    def first(self) -> T:
        return self._items[self.turns[0][2]].peekitem(0)[1]

    def in_order(self) -> Iterator[T]:
        served: Counter[str] = Counter()
        for _, _, client in self.turns:
            yield self._items[client].peekitem(served[client])[1]
            served[client] += 1

    def remove(self, item: T, number: int, served: bool) -> None:
        """A request that leaves unserved costs its client the last turn, not the next."""
        client = item.client
        own = self._own_turns[client]
        turn = own.popleft() if served else own.pop()
        self.turns.remove(turn)
        del self._items[client][number]
        if not own:
            del self._items[client], self._own_turns[client]
        if served:
            if turn[0] > self._time:
                self._time, self._just_served = turn[0], set()
            self._just_served.add(client)

    def ahead_of(self, item: T, number: int) -> int:
        place = self._items[item.client].index(number)
        return self.turns.index(self._own_turns[item.client][place])


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._levels: dict[int, _Level[T]] = {}
        self._numbers: dict[T, int] = {}
        self._counter = itertools.count()
        self._held: Counter[str] = Counter()
        self._evictable: dict[str, dict[T, None]] = {}
        self._by_size: SortedList[tuple[int, str]] = SortedList()

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, item: T) -> bool:
        return item in self._numbers

    def __iter__(self) -> Iterator[T]:
        return iter(self._numbers)

    def push(self, item: T, now: float) -> None:
        number = self._numbers[item] = next(self._counter)
        if item.priority not in self._levels:
            self._levels[item.priority] = _Level(now)
        self._levels[item.priority].push(item, number)
        self._count(item, +1)

    def peek(self, now: float, ageing_seconds: float) -> T:
        """The highest priority is next, unless a level has had no turn for `ageing_seconds`."""
        level = min(self._levels.values(), key=lambda level: level.last_served)
        if now - level.last_served < ageing_seconds:
            level = self._levels[max(self._levels)]
        return level.first()

    def pop(self, now: float, ageing_seconds: float) -> T:
        item = self.peek(now, ageing_seconds)
        self._levels[item.priority].last_served = now
        self._remove(item, served=True)
        return item

    def remove(self, item: T) -> None:
        self._remove(item, served=False)

    def in_order(self) -> Iterator[T]:
        """As `position` counts them."""
        for priority in sorted(self._levels, reverse=True):
            yield from self._levels[priority].in_order()

    def position(self, item: T) -> int:
        """1 is next."""
        higher = sum(
            len(level.turns) for rank, level in self._levels.items() if rank > item.priority
        )
        return higher + self._levels[item.priority].ahead_of(item, self._numbers[item]) + 1

    def to_evict_for(self, client: str) -> T | None:
        """The newest request of whoever holds most, if that is more than `client` would hold."""
        if self._by_size:
            size, largest = self._by_size[-1]
            if size > self._held[client] + 1:
                return next(reversed(self._evictable[largest]))
        return None

    def _remove(self, item: T, served: bool) -> None:
        level = self._levels[item.priority]
        level.remove(item, self._numbers.pop(item), served)
        if not level.turns:
            del self._levels[item.priority]
        self._count(item, -1)

    def _count(self, item: T, change: int) -> None:
        client = item.client
        evictable = self._evictable.pop(client, {})
        if evictable:
            self._by_size.remove((self._held[client], client))
        self._held[client] += change
        if change > 0 and item.evictable:
            evictable[item] = None
        else:
            evictable.pop(item, None)
        if evictable:
            self._evictable[client] = evictable
            self._by_size.add((self._held[client], client))
        elif not self._held[client]:
            del self._held[client]
