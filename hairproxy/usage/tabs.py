"""Every caller's tab and its GPU seconds today, kept in step with the fleet's if there is one."""

import itertools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from twisted.internet.interfaces import IReactorTime

from hairproxy.errors import GatewayError
from hairproxy.exchange import Request
from hairproxy.runtime import Deadline, Shared, spawn
from hairproxy.usage.meter import short
from hairproxy.usage.rows import DAY_SECONDS, day_of
from hairproxy.usage.tab import Load, Tab

MAX_CALLERS = 100_000
ROUND_SECONDS, ROUND_TABS = 0.25, 200


class Statement(NamedTuple):
    """What one instance says of one caller. Saying it twice changes nothing."""

    caller: str
    tab: int
    billed: float
    load: Load


# For each statement of a day: the seconds spent in the whole fleet, and the load elsewhere.
Share = Callable[[int, list[Statement]], Awaitable[list[tuple[float, Load]]]]


class Tabs:
    def __init__(
        self,
        clock: IReactorTime,
        wall_clock: Callable[[], float],
        limited: Callable[[Tab], bool],
    ) -> None:
        # None unless there is a fleet to tell.
        self.share: Share | None = None
        self.by_caller: dict[str, Tab] = {}
        self._clock = clock
        self._wall_clock = wall_clock
        self._limited = limited
        self._day = day_of(wall_clock())
        # The least recently billed first.
        self._spent: dict[str, float] = {}
        # Those whose latest change the fleet may not know, and those that it is asked about.
        self._untold: dict[Tab, None] = {}
        self._watched: dict[Tab, None] = {}
        self._round = Shared(self._go_round)
        self._timer = Deadline(clock, lambda: spawn(self.tell()))
        self._timer_set = self._stopped = False
        self._next_look = 0.0

    def today(self) -> int:
        """A new day starts from nothing."""
        if (day := day_of(self._wall_clock())) != self._day:
            self._day, self._spent = day, {}
            for tab in self.by_caller.values():
                tab.billed = 0
            self.tell_again()
        return day

    @property
    def to_midnight(self) -> float:
        return DAY_SECONDS - self._wall_clock() % DAY_SECONDS

    def restore(self, spent: dict[str, float]) -> None:
        for caller, seconds in spent.items():
            self._set_spent(caller, seconds)

    def spent(self, tab: Tab) -> float:
        self.today()
        return self._spent.get(tab.caller, 0)

    def of(self, request: Request) -> Tab:
        """Call `changed` after, which drops a tab that is not needed."""
        caller = short(request.caller)
        if (tab := self.by_caller.get(caller)) is None:
            tab = self.by_caller[caller] = Tab(caller, request.customer)
        return tab

    def bill(self, tab: Tab, seconds: float) -> None:
        self._set_spent(tab.caller, self.spent(tab) + seconds)
        tab.billed += seconds
        tab.last_bill = seconds

    def _set_spent(self, caller: str, seconds: float) -> None:
        self._spent.pop(caller, None)
        self._spent[caller] = seconds
        if len(self._spent) > MAX_CALLERS * 1.1:
            # No number of addresses or users may wipe a client's slate.
            others = (one for one in self._spent if not one.startswith("client "))
            for one in list(itertools.islice(others, MAX_CALLERS // 10)):
                del self._spent[one]

    def changed(self, tab: Tab) -> None:
        tab.verdict_until = 0
        if self.share is None or (tab.idle and len(self.by_caller) > MAX_CALLERS):
            self._drop_if_idle(tab)
        else:
            self._untold[tab] = None
            self._tell_soon(0 if self._limited(tab) else ROUND_SECONDS)

    def _drop_if_idle(self, tab: Tab) -> None:
        if tab.idle and self.by_caller.get(tab.caller) is tab:
            del self.by_caller[tab.caller]
            self._untold.pop(tab, None)
            self._watched.pop(tab, None)

    # The fleet.

    def tell_again(self) -> None:
        """After a reload or a new day, or when Redis is back and may have come back empty."""
        for tab in list(self.by_caller.values()):
            self.changed(tab)

    def _tell_soon(self, seconds: float) -> None:
        if not self._stopped and not (self._timer_set and seconds):
            self._timer_set = True
            self._timer.after(seconds)

    async def tell(self) -> None:
        self._timer_set = False
        await self._round()

    async def stop(self) -> None:
        self._stopped = True
        self._timer.close()
        await self.tell()

    async def _go_round(self) -> None:
        """Tell every change, and ask again about those that have gone longest without."""
        tabs: dict[Tab, None] = {}
        if (now := self._clock.seconds()) >= self._next_look:
            self._next_look = now + ROUND_SECONDS
            tabs = dict.fromkeys(itertools.islice(self._watched, ROUND_TABS))
        while tabs := tabs | dict.fromkeys(itertools.islice(self._untold, ROUND_TABS)):
            if not await self.settle(list(tabs)):
                break
            tabs = {}
        if self.share is not None and (self._untold or self._watched):
            self._tell_soon(ROUND_SECONDS)

    async def settle(self, tabs: list[Tab]) -> bool:
        """Tell the fleet of these, and learn its side. Return whether it could be reached."""
        if self.share is None:
            return False
        day, now = self.today(), self._clock.seconds()
        told = [Statement(tab.caller, tab.number, tab.billed, tab.load(now)) for tab in tabs]
        for tab in tabs:
            self._untold.pop(tab, None)
        try:
            answers = await self.share(day, told)
        except GatewayError:
            for tab in tabs:
                tab.elsewhere = tab.elsewhere or Load()
                self._untold[tab] = None
            return False
        for tab, statement, (spent, elsewhere) in zip(tabs, told, answers, strict=True):
            if day == self.today() and spent:
                self._set_spent(tab.caller, spent + tab.billed - statement.billed)
            tab.elsewhere, tab.verdict_until = elsewhere, 0
            self._watched.pop(tab, None)
            if self._limited(tab) and not tab.idle:
                self._watched[tab] = None
                self._tell_soon(ROUND_SECONDS)
            if tab not in self._untold and statement.load == Load():
                self._drop_if_idle(tab)
        return True
