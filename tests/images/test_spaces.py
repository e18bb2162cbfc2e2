"""Base64 with white space in it, and the prose that must not pass for it."""

import json
import random

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.images.edits import Unusable
from tests.images.reference import PICTURE, link, rewrite
from tests.support.properties import SEEDED
from tests.support.workers import b64

PROSE = [
    "two words",
    "NSFW content detected",
    "The Image Was Blocked",
    "CUDA OUT OF MEMORY",
    "error 500",
    "blocked ",
    "no\timage",
    "two\nwords",
    "OutOfMemoryError on GPU0",
    "this text goes here " * 300,
    "THE REQUEST WAS REFUSED " * 200,
]


def reply(written):
    return f'{{"images":["{written}"]}}'.encode()


class Spaces(SynchronousTestCase):
    @SEEDED
    @given(
        st.lists(
            st.tuples(
                st.integers(0, len(b64(PICTURE))),
                st.sampled_from([" ", "\t", "\f", "\r\n", "\\t", "\\f", "\\n", "\\u0020"]),
            ),
            max_size=8,
        ),
        st.sampled_from(["", "data:image/png;base64,", "data:image\\/png; base64 ,"]),
        st.lists(st.integers(0, 4000), max_size=6),
        st.booleans(),
    )
    def test_they_may_stand_anywhere(self, spaces, start, cuts, strict):
        text = b64(PICTURE)
        for place, space in sorted(spaces, reverse=True):
            text = text[:place] + space + text[place:]
        self.assertEqual(rewrite(reply(start + text), "a1111", cuts, strict), reply(link(PICTURE)))

    def test_bytes_of_no_known_type_may_have_them_too(self):
        for content in (random.Random(1).randbytes(300), bytes(3000)):
            text = b64(content)
            for width in (4, 8, 76):
                spaced = " ".join(text[at : at + width] for at in range(0, len(text), width))
                for strict in (True, False):
                    output = rewrite(reply(spaced), "a1111", strict=strict)
                    self.assertEqual(output, reply(link(content)))

    def test_prose_is_refused_by_a_strict_rewriter(self):
        for prose in PROSE:
            self.assertRaises(Unusable, rewrite, json.dumps({"images": [prose]}).encode(), "a1111")

    def test_prose_is_left_by_a_lenient_one(self):
        text = json.dumps({"images": PROSE}).encode()
        self.assertEqual(rewrite(text, "a1111", strict=False), text)
