"""What a variant looks like. The pictures go through a real converter's process."""

import atexit
import functools
import io
import types
from unittest import mock

import psutil
import pyvips
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.schema import Variant
from hairproxy.images import converter
from hairproxy.images.converter import Converter, Unavailable, Unconvertible
from tests.support.pictures import noise, opened, raw_png, saved

FORMATS = ("webp", "jpeg", "png")
RED, BLUE, TAN = (255, 0, 0), (0, 0, 255), (200, 120, 60)


@functools.cache
def shared_converter():
    atexit.register((one := Converter()).close)
    return one


def stored(content):
    return types.SimpleNamespace(size=len(content), read=lambda at, count: content[at : at + count])


def convert(content, **settings):
    return shared_converter().convert(stored(content), Variant(**settings))


def variant(content, **settings):
    return opened(convert(content, **settings))


class Looks(SynchronousTestCase):
    def assertColour(self, image, expected, at=(2, 2), within=5):
        found = image.convert("RGBA"[: len(expected)]).getpixel(at)
        gap = max(abs(a - b) for a, b in zip(found, expected, strict=True))
        self.assertLessEqual(gap, within, (image.format, found, expected))

    def test_it_fits_the_box_and_is_never_enlarged(self):
        for box, size in (
            ({"width": 100}, (100, 75)),
            ({"height": 150}, (200, 150)),
            ({"width": 100, "height": 30}, (40, 30)),
            ({"width": 4000, "height": 4000}, (400, 300)),
            ({}, (400, 300)),
        ):
            self.assertEqual(variant(saved(Image.new("RGB", (400, 300))), **box).size, size)

    def test_a_thin_picture_keeps_a_pixel(self):
        self.assertEqual(variant(saved(Image.new("RGB", (4000, 1))), width=10).size, (10, 1))

    def test_a_side_too_long_for_webp_is_shrunk(self):
        self.assertEqual(variant(saved(Image.new("L", (20000, 2)))).width, 16383)

    def test_every_kind_to_every_format(self):
        for kind in ("png", "jpeg", "webp", "gif", "avif", "tiff"):
            for format in FORMATS:
                image = variant(
                    saved(Image.new("RGB", (64, 64), TAN), kind), width=8, format=format
                )
                self.assertEqual((image.format.lower(), image.size), (format, (8, 8)))
                self.assertColour(image, TAN)

    def test_quality(self):
        for format in ("webp", "jpeg"):
            low, high = (convert(saved(noise()), format=format, quality=q) for q in (10, 90))
            self.assertLess(len(low) * 2, len(high))

    def test_png_loses_nothing(self):
        image = variant(saved(original := noise()), format="png", quality=1)
        self.assertTrue(image.tobytes() == original.tobytes())

    def test_it_is_turned_upright_and_then_fitted(self):
        image = Image.new("RGB", (400, 200), BLUE)
        image.paste(RED, (0, 0, 200, 200))
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
        for kind in FORMATS:
            upright = variant(saved(image, kind, exif=exif), width=50)
            self.assertEqual(upright.size, (50, 100), kind)
            self.assertColour(upright, RED, (45, 5))
            self.assertColour(upright, BLUE, (5, 95))

    def test_transparency_is_kept_or_in_jpeg_laid_on_white(self):
        palette = Image.new("P", (32, 32))
        for content, kept, on_white in (
            (saved(Image.new("RGBA", (32, 32), (*RED, 128))), 128, (255, 127, 127)),
            (saved(Image.new("LA", (32, 32), (0, 128))), 128, (127, 127, 127)),
            (saved(palette, transparency=0), 0, (255, 255, 255)),
            (raw_png(4, 4, (b"\0" + b"\0\0\x80\0" * 4) * 4, 16, 4), 128, (127, 127, 127)),
        ):
            for format in ("webp", "png"):
                image = variant(content, width=8, format=format).convert("RGBA")
                self.assertApproximates(image.getpixel((2, 2))[3], kept, 1)
            self.assertColour(variant(content, width=8, format="jpeg"), on_white)

    def test_a_profile_is_applied(self):
        tagged = pyvips.Image.black(8, 8, bands=3).copy(interpretation="srgb").icc_transform("p3")
        profile = tagged.get("icc-profile-data")
        image = Image.new("RGB", (32, 32), TAN)
        p3 = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        shown = ImageCms.profileToProfile(image, p3, ImageCms.createProfile("sRGB")).getpixel(
            (0, 0)
        )
        self.assertGreater(abs(shown[0] - TAN[0]), 8)
        for format in FORMATS:
            self.assertColour(variant(saved(image, icc_profile=profile), format=format), shown)
        image.putalpha(128)
        self.assertColour(variant(saved(image, icc_profile=profile), width=8), (*shown, 128))

    def test_a_profile_that_does_not_fit_is_ignored(self):
        rgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        for mode, profile in (("RGB", b"no profile" * 30), ("L", rgb)):
            image = Image.new("RGB", (32, 32), (90, 90, 90)).convert(mode)
            self.assertColour(variant(saved(image, "jpeg", icc_profile=profile)), (90, 90, 90))

    def test_cmyk(self):
        plain = saved(Image.new("CMYK", (32, 32), (0, 255, 255, 0)), "jpeg")
        ink = pyvips.Image.new_from_buffer(saved(Image.new("RGB", (32, 32), (230, 30, 35))), "")
        for content in (plain, ink.icc_transform("cmyk").jpegsave_buffer()):
            for format in FORMATS:
                image = variant(content, width=8, format=format)
                self.assertEqual(image.mode, "RGB")
                self.assertColour(image, (230, 30, 35), within=35)

    def test_sixteen_bits_become_eight(self):
        colour = raw_png(8, 8, (b"\0" + b"\xc8\0\x78\0\x3c\0" * 8) * 8, 16)
        grey = raw_png(8, 8, (b"\0" + b"\x80\0" * 8) * 8, 16, 0)
        for content, expected in ((colour, TAN), (grey, (128, 128, 128))):
            for format in FORMATS:
                self.assertColour(variant(content, width=4, format=format), expected)

    def test_an_animation_gives_its_first_frame(self):
        first, second = (Image.new("RGB", (32, 32), one) for one in (RED, BLUE))
        for kind in ("gif", "webp", "png"):
            image = variant(saved(first, kind, save_all=True, append_images=[second]), width=16)
            self.assertEqual((image.size, image.n_frames), ((16, 16), 1))
            self.assertColour(image, RED)

    def test_metadata_is_dropped(self):
        (exif := Image.Exif())[ExifTags.Base.Artist] = "private"
        (text := PngImagePlugin.PngInfo()).add_text("prompt", "private")
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        extras = {"exif": exif, "xmp": b"<x>private</x>", "comment": "private", "pnginfo": text}
        for kind in FORMATS:
            content = saved(noise(32, 32), kind, icc_profile=profile, **extras)
            for format in FORMATS:
                made = convert(content, format=format)
                self.assertNotIn(b"private", made)
                self.assertFalse({"exif", "xmp", "icc_profile"} & set(opened(made).info))


class Faults(SynchronousTestCase):
    def reason(self, content, **settings):
        return str(self.assertRaises(Unconvertible, convert, content, **settings))

    def test_a_cut_file_is_not_filled_in(self):
        for kind in ("png", "jpeg", "webp", "gif", "avif", "tiff"):
            whole = saved(noise(200, 200), kind)
            for size, settings in (
                (len(whole) // 2, {"format": "png"}),
                (len(whole) * 19 // 20, {"width": 20}),
            ):
                self.assertIn("damaged", self.reason(whole[:size], **settings), (kind, size))

    def test_other_loaders_are_off(self):
        svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8"/>'
        for content in (svg, b"", b"2 2\n1 2\n3 4\n", saved(noise(8, 8), "ppm")):
            self.assertIn("no picture of a kind", self.reason(content))

    def test_too_many_pixels_are_refused_from_the_header(self):
        for width, height in ((50_000, 50_000), (8193, 8192), (70_000, 1)):
            self.assertIn(f"{width} by {height} pixels", self.reason(raw_png(width, height, b"")))

    def test_too_large_a_file_is_not_read(self):
        huge = types.SimpleNamespace(size=converter.MAX_FILE_BYTES + 1)
        error = self.assertRaises(Unconvertible, Converter().convert, huge, Variant())
        self.assertIn("bytes; the limit is", str(error))

    def test_a_failed_read_spoils_no_later_picture(self):
        short = stored(content := saved(noise()))
        short.size += 1
        self.assertRaises(OSError, shared_converter().convert, short, Variant())
        self.assertEqual(variant(content).size, (400, 300))


class ItsProcess(SynchronousTestCase):
    def limited(self, setting):
        program = f"from hairproxy.images import converting as c; c.{setting}; c.main()"
        self.patch(converter, "COMMAND", (converter.COMMAND[0], "-c", program))
        self.addCleanup((one := Converter()).close)
        return one

    def assertSurvives(self, one, content, reason):
        error = self.assertRaises(Unconvertible, one.convert, stored(content), Variant())
        self.assertIn(reason, str(error))
        self.assertTrue(one.convert(stored(saved(noise(8, 8))), Variant()))

    def test_memory_is_bounded(self):
        bomb = saved(Image.new("L", (8000, 8000)), "jpeg", progressive=True)
        self.assertSurvives(self.limited("MEMORY_BYTES = 150 << 20"), bomb, "memory")

    def test_time_is_bounded(self):
        slow = saved(Image.new("1", (8000, 8000)))
        self.assertSurvives(self.limited("CPU_SECONDS = 0.1"), slow, "too much time")

    def test_every_thread_gives_way_to_the_gateway(self):
        convert(saved(noise()))
        threads = psutil.Process(shared_converter()._process.pid).threads()
        lowest = min(psutil.Process(one.id).nice() for one in threads)
        self.assertGreater(lowest, psutil.Process().nice())

    def test_one_that_cannot_start_is_not_the_pictures_fault(self):
        with mock.patch.object(converter, "COMMAND", ("false",)):
            error = self.assertRaises(Unavailable, Converter().start)
        self.assertIn("import pyvips", str(error))
