import hashlib
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from hairproxy import forms
from hairproxy.streams import Whole, read_all
from tests.comfyui.workflows import MULTIPART, WorkflowCase, multipart
from tests.support.properties import SEEDED

NEAR_BOUNDARIES = st.lists(st.sampled_from([b"\r\n", b"-", b"--X", b"\r", b"a"]), max_size=8)


class Parts(WorkflowCase):
    async def read(self, body, content_type=MULTIPART):
        self.body = await self.spool.collect(Whole(body))
        self.addCleanup(self.body.release)
        return await forms.read_parts(self.body, content_type, self.threads)

    def content(self, part):
        return self.result(read_all(part.open(self.body), 1 << 30))

    @settings(SEEDED, max_examples=100)
    @given(st.lists(NEAR_BOUNDARIES.map(b"".join), min_size=1, max_size=3), st.integers(1, 90))
    def test_each_part_is_found_wherever_the_body_is_cut(self, contents, size):
        body = multipart(*(("a", one) for one in contents))
        pieces = [body[at : at + size] for at in range(0, len(body), size)]
        with mock.patch.object(forms, "large_piece", mock.AsyncMock(side_effect=[*pieces, b""])):
            parts = self.result(self.read(body))
        self.assertEqual([self.content(part) for part in parts], contents)

    def test_a_large_file_is_hashed_in_a_thread_and_stays_in_the_spool(self):
        self.spool.set_limits(1 << 30, 1 << 30)
        content = bytes(range(256)) * 6000
        (part,) = self.result(self.read(multipart(("é", content, "ü.png"))))
        self.assertEqual((part.name, part.filename, self.content(part)), ("é", "ü.png", content))
        self.assertEqual(part.sha256, hashlib.sha256(content).hexdigest())
        self.assertEqual((self.threads.calls, self.spool.total_bytes), (3, self.body.length))

    def test_each_fault_is_named(self):
        good = multipart(("a", b"1"))
        for body, message in (
            (good[:-8], "lacks its closing boundary"),
            (b"--XX\r\nno colon\r\n\r\n", "not laid out as multipart"),
            (good.replace(b"name", b"nom"), "a part has no name"),
            (multipart(*[("a", b"")] * (forms.MAX_PARTS + 1)), "more than 256 parts"),
            (good.replace(b"Con", b"A: %b\r\n" % (b"a" * 3000) * 3 + b"Con"), "headers of a part"),
            (good.replace(b"Con", b"Content-Transfer-Encoding: base64\r\nCon"), "Encoding"),
        ):
            self.assertIn(message, self.error(self.read(body)).message)
        self.assertIn(
            "with a boundary", self.error(self.read(good, b"multipart/form-data")).message
        )
