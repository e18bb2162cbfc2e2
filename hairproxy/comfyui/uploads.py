"""The files that one worker has been given, from their upload until they are emptied.

ComfyUI cannot delete a file, but an upload can overwrite it with nothing.
"""

import contextlib
import hmac
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hairproxy.comfyui.bundle import File, Manifest
from hairproxy.comfyui.staging import FOLDER, UPLOAD_NAME
from hairproxy.comfyui.workerapi import CALL_SECONDS, BadAnswer, Json, WorkerApi, as_object
from hairproxy.drivers.run import Rejected
from hairproxy.errors import Cause
from hairproxy.http.failures import CallFailed
from hairproxy.runtime import Deadline, Signal, spawn
from hairproxy.spool import Spooled
from hairproxy.streams import Stream

# For so long after its last use, and while it is among so many, a file stays to be used again.
KEEP_SECONDS, MOST_KEPT = 300, 1024
SWEEP_SECONDS = 10
# It is reached only if a worker takes files and will not empty them.
MOST_REMEMBERED = 16 * MOST_KEPT

# ComfyUI lists its input folder for each prompt that loads a file, and in /object_info. So uploads
# go in a folder below it, for nodes that are known to take a name which is not on their list.
_FOLDERS = {
    **dict.fromkeys(("LoadImage", "LoadImageMask", "LoadImageOutput", "LoadLatent"), FOLDER),
    **dict.fromkeys(("LoadAudio", "LoadVideo", "VHS_LoadVideo", "VHS_LoadAudioUpload"), FOLDER),
    **dict.fromkeys(("Load3D", "Load3DAnimation"), "3d"),
}
_EXTENSION = re.compile(r"\.[A-Za-z0-9]{1,12}")


class _Part(NamedTuple):
    bundle: Spooled
    start: int
    length: int

    def open(self) -> Stream:
        return self.bundle.open(self.start, self.length)


@dataclass
class _Upload:
    used: float = 0
    # The worker is known to have all of it.
    whole: bool = False
    # A call is writing it, or emptying it.
    changing: bool = False
    holders: int = 0


class Uploads:
    """A name stands for a caller and a content. So a photo that is sent again is not uploaded
    again, and what was computed from it is still in the worker's cache.
    """

    _closed = False

    def __init__(self, api: WorkerApi) -> None:
        # A reload replaces it.
        self.api = api
        # No other instance uses these names, so none empties a file that this one counts on.
        self._key = os.urandom(32)
        # By what a graph calls each file, the longest unused first.
        self._files: dict[str, _Upload] = {}
        self._changed = Signal(api.clock)
        self._timer = Deadline(api.clock, lambda: spawn(self._sweep()))

    def forget(self) -> None:
        for upload in self._files.values():
            upload.whole = False

    def hand_over(self) -> None:
        """Whoever picks up a prompt will empty its files, so their names must not be used again."""
        self._key = os.urandom(32)

    def adopt(self, graph: Json, manifest: Manifest) -> None:
        """Take on the files of a prompt that the worker has from an earlier run."""
        for node_id, key in (place for file in manifest.files for place in file.places):
            if UPLOAD_NAME.fullmatch(name := str(_inputs(graph.get(node_id)).get(key))):
                self._use(name)

    async def put(
        self, caller: str, bundle: Spooled, manifest: Manifest, held: contextlib.ExitStack
    ) -> dict[tuple[str, str], str]:
        """Return the name that belongs in each node and input. The files stay while `held`."""
        start, names = bundle.length - sum(file.size for file in manifest.files), {}
        for file in manifest.files:
            content = _Part(bundle, start, file.size)
            for place in file.places:
                folder = _FOLDERS.get(str(manifest.graph[place[0]].get("class_type")))
                names[place] = name = "/".join(filter(None, (folder, self._name(caller, file))))
                await self._send(name, held.enter_context(self._holding(name)), content)
            start += file.size
        return names

    def _name(self, caller: str, file: File) -> str:
        text = f"{file.sha256} {caller}".encode(errors="replace")
        extension = file.extension if _EXTENSION.fullmatch(file.extension) else ""
        return f"{FOLDER}-{hmac.digest(self._key, text, 'sha256')[:16].hex()}{extension}"

    def _use(self, name: str) -> _Upload:
        if not (self._files or self._closed):
            self._timer.after(SWEEP_SECONDS)
        self._files[name] = upload = self._files.pop(name, None) or _Upload()
        upload.used = self.api.clock.seconds()
        if len(self._files) > MOST_REMEMBERED:
            del self._files[next(iter(self._files))]
        return upload

    @contextlib.contextmanager
    def _holding(self, name: str) -> Iterator[_Upload]:
        upload = self._use(name)
        upload.holders += 1
        try:
            yield upload
        finally:
            upload.holders -= 1
            self._use(name)

    async def _send(self, name: str, upload: _Upload, content: _Part) -> None:
        while upload.changing:
            await self._changed.wait(CALL_SECONDS)
        try:
            if not upload.whole:
                await self._write(name, upload, content)
                upload.whole = True
        except BadAnswer as answer:
            if answer.status == 413:
                raise Rejected(Cause.TOO_LARGE, "a file is larger than the worker takes") from None
            raise
        finally:
            self._changed.fire()

    async def _write(self, name: str, upload: _Upload, content: _Part | bytes) -> None:
        """The caller tells those who wait, once it has noted the result."""
        upload.whole, upload.changing = False, True
        try:
            await self.api.upload(name, content)
        finally:
            upload.changing = False

    # Emptying.

    def abandon(self) -> None:
        self._closed = True
        self._timer.close()
        self._files.clear()

    async def close(self) -> None:
        """Make one last try at all that no prompt needs."""
        self._closed = True
        self._timer.close()
        await self._empty(math.inf)

    async def _sweep(self) -> None:
        before = self.api.clock.seconds() - KEEP_SECONDS
        if len(self._files) > MOST_KEPT:
            before = max(before, list(self._files.values())[-MOST_KEPT - 1].used)
        await self._empty(before)
        if self._files and not self._closed:
            self._timer.after(SWEEP_SECONDS)

    async def _empty(self, before: float) -> None:
        before = min(before, self.api.clock.seconds())

        def unwanted(upload: _Upload) -> bool:
            return upload.used <= before and not (upload.holders or upload.changing)

        if not any(map(unwanted, self._files.values())):
            return
        # What fails is tried again by the next sweep.
        with contextlib.suppress(CallFailed):
            # A prompt can outlast its run: it may be stuck, or left for another instance.
            graphs = [one.graph for one in (await self.api.queue()).values()]
            values = (
                one for graph in graphs for n in graph.values() for one in _inputs(n).values()
            )
            needed = {one for one in values if isinstance(one, str)}
            for name in [name for name in self._files if name not in needed]:
                if (upload := self._files.get(name)) and unwanted(upload):
                    try:
                        await self._write(name, upload, b"")
                        if not upload.holders:
                            self._files.pop(name, None)
                    finally:
                        self._changed.fire()


def _inputs(node: object) -> Json:
    return as_object(as_object(node).get("inputs"))
