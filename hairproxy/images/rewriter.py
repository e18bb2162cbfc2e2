"""Takes images out of a JSON reply as it arrives, in chunks cut anywhere. It does no I/O.

Everything that no rule names is carried over as the bytes it came in. A regular expression passes
over what cannot matter, and only the rest is walked token by token.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from hairproxy.config.schema import KIB, MIB, Rule
from hairproxy.exchange import Document
from hairproxy.images.decoder import HEAD_BYTES, Decoder, NotBase64, is_data_uri
from hairproxy.images.edits import Edits, Image, Member, Taken, Unusable
from hairproxy.images.judge import is_image, is_prose
from hairproxy.images.rules import SKIP_DEPTH, Place, RuleSet, Tentative
from hairproxy.images.syntax import NotJson, check_json, string_end

MAX_DEPTH = 500
MAX_KEY_BYTES = 64 * KIB
MAX_IMAGES = 100_000
# Text that may have to be put back, because what decides about it comes later in the reply.
MAX_HELD_BYTES = 8 * MIB

_TOKEN = re.compile(rb'["\[\]{},]')
_NEXT_DOCUMENT = re.compile(rb"[\s\x1e\xef\xbb\xbf]*+(?:[\[{]|\Z)")
_QUOTE, _COMMA, _OPEN_OBJECT, _OPEN_LIST = b'",{['


class Rewritten(NamedTuple):
    document: Document
    images: list[Image]
    code: int | None


class _Frame:
    """An object or a list that is open."""

    def __init__(self, place: Place, is_object: bool, start: int, owner: Member | None) -> None:
        self.place = place
        self.is_object = is_object
        self.owner = owner
        self.item_start = start
        self.members: list[Member] = []
        self.member: Member | None = None
        self.item_place = place if is_object else place.enter(None)
        # A list under a key that a rule names: its strings are images if it holds nothing else.
        self.lists_images = not is_object and owner is not None and place.takes_lists


class Rewriter:
    """Unless it is `strict`, it passes on whatever is no image or no JSON, as it came."""

    def __init__(
        self,
        rules: RuleSet,
        new_image: Callable[[bytes], Image],
        max_text_bytes: int,
        strict: bool = True,
    ) -> None:
        """`new_image` is given an image's first bytes, to name it by."""
        self._root = rules.root
        self._new_image = new_image
        self._max_text_bytes = max_text_bytes
        self._strict = strict
        self._edits = Edits(strict)
        self._text = self._edits.text
        self._frames: list[_Frame] = []
        self._carry = b""
        self._at_item = self._in_string = self._linked_at_once = self._given_up = False
        self._awaiting_head = False
        self._images = 0
        self._taking: tuple[Taken, Decoder] | None = None
        self._head = b""

    @property
    def held_bytes(self) -> int:
        """The text so far, and the strings that are kept for putting back."""
        kept = self._edits.held_bytes + self._edits.restored_bytes
        return len(self._text) + kept + len(self._carry) + len(self._head)

    @property
    def between_documents(self) -> bool:
        """Whether all that was opened has been closed."""
        return not (self._frames or self._in_string or self._given_up)

    def feed(self, data: bytes) -> None:
        if self._carry:
            data = self._carry + data
        used = 0 if self._given_up else self._scan(data)
        if self._given_up:
            self._text += data[used:]
            used = len(data)
        self._carry = data[used:]
        if len(self._text) + self._edits.restored_bytes > self._max_text_bytes:
            raise Unusable(f"the reply has over {self._max_text_bytes} bytes apart from images")

    def finish(self) -> Rewritten:
        try:
            if not self.between_documents:
                raise NotJson("is not JSON (it ends too soon)")
            code = check_json(self._text)
        except NotJson as error:
            if self._strict:
                raise Unusable(f"the reply {error}") from None
            return self.finish_unchecked()
        return Rewritten(*self._edits.apply(), code)

    def finish_unchecked(self) -> Rewritten:
        """Finish a text that need not be JSON. Without an image, it stays as it came."""
        head = self._carry[1:] if self._awaiting_head else b""
        if self._taking is not None or (head and is_image(head[: string_end(head, 0)[0]], False)):
            raise Unusable(f"{self._path()} is cut off")
        self._close_frames()
        self._text += self._carry
        self._carry = b""
        return Rewritten(*self._edits.apply(only_with_images=True), None)

    def _give_up(self, error: NotJson) -> None:
        if self._strict or self._taking is not None:
            raise Unusable(f"the reply {error}") from None
        self._given_up = True
        self._awaiting_head = False
        self._close_frames()

    def _close_frames(self) -> None:
        """Settle the strings that were taken from objects which will never close."""
        while self._frames:
            frame = self._frames.pop()
            last = frame.member
            if last is not None and (
                last.new_key or any(one.image or not one.is_base64 for one in last.taken)
            ):
                last.end = last.end or len(self._text)
            elif last is not None:
                frame.members.pop()
                last = None
            self._edits.close_object(frame.members, frame.owner, cut=last is not None)

    def _scan(self, data: bytes) -> int:
        """Return how much of the data was used; the rest needs more to follow it."""
        text, frames, position = self._text, self._frames, 0
        try:
            while position < len(data):
                if self._taking is not None or self._in_string:
                    end, closed = string_end(data, position)
                    if self._taking is not None:
                        self._take(data, position, end, closed)
                    else:
                        text += data[position : end + closed]
                        self._in_string = not closed
                    if not closed:
                        return end
                    position = end + 1
                    continue
                if not frames and not self._strict:
                    if not _NEXT_DOCUMENT.match(data, position):
                        raise NotJson("is not JSON")
                elif self._at_item:
                    self._at_item = False
                    frame = frames[-1]
                    if not frame.lists_images and len(frames) <= MAX_DEPTH - SKIP_DEPTH:
                        skipped = frame.place.skip.match(data, position)
                        assert skipped is not None
                        text += skipped[0]
                        position = skipped.end()
                    frame.item_start = len(text)
                token = _TOKEN.search(data, position)
                if token is None:
                    text += data[position:]
                    break
                at = token.start()
                text += data[position:at]
                position = at
                if data[at] != _QUOTE:
                    position += 1
                    self._punctuation(data[at])
                elif (position := self._string(data, at)) == at:
                    return at
        except NotJson as error:
            self._give_up(error)
            return position
        return len(data)

    def _punctuation(self, mark: int) -> None:
        text, frames = self._text, self._frames
        text.append(mark)
        if mark in (_OPEN_OBJECT, _OPEN_LIST):
            if len(frames) >= MAX_DEPTH:
                raise NotJson(f"is nested over {MAX_DEPTH} deep")
            owner = frames[-1].member if frames else None
            frames.append(_Frame(self._value_place(), mark == _OPEN_OBJECT, len(text), owner))
            self._at_item = True
            return
        if not frames:
            raise NotJson("is not JSON (it has text after its end)")
        frame = frames[-1]
        if frame.member is not None:
            frame.member.end = len(text) - 1
            if text.find(b":", frame.member.key_end) < 0:
                raise NotJson("is not JSON (a key has no value)")
            frame.member = None
        if mark == _COMMA:
            self._at_item = True
        elif frames.pop().members:
            self._edits.close_object(frame.members, frame.owner)

    def _value_place(self) -> Place:
        if not self._frames:
            return self._root
        frame = self._frames[-1]
        return frame.item_place if frame.member is None else frame.member.place

    def _string(self, data: bytes, at: int) -> int:
        """Begin the string at `at`. Return where to go on, or `at` to wait for more."""
        frame = self._frames[-1] if self._frames else None
        if frame is not None and frame.is_object and frame.member is None:
            return self._key(frame, data, at)
        listed = frame is not None and frame.lists_images
        place = frame.place if frame is not None and listed else self._value_place()
        rule = place.rule
        if rule is not None and frame is not None:
            head = data[at + 1 : at + 1 + HEAD_BYTES]
            end, closed = string_end(head, 0)
            self._awaiting_head = not closed and len(head) < HEAD_BYTES
            if self._awaiting_head:
                return at
            if self._takes(rule, head[:end], closed):
                owner = frame.owner if listed else frame.member if place.takes_lists else None
                certain = not listed and (
                    not rule.when or self._edits.satisfied(frame.members[:-1], rule.when)
                )
                taken = Taken(len(self._text), self._path(), certain)
                if self._strict and is_prose(head[:end]):
                    taken.is_base64 = False
                if owner is not None:
                    owner.taken.append(taken)
                self._linked_at_once = owner is None
                self._taking = taken, Decoder()
                self._text += b'""'
                return at + 1
        self._text.append(_QUOTE)
        self._in_string = True
        return at + 1

    def _takes(self, rule: Rule, head: bytes, whole: bool) -> bool:
        if rule.data_uri_only and not is_data_uri(head):
            return False
        return (
            not head or (self._strict and not isinstance(rule, Tentative)) or is_image(head, whole)
        )

    def _key(self, frame: _Frame, data: bytes, at: int) -> int:
        end, closed = string_end(data, at + 1)
        if end - at > MAX_KEY_BYTES:
            raise NotJson(f"has a key of over {MAX_KEY_BYTES} bytes")
        if not closed:
            return at
        written = data[at : end + 1]
        key = written[1:-1].decode("utf-8", "replace")
        if "\\" in key:
            try:
                key = json.loads(f'"{key}"')
            except ValueError:
                raise NotJson("is not JSON (a key has a bad escape)") from None
        start = len(self._text)
        self._text += written
        place = frame.place.enter(key)
        frame.member = Member(key, place, frame.item_start, start, len(self._text))
        frame.members.append(frame.member)
        return end + 1

    def _take(self, data: bytes, start: int, end: int, closed: bool) -> None:
        assert self._taking is not None
        taken, decoder = self._taking
        self._hold(taken, memoryview(data)[start:end])
        if taken.is_base64:
            try:
                for decoded in decoder.feed(data, start, end):
                    self._store(taken, decoded, False)
                if closed:
                    self._store(taken, decoder.finish(), True)
            except NotBase64:
                if taken.certain:
                    raise taken.not_base64() from None
                if taken.image is not None:
                    taken.image.discard()
                taken.is_base64, taken.image, self._head = False, None, b""
        if closed:
            self._taking = None
            if self._linked_at_once:
                self._edits.link(taken)

    def _hold(self, taken: Taken, piece: memoryview) -> None:
        if taken.text is None:
            return
        if self._edits.held_bytes + len(piece) > MAX_HELD_BYTES:
            self._edits.held_bytes -= taken.text_bytes
            taken.text = None
        else:
            # A view keeps its whole chunk alive, so small pieces are copied.
            taken.text.append(piece if len(piece) > 64 * KIB else bytes(piece))
            taken.text_bytes += len(piece)
            self._edits.held_bytes += len(piece)

    def _store(self, taken: Taken, decoded: bytes, last: bool) -> None:
        if taken.image is None:
            decoded = self._head = self._head + decoded
            if not decoded or (len(decoded) < HEAD_BYTES and not last):
                return
            self._images += 1
            if self._images > MAX_IMAGES:
                raise Unusable(f"the reply has over {MAX_IMAGES} images")
            taken.image, self._head = self._new_image(decoded), b""
        taken.image.add(decoded)
        if last:
            taken.image.finish()

    def _path(self) -> str:
        """Where the scan is, for a log line."""
        steps = (
            "[]" if frame.member is None else f".{frame.member.key[:60]}" for frame in self._frames
        )
        return "".join(steps).lstrip(".").encode("utf-8", "backslashreplace").decode()
