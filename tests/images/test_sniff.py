from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.images.sniff import SNIFF_BYTES, Body, sniff
from tests.support.properties import SEEDED
from tests.support.workers import PNG

VAGUE_TYPES = [b"", b"text/html; charset=utf-8", b"text/plain", b"application/octet-stream"]
BODIES = [
    (b'{"images":["aGk="]}', Body.JSON),
    (b'\xef\xbb\xbf\n{\n  "a": 1\n}\n', Body.JSON),
    (b'[ {"candidates":[]}\n,{}]', Body.JSON),
    (b'["aGk="]', Body.JSON),
    (b'{"a":"' + b"x" * SNIFF_BYTES + b'"}', Body.JSON),
    (b'{"a":1}\r\n{"a":2}\r\n', Body.LINES),
    (b"data: {}\n\n", Body.EVENTS),
    (b"\xef\xbb\xbf\nevent: a\n", Body.EVENTS),
    (b": ping\n\n", Body.EVENTS),
    (b"<!doctype html>", Body.OTHER),
    (b"Once upon a time", Body.OTHER),
    (b"database is down", Body.OTHER),
    (b"[1] A footnote", Body.OTHER),
    (b"{name} is missing", Body.OTHER),
    (PNG, Body.OTHER),
    (b"", Body.OTHER),
]


class Sniff(SynchronousTestCase):
    def test_these_types_need_no_bytes(self):
        for content_type, body in (
            (b"Text/Event-Stream; charset=utf-8", Body.EVENTS),
            (b"application/x-ndjson", Body.LINES),
            (b"application/jsonl", Body.LINES),
            (b"application/stream+json", Body.LINES),
            (b"image/png", Body.OTHER),
            (b"multipart/x-mixed-replace; boundary=a", Body.OTHER),
        ):
            self.assertIs(sniff(content_type, b""), body)

    def test_a_json_type_is_believed_unless_events_follow(self):
        for content_type in (b"application/json", b" application/problem+JSON; a=b"):
            self.assertIs(sniff(content_type, b"{"), Body.JSON)
            self.assertIs(sniff(content_type, b"bad size"), Body.JSON)
            self.assertIs(sniff(content_type, b"", ended=True), Body.JSON)
            self.assertIs(sniff(content_type, b"data: {"), Body.EVENTS)

    @SEEDED
    @given(st.sampled_from(VAGUE_TYPES), st.sampled_from(BODIES), st.integers(0, 30))
    def test_an_early_answer_is_the_final_one(self, content_type, sample, size):
        text, body = sample
        self.assertIs(sniff(content_type, text, ended=True), body)
        self.assertIn(sniff(content_type, text[:size]), (None, body))

    def test_a_stream_is_known_by_its_first_piece(self):
        self.assertIs(sniff(b"text/plain", b"O"), Body.OTHER)
        self.assertIs(sniff(b"text/plain", b'{"token":"O"}\n'), Body.LINES)

    def test_one_line_that_is_the_whole_reply_is_json(self):
        self.assertIs(sniff(b"text/html", b'{"a":1}\n', ended=True), Body.JSON)

    @SEEDED
    @given(st.binary(max_size=8), st.sampled_from([b" ", b"[", b'{"', b"\n"]))
    def test_it_never_waits_for_long(self, start, filler):
        self.assertIsNotNone(sniff(b"", start + filler * SNIFF_BYTES))
