"""What the rewriter found, and the changes to the reply's text that follow from it.

The text holds an empty string in place of each value that was taken out. What becomes of a value
is settled when its object closes, since keys that come later can matter.
"""

import json
import re
from collections import defaultdict
from typing import NamedTuple, Protocol, cast

from hairproxy.exchange import Document
from hairproxy.images.rules import Place
from hairproxy.images.syntax import check_json

# An unchanged text that is longer is handed over as the bytearray that it was gathered in.
_COPIED_BYTES = 1 << 16

_ALL_TAKEN = re.compile(rb'\s*+(?:""|null|\[(?>\s*+(?:""|null)\s*+,?)*+\s*\])\s*')
_LIST_OF_STRINGS = re.compile(rb'\s*+\[(?>[\s,]++|null|"[^"\\]*+(?>\\.[^"\\]*+)*+")*+\]\s*')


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

    @property
    def has_image(self) -> bool:
        return any(taken.image is not None for taken in self.taken)

    def value(self, text: bytearray) -> tuple[int, int]:
        """Where the value starts and ends."""
        return max(text.find(b":", self.key_end, self.end) + 1, self.key_end), self.end


class Edit(NamedTuple):
    start: int
    end: int
    replacement: bytes | Image


class Edits:
    def __init__(self, strict: bool) -> None:
        self.text = bytearray()
        self.held_bytes = 0
        self.restored_bytes = 0
        self._strict = strict
        self._edits: list[Edit] = []
        self._restored: list[Edit] = []

    def link(self, taken: Taken, empty: bytes = b'""') -> None:
        if not taken.is_base64:
            raise taken.not_base64()
        self._release(taken)
        if taken.image is not None or empty != b'""':
            self._edits.append(Edit(taken.offset, taken.offset + 2, taken.image or empty))

    def restore(self, taken: Taken) -> None:
        if taken.text is None:
            raise Unusable(f"{taken.path} is not an image, and too long to be put back")
        if taken.image is not None:
            taken.image.discard()
        string = b"".join((b'"', *taken.text, b'"'))
        if self._strict:
            check_json(string)
        self.restored_bytes += len(string)
        self._release(taken)
        if taken.text_bytes:
            self._restored.append(Edit(taken.offset, taken.offset + 2, string))

    def _release(self, taken: Taken) -> None:
        if taken.text is not None:
            self.held_bytes -= taken.text_bytes
            taken.text = None

    def satisfied(self, members: list[Member], when: dict[str, str]) -> bool:
        last = {member.key: member for member in members if member.key in when}
        return len(last) == len(when) and all(
            _same_string(self.text[slice(*last[key].value(self.text))], value)
            for key, value in when.items()
        )

    def close_object(self, members: list[Member], parent: Member | None, cut: bool = False) -> None:
        """`cut` says that the JSON broke off inside the last member."""
        renamed: dict[str, list[Member]] = defaultdict(list)
        for member in members:
            rule = member.place.rule
            if rule is not None and self._offload(member, members, cut and member is members[-1]):
                if rule.rename:
                    member.new_key = member.place.renamed(member.key)
                if member.has_image:
                    self._set(members, rule.set)
                    if parent is not None and rule.rename_parent:
                        parent.new_key = rule.rename_parent
            if member.new_key is not None:
                renamed[member.new_key].append(member)
        if renamed:
            self._rename(renamed, members)

    def _offload(self, member: Member, members: list[Member], cut: bool) -> bool:
        """Settle the member's strings. Return whether its value was nothing but images."""
        rule = member.place.rule
        assert rule is not None
        if not member.place.takes_lists or (rule.data_uri_only and not member.taken):
            return False
        value = member.value(self.text)
        certain = not rule.when or any(taken.certain for taken in member.taken)
        wanted = certain or self.satisfied(members, rule.when)
        if wanted and _ALL_TAKEN.fullmatch(self.text, *value):
            for taken in member.taken:
                self.link(taken, b"null" if rule.rename else b'""')
            return True
        if not member.taken:
            return False
        in_place = wanted and not self._strict
        listed = in_place and (cut or _LIST_OF_STRINGS.fullmatch(self.text, *value))
        for taken in member.taken:
            if listed or (in_place and taken.text is None):
                self.link(taken)
            else:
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
            if theirs[key] and kept.place.rule is not None and not kept.has_image:
                kept = theirs[key][-1]
            else:
                self._edits.append(Edit(kept.key_start, kept.key_end, _key_text(key)))
            dropped += (member for member in ours + theirs[key] if member is not kept)
        # A dropped member takes the comma after it along, or at the object's end the one before.
        tail = members[-1].end if self.text.startswith(b"}", members[-1].end) else -1
        for member in sorted(dropped, key=lambda member: -member.start):
            if member.end == tail:
                tail = member.start - 1
                self._edits.append(Edit(tail, member.end, b""))
            else:
                self._edits.append(Edit(member.start, member.end + 1, b""))

    def apply(self, only_with_images: bool = False) -> tuple[Document, list[Image]]:
        """`only_with_images` keeps a text as it came if it has none, its empty values too."""
        edits = self._edits
        if only_with_images and all(isinstance(edit.replacement, bytes) for edit in edits):
            edits = []
        edits = sorted(edits + self._restored, key=lambda edit: (edit.start, -edit.end))
        if not edits:
            large = len(self.text) > _COPIED_BYTES
            return Document(cast(bytes, self.text) if large else bytes(self.text), []), []
        text, done, size = memoryview(self.text), 0, 0
        parts: list[bytes | memoryview] = []
        links: list[tuple[int, str]] = []
        images: list[Image] = []
        for start, end, replacement in edits:
            if start < done:  # It lies in a member that was dropped.
                if not isinstance(replacement, bytes):
                    replacement.discard()
                continue
            size += start - done
            if not isinstance(replacement, bytes):
                links.append((size + 1, replacement.name))
                images.append(replacement)
                replacement = b'""'
            parts += (text[done:start], replacement)
            size += len(replacement)
            done = end
        parts.append(text[done:])
        return Document(b"".join(parts), links), images


def _key_text(key: str) -> bytes:
    return json.dumps(key, ensure_ascii=False).encode("utf-8", "backslashreplace")


def _same_string(written: bytearray, expected: str) -> bool:
    try:
        return written.lstrip().startswith(b'"') and json.loads(written) == expected
    except ValueError:
        return False
