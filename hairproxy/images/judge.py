"""Tells an image from other text by the start of its string.

Many words, paths and ids are valid base64 by accident, so that alone shows nothing. Each `head`
is the start of a JSON string as written, with no escape cut short.
"""

import re

from hairproxy.images.decoder import WHITE_SPACE, decode_run, split_head
from hairproxy.images.media import extension_of

# With fewer digits than this, bytes of no known kind could be an id or a digest.
LONG_RUN = 128
_SHORTEST_MEDIA = 8
# MP3, AAC and JPEG XL have signatures of two bytes, which read as the start of a path.
_WEAK_STARTS = (b"//", b"__", b"/w", b"_w")
_SHORTEST_WEAK = 24
# No prose opens with a word as long as a line of wrapped base64.
_SHORTEST_LINE = 60

_LONG_START = re.compile(rb"[A-Za-z0-9+/_-]{%d}" % LONG_RUN)
_RUN = re.compile(rb"([A-Za-z0-9+/_ \t\n\f\r-]*+)[= \t\n\f\r]*+")
_SPACE = re.compile(b"[%b]" % WHITE_SPACE)
_MAYBE_SPACE = re.compile(rb"[\s\\]")
_DOCUMENT = re.compile(rb"(?:\xef\xbb\xbf)?\s*<[!?a-zA-Z][\s -~]{4}|%PDF-")
_PIECE = re.compile(rb"[A-Za-z0-9]+")
_WORD = re.compile(
    rb"""[0-9a-f]+ | (?=[A-F]*[0-9])[0-9A-F]+  # Numbers and digests.
    | (?!AAA|.{33})  # Zero bytes, and what is too long for a word.
      (?: [A-Z]+ | [A-Z]?[a-z]+ | (?=.*[a-z]{3})[A-Z]?[a-z]+(?:[A-Z][a-z]+)*[A-Z]{0,3} ) [0-9]*""",
    re.VERBOSE,
)


def is_image(head: bytes, whole: bool) -> bool:
    """Whether the string is an image, even a damaged one. `whole` says that it ends here."""
    declared, text = split_head(head)
    if _LONG_START.match(text) and (declared or _is_known(text[:LONG_RUN])):
        return True  # The common case, which needs no look at the rest.
    run = _RUN.match(text)
    assert run is not None
    digits = run[1].translate(None, WHITE_SPACE)
    missing = -len(digits) % 4
    if run.end() < len(text) or text.count(b"=") > missing or (whole and missing == 3):
        return len(digits) >= LONG_RUN and (declared or _is_known(digits))
    if declared or not digits:
        return bool(digits)
    return _is_known(digits) or (len(digits) >= LONG_RUN and not _reads_as_words(text))


def is_prose(head: bytes) -> bool:
    """Whether it is words with space between them, which a decoder would take."""
    if _MAYBE_SPACE.search(head, 0, _SHORTEST_LINE) is None:
        return False
    declared, text = split_head(head)
    return (
        not declared
        and b"=" not in text
        and _SPACE.search(text.rstrip(b"\r\n"), 0, _SHORTEST_LINE) is not None
        and _reads_as_words(text)
        and not is_image(head, False)
    )


def _is_known(digits: bytes) -> bool:
    content = decode_run(digits)
    if digits.startswith(_WEAK_STARTS):
        if len(content) < _SHORTEST_WEAK or _reads_as_words(digits):
            return False
    if len(content) >= _SHORTEST_MEDIA and extension_of(content) is not None:
        return True
    return _DOCUMENT.match(content) is not None


def _reads_as_words(text: bytes) -> bool:
    """Base64 changes between capitals, small letters and digits far more often than words do."""
    pieces = _PIECE.findall(text)
    in_words = sum(len(piece) for piece in pieces if _WORD.fullmatch(piece))
    return in_words * 3 > sum(map(len, pieces))
