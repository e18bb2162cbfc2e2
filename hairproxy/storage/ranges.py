"""Narrows a stored file to the part that a Range header asks for."""

import re

from hairproxy.errors import Cause, GatewayError
from hairproxy.storage.asyncstore import FileStream

_ONE_RANGE = re.compile(rb"bytes=\s*(\d{0,18})-(\d{0,18})", re.IGNORECASE)


def narrow(body: FileStream, asked: bytes) -> bytes | None:
    """Return the Content-Range. Any but one plain range is ignored."""
    size = body.stored.size
    found = _ONE_RANGE.fullmatch(asked)
    if found is None or not any(found.groups()):
        return None
    first, last = found.groups()
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(size - int(last), 0)
    end = min(int(last) + 1, size) if first and last else size
    if start >= end:
        body.close()
        whole = ((b"Content-Range", b"bytes */%d" % size),)
        raise GatewayError(Cause.BAD_RANGE, "the range is outside the file", None, whole)
    body.narrow(start, end)
    return b"bytes %d-%d/%d" % (start, end - 1, size)
