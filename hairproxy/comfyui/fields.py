"""The inputs that a client may set, and the values that each of them takes."""

import math
import re
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

from hairproxy.comfyui.fileinputs import Role, names_a_file, split_annotation
from hairproxy.comfyui.jsonform import Number
from hairproxy.forms import Part, bad_field
from hairproxy.images.media import CONTENT_TYPES, extension_of

Value = str | int | float | bool

# A signed and an unsigned 64-bit number.
LEAST, MOST = -(1 << 63), (1 << 64) - 1

# ComfyUI's export writes 8.0 as 8, so only its name tells a count from a measure.
_COUNT_NAME = re.compile(
    r"(?:.*_)?(?:seed|steps?|width|height|size|length|index|count|frames|layer|colou?rs?|int)"
    r"|blur_radius|sharpen_radius|left|top|right|bottom|feather(?:ing)?|resolution|quality"
    r"|compress_level|grow_mask_by|crop_[wh]|expand"
)
_COUNT_NODE = re.compile(r"Int(?:eger)?(?![a-z])|\bint\b|INT")
_MEASURE_NODE = re.compile(r"float|percent", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][+-]?\d{1,3})?", re.ASCII)
_PLAIN_NAME = re.compile(r"\w(?:[\w -]{0,48}\w)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
# A text encoder opens the file that the next word names, even after a space.
_EMBEDDING = re.compile(r"embedding(?=:(\s*+)(\S{0,255}))", re.IGNORECASE)
_WEIGHT = re.compile(r":[\d.]+\Z")
_STARTS_A_NAME = re.compile(r"[^\W\d]|\.*[/\\]")
MOST_EMBEDDINGS = 1000
_BOOLEANS = {
    **dict.fromkeys(("true", "1", "on", "yes"), True),
    **dict.fromkeys(("false", "0", "off", "no"), False),
}
# The starts of the content types that each loader reads. A video has sound, and a GIF moves.
_READS = {
    Role.IMAGE: ("image/",),
    Role.AUDIO: ("audio/", "video/"),
    Role.VIDEO: ("video/", "image/gif", "image/webp", "image/png", "image/apng", "image/avif"),
}


class Kind(Enum):
    """The value finishes the sentence "the field takes …"."""

    WHOLE = "a whole number"
    NUMBER = "a number"
    BOOLEAN = "true or false"
    TEXT = "text"
    NAME = "a name of up to 50 letters, digits, spaces, - and _"
    IMAGE = "a picture"
    AUDIO = "a sound file"
    VIDEO = "a video"
    FILE = "a file"


class Target(NamedTuple):
    """One input that a field sets."""

    node: str
    input: str
    class_type: str
    saved: Value
    role: Role | None

    def __str__(self) -> str:
        return f"{self.node}.{self.input}"

    @property
    def takes_upload(self) -> bool:
        return self.role is not None and self.role.takes_upload

    @property
    def kind(self) -> Kind:
        if self.role is not None:
            return Kind[self.role.name] if self.takes_upload else Kind.NAME
        if isinstance(self.saved, bool):
            return Kind.BOOLEAN
        if isinstance(self.saved, str):
            return Kind.TEXT
        count = _COUNT_NAME.fullmatch(self.input.lower()) or _COUNT_NODE.search(self.class_type)
        measure = isinstance(self.saved, float) or _MEASURE_NODE.search(self.class_type)
        return Kind.WHOLE if count and not measure else Kind.NUMBER


def typed(name: str, target: Target, given: object) -> Value:
    """What the client gave for the field, as the type of the value that it replaces."""
    if isinstance(given, Part):
        raise bad_field(name, f"takes {target.kind.value}, not a file")
    value: Value | None = None
    if isinstance(given, bool):
        value = given if target.kind is Kind.BOOLEAN else None
    elif isinstance(given, str):
        value = _from_text(target, given)
    if value is None:
        raise bad_field(name, f"takes {target.kind.value}")
    if target.kind is Kind.TEXT and names_a_file(target.class_type, target.input, str(value)):
        raise bad_field(name, "must not name a file")
    if target.kind is Kind.TEXT:
        return _without_embeddings(name, str(target.saved), str(value))
    return value


def _embedding_name(found: re.Match[str]) -> str:
    return _WEIGHT.sub("", found[2].rstrip("),"))


def _without_embeddings(name: str, saved: str, text: str) -> str:
    """Only those of the saved text may load. In prose, a space before the colon disarms it."""
    allowed = {_embedding_name(found) for found in _EMBEDDING.finditer(saved)}

    def disarmed(found: re.Match[str]) -> str:
        if _embedding_name(found) in allowed:
            return found[0]
        starts_a_word = text[found.start() - 1 : found.start()] in " \n()"
        if starts_a_word and not found[1] and _STARTS_A_NAME.match(found[2]):
            raise bad_field(name, "must not name an embedding")
        return found[0] + " "

    safe, count = _EMBEDDING.subn(disarmed, text, MOST_EMBEDDINGS)
    if count == MOST_EMBEDDINGS:
        raise bad_field(name, 'has "embedding:" too often')
    return safe


def _from_text(target: Target, text: str) -> Value | None:
    match target.kind:
        case Kind.WHOLE | Kind.NUMBER:
            return _number(target, text.strip())
        case Kind.BOOLEAN:
            return _BOOLEANS.get(text.strip().lower())
        case Kind.NAME if _PLAIN_NAME.fullmatch(text):
            # The folder stays the operator's.
            return re.sub(r"[^/\\]*\Z", "", str(target.saved)) + text
        case Kind.TEXT if not _SURROGATE.search(text):
            if not isinstance(text, Number) or _NUMBER.fullmatch(text):
                return str(text)
    return None


def _number(target: Target, text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text):
        return None
    exact = Decimal(text)
    if LEAST <= exact <= MOST and exact == int(exact):
        # A float would round a long seed, in a file that has 5.0 for 5.
        if isinstance(target.saved, int) or float(exact) != exact:
            return int(exact)
    return float(exact) if target.kind is Kind.NUMBER and math.isfinite(exact) else None


def extension_for(name: str, target: Target, given: object) -> str:
    """The ending that an upload gets on the worker. The client's own is never believed."""
    if not isinstance(given, Part):
        raise bad_field(name, f"takes {target.kind.value}, which must be sent as an upload")
    if not given.size:
        raise bad_field(name, f"takes {target.kind.value}, and the upload is empty")
    found = extension_of(given.head)
    if target.role in _READS:
        if found is None or not CONTENT_TYPES[found].startswith(_READS[target.role]):
            raise bad_field(name, f"takes {target.kind.value}, and the upload is not one")
        return f".{found}"
    # A loader of other files may go by the ending, and few of those have a signature.
    saved = re.search(r"\.(\w{1,12})\Z", split_annotation(str(target.saved))[0].lower(), re.ASCII)
    if saved and not (found and saved[1] in CONTENT_TYPES):
        return saved[0]
    return f".{found}" if found else ""
