"""A workflow with an input of each kind, and bodies for it, for tests that need no gateway."""

import json

from twisted.internet.defer import Deferred, maybeDeferred

from hairproxy.comfyui.workflow import load_workflow
from hairproxy.config.schema import Workflow
from hairproxy.errors import GatewayError
from hairproxy.spool import Spool
from hairproxy.streams import Whole
from tests.support.case import FolderCase
from tests.support.comfyui_case import node

GRAPH = {
    "3": node("KSampler", seed=5, cfg=8, denoise=0.5, positive=["6", 0], latent_image=["12:3", 0]),
    "4": node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors"),
    "6": node("CLIPTextEncode", text="a fringe", clip=["4", 1]),
    "9": node("SaveImage", images=["3", 0], filename_prefix="studio/hair"),
    "10": node("LoadImage", image="trial.png"),
    "12:3": node("Custom", **{"pixels": ["10", 0], "tiled": False, "tile.width": 64}),
}
INPUTS = {
    "photo": "10.image",
    "seed": "3.seed",
    "cfg": "3.cfg",
    "denoise": "3.denoise",
    "text": "6.text",
    "tiled": "12:3.tiled",
    "name": "9.filename_prefix",
}
MULTIPART = b"multipart/form-data; boundary=XX"


class AtOnce:
    """In place of a pool of threads."""

    calls = 0

    def run(self, work, *arguments):
        self.calls += 1
        return maybeDeferred(work, *arguments)


class Trickle(Whole):
    def __init__(self, body, size):
        super().__init__(body)
        self._size = size

    async def read(self, size=None):
        return await super().read(self._size)


def multipart(*parts, boundary=b"XX"):
    """Each part is a name and its bytes, and for a file its name too."""
    body = b""
    for name, content, *filename in parts:
        about = "".join([f'name="{name}"', *(f'; filename="{one}"' for one in filename)])
        body += b"--%b\r\nContent-Disposition: form-data; %b\r\n\r\n" % (boundary, about.encode())
        body += content + b"\r\n"
    return body + b"--%b--\r\n" % boundary


class WorkflowCase(FolderCase):
    def setUp(self):
        super().setUp()
        self.threads = AtOnce()
        self.spool = Spool("uploads", self.threads)
        self.spool.set_limits(1 << 20, 1 << 30)

    def result(self, work):
        return self.successResultOf(Deferred.fromCoroutine(work))

    def error(self, work):
        return self.failureResultOf(Deferred.fromCoroutine(work), GatewayError).value

    def load(self, inputs=INPUTS, graph=GRAPH):
        path = self.folder / "flow.json"
        path.write_bytes(graph if isinstance(graph, bytes) else json.dumps(graph).encode())
        return load_workflow(Workflow(path, inputs))
