"""With strict=False, only a damaged image or a size limit makes a reply unusable."""

import json
import random
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.images.edits import Unusable
from hairproxy.images.rewriter import MAX_DEPTH, MAX_KEY_BYTES, Rewriter
from hairproxy.images.rules import PRESETS, preset
from tests.images.reference import PICTURE, Images, link, received, rewrite, sent
from tests.support.properties import SEEDED
from tests.support.workers import PNG, b64

NO_IMAGES = [
    "s3://shots/1.png",
    "https://127.0.0.1/a.png?signature=" + b64(PICTURE),
    "/tmp/outputs/abc",
    "//server/share/outputs/image1",
    "outputs/ComfyUI_00001_",
    "/workspace/ComfyUI/output/MyProject/2024-05-01" * 4,
    "C:\\out\\1.png",
    "00001.png",
    "done",
    "BMW1",
    "Qk9PSw==",
    "V1StGXR8_Z5jdHi6B-myT",
    "3f2b8c1e-7a4d-4e9b-b6a1-0c5d2e8f9a77",
    random.Random(1).randbytes(2000).hex(),
    b64(random.Random(1).randbytes(300)) + ".signature",
    "Content blocked, try again.",
    "图片生成失败",
    "\ud800",
    " ",
    "data:text/plain,hi",
    "data:image/svg+xml;utf8,<svg/>",
    "data:image/png;base64,",
    "iVBORw0KGgo==",
    "data:image/png;base64,iVBORw0KGgo...",
]
cut_points = st.lists(st.integers(0, 1 << 20), max_size=8)


class Case(SynchronousTestCase):
    def check(self, text, wanted=None, rules="a1111"):
        for cuts in ((), range(0, len(sent(text)), 7)):
            self.assertEqual(rewrite(sent(text), rules, cuts, False), received(wanted or text))


class Values(Case):
    def test_what_is_no_image_keeps_its_text_and_its_key(self):
        for value in map(json.dumps, NO_IMAGES):
            start = f'{{"data":{{"a_base64":{value},"l_base64":[{value},""],'
            self.check(start + '"b_base64":"IMG"}}', start + '"b_url":"URL"}}', "suffix")

    def test_images_in_the_same_list_are_stored(self):
        self.check('{"images":["s3://a/1","IMG","ok"]}', '{"images":["s3://a/1","URL","ok"]}')
        text = '{"data":{"x_base64":["%s","s3://a/\\"1",null,""]}}'
        self.check(text % "IMG", text % "URL", "suffix")

    def test_a_list_of_other_things_is_unchanged(self):
        self.check('{"data":{"x_base64":["IMG",1]}}', rules="suffix")

    def test_nothing_is_set_or_renamed_around_it(self):
        self.check('{"output":{"images":[{"data":"s3://a/1","type":"base64"}]}}', rules="runpod")
        text = '{"candidates":[{"content":{"parts":[{"inlineData":{"data":"gs://a/1"}}]}}]}'
        self.check(text, rules="gemini")

    def test_empty_values_are_renamed_as_ever(self):
        text, wanted = '{"a_base64":"","b_base64":null}', '{"a_url":null,"b_url":null}'
        self.check(f'{{"data":{text}}}', f'{{"data":{wanted}}}', "suffix")

    def test_small_media_documents_and_other_bytes_are_stored(self):
        for content in (PNG, b"<svg/>", b"%PDF-1.7", random.Random(1).randbytes(96), bytes(5000)):
            self.check(f'{{"images":["{b64(content)}"]}}', f'{{"images":["{link(content)}"]}}')

    def test_a_data_uri_is_stored_however_short(self):
        self.check('{"images":["data:a/b;base64,aGk="]}', f'{{"images":["{link(b"hi")}"]}}')

    def test_a_damaged_image_is_unusable(self):
        whole = b64(PICTURE)
        for ending in (
            f'{whole}!"]}}',
            f'{whole[:500]}*{whole[500:]}"]}}',
            f'{whole[:501]}"]}}',
            f'{whole[:2800]}\\uZZZZZZ"]}}',
            f'data:a/b;base64,{"A" * 500}…"]}}',
            f'{"A" * 4000}?"]}}',
            whole[:500],
            whole,
        ):
            text = f'{{"images":["{ending}'.encode()
            for cuts in ((), range(0, len(text), 7)):
                self.assertRaises(Unusable, rewrite, text, "a1111", cuts, False)


class Bodies(Case):
    def test_what_is_not_json_is_unchanged(self):
        for text in (
            "",
            "size must be a multiple of 64",
            '<html><script>x = {"images":["IMG"]}</script>',
            '"IMG',
            '{"images":["s3://a',
            '{"images":["C:\\users\\me"]}',
            '{"data":{"x_base64":null},oops}',
            "]]",
        ):
            self.check(text)
            self.check(text, rules="suffix")

    def test_images_before_the_break_become_links(self):
        for ending in (
            "",
            "]",
            ',"abc',
            '],"in',
            '],"info"}',
            '],"info":"\\uZZZZZZ"}',
            "]} and then, some",
            '],"deep":' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}",
            '],"' + "k" * (MAX_KEY_BYTES + 1) + '":1}',
        ):
            self.check('{"images":["IMG"' + ending, '{"images":["URL"' + ending)

    def test_their_keys_are_renamed_in_an_object_that_never_closes(self):
        self.check('{"data":[{"b64_json":"IMG","n', '{"data":[{"url":"URL","n', "openai")
        self.check('{"data":[{"b64_json":"IMG"', '{"data":[{"url":"URL"', "openai")
        self.check('{"data":{"x_base64":["IMG",', '{"data":{"x_base64":["URL",', "suffix")

    def test_an_image_whose_condition_never_came_is_put_back(self):
        self.check('{"output":{"images":[{"data":"IMG","ty', rules="runpod")

    def test_each_of_several_documents_is_rewritten(self):
        text = '\ufeff{"images":["%s"]}{"images":["%s"]}\r\n[1] {"images":["%s"]}\n'
        self.check(text % (("IMG",) * 3), text % (("URL",) * 3))

    def test_the_business_code_is_still_found(self):
        rewriter = Rewriter(preset("a1111"), Images().new, 100, strict=False)
        rewriter.feed(b'{"code":1007}')
        self.assertEqual(rewriter.finish().code, 1007)

    def test_the_size_limit_holds_for_other_text_too(self):
        rewriter = Rewriter(preset("a1111"), Images().new, 100, strict=False)
        self.assertRaises(Unusable, rewriter.feed, b"x" * 101)


FRAGMENTS = [*'{}[]:,"\\ x', '"images":', '"output":', '"data":', '"IMG"', '"a/b"', '""', "\\u"]


class Properties(SynchronousTestCase):
    @SEEDED
    @given(st.binary(max_size=60), st.sampled_from(sorted(PRESETS)), cut_points)
    def test_any_bytes_come_out_as_they_went_in(self, text, rules, cuts):
        self.assertEqual(rewrite(text, rules, cuts, False), text)

    @SEEDED
    @given(
        st.sampled_from(['{"images":[', '{"image":', '{"image":[', '{"images":["IMG"']),
        st.lists(st.sampled_from(FRAGMENTS), max_size=12),
        cut_points,
    )
    def test_only_whole_images_change_in_broken_json(self, start, fragments, cuts):
        text = sent(start + "".join(fragments))
        output = rewrite(text, "a1111", cuts, False)
        self.assertEqual(output.replace(received("URL"), sent("IMG")), text)


class Memory(SynchronousTestCase):
    SIZE = 2_000_000

    def fed(self, text, rules="a1111"):
        rewriter = Rewriter(preset(rules), Images().new, 1 << 26, strict=False)
        rewriter.feed(sent(text.replace("TEXT", "text. " * (self.SIZE // 6))))
        return rewriter

    def copies_made_by_finish(self, text):
        rewriter = self.fed(text)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        rewriter.finish()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / self.SIZE

    def test_unchanged_text_is_not_copied(self):
        for text in ('{"a":"TEXT"}', '\ufeff{"a":"TEXT","n":NaN}', "TEXT", '{"image":"TEXT"'):
            self.assertLess(self.copies_made_by_finish(text), 0.25, text)

    def test_changed_text_is_copied_once(self):
        self.assertLess(self.copies_made_by_finish('{"images":["IMG"],"a":"TEXT","n":NaN}'), 1.1)

    def test_held_bytes_counts_text_but_no_stored_image(self):
        held = self.fed('{"images":["IMG"],"a":"TEXT"}').held_bytes
        self.assertApproximates(held, self.SIZE, 100)

    def test_held_bytes_counts_strings_kept_for_putting_back(self):
        start = '{"output":{"images":[{"data":"IMG"'
        for ending, held in (("", True), (',"type":"x"}', True), (',"type":"base64"}', False)):
            self.assertEqual(self.fed(start + ending, "runpod").held_bytes > len(PICTURE), held)
