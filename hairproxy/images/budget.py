"""The memory that all replies share while they are being rewritten."""

from twisted.internet.interfaces import IReactorTime

from hairproxy.errors import Cause, GatewayError
from hairproxy.runtime import Signal

# A reply with less text than this never waits.
ALLOWANCE_BYTES = 256 * 1024
PATIENCE_SECONDS = 120


class TextBudget:
    """A JSON text has to be whole to be rewritten, so one reply at a time may go over the budget.

    The others are not read until there is room.
    """

    def __init__(self, clock: IReactorTime) -> None:
        self.limit = self.used_bytes = 0
        self._held: dict[object, int] = {}
        self._over: object = None
        self._room = Signal(clock)

    def hold(self, holder: object, size: int) -> None:
        """Say how much the holder has now; 0 when it is done."""
        before = self._held.pop(holder, 0)
        self.used_bytes += size - before
        if size:
            self._held[holder] = size
        if size <= ALLOWANCE_BYTES < before:
            self._over = None if self._over is holder else self._over
            self._room.fire()

    def must_wait(self, holder: object) -> bool:
        if self.used_bytes <= self.limit or self._held.get(holder, 0) <= ALLOWANCE_BYTES:
            return False
        self._over = self._over or holder
        return self._over is not holder

    async def wait_for_room(self, holder: object) -> None:
        while self.must_wait(holder):
            if not await self._room.wait(PATIENCE_SECONDS):
                raise GatewayError(Cause.OVERLOADED, "too many large replies are in hand")
