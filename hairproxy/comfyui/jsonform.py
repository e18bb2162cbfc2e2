"""Reads a flat JSON object whose files are base64, without ever holding one of them whole."""

import json
import re
from collections.abc import Set
from typing import Any

from hairproxy.errors import Cause, GatewayError
from hairproxy.forms import (
    MAX_PARTS,
    MAX_TEXT_BYTES,
    Contents,
    Part,
    bad_field,
    large_piece,
    run_on,
)
from hairproxy.images.decoder import HEAD_BYTES, Decoder, NotBase64
from hairproxy.images.syntax import NotJson, string_end
from hairproxy.runtime import Threads
from hairproxy.streams import CHUNK_BYTES, Stream

MAX_OUTLINE_BYTES = 2 * MAX_TEXT_BYTES
# Outside strings. A long list of numbers would be slow to parse.
MAX_SYNTAX_BYTES = 32 * 1024

_COLON = re.compile(rb"\s*:\s*")


class Number(str):
    """As it was written, since a float would round a long one."""


class _Members(list[tuple[str, Any]]):
    """An object, with any key that is repeated."""


class JsonForm:
    """A stream of the files' bytes, one file after another. At its end, `members` has the rest."""

    length = None

    def __init__(self, source: Stream, file_names: Set[str], threads: Threads) -> None:
        self._source = source
        self._file_names = file_names
        self._threads = threads
        self._files: dict[str, Part] = {}
        # The text so far, with an empty string for each file.
        self._outline = bytearray()
        self._unread = b""
        self._in_string = False
        self._syntax_bytes = 0
        # How many strings have begun, and where in the outline the last begins and ends.
        self._strings = self._start = self._end = 0
        # Whose value the last string is.
        self._field: str | None = None
        self._decoder: Decoder | None = None
        self._contents = Contents(0)

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        while piece := await large_piece(self._source):
            try:
                if decoded := await run_on(piece, self._feed, self._threads):
                    return decoded
            except NotJson:
                raise _bad_json("a string has a bad escape") from None
            except NotBase64:
                fault = "takes a file, as an upload, base64 or a data URI"
                raise bad_field(self._field or "", fault) from None
        return b""

    def close(self) -> None:
        self._source.close()

    def members(self) -> list[tuple[str, Any]]:
        """A file is a Part of the stream."""
        try:
            found = json.loads(
                self._outline.decode("utf-8-sig"),
                object_pairs_hook=_Members,
                parse_int=Number,
                parse_float=Number,
                parse_constant=Number,
            )
        except json.JSONDecodeError as error:
            raise _bad_json(error.msg.removesuffix(" at").removesuffix(" starting")) from None
        except UnicodeDecodeError:
            raise _bad_json("it is not UTF-8") from None
        except RecursionError:
            found = None
        if not isinstance(found, _Members):
            raise _bad_json("it must be one object, of fields and their values")
        return [
            (name, self._files.get(name, value) if value == "" else value) for name, value in found
        ]

    def _feed(self, piece: bytes) -> bytes:
        data, at, decoded = self._unread + piece, 0, []
        while at < len(data):
            if not self._in_string:
                at = self._find_string(data, at)
                continue
            end, closed = string_end(data, at)
            if self._field not in self._file_names:
                self._note(data[at:end])
            elif self._decoder or closed or end - at >= HEAD_BYTES:
                decoded += self._decode(data, at, end, closed)
            else:
                break  # Too little is here to tell a data URI by.
            at = end + closed
            if not closed:
                break
            self._note(b'"')
            self._in_string, self._end = False, len(self._outline)
        self._unread = data[at:]
        return b"".join(decoded)

    def _find_string(self, data: bytes, start: int) -> int:
        quote = data.find(b'"', start)
        syntax = data[start:] if quote < 0 else data[start:quote]
        self._syntax_bytes += len(syntax)
        if self._syntax_bytes > MAX_SYNTAX_BYTES:
            raise _bad_json("it is too long for one object of plain values")
        self._note(syntax)
        if quote < 0:
            return len(data)
        self._open_string()
        return quote + 1

    def _note(self, text: bytes) -> None:
        self._outline += text
        if len(self._outline) > MAX_OUTLINE_BYTES:
            message = f"apart from its files, the body is over {MAX_OUTLINE_BYTES} bytes"
            # Most likely it is a file under a wrong name.
            if self._in_string and self._field is not None:
                raise bad_field(self._field, f"is not one for a file, and {message}")
            raise GatewayError(Cause.TOO_LARGE, message)

    def _open_string(self) -> None:
        self._strings += 1
        if self._strings > 2 * MAX_PARTS:
            raise _bad_json(f"it has more than {MAX_PARTS} fields")
        self._field = self._key()
        self._in_string, self._start = True, len(self._outline)
        self._note(b'"')

    def _key(self) -> str | None:
        """The key of the value that begins here."""
        if not _COLON.fullmatch(self._outline, self._end):
            return None
        try:
            return str(json.loads(self._outline[self._start : self._end]))
        except ValueError:
            return None  # The whole is refused at its end.

    def _decode(self, data: bytes, start: int, end: int, closed: bool) -> list[bytes]:
        assert self._field is not None
        if self._decoder is None:
            self._decoder, self._contents = Decoder(), Contents(self._contents.end)
        pieces = self._decoder.feed(data, start, end)
        if closed:
            pieces.append(self._decoder.finish())
        for piece in pieces:
            self._contents.add(piece)
        if closed:
            self._files[self._field], self._decoder = self._contents.part(self._field, ""), None
        return pieces


def _bad_json(fault: str) -> GatewayError:
    return GatewayError(Cause.BAD_REQUEST, f"the body cannot be read as JSON: {fault}")
