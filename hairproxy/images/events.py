"""Takes images out of server-sent events or lines of JSON as they arrive. It does no I/O.

Only a JSON value that is still open is held. Whole events in which no rule could find anything
are passed over without being parsed.
"""

import re
from collections.abc import Callable

from hairproxy.exchange import Document
from hairproxy.images.edits import Image, Unusable
from hairproxy.images.rewriter import Rewriter, Rewritten
from hairproxy.images.rules import RuleSet
from hairproxy.images.syntax import BOM

_FIELD = re.compile(rb"(?:%b)?(data:)?" % BOM)
_WHOLE_FIELDS = (b"data:", BOM + b"data:")
_BLANKS = re.compile(rb"[ \t\x1e]*")
# A character that a rule's key may have, written as an escape.
_HIDDEN_LETTER = re.compile(rb"\\u00(?:2[4d]|3[0-9a]|[4-7])")
_ONLY_DATA = re.compile(rb"\s*data:")
_CR, _LF = b"\r\n"


class _Value:
    """A JSON value on one or more `data:` lines. Its rewriter sees a line feed for each joint."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        # What has come since its last line: the line end, and any comments and other fields.
        self.gap = bytearray()
        self._joints: list[bytes] = []
        self._joint_bytes = 0

    @property
    def framing_bytes(self) -> int:
        return self._joint_bytes + len(self.gap)

    def next_line(self) -> None:
        self._joints.append(bytes(self.gap))
        self._joint_bytes += len(self.gap)
        self.gap.clear()
        self.rewriter.feed(b"\n")

    def finish(self) -> Rewritten:
        result = self.rewriter.finish_unchecked()
        return result._replace(document=self._framed(result.document)) if self._joints else result

    def _framed(self, document: Document) -> Document:
        joints = iter(self._joints)
        text, links, done = bytearray(), [], 0
        for offset, name in (*document.links, (len(document.text), "")):
            first, *others = document.text[done:offset].split(b"\n")
            text += first
            for line in others:
                text += next(joints) + line
            links.append((len(text), name))
            done = offset
        # An edit can take line breaks away, but the fields that stood in them must stay.
        text += b"".join(joint for joint in joints if not _ONLY_DATA.fullmatch(joint))
        return Document(bytes(text), links[:-1])


class EventRewriter:
    """It is lenient, and `max_text_bytes` is for each event. With `lines`, each line is one."""

    def __init__(
        self, rules: RuleSet, new_image: Callable[[bytes], Image], max_text_bytes: int, lines: bool
    ) -> None:
        self._rules = rules
        self._new_image = new_image
        self._max_text_bytes = max_text_bytes
        self._lines = lines
        self._event_ends = (b"\n", b"\r") if lines else (b"\n\n", b"\n\r", b"\r\r")
        # Each step reads on from a position in the data, and returns the next.
        self._step: Callable[[bytes, int], int] = self._line_start
        self._value: _Value | None = None
        self._may_continue = self._after_cr = False
        self._carry = b""
        self._signs: list[int] | None = None
        self._walk_until = -1
        self._plain: list[bytes] = []
        self._ready: list[Rewritten] = []

    @property
    def held_bytes(self) -> int:
        value = self._value
        return len(self._carry) + (value.rewriter.held_bytes + value.framing_bytes if value else 0)

    def feed(self, data: bytes) -> list[Rewritten]:
        """Return what may go out now, in order: each once its images are stored."""
        data, self._carry = self._carry + data, b""
        self._signs, self._walk_until, position = None, -1, 0
        while position < len(data):
            position = self._step(data, position)
        return self._take_ready()

    def finish(self) -> list[Rewritten]:
        self._end_value()
        self._plain.append(self._carry)
        self._carry = b""
        return self._take_ready()

    def _line_start(self, data: bytes, at: int) -> int:
        if self._after_cr:
            self._after_cr = False
            if data[at] == _LF:
                self._pass(b"\n")
                return at + 1
        if self._value is None and at > self._walk_until:
            if (end := self._plain_events_end(data, at)) > at:
                self._plain.append(data[at:end])
                return end
        rest = data[at : at + len(_WHOLE_FIELDS[1])]
        if rest not in _WHOLE_FIELDS and any(whole.startswith(rest) for whole in _WHOLE_FIELDS):
            self._carry = rest
            return len(data)
        field = _FIELD.match(data, at)
        assert field is not None
        if data[at] in (_CR, _LF):
            self._end_value()
        self._pass(field[0])
        if self._value is None:
            self._may_continue = bool(field[1]) and not self._lines
            self._step = self._value_start
        elif field[1]:
            self._value.next_line()
            self._step = self._in_value
        else:
            self._step = self._rest_of_line
        return field.end()

    def _value_start(self, data: bytes, at: int) -> int:
        blanks = _BLANKS.match(data, at)
        assert blanks is not None
        self._plain.append(blanks[0])
        at = blanks.end()
        if data.startswith((b"{", b"["), at):
            rewriter = Rewriter(self._rules, self._new_image, self._max_text_bytes, strict=False)
            self._value, self._step = _Value(rewriter), self._in_value
        elif at < len(data):
            self._step = self._rest_of_line
        return at

    def _in_value(self, data: bytes, at: int) -> int:
        assert self._value is not None
        end = _line_end(data, at)
        self._value.rewriter.feed(data[at:end])
        if self._value.rewriter.between_documents:
            self._end_value()
            self._step = self._value_start
        if end < len(data):
            if not self._may_continue:
                self._end_value()
            self._step = self._rest_of_line
        return end

    def _rest_of_line(self, data: bytes, at: int) -> int:
        end = _line_end(data, at)
        self._pass(data[at : end + 1])
        if end < len(data):
            self._after_cr, self._step = data[end] == _CR, self._line_start
        return end + 1

    def _plain_events_end(self, data: bytes, at: int) -> int:
        """The end of the whole events before the next sign of an image."""
        if self._signs is None:
            self._signs = sorted(_find_signs(data.lower(), self._rules.signs), reverse=True)
        while self._signs and self._signs[-1] < at:
            self._signs.pop()
        limit = self._walk_until = self._signs[-1] if self._signs else len(data)
        for ending in self._event_ends:
            if (found := data.rfind(ending, at, limit)) >= 0:
                at = found + len(ending)
        return at

    def _pass(self, text: bytes) -> None:
        if self._value is None:
            self._plain.append(text)
            return
        self._value.gap += text
        if self._value.framing_bytes > self._max_text_bytes:
            raise Unusable(f"an event has over {self._max_text_bytes} bytes apart from images")

    def _end_value(self) -> None:
        value, self._value = self._value, None
        if value is None:
            return
        result = value.finish()
        if result.images:
            self._end_plain()
            self._ready.append(result)
        else:
            self._plain.append(result.document.text)
        self._plain.append(bytes(value.gap))

    def _end_plain(self) -> None:
        if text := b"".join(self._plain):
            self._ready.append(Rewritten(Document(text, []), [], None))
        self._plain = []

    def _take_ready(self) -> list[Rewritten]:
        self._end_plain()
        ready, self._ready = self._ready, []
        return ready


def _line_end(data: bytes, start: int) -> int:
    end = data.find(b"\n", start)
    end = len(data) if end < 0 else end
    earlier = data.find(b"\r", start, end)
    return end if earlier < 0 else earlier


def _find_signs(text: bytes, signs: frozenset[bytes]) -> list[int]:
    places = [found.start() for found in _HIDDEN_LETTER.finditer(text)] if b"\\" in text else []
    for sign in signs:
        place = -1
        while (place := text.find(sign, place + 1)) >= 0:
            places.append(place)
    return places
