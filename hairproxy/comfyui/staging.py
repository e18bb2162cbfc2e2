"""Gets a graph ready for one worker: its files are uploaded, and its outputs get unique names."""

import hashlib
import hmac
import os
import re
from typing import NamedTuple

from twisted.internet.interfaces import IReactorTime

from hairproxy.comfyui.bundle import File, Graph, Manifest
from hairproxy.comfyui.workerapi import CALL_SECONDS, BadAnswer, WorkerApi
from hairproxy.drivers.run import Rejected
from hairproxy.errors import Cause
from hairproxy.runtime import Signal
from hairproxy.spool import Spooled
from hairproxy.streams import Stream

UPLOADS_REMEMBERED = 1024
FOLDER = "hairproxy"
UPLOAD_NAME = re.compile(rf"(?:\w+/)?{FOLDER}-[0-9a-f]{{32}}(?: \(\d+\))?(?:\.\w+)?")

# ComfyUI lists its input folder for each prompt that loads a file, and in /object_info. So uploads
# go in a folder below it, for nodes that are known to take a name which is not on their list.
_FOLDERS = {
    **dict.fromkeys(("LoadImage", "LoadImageMask", "LoadImageOutput", "LoadLatent"), FOLDER),
    **dict.fromkeys(("LoadAudio", "LoadVideo", "VHS_LoadVideo", "VHS_LoadAudioUpload"), FOLDER),
    **dict.fromkeys(("Load3D", "Load3DAnimation"), "3d"),
}
_EXTENSION = re.compile(r"\.[A-Za-z0-9]{1,12}")
_KEY = os.urandom(32)


class _Part(NamedTuple):
    bundle: Spooled
    start: int
    length: int

    def open(self) -> Stream:
        return self.bundle.open(self.start, self.length)


def output_mark(prompt_id: str) -> str:
    """What the name of each file holds that this prompt alone can have written."""
    return hashlib.sha256(prompt_id.encode()).hexdigest()[:16]


def with_own_outputs(graph: Graph, prompt_id: str) -> Graph:
    """A copy whose files nobody can guess or overwrite.

    The prefix is new each time, so that the cache never answers with a file that may be gone. Only
    the nodes that save miss the cache for it.
    """
    unique = output_mark(prompt_id) + os.urandom(8).hex()
    copy: Graph = {}
    for node_id, node in graph.items():
        copy[node_id] = node = dict(node)
        if isinstance(inputs := node.get("inputs"), dict):
            node["inputs"] = inputs = dict(inputs)
            if (prefix := inputs.get("filename_prefix")) is not None:
                start = prefix if isinstance(prefix, str) else "ComfyUI"
                inputs["filename_prefix"] = f"{start.replace('..', '_').lstrip('/')}_{unique}"
    return copy


class Uploads:
    """The files that one worker has been given.

    A name stands for a caller and a content. So a photo that is sent again is not uploaded again,
    and what was computed from it is still in the worker's cache.
    """

    def __init__(self, clock: IReactorTime) -> None:
        # By folder and name, what a graph calls each file.
        self._sent: dict[tuple[str, str], str] = {}
        self._sending: set[tuple[str, str]] = set()
        self._one_ended = Signal(clock)

    def forget(self) -> None:
        self._sent.clear()

    async def put(
        self, api: WorkerApi, caller: str, bundle: Spooled, manifest: Manifest
    ) -> dict[tuple[str, str], str]:
        """Return the name that belongs in each node and input."""
        start, names = bundle.length - sum(file.size for file in manifest.files), {}
        for file in manifest.files:
            content = _Part(bundle, start, file.size)
            for place in file.places:
                folder = _FOLDERS.get(str(manifest.graph[place[0]].get("class_type")), "")
                names[place] = await self._put(api, (folder, _name(caller, file)), content)
            start += file.size
        return names

    async def _put(self, api: WorkerApi, key: tuple[str, str], content: _Part) -> str:
        while key in self._sending:
            await self._one_ended.wait(CALL_SECONDS)
        self._sending.add(key)
        try:
            self._sent[key] = name = self._sent.pop(key, None) or await _upload(api, *key, content)
            if len(self._sent) > UPLOADS_REMEMBERED:
                del self._sent[next(iter(self._sent))]
            return name
        finally:
            self._sending.remove(key)
            self._one_ended.fire()


def _name(caller: str, file: File) -> str:
    digest = hmac.digest(_KEY, f"{file.sha256} {caller}".encode(errors="replace"), "sha256")
    extension = file.extension if _EXTENSION.fullmatch(file.extension) else ""
    return f"{FOLDER}-{digest[:16].hex()}{extension}"


async def _upload(api: WorkerApi, folder: str, name: str, content: _Part) -> str:
    try:
        return await api.upload(folder, name, content)
    except BadAnswer as answer:
        if answer.status == 413:
            raise Rejected(Cause.TOO_LARGE, "a file is larger than the worker takes") from None
        raise
