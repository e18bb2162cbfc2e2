"""JSON's syntax: where a string ends, and whether a text is valid."""

import re

import msgspec

BOM = b"\xef\xbb\xbf"

_STRING_BODY = re.compile(rb'[^"\\]*+(?>\\(?:u[0-9a-fA-F]{4}|[^u])[^"\\]*+)*+')
_LONGEST_ESCAPE = len(rb"\u0000")
_QUOTE, _BACKSLASH = b'"\\'


class NotJson(Exception):
    """The text reads on from "the reply", and quotes no value from it."""


def string_end(data: bytes, start: int) -> tuple[int, bool]:
    """Find the closing quote; without one, the end of the data short of any unfinished escape."""
    quote = data.find(b'"', start)
    if quote >= 0 and (quote == start or data[quote - 1] != _BACKSLASH):
        return quote, True
    if quote < 0:
        last = data.rfind(b"\\", max(start, len(data) - _LONGEST_ESCAPE))
        if last < 0:
            return len(data), False
        if data[last - 1] != _BACKSLASH:
            start = last
    body = _STRING_BODY.match(data, start)
    assert body is not None
    end = body.end()
    if end < len(data) and data[end] == _QUOTE:
        return end, True
    if len(data) - end >= _LONGEST_ESCAPE:
        raise NotJson("is not JSON (a string has a bad escape)")
    return end, False


class _Envelope(msgspec.Struct):
    code: msgspec.Raw = msgspec.Raw(b"")


_STARTS_AS_OBJECT = re.compile(rb"\s*\{")
_as_envelope = msgspec.json.Decoder(_Envelope).decode
_as_anything = msgspec.json.Decoder(msgspec.Raw).decode
# Real JSON writers emit these, and the checker refuses them. Each stand-in is as long as its
# original, and valid in exactly the places where that would be.
_STAND_INS = (
    (b"-Infinity", b"[       ]"),
    (b"Infinity", b"[      ]"),
    (b"NaN", b"[ ]"),
    (b"\\ud", b"\\u0"),
    (b"\\uD", b"\\u0"),
)
_BLOCK_BYTES = 1 << 16
_OVERLAP = len(b"-Infinity")


def check_json(text: bytes | bytearray) -> int | None:
    """Raise unless the text is JSON. Return its top-level `code`, if that is a small integer."""
    try:
        return _code(text)
    except msgspec.DecodeError:
        pass
    # The text may be large, so it is patched where it lies and then mended.
    text = text if isinstance(text, bytearray) else bytearray(text)
    originals = []
    for start in range(0, len(text), _BLOCK_BYTES):
        span = slice(start, start + _BLOCK_BYTES + _OVERLAP)
        patched = block = bytes(text[span])
        for original, stand_in in _STAND_INS:
            patched = patched.replace(original, stand_in)
        if patched != block:
            originals.append((span, block))
            text[span] = patched
    try:
        return _code(text)
    except msgspec.DecodeError as error:
        raise NotJson(f"is not JSON ({error})") from None
    finally:
        for span, block in reversed(originals):
            text[span] = block


def _code(text: bytes | bytearray) -> int | None:
    body = memoryview(text)[len(BOM) :] if text.startswith(BOM) else text
    if not _STARTS_AS_OBJECT.match(body):
        _as_anything(body)
        return None
    written = _as_envelope(body).code
    code = bytes(written) if len(written) < 10 else b""
    return int(code) if code.isdigit() else None
