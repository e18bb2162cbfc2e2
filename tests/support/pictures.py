"""Real pictures, written and read by Pillow, so that libvips is not its own judge."""

import io
import struct
import zlib

from PIL import Image

from tests.support.workers import PNG


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(content):
    return Image.open(io.BytesIO(content))


def noise(width=400, height=300):
    return Image.merge("RGB", [Image.effect_noise((width, height), 40) for _ in "RGB"])


def raw_png(width, height, rows, depth=8, colour=2, interlaced=False):
    """With whatever header is asked for, true or not."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND")
    return PNG[:8] + b"".join(
        struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks
    )
