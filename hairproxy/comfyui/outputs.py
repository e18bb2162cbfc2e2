"""Copies a prompt's outputs into the image store, and makes the reply that links to them."""

import os
from collections.abc import Iterator

import msgspec

from hairproxy.comfyui.bundle import Manifest
from hairproxy.comfyui.metadata import Copy, copy_without_notes
from hairproxy.comfyui.workerapi import Json, OutputFile, WorkerApi, as_list, as_object
from hairproxy.exchange import Document, Link
from hairproxy.images.media import SIGNATURE_BYTES
from hairproxy.images.store import Batch
from hairproxy.streams import Peeked, TooLong, require_within

MOST_FILES = 10_000


def _as_file(item: object) -> OutputFile | None:
    item = as_object(item)
    if not isinstance(name := item.get("filename"), str):
        return None
    return OutputFile(name, str(item.get("subfolder") or ""), str(item.get("type") or "output"))


def files_in(outputs: Json) -> Iterator[OutputFile]:
    """Nodes list theirs under many keys: images, gifs, audio, 3d."""
    for output in outputs.values():
        for items in as_object(output).values():
            yield from filter(None, map(_as_file, as_list(items)))


def are_safe(outputs: Json, mark: str) -> bool:
    """Whether no later prompt can write to any of these names. Previews have random ones."""
    return all(
        mark in file.subfolder + file.filename or "_temp_" in file.filename
        for file in files_in(outputs)
    )


def in_order(entry: Json, manifest: Manifest) -> Json:
    """A history entry's outputs in the graph's order. ComfyUI's own changes from run to run."""
    outputs = as_object(entry.get("outputs"))
    order = dict.fromkeys([*manifest.graph, *sorted(outputs)])
    return {node: as_object(outputs[node]) for node in order if node in outputs}


class Copier:
    """Raises TooLong once the files of one prompt are over the limit together."""

    def __init__(self, api: WorkerApi, batch: Batch, secret: bool, limit: int) -> None:
        self._api = api
        self._batch = batch
        self._secret = secret
        self._limit = limit
        self._copied = 0

    async def copy_all(self, outputs: Json) -> dict[OutputFile, str]:
        """Return each file's name in the store."""
        files = dict.fromkeys(files_in(outputs))
        if len(files) > MOST_FILES:
            raise TooLong(f"there are over {MOST_FILES} files")
        return {file: await self._copy(file) for file in files}

    async def _copy(self, file: OutputFile) -> str:
        source = Peeked(await self._api.view(file))
        try:
            require_within(self._copied + (source.length or 0), self._limit)
            head = b""
            while len(head) < SIGNATURE_BYTES and (more := await source.peek()):
                head += more[:SIGNATURE_BYTES]
            image = self._batch.new_image(head)
            copy = Copy(lambda: self._read(source), image.add)
            if self._secret:
                await copy_without_notes(copy, image.name.rpartition(".")[2], file.filename)
            else:
                await copy.keep()
            if not image.size:
                image.add(b"")
            image.finish()
            return image.name
        finally:
            source.close()

    async def _read(self, source: Peeked) -> bytes:
        self._batch.send_if_large()
        await self._batch.files.wait_for_room()
        piece = await source.read()
        self._copied += len(piece)
        require_within(self._copied, self._limit)
        return piece


class Result:
    """The reply's JSON. Until it is encoded, each URL is a name between two marks."""

    def __init__(self, outputs: Json, names: dict[OutputFile, str]) -> None:
        self._names = names
        self._mark = os.urandom(16).hex()
        self.value: Json = {
            "urls": [self._url(file) for file in names if file.type == "output"],
            "outputs": {
                node: {key: self._shown(items) for key, items in output.items()}
                for node, output in outputs.items()
            },
        }

    def _url(self, file: OutputFile) -> str:
        return self._mark + self._names[file] + self._mark

    def _shown(self, items: object) -> object:
        return [self._shown_item(one) for one in items] if isinstance(items, list) else items

    def _shown_item(self, item: Json) -> Json:
        if (file := _as_file(item)) is None:
            return item
        # Other texts beside a file's name are paths on the worker, or names of further files.
        kept = {k: v for k, v in item.items() if k == "format" or isinstance(v, (int, float))}
        ours = {"filename": self._names[file], "subfolder": "", "type": file.type}
        return ours | {"url": self._url(file)} | kept

    def encode(self, document: Json) -> Document:
        """`document` is the value, or holds it."""
        parts = msgspec.json.encode(document).split(self._mark.encode())
        links: list[Link] = []
        offset = 0
        for before, name in zip(parts[::2], parts[1::2], strict=False):
            offset += len(before)
            links.append((offset, name.decode()))
        return Document(b"".join(parts[::2]), links)
