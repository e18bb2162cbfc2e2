"""The tests' stand-in for ComfyUI, with one more node. It runs no model: it traces edges.

Run it with: python -m demo.comfyui PORT FOLDER
"""

import os
import random
import struct
import sys
import threading
from collections import deque

from PIL import Image, ImageDraw, ImageFilter, ImageOps

from tests.support import comfyui_nodes as nodes
from tests.support.comfyui import ComfyUI
from tests.support.comfyui_execution import Execution

SECONDS = 5 * float(os.environ.get("DEMO_JOB_SECONDS", 1))
STEPS = 20
JPEG_PREVIEW = struct.pack(">II", 1, 1)
INKS = ("#1d3557", "#6a040f", "#1b4332", "#3c096c")


@nodes.node("StandInSketch", image=nodes.IMAGE, seed=nodes.whole(0, 2**64 - 1))
def sketch(run: Execution, image: list[Image.Image], seed: int) -> list[Image.Image]:
    photo = ImageOps.contain(ImageOps.exif_transpose(image[0]), (768, 768))
    edges = photo.convert("L").filter(ImageFilter.GaussianBlur(1)).filter(ImageFilter.FIND_EDGES)
    lines = edges.point(lambda level: min(level * 12, 255))
    drawing = ImageOps.colorize(lines, "#fffdf5", random.Random(seed).choice(INKS))
    ImageDraw.Draw(drawing).text((10, 8), "stand-in: no model ran", "black", font_size=22)
    for step in range(1, STEPS + 1):
        preview = Image.blend(photo, drawing, step / STEPS).reduce(2)
        run.step(step, STEPS, JPEG_PREVIEW + nodes.encoded(preview, "JPEG"))
        run.pause(SECONDS / STEPS)
    return [drawing]


if __name__ == "__main__":
    server = ComfyUI(sys.argv[2], int(sys.argv[1]))
    # Only tests look at these, and each call holds its upload.
    server.calls, server.executed = deque(maxlen=1), deque(maxlen=1)
    threading.Event().wait()
