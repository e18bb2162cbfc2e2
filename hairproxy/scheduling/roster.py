"""An upstream's workers, sorted by whether they can be given work, and by which."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Collection

from hairproxy.config.schema import Upstream
from hairproxy.errors import GatewayError, unknown_model
from hairproxy.exchange import Models
from hairproxy.scheduling.health import State
from hairproxy.scheduling.ticket import EVERY_WORKER, Reach, Ticket
from hairproxy.scheduling.worker import Menu, Worker

HOMES_KEPT = 100_000


class Roster:
    def __init__(self, settings: Upstream) -> None:
        self.settings = settings
        self.workers: list[Worker] = []
        # Up, and neither drained nor blamed. One of these may still be resting.
        self.online: list[Worker] = []
        # Worth waiting for. A GPU that is drained is expected back.
        self.hopeful: list[Worker] = []
        # When the first of the hopeful ends its rest.
        self.rested_at = 0.0
        # It changes whenever the reach of a request, or its chances, may have.
        self.layout: object = None
        self._menus: frozenset[Menu] = frozenset()
        # Online, or perhaps so after the next probe.
        self._steady: dict[str, Worker] = {}
        self._homes: OrderedDict[tuple[str, Reach], str] = OrderedDict()

    @property
    def overlaps(self) -> bool:
        """ComfyUI's driver overlaps transfers in its own way."""
        return self.settings.dispatch.overlap_transfers and not self.settings.comfyui

    def update(self, now: float) -> float:
        """Sort the workers again. Return when time alone will next change something."""
        up = [one for one in self.workers if one.health.state is State.UP and not one.drained]
        self.online = [one for one in up if one.health.blamed_until <= now]
        if len(self.online) < len(up):
            self._pardon(up)
            self.online = [one for one in up if one.health.blamed_until <= now]
        self.hopeful = [
            one
            for one in self.workers
            if one.health.state is not State.DOWN and (self.settings.capped or not one.drained)
        ]
        undecided = [one for one in self.hopeful if one.health.undecided and not one.drained]
        self._steady = {one.url: one for one in self.online + undecided}
        self._menus = frozenset(one.models for one in self.workers)
        homes = self.settings.dispatch.sticky and set(self._steady)
        self.layout = self._menus, {one.models for one in self.hopeful}, homes
        self.rested_at = min((one.health.resting_until for one in self.hopeful), default=0)
        times = (time for one in up for time in (one.health.blamed_until, one.health.resting_until))
        return min((time for time in times if time > now), default=math.inf)

    def _pardon(self, up: list[Worker]) -> None:
        """Blame keeps no worker out if that would leave one of its models without any."""
        menus = {one.models for one in self.online}
        if None not in menus:
            served = frozenset().union(*filter(None, menus))
            for one in up:
                if one.models is None or not one.models <= served:
                    one.health.blamed_until = 0

    def having(self, models: Models) -> Reach:
        if not models:
            return EVERY_WORKER
        menus = frozenset(one for one in self._menus if one is None or one.issuperset(models))
        return EVERY_WORKER if menus == self._menus else Reach(menus)

    def unknown(self, models: Models) -> GatewayError | None:
        """Of an empty pool nothing is known, so it turns no model away."""
        nobody = self.having(models).menus == frozenset()
        return unknown_model(" with ".join(models)) if nobody else None

    def reach(self, ticket: Ticket) -> Reach:
        reach = self.having(ticket.models)
        if not self.settings.dispatch.sticky or ticket.failures:
            return reach
        # Its client's usual worker, if that has the model.
        url = self._home(ticket.client, EVERY_WORKER, reach)
        if url is not None and not reach.has(self._steady[url]):
            url = self._home(ticket.client, reach, reach)
        return Reach(reach.menus, url) if url else reach

    def _home(self, client: str, scope: Reach, choices: Reach) -> str | None:
        """A new one is picked by a hash, which other instances and the next process agree on."""
        url = self._homes.pop((client, scope), None)
        if url not in self._steady:
            urls = [url for url, one in self._steady.items() if choices.has(one)]
            url = max(urls, key=lambda url: _hash(f"{client} {url}"), default=None)
        if url is not None:
            self._homes[client, scope] = url
            if len(self._homes) > HOMES_KEPT:
                self._homes.popitem(last=False)
        return url

    def online_in(self, reach: Reach) -> list[Worker]:
        return self.online if reach is EVERY_WORKER else list(filter(reach.has, self.online))

    def has_other_than(self, tried: Collection[str], models: Models) -> bool:
        """Whether a worker that has not been tried is online, or may be after its next probe."""
        reach = self.having(models)
        return any(url not in tried and reach.has(one) for url, one in self._steady.items())


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
