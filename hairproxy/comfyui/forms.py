"""Finds the parts of a spooled multipart form. Their contents stay where they are."""

import hashlib
import logging
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from hairproxy.errors import Cause, GatewayError
from hairproxy.images.media import SIGNATURE_BYTES
from hairproxy.runtime import Threads
from hairproxy.spool import Spooled
from hairproxy.streams import CHUNK_BYTES, Stream, TooLong, read_all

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
        while chunk := await _large_piece(stream):
            if body.length < WORTH_A_THREAD:
                reader.feed(chunk)
            else:
                await threads.run(reader.feed, chunk)
    except FormParserError:
        raise _bad_form("it is not laid out as multipart with the boundary given") from None
    if not reader.ended:
        raise _bad_form("it lacks its closing boundary")
    return reader.parts


async def _large_piece(stream: Stream) -> bytes:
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
        self._window_at = self._piece_at = self._header_at = self._offset = 0
        self._start_part()

    def feed(self, piece: bytes) -> None:
        overlap = self._window[1 - len(_BLANK_LINE) :]
        self._window, self._window_at = overlap + piece, self._piece_at - len(overlap)
        self._parser.write(piece)
        self._piece_at += len(piece)

    def _start_part(self) -> None:
        self._headers: dict[bytes, bytes] = {}
        self._name = self._value = self._head = b""
        self._header_bytes = self._size = 0
        self._hash = hashlib.sha256()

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
        self._offset = self._window_at + blank + len(_BLANK_LINE)

    def _content(self, data: bytes, start: int, end: int) -> None:
        piece = memoryview(data)[start:end]
        self._hash.update(piece)
        self._head += piece[: SIGNATURE_BYTES - len(self._head)]
        self._size += len(piece)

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
            Part(
                name,
                None if filename is None else filename.decode(errors="replace"),
                media_type(self._headers.get(b"content-type", b"")).decode("latin-1"),
                self._offset,
                self._size,
                self._hash.hexdigest(),
                self._head,
            )
        )
        self._start_part()

    def _form_ends(self) -> None:
        self.ended = True
