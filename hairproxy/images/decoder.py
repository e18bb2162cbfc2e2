"""Decodes the inside of a JSON string as base64, piece by piece. It skips only white space."""

import binascii
import contextlib
import re

import msgspec
import pybase64

# The first piece must be this long, or the whole string, for a data URI to be recognised.
HEAD_BYTES = 2048

WHITE_SPACE = b" \t\n\f\r"

_DATA_URI = re.compile(rb"data:[^,]{0,256}; {0,8}base64 {0,8},", re.IGNORECASE)
_PLAIN_SPACES = bytes.maketrans(WHITE_SPACE, b" " * len(WHITE_SPACE))
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_string = msgspec.json.Decoder(str).decode


class NotBase64(Exception):
    pass


def _unescape(text: bytes | memoryview) -> bytes:
    string = b"".join((b'"', text, b'"'))
    try:
        try:
            return _string(string).encode()
        except msgspec.DecodeError:
            # JSON forbids a raw tab or line break, but some workers write them.
            return _string(string.translate(_PLAIN_SPACES)).encode()
    except (msgspec.DecodeError, UnicodeError):
        raise NotBase64 from None


def split_head(head: bytes) -> tuple[bool, bytes]:
    """Whether a string is a base64 data URI, and its text after any such prefix.

    `head` is the start of the string as written, with no escape cut short.
    """
    if b"\\" in head:
        try:
            head = _unescape(head)
        except NotBase64:
            head = head.replace(b"\\/", b"/")
    uri = _DATA_URI.match(head)
    return (True, head[uri.end() :]) if uri else (False, head)


def is_data_uri(head: bytes) -> bool:
    return split_head(head[: head.find(b",") + 1])[0]


def decode_run(digits: bytes) -> bytes:
    """Decode digits of either alphabet, cut off anywhere."""
    digits = digits[: len(digits) - (len(digits) % 4 == 1)]
    if b"-" in digits or b"_" in digits:
        digits = digits.translate(_STANDARD_ALPHABET)
    return _strict(digits + b"=" * (-len(digits) % 4))


class Decoder:
    def __init__(self) -> None:
        self._tail: bytes | None = None
        self._plain = True

    def feed(self, data: bytes, start: int, end: int) -> list[bytes]:
        """Decode `data[start:end]`, which must not end in the middle of an escape."""
        text: bytes | memoryview = memoryview(data)[start:end]
        if self._tail is not None and self._plain:
            with contextlib.suppress(NotBase64):
                return self._decode(self._tail, memoryview(text))
        if data.find(b"\\", start, end) >= 0:
            text = _unescape(text)
        if self._tail is None:
            self._tail = b""
            if uri := _DATA_URI.match(text):
                text = text[uri.end() :]
        with contextlib.suppress(NotBase64):
            return self._decode(self._tail, memoryview(text))
        self._plain = False
        text = b"".join((self._tail, text)).translate(_STANDARD_ALPHABET, WHITE_SPACE)
        return self._decode(b"", memoryview(text))

    def _decode(self, tail: bytes, text: memoryview) -> list[bytes]:
        """Decode whole groups but the last, since only the very last may be padded."""
        first = -len(tail) % 4
        last = first + max(len(text) - first - 1, 0) // 4 * 4
        if b"\\" in bytes(text[last:]) or b"\\" in bytes(text[:first]):
            raise NotBase64
        if len(text) <= first:
            self._tail = tail + text
            return []
        groups = (tail + text[:first], text[first:last])
        if any(group[-1:] == b"=" for group in groups):
            raise NotBase64
        decoded = [_strict(group) for group in groups if group]
        self._tail = bytes(text[last:])
        return decoded

    def finish(self) -> bytes:
        tail = (self._tail or b"").translate(_STANDARD_ALPHABET, WHITE_SPACE)
        digits = tail.rstrip(b"=")
        if tail and not digits:
            raise NotBase64
        return _strict(digits + b"=" * (-len(digits) % 4))


def _strict(text: bytes | memoryview) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except binascii.Error:
        raise NotBase64 from None
