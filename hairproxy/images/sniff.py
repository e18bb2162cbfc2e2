"""Tells what a reply's body is. Workers often send JSON with no type, or with a wrong one."""

import re
from enum import Enum

from hairproxy.images.syntax import BOM, NotJson, check_json

# This many bytes always get an answer.
SNIFF_BYTES = 4096


class Body(Enum):
    JSON = "json"
    EVENTS = "events"
    LINES = "lines"
    OTHER = "other"


_LINES_TYPE = re.compile(rb"\w+/(?:x-)?(?:ndjson|jsonl|json-?lines|json-seq|stream\+json)")
_JSON_TYPE = re.compile(rb"[\w.+-]+/(?:[\w.+-]+\+)?json")
_MEDIA_TYPES = (b"image/", b"audio/", b"video/", b"model/", b"font/", b"multipart/")
_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")
# Only an object, or a list of objects or strings, can hold an image.
_OPENING = re.compile(rb"[\[\s]*+(?:\{\s*+)?")
_LINE_END = re.compile(rb"[\r\n]")


def is_json_type(content_type: bytes) -> bool:
    return _JSON_TYPE.fullmatch(content_type.partition(b";")[0].strip().lower()) is not None


def sniff(content_type: bytes, head: bytes, ended: bool = False) -> Body | None:
    """`head` is the body so far, and `ended` says that it is all. None asks for more of it."""
    label = content_type.partition(b";")[0].strip().lower()
    if label == b"text/event-stream":
        return Body.EVENTS
    if _LINES_TYPE.fullmatch(label):
        return Body.LINES
    labelled_json = is_json_type(label)
    if label.startswith(_MEDIA_TYPES) and not labelled_json:
        return Body.OTHER
    may_wait = not ended and len(head) < SNIFF_BYTES
    text = head[:SNIFF_BYTES].removeprefix(BOM).lstrip()
    if text.startswith(_FIELDS):
        return Body.EVENTS
    if may_wait and (BOM.startswith(head) or any(field.startswith(text) for field in _FIELDS)):
        return None
    return Body.JSON if labelled_json else _unlabelled(text, may_wait)


def _unlabelled(text: bytes, may_wait: bool) -> Body | None:
    opening = _OPENING.match(text)
    assert opening is not None
    if opening[0] == text and may_wait:
        return None
    if not opening[0] or not text.startswith((b'"', b"}"), opening.end()):
        return Body.OTHER
    line, *rest = _LINE_END.split(text, 1)
    if not rest:
        return None if may_wait else Body.JSON
    try:
        check_json(line)
    except NotJson:
        return Body.JSON
    # To wait for a second line would hold the first one back.
    return Body.LINES if may_wait or rest[0].strip() else Body.JSON
