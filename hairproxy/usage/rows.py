"""Usage as it is stored: a row for each day, caller and route. A day is counted from 1970, UTC."""

from typing import NamedTuple, Protocol

DAY_SECONDS = 86400
KEPT_DAYS = 400
# Once a day has this many rows, further users of tokens are summed as one. Clients never are.
MAX_DAY_ROWS = 20_000


class Row(NamedTuple):
    caller: str
    route: str
    requests: int
    gpu_seconds: float
    images: int


class Batch(NamedTuple):
    """What to add to one day. Numbers rise, so that a batch that is sent twice can be known."""

    number: int
    day: int
    rows: list[Row]
    # GPU seconds by `Request.caller`, which tells addresses apart. Quotas need them for a day.
    spent: dict[str, float]


class UsageStore(Protocol):
    """A method raises GatewayError if the store is out of reach."""

    def spent(self, day: int) -> dict[str, float]:
        """Blocks. What an earlier process has left, unless it is learnt as callers come."""

    async def add(self, batch: Batch) -> None:
        """A batch that failed is sent again before any other, and counts once."""

    async def read(self, day: int, caller: str | None) -> list[Row]:
        """In order of caller and route."""

    async def close(self) -> None: ...


def day_of(time: float) -> int:
    return int(time // DAY_SECONDS)
