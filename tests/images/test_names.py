import io

from PIL import Image
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.images.names import OURS, new_name


class Extensions(SynchronousTestCase):
    def test_they_come_from_the_bytes(self):
        samples = {"mp4": b"\0\0\0\x20ftypisom\0\0\x02\0isomiso2avc1mp41"}
        for extension, kind in (("png", "PNG"), ("jpg", "JPEG"), ("webp", "WEBP"), ("gif", "GIF")):
            Image.new("RGB", (4, 4)).save(file := io.BytesIO(), kind)
            samples[extension] = file.getvalue()
        for extension, content in samples.items():
            self.assertEqual(OURS.fullmatch(new_name(content))[0][37:], extension)

    def test_anything_that_a_browser_could_run_is_bin(self):
        for content in (b"<svg xmlns='x'/>", b"<!doctype html>", b"%PDF-1.7", b"x"):
            self.assertEqual(new_name(content)[37:], "bin")
