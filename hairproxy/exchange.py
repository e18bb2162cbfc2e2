"""A request and its reply, apart from any socket."""

import random
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import msgspec

from hairproxy.errors import GatewayError
from hairproxy.spool import Upload
from hairproxy.streams import Stream

Header = tuple[bytes, bytes]


def tokens(value: bytes) -> list[bytes]:
    """Split a comma-separated header value into its lower-case items."""
    return [token.strip() for token in value.lower().split(b",")]


def add_field(fields: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    name = name.lower()
    fields[name] = fields[name] + b", " + value if name in fields else value


def random_hex(size: int) -> bytes:
    """For ids that must differ, not for ones that must be secret."""
    return b"%0*x" % (size * 2, random.getrandbits(size * 8) or 1)


class Document(NamedTuple):
    """A JSON text that lacks its image URLs: each link is an offset and the image's name."""

    text: bytes
    links: list[tuple[int, str]]


class Reply:
    """Framing headers are the server's business; `length` overrides the body's, for HEAD."""

    reason: bytes | None = None
    length: int | None = None
    document: Document | None = None

    def __init__(self, status: int, headers: list[Header], body: bytes | Stream = b"") -> None:
        self.status = status
        self.headers = headers
        self.body = body

    @classmethod
    def json(cls, value: object, status: int = 200) -> "Reply":
        headers = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
        return cls(status, headers, msgspec.json.encode(value))


class Span(NamedTuple):
    name: str
    id: bytes
    started: float
    ended: float
    attributes: dict[str, str | int]
    failed: bool = False


class Trace:
    """A W3C trace context. `spans` is None unless this request's spans will be exported."""

    spans: list[Span] | None = None
    span_id = b""

    def __init__(self, id: bytes, parent: bytes | None, flags: bytes, state: bytes | None) -> None:
        self.id = id
        self.parent = parent
        self.flags = flags
        self.state = state

    def new_span_id(self) -> bytes | None:
        return None if self.spans is None else random_hex(8)

    def headers(self, span_id: bytes | None) -> list[Header]:
        parent = span_id or self.parent or self.span_id
        traceparent = (b"traceparent", b"00-%b-%b-%b" % (self.id, parent, self.flags))
        return [traceparent, (b"tracestate", self.state)] if self.state else [traceparent]

    def continued(self) -> "Trace":
        """The context for work that this request leaves running."""
        if self.spans is None:
            return self
        trace = Trace(self.id, self.span_id, self.flags, self.state)
        trace.spans, trace.span_id = [], random_hex(8)
        return trace


class Exchange:
    """What is known about one request. The stages fill it in as it goes along."""

    # Who is asking.
    id = ""
    peer = ""
    client = ""
    trusted = False
    scheme = b"http"
    host = b""
    trace: Trace | None = None
    user: str | None = None
    identity: Sequence[Header] = ()

    # Where it goes.
    route = "none"
    numeric_errors: bool | None = None
    public = False
    websocket = False

    # The body. `incoming` is unread until a stage collects it into `upload`.
    incoming: Stream | None = None
    upload: Upload | None = None

    # Whoever is waiting on the client's behalf sets `on_hang_up`.
    gone = False
    on_hang_up: Callable[[], None] | None = None

    # Only jobs have these: whether it was cut off in mid-run before, the time until which to
    # wait for a worker, and a last word before the worker is called.
    resumed = False
    patient_until: float | None = None
    before_attempt: Callable[[], Awaitable[None]] | None = None

    # What happened, for the log.
    outcome = "ok"
    detail: str | None = None
    upstream: str | None = None
    worker: str | None = None
    attempts = 0
    queue_seconds = 0.0
    images = 0

    def __init__(
        self,
        method: bytes,
        target: bytes,
        headers: list[Header],
        fields: dict[bytes, bytes],
        started: float,
    ) -> None:
        """`fields` maps each lower-case header name to its values, joined by commas."""
        self.method = method
        self.target = target
        self.path, _, self.query = target.partition(b"?")
        self.headers = headers
        self.fields = fields
        self.started = started

    @property
    def caller(self) -> str:
        """Who this request counts against: its user, else its address."""
        return self.client if self.user is None else f"user {self.user}"

    def hang_up(self) -> None:
        self.gone = True
        if self.on_hang_up is not None:
            self.on_hang_up()

    def refusal(self, error: GatewayError, numeric_as_200: bool) -> Reply:
        """Record the error as this request's outcome, and return its answer."""
        self.outcome = error.cause.label
        self.detail = self.detail or error.message
        status, headers, body = error.render(self.id, bool(self.numeric_errors))
        return Reply(200 if self.numeric_errors and numeric_as_200 else status, headers, body)

    def release(self) -> None:
        self.on_hang_up = self.incoming = None
        if self.upload is not None:
            self.upload.release()
            self.upload = None


Handler = Callable[[Exchange], Awaitable[Reply]]
