"""Leases in Redis, which hold a worker's cap across instances on top of the local semaphore."""

import itertools

import msgspec

from hairproxy.errors import GatewayError
from hairproxy.fleet.link import RedisLink
from hairproxy.runtime import spawn
from hairproxy.scheduling.slots import Lease, Slots

# In Redis a lease outlasts its job's plausible end by this much. Each heartbeat renews it.
MARGIN_SECONDS = 2
# The topic on which instances tell each other that a worker has changed its models.
LOADED = "loaded"


class _Claims:
    """This instance's dealings over one worker."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        # What Redis calls each lease; the permit that is asked for; and one granted but not used.
        self.tokens: dict[Lease, str] = {}
        self.asking: str | None = None
        self.unused: str | None = None
        self.in_line = self.freed_meanwhile = False


class SharedPermits:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._claims: dict[str, _Claims] = {}
        self._numbers = itertools.count()

    @property
    def reachable(self) -> bool:
        return self._link.trouble is None

    def at_hand(self, slots: Slots) -> bool:
        return slots.url in self._claims and self._claims[slots.url].unused is not None

    def _claims_on(self, slots: Slots) -> _Claims:
        return self._claims.get(slots.url) or self._claims.setdefault(slots.url, _Claims(slots))

    def _new_token(self) -> str:
        return f"{self._link.instance}:{next(self._numbers)}"

    def ask(self, slots: Slots, seconds: float, head_start: float) -> bool:
        claims = self._claims_on(slots)
        if self._link.up and not claims.asking and not claims.in_line:
            spawn(self._ask(claims, seconds + MARGIN_SECONDS, head_start))
        return claims.asking is not None

    async def _ask(self, claims: _Claims, lifetime: float, head_start: float) -> None:
        slots, token = claims.slots, self._new_token()
        claims.asking, claims.freed_meanwhile = token, False
        try:
            terms = slots.url, slots.limit, token, lifetime * 1e3, head_start * 1e3
            granted = await self._link.run("lease", *terms)
        except GatewayError:
            granted = None
        claims.asking = None
        if granted:
            claims.unused = token
            slots.wake()
            if claims.unused is not None:
                claims.unused = None
                self._release(slots.url, token)
        else:
            claims.in_line = granted is not None
            if claims.freed_meanwhile:
                self.freed(slots.url)
            else:
                slots.wake()

    def taken(self, slots: Slots, lease: Lease) -> None:
        """One that began before there was a cap has no permit; the next heartbeat enters it."""
        claims = self._claims_on(slots)
        claims.tokens[lease], claims.unused = claims.unused or self._new_token(), None
        if lease.models and lease.models != lease.previous:
            self._link.broadcast(LOADED, msgspec.json.encode((slots.url, lease.models)))

    def released(self, slots: Slots, lease: Lease) -> None:
        self._release(slots.url, self._claims[slots.url].tokens.pop(lease))

    def forget(self, slots: Slots) -> None:
        if (claims := self._claims.pop(slots.url, None)) and claims.in_line:
            self._release(slots.url, "")

    def free_abandoned(self, slots: Slots) -> None:
        self._link.run("free", slots.url, 0).addErrback(lambda _: None)

    def _release(self, url: str, token: str) -> None:
        # If this is lost, the next heartbeat puts it right.
        self._link.run("release", url, token).addErrback(lambda _: None)

    def freed(self, url: str) -> None:
        """A slot may be free. Ask again, or leave the line if nothing waits here any more."""
        claims = self._claims.get(url)
        if claims is None:
            return
        claims.freed_meanwhile = claims.asking is not None
        if claims.in_line:
            claims.in_line = False
            claims.slots.freed_at = self._link.reactor.seconds()
            claims.slots.wake()
            if not claims.asking:
                self._release(url, "")

    async def busy_elsewhere(self, slots: Slots, seconds: float) -> bool:
        try:
            return bool(await self._link.run("busy", slots.url, seconds * 1e3))
        except GatewayError:
            return True

    def lifetimes(self, url: str) -> dict[str, float]:
        """For the heartbeat: the milliseconds that each of our leases has left."""
        now, claims = self._link.reactor.seconds(), self._claims.get(url)
        if claims is None:
            return {}
        pending = {token: 0.0 for token in (claims.asking, claims.unused) if token}
        return pending | {
            token: (max(lease.plausible_end(now) - now, 0) + MARGIN_SECONDS) * 1e3
            for lease, token in claims.tokens.items()
        }
