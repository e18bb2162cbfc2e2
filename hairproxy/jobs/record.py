"""A job as it is stored, and the ledger that stores it.

Records are MessagePack maps. A release may add fields that have defaults; any other change needs
a new FORMAT and a migration.
"""

import re
import secrets
from typing import Literal, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from hairproxy.errors import GatewayError
from hairproxy.exchange import Link, Request
from hairproxy.headers import Header
from hairproxy.runtime import Event

FORMAT = 1
URL_PREFIX = "/jobs/"
ID_PATTERN = "[0-9a-f]{32}"
FILE_NAMES = re.compile(rf"{ID_PATTERN}\.(?:upload|credentials|result)")
# For how long after its job's end a webhook is tried.
WEBHOOK_SECONDS = 86400

Status = Literal["queued", "running", "done", "failed", "cancelled"]


def new_id() -> str:
    return secrets.token_hex(16)


class Result(msgspec.Struct, frozen=True):
    """The body lacks its image URLs. A short one is here, and a longer one in `file`."""

    status: int
    headers: list[Header]
    outcome: str
    links: list[Link]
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
    # Credentials are not in `request`, but in a file beside the upload.
    has_credentials: bool = False
    upload_bytes: int | None = None
    # It opens the job's events to a browser, which cannot send a token there.
    events_key: str | None = None
    ended: float = 0
    # The URL goes once its webhook is no longer owed. The digest stays, to know a retry by.
    webhook_url: str | None = None
    webhook_digest: str | None = None
    # It opens the result to the webhook's receiver, which has no token either.
    result_key: str | None = None
    openai_errors: bool = False

    @property
    def errors(self) -> str:
        if self.numeric_errors:
            return "numeric"
        return "openai" if self.openai_errors else "action_state"

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def upload_file(self) -> str:
        return f"{self.id}.upload"

    @property
    def credentials_file(self) -> str:
        return f"{self.id}.credentials"

    def ending(self, status: Status, result: Result | None, now: float, keep: float) -> "Job":
        """The request's private parts go, and the key is free again. A webhook needs the rest."""
        return replace(
            self,
            status=status,
            result=result,
            key=None,
            ended=now,
            expires=now + keep + (WEBHOOK_SECONDS if self.webhook_url else 0),
            request=replace(self.request, target=self.request.path, headers=[], identity=[]),
        )


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Job).decode


class Duty(NamedTuple):
    """A webhook that is owed. The ledger keeps these in its outbox."""

    job_id: str
    origin: str
    lane: str


class Room(NamedTuple):
    """How many more deliveries may start. `left` names the origins and lanes that have less."""

    per_origin: int
    per_lane: int
    left: dict[str, int]


class Outcome(NamedTuple):
    duty: Duty
    # None if the duty is over.
    retry_in: float | None
    # What the job's record is to be from now on, if the duty is over and there is one.
    job: Job | None = None


class Claimed(NamedTuple):
    # A job is None if it has expired.
    due: list[tuple[Duty, Job | None]]
    pending: int


class Ledger(Protocol):
    """A method raises GatewayError if the ledger is out of reach. A write may then have been made
    all the same, but not after any later call.
    """

    # A job's id and new status, whichever instance made the change.
    changed: Event[str, str]
    # The ledger may have lost the jobs that this instance holds.
    reconnected: Event[[]]

    @property
    def full(self) -> bool:
        """Whether it takes no new jobs, though those that it has can go on."""

    def obstacle(self) -> GatewayError | None:
        """Why it is known not to take changes at present."""

    def open(self) -> None: ...

    async def close(self) -> None: ...

    async def add(self, job: Job) -> Job:
        """Store the job as this instance's, unless its key or id is taken: then return that job."""

    async def get(self, job_id: str) -> Job | None: ...

    async def holds(self, job_id: str) -> bool:
        """Whether the job is still this instance's to run. It never waits for a write."""

    async def find(self, key: str) -> Job | None: ...

    async def replace(self, job: Job, by_anyone: bool = False) -> bool:
        """Store a change to an unfinished job, and free its key if it has none now.

        Unless it is `by_anyone`, only the instance that holds the job can. An end that owes a
        webhook puts it in the outbox, in the same write.
        """

    async def adopt(self) -> list[Job]:
        """Take over some unfinished jobs that no living instance holds."""

    async def expire(self, now: float) -> list[Job]:
        """Remove some jobs that have been kept long enough, and return them."""

    async def positions(self, jobs: list[Job]) -> list[int | None]:
        """The place of each among the queued jobs of its upstream, by age, if it is one of them."""

    async def claim_webhooks(self, sending: list[Duty], room: Room) -> Claimed:
        """Take duties that are due, the latest first, so that news does not wait for a backlog.

        They are this instance's for as long as it goes on calling with them in `sending`.
        """

    async def record_webhooks(self, outcomes: list[Outcome]) -> None: ...
