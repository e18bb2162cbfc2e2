"""Leases in Redis, which hold a worker's cap across instances on top of the local semaphore."""

import itertools
from collections.abc import Callable

from hairproxy.errors import GatewayError
from hairproxy.fleet.link import Link
from hairproxy.runtime import spawn
from hairproxy.scheduling.worker import Slots

# A lease outlasts its job's timeout by this much, and is renewed when only this much is left.
MARGIN_SECONDS = 2


class _Lease:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.expires: float | None = None  # None until it is granted.


class _Seat:
    """This instance's dealings over one worker."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.leases: dict[str, _Lease] = {}
        self.unused: str | None = None
        self.asking = self.in_line = self.freed_meanwhile = False


class SharedPermits:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._seats: dict[str, _Seat] = {}
        self._numbers = itertools.count()

    @property
    def reachable(self) -> bool:
        return self._link.trouble is None

    def at_hand(self, slots: Slots) -> bool:
        return slots.url in self._seats and self._seats[slots.url].unused is not None

    def ask(self, slots: Slots, timeout: float) -> bool:
        seat = self._seats.get(slots.url) or self._seats.setdefault(slots.url, _Seat(slots))
        if self._link.up and not seat.asking and not seat.in_line:
            spawn(self._ask(seat, timeout))
        return seat.asking

    async def _ask(self, seat: _Seat, timeout: float) -> None:
        link, slots = self._link, seat.slots
        token = f"{link.instance}:{next(self._numbers)}"
        lease = seat.leases[token] = _Lease(timeout)
        seat.asking, seat.freed_meanwhile = True, False
        lifetime = timeout + MARGIN_SECONDS
        try:
            granted = await link.run(
                "lease", slots.url, slots.semaphore.limit, token, lifetime * 1e3
            )
        except GatewayError:
            granted = None
        seat.asking = False
        if granted:
            lease.expires, seat.unused = link.reactor.seconds() + lifetime, token
            slots.wake()
            if seat.unused is not None:
                self.take(slots)()
        else:
            del seat.leases[token]
            seat.in_line = granted is not None
            if seat.freed_meanwhile:
                self.freed(slots.url)
            else:
                slots.wake()

    def take(self, slots: Slots) -> Callable[[], None]:
        seat = self._seats[slots.url]
        token, seat.unused = seat.unused, None
        assert token is not None

        def give_back() -> None:
            del seat.leases[token]
            self._release(slots.url, token)

        return give_back

    def _release(self, url: str, token: str) -> None:
        # If this is lost, the next heartbeat puts it right.
        self._link.run("release", url, token).addErrback(lambda _: None)

    def freed(self, url: str) -> None:
        """A slot may be free. Ask again, or leave the line if nothing waits here any more."""
        seat = self._seats.get(url)
        if seat is None:
            return
        seat.freed_meanwhile = seat.asking
        if seat.in_line:
            seat.in_line = False
            seat.slots.wake()
            if not seat.asking:
                self._release(url, "")

    async def busy_elsewhere(self, slots: Slots, seconds: float) -> bool:
        try:
            return bool(await self._link.run("busy", slots.url, seconds * 1e3))
        except GatewayError:
            return True

    def lifetimes(self, url: str) -> dict[str, float]:
        """For the heartbeat: the milliseconds that each of our leases has left."""
        now = self._link.reactor.seconds()
        leases = self._seats[url].leases if url in self._seats else {}
        for lease in leases.values():
            if lease.expires is not None and lease.expires - now < MARGIN_SECONDS:
                lease.expires = now + lease.timeout + MARGIN_SECONDS
        return {
            token: 0 if lease.expires is None else (lease.expires - now) * 1e3
            for token, lease in leases.items()
        }
