"""A job as it is stored, and the ledger that stores it.

Records are MessagePack maps. A release may add fields that have defaults; any other change needs
a new FORMAT and a migration.
"""

import re
import secrets
from collections.abc import Callable
from typing import Literal, Protocol

import msgspec

from hairproxy.exchange import Header

FORMAT = 1
URL_PREFIX = "/jobs/"
ID_PATTERN = "[0-9a-f]{32}"
FILE_NAMES = re.compile(rf"{ID_PATTERN}\.(?:upload|result)")

Status = Literal["queued", "running", "done", "failed", "cancelled"]


def new_id() -> str:
    return secrets.token_hex(16)


class Request(msgspec.Struct, frozen=True):
    id: str
    route: str
    method: bytes
    target: bytes
    headers: list[Header]
    identity: list[Header]
    peer: str
    client: str
    trusted: bool
    scheme: bytes
    host: bytes
    has_body: bool


class Result(msgspec.Struct, frozen=True):
    """The body lacks its image URLs. A short one is here, and a longer one in `file`."""

    status: int
    headers: list[Header]
    outcome: str
    links: list[tuple[int, str]]
    body: bytes = b""
    file: str | None = None


class Job(msgspec.Struct, frozen=True):
    id: str
    request: Request
    upstream: str
    user: str | None
    numeric_errors: bool
    key: str | None
    fingerprint: str | None
    created: float
    status: Status = "queued"
    runs: int = 0
    expires: float | None = None
    result: Result | None = None

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def upload_file(self) -> str:
        return f"{self.id}.upload"


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Job).decode


class Ledger(Protocol):
    """Every method raises GatewayError if the ledger is out of reach."""

    # Called for each change, whichever instance made it.
    on_change: Callable[[str, str], None]
    # Called when the ledger may have lost the jobs that this instance holds.
    on_amnesia: Callable[[], None]

    def open(self) -> None: ...

    async def close(self) -> None: ...

    async def add(self, job: Job) -> Job:
        """Store the job as this instance's, unless its key or id is taken: then return that job."""

    async def get(self, job_id: str) -> Job | None: ...

    async def find(self, key: str) -> Job | None: ...

    async def replace(self, job: Job, only_if_queued: bool = False) -> bool:
        """Store a change to an unfinished job, and free its key if it has none now.

        Without `only_if_queued`, only the instance that holds the job can.
        """

    async def adopt(self) -> list[Job]:
        """Take over some unfinished jobs that no living instance holds."""

    async def expire(self, now: float) -> list[Job]:
        """Remove some jobs that have been kept long enough, and return them."""

    async def position(self, job: Job) -> int:
        """The place of a queued job among those of its upstream, by age."""
