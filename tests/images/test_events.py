import json

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.images.edits import Unusable
from hairproxy.images.events import EventRewriter
from hairproxy.images.rules import PRESETS, preset
from tests.images.reference import PICTURE, Images, received, rewrite_events, sent
from tests.support.properties import SEEDED
from tests.support.workers import b64

starts = st.sampled_from(["", "\ufeff"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
cut_points = st.lists(st.integers(0, 1 << 20), max_size=10) | st.just(range(0, 9000, 3))
# What a worker sends, and what the client gets if that differs.
LINES = [
    ('{"b64_json":"IMG","n":1.10}', '{"url":"URL","n":1.10}'),
    ('{"b64\\u005Fjson":"IMG"}', '{"url":"URL"}'),
    ('{"data":[{"b64_json":"IMG"}]} tail', '{"data":[{"url":"URL"}]} tail'),
    ('{"b64_json":null}', None),
    ('{"b64_json":"s3://a/1"}', None),
    ('{"delta":"é \\"b64_json\\""}', None),
    ('{"cut', None),
    ("[DONE]", None),
    ("some words", None),
    ("", None),
]
EVENTS = [
    *((f"data: {one}\n\n", other and f"data: {other}\n\n") for one, other in LINES),
    ('event: e\nid: 1\ndata:{"b64_json":"IMG"}\n\n', 'event: e\nid: 1\ndata:{"url":"URL"}\n\n'),
    (
        'data: {\ndata:  "b64_json":\n: ping\ndata:"IMG"\nid: 2\ndata: }\n\n',
        'data: {\ndata:  "url":\n: ping\ndata:"URL"\nid: 2\ndata: }\n\n',
    ),
    ('data: {\ndata\ndata: "b64_json": null}\nretry: 5\n\n', None),
    (": keep-alive\n", None),
    ("\n", None),
]


class Properties(SynchronousTestCase):
    def check(self, start, pairs, line_end, cuts, lines):
        text = start + "".join(one for one, _ in pairs).replace("\n", line_end)
        wanted = start + "".join(other or one for one, other in pairs).replace("\n", line_end)
        self.assertEqual(rewrite_events(sent(text), cuts=cuts, lines=lines), received(wanted))

    @SEEDED
    @given(starts, st.lists(st.sampled_from(EVENTS), max_size=6), line_ends, cut_points)
    def test_each_event_is_rewritten(self, start, events, line_end, cuts):
        self.check(start, events, line_end, cuts, False)

    @SEEDED
    @given(starts, st.lists(st.sampled_from(LINES), max_size=6), line_ends, cut_points)
    def test_each_line_is_rewritten(self, start, lines, line_end, cuts):
        pairs = [(one + "\n", other and other + "\n") for one, other in lines]
        self.check(start, pairs, line_end, cuts, True)

    @SEEDED
    @given(
        st.lists(
            st.sampled_from([b"data:", b'"data":', b'"b64_json":', b"null", b"\xef\xbb\xbf"])
            | st.sampled_from([bytes([byte]) for byte in b'\r\n{}[]",\\ '])
            | st.binary(max_size=3)
        ).map(b"".join),
        st.sampled_from(sorted(PRESETS)),
        cut_points,
        st.booleans(),
    )
    def test_a_stream_without_images_is_unchanged(self, text, rules, cuts, lines):
        self.assertEqual(rewrite_events(text, rules, cuts, lines), text)


class Flow(SynchronousTestCase):
    def start(self, lines=False, limit=1 << 20):
        self.images = Images()
        self.rewriter = EventRewriter(preset("openai"), self.images.new, limit, lines)

    def feed(self, text):
        return self.images.render(self.rewriter.feed(sent(text)))

    def test_nothing_whole_is_held_back(self):
        for lines, text in (
            (False, ": ping\n"),
            (False, ":"),
            (False, "\r"),
            (False, 'data: {"b64_json":null}\r\r'),
            (False, "data: {\n\n"),
            (False, "data: [DONE]\n\n"),
            (True, " "),
            (True, '{"a":1}'),
            (True, "{oops\r"),
        ):
            self.start(lines)
            self.assertEqual((self.feed(text), self.rewriter.held_bytes), (text.encode(), 0))

    def test_an_image_goes_out_with_the_end_of_its_event(self):
        self.start()
        self.assertEqual(
            self.feed('data: {"b64_json":"IMG"}\r\r'), received('data: {"url":"URL"}\r\r')
        )

    def test_a_run_of_tokens_is_one_result(self):
        self.start()
        tokens = "".join(f"data: {json.dumps({'result': str(n)})}\n\n" for n in range(50))
        results = self.rewriter.feed(sent(f'{tokens}data: {{"b64_json":"IMG"}}\n\n{tokens}'))
        self.assertEqual([len(result.images) for result in results], [0, 1, 0])

    def test_a_large_image_is_not_held(self):
        self.start(limit=1000)
        self.rewriter.feed(b'data: {"b64_json":"')
        for _ in range(20):
            self.assertEqual(self.rewriter.feed(b64(PICTURE * 30).encode()), [])
            self.assertLess(self.rewriter.held_bytes, 100)
        self.assertGreater(len(self.images[0].content), len(PICTURE) * 599)

    def test_held_bytes_counts_an_unfinished_event(self):
        self.start()
        self.feed(f'data: {{"a":"{"x" * 1000}",\n: {"x" * 1000}')
        self.assertApproximates(self.rewriter.held_bytes, 2000, 50)

    def test_the_limit_is_for_each_event(self):
        self.start(limit=100)
        self.feed('data: {"b64_json":null}\n\n' * 50)
        self.assertRaises(Unusable, self.feed, "data: {\n" + ": ping\n" * 50)

    def test_the_last_event_needs_no_end(self):
        output = rewrite_events(sent('data: {"b64_json":"IMG",\nda'))
        self.assertEqual(output, received('data: {"url":"URL",\nda'))

    def test_fields_survive_the_loss_of_a_line(self):
        output = rewrite_events(sent('data: {"url":\nid: 7\ndata: null,"b64_json":"IMG"}\n\n'))
        self.assertEqual(output, received('data: {"url":"URL"}\nid: 7\ndata:\n\n'))

    def test_json_that_is_labelled_as_events_is_rewritten_too(self):
        self.assertEqual(rewrite_events(sent('{"b64_json":"IMG"}')), received('{"url":"URL"}'))

    def test_half_an_image_is_unusable(self):
        for ending in ("", "\n\n", '!"}\n\n'):
            self.assertRaises(Unusable, rewrite_events, sent('data: {"b64_json":"IMG' + ending))
