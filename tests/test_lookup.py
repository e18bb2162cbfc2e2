import json
from urllib.parse import urlencode

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.lookup import KEPT_BYTES, FieldFinder, JsonFinder
from tests.support.properties import SEEDED

KEYS = st.sampled_from(["model", "input", "other", 'mo"del', "é"])
TEXTS = st.text('ab"\\{}[]:, é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


def found(finder, body, size=1 << 20):
    for start in range(0, len(body), size):
        finder.feed(body[start : start + size])
    return finder.value


class InJson(SynchronousTestCase):
    @SEEDED
    @given(
        st.dictionaries(KEYS, VALUES, min_size=2),
        st.sampled_from([["model"], ["input", "model"], ["é"]]),
        st.integers(1, 40),
        st.sampled_from([None, 2]),
        st.booleans(),
    )
    def test_it_agrees_with_a_parser_however_the_body_is_cut(self, body, path, size, indent, ascii):
        text, value = json.dumps(body, indent=indent, ensure_ascii=ascii).encode(), body
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        expected = str(value) if type(value) in (str, int) else None
        self.assertEqual(found(JsonFinder(path), text, size), expected)

    def test_a_key_of_that_name_deeper_down_or_inside_a_string_does_not_count(self):
        body = {"a": {"model": "x"}, "b": [{"model": "x"}], "c": '"model": "x"', "d": "model"}
        self.assertIsNone(found(JsonFinder(["model"]), json.dumps(body).encode()))

    def test_a_dotted_path(self):
        body = b'{"model": "x", "input": {"n": [1], "model": "y"}, "z": {"model": "z"}}'
        self.assertEqual(found(JsonFinder(["input", "model"]), body), "y")

    def test_the_last_of_a_repeated_key_counts_however_it_is_spelt(self):
        body = rb'{"model": "first", "mod\u0065l": "last"}'
        self.assertEqual(found(JsonFinder(["model"]), body), "last")

    def test_of_a_huge_value_only_the_start_is_kept(self):
        value = found(JsonFinder(["model"]), b'{"model": "%b"}' % (b"m" * 100_000), 1000)
        self.assertTrue(KEPT_BYTES // 2 < len(value) < 2 * KEPT_BYTES)


class InAForm(SynchronousTestCase):
    @SEEDED
    @given(st.lists(st.tuples(KEYS | st.just("a_model"), TEXTS), max_size=5), st.integers(1, 20))
    def test_it_agrees_with_a_parser_however_the_body_is_cut(self, fields, size):
        value = found(FieldFinder("model"), urlencode(fields).encode(), size)
        self.assertEqual(value, dict(fields).get("model"))
