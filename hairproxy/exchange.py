"""A request, the record of what happened to it, and its reply, apart from any socket."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

import msgspec

from hairproxy.cancellation import Cancellation
from hairproxy.config.clientchecks import ANONYMOUS, USER_PREFIX
from hairproxy.headers import Fields, Header
from hairproxy.spool import Spooled
from hairproxy.streams import Stream
from hairproxy.trace import Trace

# Where in a body an image's URL belongs, and the image's name.
Link = tuple[int, str]
Models = tuple[str, ...]


class Request(msgspec.Struct, frozen=True, gc=False):
    """What was asked, and by whom. Jobs store it, so read jobs/record.py before a change."""

    id: str
    method: bytes
    target: bytes
    headers: list[Header]
    # The address that connected, the address that it speaks for, and whether it is believed.
    peer: str
    client: str
    trusted: bool
    scheme: bytes
    host: bytes
    has_body: bool
    route: str
    # The headers that tell a worker who is asking, and the user of its token.
    identity: list[Header]
    user: str | None = None
    # The kind of worker that can make sense of the body.
    kind: str = "http"
    # What a worker must load for it: one name, or the model files of a ComfyUI prompt.
    models: Models = ()
    # The name in `clients` that its key belongs to.
    customer: str | None = None

    @property
    def path(self) -> bytes:
        return self.target.partition(b"?")[0]

    @property
    def query(self) -> bytes:
        return self.target.partition(b"?")[2]

    @property
    def caller(self) -> str:
        """Who this request counts against: its key's client, its user, or else its address."""
        if self.customer is not None:
            return f"client {self.customer}"
        return self.client if self.user is None else f"user {self.user}"

    @property
    def account(self) -> str:
        """Its caller as the log and the usage name it. All addresses are one."""
        return self.customer or (ANONYMOUS if self.user is None else USER_PREFIX + self.user)

    @property
    def anonymous(self) -> bool:
        return self.user is None and self.customer is None

    @property
    def origin(self) -> bytes:
        return self.scheme + b"://" + self.host


class Record:
    """What happened to a request, for the log, the metrics and its trace."""

    outcome = "ok"
    detail: str | None = None
    upstream: str | None = None
    worker: str | None = None
    worker_status: int | None = None
    # The `code` of the worker's JSON, unless that is 0. An error may come with the status 200.
    worker_code: int | None = None
    attempts = 0
    queue_seconds = 0.0
    images = 0
    trace: Trace | None = None

    def __init__(self, started: float) -> None:
        self.started = started

    def begin_attempt(self, worker: str) -> None:
        self.worker, self.worker_status, self.worker_code = worker, None, None
        self.attempts += 1
        if self.trace is not None:
            self.trace.begin_attempt()


class Exchange:
    """A request while it is in hand. A stage that learns more about it replaces `request`."""

    # The body: `incoming` is unread until a stage collects it into `upload`.
    incoming: Stream | None = None
    upload: Spooled | None = None
    # If a stage has replaced the upload: a hash of what the client sent, to know a retry by.
    digest: bytes | None = None
    # If it is run as a job: an id that stays the same over restarts.
    job_id: str | None = None
    # If it came with a client's key, which is then nowhere else in it.
    key_hash: bytes | None = None

    # What its route makes of it. `errors` is the shape of the gateway's own.
    errors: str | None = None
    public = False
    websocket = False

    def __init__(self, request: Request, fields: Fields, now: float) -> None:
        self.request = request
        self.fields = fields
        self.record = Record(now)
        self.cancellation = Cancellation()

    @property
    def numeric_errors(self) -> bool:
        return self.errors == "numeric"

    def release(self) -> None:
        self.incoming = None
        if self.upload is not None:
            self.upload.release()
            self.upload = None


class Document(NamedTuple):
    """A text that lacks its image URLs."""

    text: bytes
    links: list[Link]


class Reply:
    """Framing headers are the server's business; `length` overrides the body's, for HEAD."""

    reason: bytes | None = None
    length: int | None = None
    # The worker's side of a body that is still arriving, to be closed if the client leaves.
    source: Stream | None = None
    # The URLs go in only as the body goes out, so that a stored reply gets fresh ones.
    links: list[Link] | None = None
    # The top-level `code` of a JSON body that has been read.
    code: int | None = None

    def __init__(self, status: int, headers: list[Header], body: bytes | Stream = b"") -> None:
        self.status = status
        self.headers = headers
        self.body = body

    @classmethod
    def json(cls, value: object, status: int = 200) -> "Reply":
        headers = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
        return cls(status, headers, msgspec.json.encode(value))

    def discard(self) -> None:
        if not isinstance(self.body, bytes):
            self.body.close()


Handler = Callable[[Exchange], Awaitable[Reply]]


class PendingImages(Protocol):
    """The images of one reply, which may still be on their way to the store."""

    async def commit(self) -> None: ...

    def discard(self) -> None: ...


class Answer:
    """A worker's reply that may yet be passed over for another's."""

    def __init__(self, reply: Reply, images: PendingImages | None = None) -> None:
        self.reply = reply
        self.images = images

    async def accept(self) -> Reply:
        """Return the reply once its images are durable."""
        try:
            if self.images is not None:
                await self.images.commit()
        except BaseException:
            self.discard()
            raise
        return self.reply

    def discard(self) -> None:
        self.reply.discard()
        if self.images is not None:
            self.images.discard()
