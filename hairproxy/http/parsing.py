"""Request heads and the framing of request bodies. httptools does the parsing; no I/O here."""

import re
from typing import Protocol

import httptools

from hairproxy.errors import Cause, GatewayError
from hairproxy.headers import Fields, Header, fields_of, tokens

MAX_HEAD_BYTES = 64 * 1024

# The request line is read here, because httptools refuses methods and bytes that it does not know.
TOKEN = rb"[\w!#$%&'*+.^`|~-]"
REQUEST_LINE = re.compile(rb"(%b{1,64}) ([^\x00-\x20\x7f]+) HTTP/1\.([01])\r\n" % TOKEN)
_COULD_BE_REQUEST = re.compile(rb"%b{0,64}(?: |\Z)" % TOKEN)
_ABSOLUTE_FORM = re.compile(rb"https?://([^/?#]*)/?(.*)", re.IGNORECASE)
_ANY_REQUEST_LINE = b"POST / HTTP/1.1\r\n"
_CHUNKED_HEAD = _ANY_REQUEST_LINE + b"Transfer-Encoding: chunked\r\n\r\n"


def bad_request(message: str) -> GatewayError:
    return GatewayError(Cause.BAD_REQUEST, message)


def head_end(buffer: bytes, searched: int) -> int:
    """The length of the head, or 0 if it is not all there. Raise if it never will be."""
    start = max(searched - 3, 0)
    end = buffer.find(b"\r\n\r\n", start, MAX_HEAD_BYTES)
    if end >= 0:
        return end + 4
    if not _COULD_BE_REQUEST.match(buffer):
        raise bad_request("the request is not HTTP/1.1")
    if buffer.find(b"\n\n", start) >= 0:
        raise bad_request("lines must end in CR LF")
    if len(buffer) >= MAX_HEAD_BYTES:
        raise GatewayError(Cause.HEADERS_TOO_LARGE, f"the headers are over {MAX_HEAD_BYTES} bytes")
    return 0


class Framing(Protocol):
    length: int | None
    done: bool

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the body that is in the data, and what follows its end."""


class Head:
    """Parses the heads of one connection. The attributes describe the latest."""

    method, target = b"GET", b""
    http_11 = keep_alive = True
    expects_continue = wants_websocket = False
    framing: Framing | None = None

    def __init__(self) -> None:
        self.headers: list[Header] = []
        self.fields: Fields = {}
        self._parser: httptools.HttpRequestParser | None = None

    def parse(self, head: bytes) -> None:
        line = REQUEST_LINE.match(head)
        if line is None:
            raise bad_request("the request line is not HTTP/1.1")
        self.headers = []
        parser, self._parser = self._parser or httptools.HttpRequestParser(self), None
        try:
            parser.feed_data(_ANY_REQUEST_LINE + head[line.end() :])
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError as error:
            raise bad_request(f"the headers are malformed ({error})") from None
        self.fields = fields = fields_of(self.headers)
        method, self.target, minor = line.groups()
        self.method = method
        if not self.target.startswith(b"/") and (url := _ABSOLUTE_FORM.fullmatch(self.target)):
            # The authority is only ever used as Host is.
            fields[b"host"], self.target = url[1], b"/" + url[2]
        self.http_11 = self.keep_alive = minor == b"1"
        self.framing = self._framing()
        self.expects_continue = self.wants_websocket = False
        if self.framing is not None:
            expect = fields.get(b"expect", b"")
            self.expects_continue = self.http_11 and expect.lower() == b"100-continue"
        if b"connection" in fields:
            options = tokens(fields[b"connection"])
            self.keep_alive = b"close" not in options and (self.http_11 or b"keep-alive" in options)
            if b"upgrade" in options and method == b"GET" and self.http_11 and not self.framing:
                self.wants_websocket = b"websocket" in tokens(fields.get(b"upgrade", b""))
        if self.framing is None and self.keep_alive and b"upgrade" not in fields:
            self._parser = parser  # It is at a message's end, so it can go on to the next.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value.rstrip(b" \t")))

    def _framing(self) -> Framing | None:
        coding = self.fields.get(b"transfer-encoding")
        if coding is not None:
            if coding.lower() != b"chunked" or not self.http_11:
                raise bad_request("the only Transfer-Encoding is chunked, in HTTP/1.1")
            return _Chunked()
        length = int(self.fields.get(b"content-length", b"").lstrip(b"0") or 0)
        return _Sized(length) if length else None


class _Sized:
    done = False

    def __init__(self, length: int) -> None:
        self.length: int | None = length
        self._left = length

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        body, rest = data[: self._left], data[self._left :]
        self._left -= len(body)
        self.done = not self._left
        return body, rest


class _Chunked:
    length: int | None = None
    done = False

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._overhead = 0
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(_CHUNKED_HEAD)

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        view, fed = memoryview(data), 0
        try:
            while fed < len(data) and not self.done:
                end = _possible_end(data, fed)
                self._overhead += end - fed
                self._parser.feed_data(view[fed:end])
                fed = end
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise bad_request(f"the chunked body is malformed ({error})") from None
        if self._overhead > MAX_HEAD_BYTES:
            raise GatewayError(Cause.HEADERS_TOO_LARGE, "the body's trailers are too long")
        body, self._pieces = b"".join(self._pieces), []
        return body, data[fed:]

    def on_body(self, piece: bytes) -> None:
        self._overhead = 0
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.done = True


def _possible_end(data: bytes, fed: int) -> int:
    """The parser does not say where a body ended, so it is fed up to each place where one can.

    That is after a blank line, which may have begun in the last read.
    """
    if early := data.find(b"\n", fed, 3) + 1:
        return early
    blank = data.find(b"\r\n\r\n", max(fed - 3, 0))
    return len(data) if blank < 0 else blank + 4


class Unframed:
    """The bytes of a tunnel."""

    length: int | None = None
    done = False

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""
