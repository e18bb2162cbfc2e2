"""The base of tests that need ComfyUI, and prompts for them.

They run on the stand-in. With COMFYUI_URLS, a list of idle servers split by commas, they run on
those instead, and must then run one at a time. Tests that need a knob are skipped there.
"""

import io
import os
import sys
import tempfile
from unittest import SkipTest

import httpx
from PIL import Image

from tests.support.case import GatewayCase
from tests.support.comfyui import ComfyUI
from tests.support.comfyui_nodes import encoded
from tests.support.processes import ROOT, Process, free_port, until

REAL_URLS = os.environ.get("COMFYUI_URLS", "").replace(",", " ").split()


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def chain(*nodes):
    """Numbers the nodes from 1, and gives each the image of the one before."""
    graph = {}
    for number, one in enumerate(nodes, 1):
        name = "images" if one["class_type"].startswith(("Save", "Preview")) else "image"
        link = {name: [str(number - 1), 0]} if number > 1 else {}
        graph[str(number)] = node(one["class_type"], **link, **one["inputs"])
    return graph


def plain(color=0, side=8, count=1):
    return node("EmptyImage", width=side, height=side, batch_size=count, color=color)


def save(prefix="ComfyUI"):
    return node("SaveImage", filename_prefix=prefix)


def slow(seconds=0, steps=2):
    """Only the stand-in has it."""
    return node("Slow", seconds=seconds, steps=steps)


def png(color, side=8):
    return encoded(Image.new("RGB", (side, side), tuple(color.to_bytes(3))))


def color_of(content):
    return int.from_bytes(Image.open(io.BytesIO(content)).convert("RGB").getpixel((0, 0)))


class RealServer:
    def __init__(self, url):
        self.url = url.rstrip("/")

    def idle(self):
        status = httpx.get(f"{self.url}/prompt", trust_env=False).json()
        return not status["exec_info"]["queue_remaining"]


class ComfyCase(GatewayCase):
    def servers(self, count=1):
        """Real ones if there are any. Use only their `url`."""
        if not REAL_URLS:
            return [self.stand_in() for _ in range(count)]
        if count > len(REAL_URLS):
            raise SkipTest(f"needs {count} servers")
        servers = [RealServer(url) for url in REAL_URLS[:count]]
        until(lambda: all(one.idle() for one in servers), 60, "idle servers")
        return servers

    def stand_in(self):
        """For a test that turns a knob, or looks inside."""
        server = ComfyUI(self._new_folder())
        self.addCleanup(server.stop)
        return server

    def stand_in_process(self):
        """One that can be killed, and started again with its files."""
        port = free_port()
        command = [sys.executable, "-m", "tests.support.comfyui", port, self._new_folder()]
        return self.run_process(Process(command, self.folder, port, {"PYTHONPATH": str(ROOT)}))

    def _new_folder(self):
        if REAL_URLS:
            raise SkipTest("needs the stand-in")
        return tempfile.mkdtemp(prefix="comfyui-", dir=self.folder)

    def start_comfy(self, servers, routes, upstream=(), **config):
        """Each route goes to one upstream, which is named comfy."""
        settings = {"kind": "comfyui", "workers": [one.url for one in servers], **dict(upstream)}
        routes = [{"upstream": "comfy", **route} for route in routes]
        return self.start({"upstreams": {"comfy": settings}, "routes": routes, **config})
