"""Finds the parts of a spooled multipart form. Their contents stay where they are."""

import hashlib
import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from hairproxy.errors import Cause, GatewayError
from hairproxy.images.media import SIGNATURE_BYTES
from hairproxy.runtime import Threads
from hairproxy.spool import Spooled
from hairproxy.streams import CHUNK_BYTES, Stream, TooLong, read_all

T = TypeVar("T")

MAX_PARTS = 256
MAX_HEADER_BYTES = 8192
MAX_TEXT_BYTES = 1 << 20
# Less than this is parsed sooner than a thread is woken.
WORTH_A_THREAD = 16 * 1024

_BLANK_LINE = b"\r\n\r\n"
_AS_IT_IS = (b"binary", b"8bit", b"7bit")

# It would print a line for each bad form.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


class Part(NamedTuple):
    name: str
    # None unless it was sent as a file.
    filename: str | None
    content_type: str
    offset: int
    size: int
    sha256: str
    # Enough of its start to tell its kind by.
    head: bytes

    def open(self, body: Spooled) -> Stream:
        return body.open(self.offset, self.size)

    async def text(self, body: Spooled) -> str:
        try:
            return (await read_all(self.open(body), MAX_TEXT_BYTES)).decode()
        except TooLong:
            raise bad_field(self.name, f"is over {MAX_TEXT_BYTES} bytes") from None
        except UnicodeDecodeError:
            raise bad_field(self.name, "is not UTF-8 text") from None


class Contents:
    """What a Part says of its bytes, taken as they pass."""

    def __init__(self, offset: int) -> None:
        self._offset = self.end = offset
        self._hash = hashlib.sha256()
        self._head = b""

    def add(self, piece: bytes | memoryview) -> None:
        self._hash.update(piece)
        self._head += piece[: SIGNATURE_BYTES - len(self._head)]
        self.end += len(piece)

    def part(self, name: str, filename: str | None, content_type: str = "") -> Part:
        size, sha256 = self.end - self._offset, self._hash.hexdigest()
        return Part(name, filename, content_type, self._offset, size, sha256, self._head)


def bad_field(name: str, fault: str) -> GatewayError:
    name = name[:100].encode(errors="replace").decode()
    return GatewayError(Cause.BAD_REQUEST, f"the field {name} {fault}", details={"field": name})


def media_type(content_type: bytes) -> bytes:
    return content_type.partition(b";")[0].strip().lower()


async def read_parts(body: Spooled, content_type: bytes, threads: Threads) -> list[Part]:
    """Raise a GatewayError unless the body is a whole multipart form."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if media_type(content_type) != b"multipart/form-data" or not boundary:
        raise _bad_form("its Content-Type must be multipart/form-data, with a boundary")
    stream = body.open()
    try:
        reader = _Reader(boundary)
        while piece := await large_piece(stream):
            await run_on(piece, reader.feed, threads)
    except FormParserError:
        raise _bad_form("it is not laid out as multipart with the boundary given") from None
    if not reader.ended:
        raise _bad_form("it lacks its closing boundary")
    return reader.parts


async def run_on(piece: bytes, work: Callable[[bytes], T], threads: Threads) -> T:
    return work(piece) if len(piece) < WORTH_A_THREAD else await threads.run(work, piece)


async def large_piece(stream: Stream) -> bytes:
    """Only the last is small."""
    pieces, size = [], 0
    while size < CHUNK_BYTES and (piece := await stream.read()):
        pieces.append(piece)
        size += len(piece)
    return b"".join(pieces)


def _bad_form(fault: str) -> GatewayError:
    return GatewayError(Cause.BAD_REQUEST, f"the form cannot be read: {fault}")


class _Reader:
    def __init__(self, boundary: bytes) -> None:
        self.parts: list[Part] = []
        self.ended = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._header_name,
                "on_header_value": self._header_text,
                "on_header_end": self._header_end,
                "on_headers_finished": self._content_begins,
                "on_part_data": self._content,
                "on_part_end": self._part_ends,
                "on_end": self._form_ends,
            },
        )
        # The piece in hand, after the last bytes of the one before; and where in the body it is.
        self._window = b""
        self._window_at = self._piece_at = self._header_at = 0
        self._contents = Contents(0)
        self._start_part()

    def feed(self, piece: bytes) -> None:
        overlap = self._window[1 - len(_BLANK_LINE) :]
        self._window, self._window_at = overlap + piece, self._piece_at - len(overlap)
        self._parser.write(piece)
        self._piece_at += len(piece)

    def _start_part(self) -> None:
        self._headers: dict[bytes, bytes] = {}
        self._name = self._value = b""
        self._header_bytes = 0

    def _header_name(self, data: bytes, start: int, end: int) -> None:
        self._name += self._counted(data[start:end])
        self._header_at = self._piece_at + end

    def _header_text(self, data: bytes, start: int, end: int) -> None:
        self._value += self._counted(data[start:end])

    def _counted(self, text: bytes) -> bytes:
        self._header_bytes += len(text)
        if self._header_bytes > MAX_HEADER_BYTES:
            raise _bad_form(f"the headers of a part are over {MAX_HEADER_BYTES} bytes")
        return text

    def _header_end(self) -> None:
        self._headers[self._name.lower()] = self._value.strip()
        self._name = self._value = b""

    def _content_begins(self) -> None:
        # The parser tells no positions, and hands over some content as copies.
        blank = self._window.find(_BLANK_LINE, max(self._header_at - self._window_at, 0))
        self._contents = Contents(self._window_at + blank + len(_BLANK_LINE))

    def _content(self, data: bytes, start: int, end: int) -> None:
        self._contents.add(memoryview(data)[start:end])

    def _part_ends(self) -> None:
        options = parse_options_header(self._headers.get(b"content-disposition"))[1]
        if b"name" not in options:
            raise _bad_form("a part has no name")
        if len(self.parts) == MAX_PARTS:
            raise _bad_form(f"it has more than {MAX_PARTS} parts")
        name, filename = options[b"name"].decode(errors="replace"), options.get(b"filename")
        if self._headers.get(b"content-transfer-encoding", b"binary").lower() not in _AS_IT_IS:
            raise bad_field(name, "has a Content-Transfer-Encoding; send its bytes as they are")
        self.parts.append(
            self._contents.part(
                name,
                None if filename is None else filename.decode(errors="replace"),
                media_type(self._headers.get(b"content-type", b"")).decode("latin-1"),
            )
        )
        self._start_part()

    def _form_ends(self) -> None:
        self.ended = True
