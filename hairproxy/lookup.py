"""Finds one named value in a request's body, piece by piece, however large the body is.

If a name is repeated its last value counts, as it does for most servers. A body that is malformed
is left for the worker to refuse.
"""

import contextlib
import json
import re
from urllib.parse import quote_plus, unquote_plus

import msgspec

from hairproxy import forms
from hairproxy.images.syntax import BOM, NotJson, string_end
from hairproxy.runtime import Threads
from hairproxy.spool import Spooled

# Of a longer value only the start is kept.
KEPT_BYTES = 4096

# What lies away from the wanted key matters only for brackets that stay open. A very long string
# stops this, since `string_end` is far quicker at those.
_FLAT = rb'(?>[^"\[\]{}]++|"[^"\\]{0,4096}+(?>\\.[^"\\]{0,4096}+)*+")'
_BALANCED = re.compile(rb"(?>%b|[\[{]%b*+[\]}])*+" % (_FLAT, _FLAT))
_NO_SYNTAX = re.compile(rb'[^"\[\]{}:,]*')
_QUOTE, _COLON, _COMMA, _BRACE, _BRACKET = b'":,{['


async def look_up(name: str, body: Spooled, content_type: bytes, threads: Threads) -> str | None:
    """In JSON, `name` is a path of keys with dots between them."""
    kind = forms.media_type(content_type)
    if kind == b"multipart/form-data":
        parts = await forms.read_parts(body, content_type, threads)
        named = [part for part in parts if part.name == name]
        return await named[-1].text(body) if named else None
    stream = body.open()
    piece = await forms.large_piece(stream)
    finder: JsonFinder | FieldFinder
    # curl and others call JSON a form unless they are told otherwise.
    if piece.removeprefix(BOM).lstrip().startswith(b"{"):
        if len(piece) < forms.WORTH_A_THREAD:
            with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
                return _in_small_json(piece, name.split("."))
        finder = JsonFinder(name.split("."))
    elif kind == b"application/x-www-form-urlencoded":
        finder = FieldFinder(name)
    else:
        return None
    try:
        while piece:
            await forms.run_on(piece, finder.feed, threads)
            piece = await forms.large_piece(stream)
    except NotJson:
        return None
    return finder.value


_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _in_small_json(text: bytes, path: list[str]) -> str | None:
    """A parser finds it sooner, which is a tenth of a small chat request's time."""
    for key in path:
        text = bytes(_members(text).get(key, b"{}"))
    return _decoded(text[:KEPT_BYTES])


class JsonFinder:
    """A string, or a number as it is written. Any other value counts as none."""

    value: str | None = None

    def __init__(self, path: list[str]) -> None:
        self._path = path
        # How many brackets are open, and how many of those, from the outside, lie on the path.
        self._depth = self._on_path = 0
        self._in_string = self._wanted = False
        # The key or the value in hand, if it lies on the path.
        self._text = b""
        self._unread = b""

    def feed(self, piece: bytes) -> None:
        data, at = self._unread + piece, 0
        while at < len(data):
            on_path = self._depth == self._on_path
            if self._in_string:
                end, closed = string_end(data, at)
                self._in_string, end = not closed, end + closed
            else:
                skipped = (_NO_SYNTAX if on_path else _BALANCED).match(data, at)
                assert skipped is not None
                end, closed = skipped.end(), None
            if on_path and len(self._text) < KEPT_BYTES:
                self._text = (self._text + data[at : min(end, at + KEPT_BYTES)]).lstrip()
            at = end
            if closed is False:
                break
            if closed is None and at < len(data):
                self._syntax(data[at], on_path)
                at += 1
        self._unread = data[at:]

    def _syntax(self, char: int, on_path: bool) -> None:
        if char == _QUOTE:
            self._in_string, self._text = True, b'"'
            return
        last = self._depth == len(self._path)
        if char == _COLON:
            self._wanted = self._depth > 0 and _decoded(self._text) == self._path[self._depth - 1]
            if self._wanted:
                self.value = None
        elif char in (_BRACE, _BRACKET):
            leads_on = not self._depth or (self._wanted and not last)
            self._on_path += on_path and char == _BRACE and leads_on
            self._depth += 1
            self._wanted = False
        else:
            if self._wanted and last:
                self.value = _decoded(self._text)
            self._wanted = False
            self._depth -= char != _COMMA
            self._on_path = min(self._on_path, self._depth)
        self._text = b""


def _decoded(text: bytes) -> str | None:
    if len(text) >= KEPT_BYTES and not text[-1:].isspace():
        return text[1:].decode(errors="replace")
    if not text.startswith(b'"'):
        return text.strip().decode(errors="replace") if text.lstrip(b"-")[:1].isdigit() else None
    if b"\\" not in text:
        return text.rstrip()[1:-1].decode(errors="replace")
    try:
        return str(json.loads(text)).encode(errors="replace").decode()
    except ValueError:
        return None


class FieldFinder:
    """For a URL-encoded form."""

    def __init__(self, name: str) -> None:
        self._start = b"&%b=" % quote_plus(name).encode()
        self._found: bytes | None = None
        # The start of the field that the last piece ended in.
        self._open = b"&"

    def feed(self, piece: bytes) -> None:
        data = self._open + piece
        if (at := data.rfind(self._start)) >= 0:
            at += len(self._start)
            self._found = data[at : at + KEPT_BYTES].partition(b"&")[0]
        last = data.rfind(b"&")
        self._open = data[last : last + len(self._start) + KEPT_BYTES]

    @property
    def value(self) -> str | None:
        return None if self._found is None else unquote_plus(self._found.decode(errors="replace"))
