"""A prompt with the files that it needs, packed as a request's body.

Both ways in make one before the queue. A job stores it as its upload, so the prompt takes its files
to whichever worker runs it, and nothing that changes later can alter it. Stored bundles must keep
opening: a release may add fields that have defaults.

    4 bytes: the length of the manifest | the manifest, as JSON | each file's bytes, in order
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from hairproxy.exchange import Exchange, Models
from hairproxy.spool import Spool, Spooled
from hairproxy.streams import CHUNK_BYTES, Stream, Whole, read_all

LENGTH_BYTES = 4

Graph = dict[str, dict[str, Any]]


class File(msgspec.Struct):
    # Each node and input that is to hold the name which the worker gives the file.
    places: list[tuple[str, str]]
    # With its dot, or empty. The client's own name for the file never reaches a worker.
    extension: str
    size: int
    sha256: str


class Manifest(msgspec.Struct):
    graph: Graph
    files: list[File] = []
    # Further members of the body of POST /prompt, such as `extra_data`.
    extra: dict[str, Any] = {}
    # The graph is the operator's, so it must not show in an output or an error.
    secret: bool = False
    # The operator's name for each "node.input" that a client may set.
    field_names: dict[str, str] = {}
    # Where in the feed the worker's messages about this prompt go, and under which id.
    topic: str | None = None
    shown_id: str | None = None


async def pack(
    exchange: Exchange, uploads: Spool, manifest: Manifest, models: Models, files: Sequence[Stream]
) -> None:
    """Make the bundle the request's body. `files` match the manifest's, and are closed."""
    text = msgspec.json.encode(manifest)
    head = Whole(len(text).to_bytes(LENGTH_BYTES) + text)
    bundle = await uploads.collect(Joined([head, *files]))
    exchange.release()
    exchange.upload = bundle
    exchange.request = replace(exchange.request, has_body=True, kind="comfyui", models=models)


async def read_manifest(bundle: Spooled) -> tuple[Manifest, list[Stream]]:
    """Also return the files, which can be read in any order while the bundle is held."""
    size = int.from_bytes(await read_all(bundle.open(0, LENGTH_BYTES), LENGTH_BYTES))
    text = await read_all(bundle.open(LENGTH_BYTES, size), size)
    manifest, offset, files = msgspec.json.decode(text, type=Manifest), LENGTH_BYTES + size, []
    for file in manifest.files:
        files.append(bundle.open(offset, file.size))
        offset += file.size
    return manifest, files


class Joined:
    length = None

    def __init__(self, parts: list[Stream]) -> None:
        self._parts = parts[::-1]

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        while self._parts:
            if chunk := await self._parts[-1].read(size):
                return chunk
            self._parts.pop().close()
        return b""

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()
