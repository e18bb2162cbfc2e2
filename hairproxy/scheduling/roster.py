"""An upstream's workers, sorted by whether they can be given work."""

import math
from collections.abc import Collection

from hairproxy.config.schema import Upstream
from hairproxy.errors import GatewayError, unknown_model
from hairproxy.exchange import Models
from hairproxy.scheduling.health import State
from hairproxy.scheduling.worker import Worker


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

    def update(self, now: float) -> float:
        """Sort the workers again. Return when time alone will next change something."""
        up = [one for one in self.workers if one.health.state is State.UP and not one.drained]
        if all(one.health.blamed_until > now for one in up):
            for one in up:
                one.health.blamed_until = 0
        self.online = [one for one in up if one.health.blamed_until <= now]
        self.hopeful = [
            one
            for one in self.workers
            if one.health.state is not State.DOWN and (self.settings.capped or not one.drained)
        ]
        self.rested_at = min((one.health.resting_until for one in self.hopeful), default=0)
        times = (time for one in up for time in (one.health.blamed_until, one.health.resting_until))
        return min((time for time in times if time > now), default=math.inf)

    def unknown(self, models: Models) -> GatewayError | None:
        menus = {one.models for one in self.workers}
        if not menus or any(menu is None or menu.issuperset(models) for menu in menus):
            return None
        return unknown_model(" with ".join(models))

    def has_other_than(self, tried: Collection[str]) -> bool:
        """Whether a worker that has not been tried is online, or may be after its next probe."""
        return any(
            one.url not in tried
            and (one in self.online or (one.health.undecided and not one.drained))
            for one in self.hopeful
        )
