"""W3C Trace Context: a caller's trace is continued, and otherwise one is started."""

import re

from hairproxy.exchange import Trace, random_hex

MAX_STATE_BYTES = 4096

_TRACEPARENT = re.compile(
    rb"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-[^,]*)?"
)


def begin_trace(fields: dict[bytes, bytes], sample_ratio: float | None) -> Trace:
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
