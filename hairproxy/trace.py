"""W3C Trace Context: a caller's trace is continued, and otherwise one is started."""

import random
import re
from typing import NamedTuple

from hairproxy.headers import Fields, Header

MAX_STATE_BYTES = 4096

_TRACEPARENT = re.compile(
    rb"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-[^,]*)?"
)


def random_hex(size: int) -> bytes:
    """For ids that must differ, not for ones that must be secret."""
    return b"%0*x" % (size * 2, random.getrandbits(size * 8) or 1)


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
    span_id = attempt_id = b""
    _ahead = False

    def __init__(self, id: bytes, parent: bytes | None, flags: bytes, state: bytes | None) -> None:
        self.id = id
        self.parent = parent
        self.flags = flags
        self.state = state

    def begin_attempt(self, ahead: bool = False) -> None:
        """The id of an attempt whose request was sent `ahead` is already with the worker."""
        if self.spans is not None and not self._ahead:
            self.attempt_id = random_hex(8)
        self._ahead = ahead

    def headers(self) -> list[Header]:
        parent = self.attempt_id or self.parent or self.span_id
        traceparent = (b"traceparent", b"00-%b-%b-%b" % (self.id, parent, self.flags))
        return [traceparent, (b"tracestate", self.state)] if self.state else [traceparent]

    def continued(self) -> "Trace":
        """The context for work that this request leaves running."""
        if self.spans is None:
            return self
        trace = Trace(self.id, self.span_id, self.flags, self.state)
        trace.spans, trace.span_id = [], random_hex(8)
        return trace


def begin_trace(fields: Fields, sample_ratio: float | None) -> Trace:
    """`sample_ratio` is None if no spans are exported; a caller's context then passes as it is."""
    given = fields.get(b"traceparent")
    found = _TRACEPARENT.fullmatch(given) if given else None
    # Only a later version may have further fields.
    if found is not None and not (found[1] == b"00" and found[5]):
        state = fields.get(b"tracestate")
        flags = int(found[4], 16) & 3
        state = state if state and len(state) <= MAX_STATE_BYTES else None
        trace = Trace(found[2], found[3], b"%02x" % flags, state)
        sampled = sample_ratio is not None and bool(flags & 1)
    else:
        trace = Trace(random_hex(16), None, b"01", None)
        # With no exporter here, the services behind are left free to record the trace.
        sampled = sample_ratio is not None and int(trace.id[16:], 16) < sample_ratio * 2**64
        if sample_ratio is not None and not sampled:
            trace.flags = b"00"
    if sampled or trace.parent is None:
        trace.span_id = random_hex(8)
    if sampled:
        trace.spans = []
    return trace
