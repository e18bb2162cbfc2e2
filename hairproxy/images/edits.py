"""What the rewriter found, and the changes to the reply's text that follow from it.

The text holds an empty string in place of each value that was taken out. What becomes of a value
is settled when its object closes, since keys that come later can matter.
"""

import json
import re
from collections import defaultdict
from typing import NamedTuple, Protocol

import msgspec

from hairproxy.exchange import Document
from hairproxy.images.rules import Place

_LIST_OF_TAKEN = re.compile(rb'\[(?>\s*+(?:""|null)\s*+,?)*+\s*\]')


class Unusable(Exception):
    """The reply cannot be passed on. The text says why, and quotes no value from it."""


class Image(Protocol):
    name: str

    def add(self, piece: bytes) -> None: ...

    def finish(self) -> None: ...

    def discard(self) -> None: ...


class Taken:
    """A string that was taken out of the text at `offset`."""

    def __init__(self, offset: int, path: str, certain: bool) -> None:
        self.offset = offset
        self.path = path
        self.certain = certain
        self.image: Image | None = None
        self.is_base64 = True
        # The text as it came, kept while it may yet have to be put back.
        self.text: list[bytes | memoryview] | None = None if certain else []
        self.text_bytes = 0

    def not_base64(self) -> Unusable:
        return Unusable(f"{self.path} is not base64")


class Member:
    """A member of an object. It runs from `start` up to the comma or brace at `end`."""

    end = 0

    def __init__(self, key: str, place: Place, start: int, key_start: int, key_end: int) -> None:
        self.key = key
        self.place = place
        self.start = start
        self.key_start = key_start
        self.key_end = key_end
        self.taken: list[Taken] = []
        # The key that a rule for something inside the value gives this member.
        self.new_key: str | None = None

    def value(self, text: bytearray) -> bytes:
        return bytes(text[text.index(b":", self.key_end) + 1 : self.end].strip())


class Edit(NamedTuple):
    start: int
    end: int
    replacement: bytes | Image


class Edits:
    def __init__(self) -> None:
        self.text = bytearray()
        self.held_bytes = 0
        self.restored_bytes = 0
        self._edits: list[Edit] = []

    def link(self, taken: Taken, empty: bytes = b'""') -> None:
        if not taken.is_base64:
            raise taken.not_base64()
        self._settle(taken, taken.image or empty)

    def restore(self, taken: Taken) -> None:
        if taken.text is None:
            raise Unusable(f"{taken.path} is not an image, and too long to be put back")
        if taken.image is not None:
            taken.image.discard()
        string = b"".join((b'"', *taken.text, b'"'))
        check_json(string)
        self.restored_bytes += len(string)
        self._settle(taken, string)

    def _settle(self, taken: Taken, replacement: bytes | Image) -> None:
        if taken.text is not None:
            self.held_bytes -= taken.text_bytes
            taken.text = None
        self._edits.append(Edit(taken.offset, taken.offset + 2, replacement))

    def satisfied(self, members: list[Member], when: dict[str, str]) -> bool:
        last = {member.key: member for member in members if member.key in when}
        return len(last) == len(when) and all(
            _same_string(last[key].value(self.text), value) for key, value in when.items()
        )

    def close_object(self, members: list[Member], parent: Member | None) -> None:
        renamed: dict[str, list[Member]] = defaultdict(list)
        for member in members:
            if member.place.rule is not None and self._offload(member, members):
                rule = member.place.rule
                if rule.rename:
                    member.new_key = member.place.renamed(member.key)
                if _has_image(member):
                    self._set(members, rule.set)
                    if parent is not None and rule.rename_parent:
                        parent.new_key = rule.rename_parent
            if member.new_key is not None:
                renamed[member.new_key].append(member)
        if renamed:
            self._rename(renamed, members)

    def _offload(self, member: Member, members: list[Member]) -> bool:
        rule = member.place.rule
        assert rule is not None
        if not member.place.takes_lists or (rule.data_uri_only and not member.taken):
            return False
        value = member.value(self.text)
        fits = value in (b'""', b"null") or _LIST_OF_TAKEN.fullmatch(value) is not None
        certain = any(taken.certain for taken in member.taken)
        if fits and (certain or self.satisfied(members, rule.when)):
            for taken in member.taken:
                self.link(taken, b"null" if rule.rename else b'""')
            return True
        for taken in member.taken:
            self.restore(taken)
        member.taken = []
        return False

    def _set(self, members: list[Member], values: dict[str, str]) -> None:
        for member in members if values else ():
            if member.key in values:
                value = b":" + json.dumps(values[member.key]).encode()
                self._edits.append(Edit(member.key_end, member.end, value))

    def _rename(self, renamed: dict[str, list[Member]], members: list[Member]) -> None:
        """Each new key stands once: ours if we stored an image, else the worker's own."""
        theirs: dict[str, list[Member]] = defaultdict(list)
        for member in members:
            if member.new_key is None and member.key in renamed:
                theirs[member.key].append(member)
        dropped: list[Member] = []
        for key, ours in renamed.items():
            kept = ours[-1]
            if theirs[key] and kept.place.rule is not None and not _has_image(kept):
                kept = theirs[key][-1]
            else:
                self._edits.append(Edit(kept.key_start, kept.key_end, _key_text(key)))
            dropped += (member for member in ours + theirs[key] if member is not kept)
        # A dropped member takes the comma after it along, or at the object's end the one before.
        tail = members[-1].end if self.text[members[-1].end] == ord("}") else -1
        for member in sorted(dropped, key=lambda member: -member.start):
            if member.end == tail:
                tail = member.start - 1
                self._edits.append(Edit(tail, member.end, b""))
            else:
                self._edits.append(Edit(member.start, member.end + 1, b""))

    def apply(self) -> tuple[Document, list[Image]]:
        text, done = memoryview(self.text), 0
        output = bytearray()
        links: list[tuple[int, str]] = []
        images: list[Image] = []
        self._edits.sort(key=lambda edit: (edit.start, -edit.end))
        for start, end, replacement in self._edits:
            if start < done:  # It lies in a member that was dropped.
                if not isinstance(replacement, bytes):
                    replacement.discard()
                continue
            output += text[done:start]
            if isinstance(replacement, bytes):
                output += replacement
            else:
                links.append((len(output) + 1, replacement.name))
                images.append(replacement)
                output += b'""'
            done = end
        output += text[done:]
        return Document(bytes(output), links), images


def _has_image(member: Member) -> bool:
    return any(taken.image is not None for taken in member.taken)


def _key_text(key: str) -> bytes:
    return json.dumps(key, ensure_ascii=False).encode("utf-8", "backslashreplace")


def _same_string(written: bytes, expected: str) -> bool:
    try:
        return written.startswith(b'"') and json.loads(written) == expected
    except ValueError:
        return False


class _Envelope(msgspec.Struct):
    code: msgspec.Raw = msgspec.Raw(b"")


_STARTS_AS_OBJECT = re.compile(rb"\s*\{")
_as_envelope = msgspec.json.Decoder(_Envelope).decode
_as_anything = msgspec.json.Decoder(msgspec.Raw).decode
# Real JSON writers emit these, and the checker refuses them. Each stand-in is valid in exactly
# the places where its original would be.
_STAND_INS = (
    (b"-Infinity", b"[]"),
    (b"Infinity", b"[]"),
    (b"NaN", b"[]"),
    (b"\\ud", b"\\u0"),
    (b"\\uD", b"\\u0"),
)


def check_json(text: bytes | bytearray, lenient: bool = False) -> int | None:
    """Raise unless the text is JSON. Return its top-level `code`, if that is a small integer."""
    text = text.removeprefix(b"\xef\xbb\xbf") if text[:1] == b"\xef" else text
    try:
        if not _STARTS_AS_OBJECT.match(text):
            _as_anything(text)
            return None
        code = bytes(_as_envelope(text).code)
        return int(code) if code.isdigit() and len(code) < 10 else None
    except msgspec.DecodeError as error:
        if lenient:
            raise Unusable(f"the reply is not JSON ({error})") from None
    for original, stand_in in _STAND_INS:
        text = text.replace(original, stand_in)
    return check_json(text, lenient=True)
