import base64
import json
import os

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.schema import Rule
from hairproxy.images.edits import Unusable
from hairproxy.images.rewriter import MAX_DEPTH, MAX_HELD_BYTES
from hairproxy.images.rules import RuleSet
from hairproxy.images.syntax import check_json
from tests.images.reference import expected, link, rewrite
from tests.support.properties import SEEDED
from tests.support.workers import b64

HI = link(b"hi")
ENCODERS = [
    b64,
    lambda data: base64.encodebytes(data).decode(),
    lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    lambda data: f"data:image/svg+xml;charset=utf-8;base64,{b64(data)}",
]
WRITERS = [
    json.dumps,
    lambda value: json.dumps(value, ensure_ascii=False, indent="\t"),
    lambda value: json.dumps(value, separators=(",", ":")).replace("/", "\\/"),
    lambda value: json.dumps(value).replace("=", "\\u003d").replace("_", "\\u005F"),
]
contents = st.binary(max_size=40) | st.binary(min_size=3, max_size=9).map(lambda data: data * 700)
encoded = st.builds(lambda encode, data: encode(data), st.sampled_from(ENCODERS), contents)
texts = st.text('ab_"\\/{}[],: \né😀', max_size=8)
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts


def containers(children):
    image_values = encoded | st.none() | st.booleans() | st.lists(encoded | st.none() | st.just(7))
    image = st.tuples(st.sampled_from(["a_base64", "b_base64", '"_base64']), image_values)
    other = st.tuples(texts | st.sampled_from(["a_url", "b_url", "data", "base64"]), children)
    return st.lists(children, max_size=4) | st.lists(image | other, max_size=5).map(dict)


values = st.recursive(leaves, containers, max_leaves=12)
cut_points = st.lists(st.integers(0, 1 << 20), max_size=12)


def no_repeats(pairs):
    assert len(pairs) == len(dict(pairs)), pairs
    return dict(pairs)


class Properties(SynchronousTestCase):
    @SEEDED
    @given(containers(values), values, st.sampled_from(WRITERS), cut_points)
    def test_it_agrees_with_a_plain_reference(self, data, outside, write, cuts):
        text = write({"before": outside, "data": data}).encode()
        output = rewrite(text, cuts=cuts)
        self.assertEqual(json.loads(output, object_pairs_hook=no_repeats), expected(text))
        self.assertEqual(output, rewrite(text, cuts=range(min(len(text), 300))))

    @SEEDED
    @given(
        containers(values),
        st.integers(0, 1 << 20),
        st.sampled_from([b"", *map(str.encode, '",:[]{}\\')]),
        cut_points,
    )
    def test_damaged_json_is_unusable(self, data, place, damage, cuts):
        text = json.dumps({"data": data}).encode()
        place %= len(text)
        text = text[:place] + damage + text[place + 1 :]
        try:
            json.loads(text)
        except ValueError:
            self.assertRaises(Unusable, rewrite, text, cuts=cuts)


class Case(SynchronousTestCase):
    def check(self, text, wanted=None, rules="suffix"):
        wanted = (wanted or text).replace("URL", HI).encode()
        for cuts in ((), range(min(len(text), 1000))):
            self.assertEqual(rewrite(text.encode(), rules, cuts), wanted)

    def check_data(self, text, wanted=None):
        self.check(f'{{"data":{text}}}', wanted and f'{{"data":{wanted}}}')


class Suffix(Case):
    def test_other_values_keep_their_text(self):
        for value in (
            "1.10",
            "-0E+01",
            "9" * 5000,
            "NaN",
            "[-Infinity, Infinity]",
            '"\\ud800\\u00E9"',
            '{"":1 ,"":2}',
        ):
            self.check_data(
                f'{{"v" : {value}, "x_base64":\n"aGk="}}', f'{{"v" : {value}, "x_url":\n"URL"}}'
            )
        self.check('\ufeff{"x_base64": "aGk=", "meta": {"data": {"x_base64": "aGk="}}}')
        self.check('[{"data": {"x_base64": "aGk="}}]')

    def test_empty_listed_and_other_values(self):
        self.check_data(
            '{"a_base64":null,"b_base64":"","c_base64":[]}',
            '{"a_url":null,"b_url":null,"c_url":[]}',
        )
        self.check_data('{"a_base64":["aGk", "", null]}', '{"a_url":["URL", null, null]}')
        self.check_data(
            '{"use_base64":true,"n_base64":3,"m_base64":["aGk=","?\\"",1],"l_base64":[["aGk="]]}'
        )
        self.check_data('{"o_base64":{"i_base64":"aGk="}}', '{"o_base64":{"i_url":"URL"}}')

    def test_the_url_key_stands_once(self):
        self.check_data('{"x_url":"w","x_base64":"aGk="}', '{"x_url":"URL"}')
        self.check_data(
            '{"x_base64":"aGk=","x_url":{"y_base64":"aGk="},"x_url":1}', '{"x_url":"URL"}'
        )
        self.check_data('{"x_base64":null,"n":1,"x_url":"w"}', '{"n":1,"x_url":"w"}')
        self.check_data('{"x_url":"w","x_base64":""}', '{"x_url":"w"}')
        self.check_data('{"x_base64":"AAAA","x_base64":"aGk="}', '{"x_url":"URL"}')

    def test_text_that_is_not_base64(self):
        for value in (
            "a",
            "two words.",
            "aGk=aGk=",
            "====",
            "é",
            "aG\\\\k",
            "http://h/a.png",
            "data:text/plain,hi",
        ):
            for written in (f'"{value}"', f'["{value}"]', f'"{"A" * 4000}{value}"'):
                text = f'{{"data": {{"r": [{{"x_base64": {written}}}]}}}}'.encode()
                for cuts in ((), range(len(text))):
                    error = self.assertRaises(Unusable, rewrite, text, cuts=cuts)
                    self.assertIn("data.r[].x_base64", str(error))

    def test_nesting(self):
        depth = MAX_DEPTH - 1
        self.check_data("[" * depth + "]" * depth)
        self.assertRaises(Unusable, self.check_data, "[" + "[" * depth + "]" * depth + ",1]")

    def test_the_business_code(self):
        texts = (
            b'{"a": NaN, "code": 1007}',
            b'{"data": {"code": 1007}}',
            b"[1007]",
            b'{"code": 1.5}',
        )
        self.assertEqual([check_json(text) for text in texts], [1007, None, None, None])


class Presets(Case):
    def test_openai(self):
        text = '{"data":[{"b64_json":"aGk=","url":null},{"url":"w","b64_json":null}],'
        text += '"b64_json":"aGk="}'
        self.check(text, '{"data":[{"url":"URL"},{"url":"w"}],"b64_json":"aGk="}', "openai")

    def test_a1111(self):
        rest = ',"parameters":{"images":["aGk="]},"info":"aGk="}'
        self.check(
            '{"images":["aGk=",{"a":"aGk="},"aGk"]' + rest,
            '{"images":["URL",{"a":"aGk="},"URL"]' + rest,
            "a1111",
        )

    def test_cog(self):
        uri = '"data:image\\/png;base64,aGk="'
        text = '{"input":{"i":%s},"output":{"a":[%s,"aGk=","data: 1, 2"],"b":%s}}'
        self.check(text % (uri, uri, uri), text % (uri, '"URL"', '"URL"'), "cog")
        self.check(f'{{"output":{uri}}}', '{"output":"URL"}', "cog")

    def test_runpod_whichever_key_comes_first(self):
        kept = '{"data":"https://h/a.png","type":"s3_url"},{"type":"text","data":"aGk="},{"data":"aGk="}'
        text = '{"output":{"images":[{"type":"%s","data":"%s"},{"data":"%s","type":"%s"},%s]}}'
        before, after = (
            ("base64", "aGk=", "aGk=", "base64", kept),
            ("s3_url", "URL", "URL", "s3_url", kept),
        )
        self.check(text % before, text % after, "runpod")

    def test_runpod_with_a_value_too_long_to_hold(self):
        content = os.urandom(MAX_HELD_BYTES)
        text = b'{"output":{"images":[{"data":"%b","type":"base64"}]}}' % base64.b64encode(content)
        self.assertTrue(link(content).encode() in rewrite(text, "runpod"))
        self.assertRaises(Unusable, rewrite, text.replace(b'"base64"', b'"other"'), "runpod")

    def test_gemini_plain_and_streamed(self):
        reply = '{"candidates":[{"content":{"parts":[{"text":"aGk="},'
        reply += '{"%s":{"mimeType":"image/png","%s":"%s"}}]}}]}'
        before, after = (
            reply % ("inlineData", "data", "aGk="),
            reply % ("fileData", "fileUri", "URL"),
        )
        self.check(before, after, "gemini")
        self.check(f"[{before},{before}]", f"[{after},{after}]", "gemini")

    def test_rules_of_ones_own(self):
        rules = RuleSet([Rule("out.*.*B64", rename="*Link"), Rule("**.thumb"), Rule("map.*")])
        text = '{"out":{"k":{"a%s":"%s"},"bB64":"aGk="},"z":[[{"thumb":"%s"}]],'
        text += '"map":{"n":1,"m":"%s","e":""}}'
        self.check(text % ("B64", *["aGk="] * 3), text % ("Link", *["URL"] * 3), rules)
