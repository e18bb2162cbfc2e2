"""Each caller's files: what it has uploaded, and what its prompts have made.

Uploads are in the job store under random names, and the index knows what their owner calls them.
An output's name says which job made it, so the ledger knows whose it is.
"""

import hashlib
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from hairproxy import forms
from hairproxy.comfyui.fileinputs import split_annotation
from hairproxy.comfyui.pooled.owner import Owner
from hairproxy.config.schema import GIB
from hairproxy.errors import Cause, GatewayError
from hairproxy.jobs.record import ID_PATTERN, new_id
from hairproxy.jobs.runner import Runner
from hairproxy.runtime import Threads
from hairproxy.spool import Spooled
from hairproxy.storage.asyncstore import AsyncStore, FileStream
from hairproxy.storage.index import Index

MAX_UPLOADS = 1000
MAX_UPLOAD_BYTES = 2 * GIB
MAX_PATH_BYTES = 512
# How often a file is looked for that other requests keep replacing.
TRIES = 20
FOLDERS = ("input", "output", "temp")
UPLOAD_FILES = re.compile(rf"{ID_PATTERN}\.input")

_OUTPUT = re.compile(rf"({ID_PATTERN})_([^/]+)")
_UNFIT = re.compile(r"[\0-\x1f\x7f\ud800-\udfff]|^/|(?:^|/)\.\.(?:/|$)")


class Place(NamedTuple):
    folder: str
    path: str

    @classmethod
    def of(cls, folder: str, subfolder: str, name: str) -> "Place | None":
        path = posixpath.join(subfolder, name).replace("\\", "/")
        if folder not in FOLDERS or _UNFIT.search(path) or len(path.encode()) > MAX_PATH_BYTES:
            return None
        return cls(folder, posixpath.normpath(path)) if path.rpartition("/")[2].strip(".") else None

    @classmethod
    def annotated(cls, folder: str, subfolder: str, name: str) -> "Place | None":
        """The name may end in another folder's, as in "a.png [output]"."""
        name, other = split_annotation(name)
        return cls.of(other or folder, subfolder, name)

    @property
    def key(self) -> str:
        return f"{self.folder}/{self.path}"


class Upload(msgspec.Struct, frozen=True):
    place: Place
    file: str
    size: int
    sha256: str
    created: float


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(Upload).decode


def output_name(job_id: str, stored_name: str) -> str:
    return f"{job_id}_{stored_name}"


class Files:
    def __init__(self, index: Index, runner: Runner, images: AsyncStore, threads: Threads) -> None:
        self._index = index
        self._runner = runner
        self._store = runner.files.store
        self._images = images
        self._threads = threads

    async def uploads(self, owner: Owner) -> list[Upload]:
        """Oldest first."""
        found = map(_decode, await self._index.values(owner.scope("uploads")))
        return sorted(found, key=lambda upload: upload.created)

    async def add(
        self, owner: Owner, place: Place, part: forms.Part, body: Spooled, overwrite: bool
    ) -> Place:
        """Return where it went: other bytes under a used name get a number, as in ComfyUI."""
        if error := self._runner.obstacle():
            raise error
        if part.size > MAX_UPLOAD_BYTES:
            raise GatewayError(Cause.TOO_LARGE, f"the file is over {MAX_UPLOAD_BYTES} bytes")
        file, now = f"{new_id()}.input", self._runner.wall_clock()
        await self._store.put(file, part.open(body))
        shelf, seconds = owner.scope("uploads"), self._runner.settings.keep_seconds
        others = {one.place: one for one in await self.uploads(owner)}
        for free in itertools.islice(_numbered(place), 2 * MAX_UPLOADS):
            replace = overwrite or free in others
            if not overwrite and replace and others[free].sha256 != part.sha256:
                continue
            record = _encode(Upload(free, file, part.size, part.sha256, now))
            before = await self._index.put(shelf, free.key, record, seconds, replace)
            if before is None or replace:
                if before is not None:
                    await self._store.remove(_decode(before).file)
                others.pop(free, None)
                await self._make_room(shelf, list(others.values()), part.size)
                return free
        await self._store.remove(file)
        raise GatewayError(Cause.OVERLOADED, "too many uploads want this name at once")

    async def _make_room(self, shelf: str, others: list[Upload], size: int) -> None:
        total, dropped = size + sum(one.size for one in others), []
        while len(others) >= MAX_UPLOADS or total > MAX_UPLOAD_BYTES:
            dropped.append(oldest := others.pop(0))
            total -= oldest.size
        if dropped:
            await self._index.remove(shelf, [(one.place.key, _encode(one)) for one in dropped])
        for upload in dropped:
            await self._store.remove(upload.file)

    async def open(self, owner: Owner, place: Place) -> FileStream | None:
        found = await self._open_upload(owner, place)
        return found[0] if found else await self._open_output(owner, place)

    async def open_hashed(self, owner: Owner, place: Place) -> tuple[FileStream, str] | None:
        if found := await self._open_upload(owner, place):
            return found
        if (stream := await self._open_output(owner, place)) is None:
            return None
        digest = hashlib.sha256()
        try:
            while chunk := await stream.read():
                await self._threads.run(digest.update, chunk)
        except BaseException:
            stream.close()
            raise
        stream.narrow(0, stream.stored.size)
        return stream, digest.hexdigest()

    async def _open_upload(self, owner: Owner, place: Place) -> tuple[FileStream, str] | None:
        missing = None
        for _ in range(TRIES):
            record = await self._index.get(owner.scope("uploads"), place.key)
            if record is None or record == missing:
                break
            upload = _decode(record)
            if stream := await self._store.open(upload.file):
                return stream, upload.sha256
            missing = record  # It may have been overwritten just now.
        return None

    async def _open_output(self, owner: Owner, place: Place) -> FileStream | None:
        if (found := _OUTPUT.fullmatch(place.path)) is None:
            return None
        job = await self._runner.ledger.get(found[1])
        if job is None or job.result is None or not owner.made(job):
            return None
        made = any(name == found[2] for _, name in job.result.links)
        return await self._images.open(found[2]) if made else None


def _numbered(place: Place) -> Iterator[Place]:
    stem, extension = posixpath.splitext(place.path)
    yield place
    for number in itertools.count(1):
        yield Place(place.folder, f"{stem} ({number}){extension}")
