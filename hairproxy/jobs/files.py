"""A job's files. Its upload and its credentials go when it ends, and its result when it expires."""

import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from hairproxy.config.schema import KIB, MIB
from hairproxy.exchange import Reply
from hairproxy.headers import Header
from hairproxy.jobs.record import FILE_NAMES, Job, Result, new_id
from hairproxy.runtime import Threads
from hairproxy.spool import Spool, Spooled
from hairproxy.storage.asyncstore import AsyncStore
from hairproxy.storage.cleanup import sweep
from hairproxy.streams import Stream, Whole, as_stream, read_all

INLINE_RESULT_BYTES = 2 * KIB

_decode_headers = msgspec.msgpack.Decoder(list[Header]).decode


class Missing(Exception):
    """The text does not hold the file's name, which gives the job's id away."""


class JobFiles:
    def __init__(self, store: AsyncStore, uploads: Spool, threads: Threads) -> None:
        self.store = store
        self._threads = threads
        self._uploads = uploads

    async def save_request(
        self, job: Job, credentials: list[Header], upload: Spooled | None
    ) -> None:
        if job.has_credentials:
            await self.store.put(job.credentials_file, Whole(msgspec.msgpack.encode(credentials)))
        if upload is not None:
            await self.store.put(job.upload_file, upload.open())

    async def load_request(self, job: Job) -> tuple[list[Header], Spooled | None]:
        credentials, upload = [], None
        if job.has_credentials:
            packed = await read_all(await self._open(job.credentials_file), MIB)
            try:
                credentials = _decode_headers(packed)
            except msgspec.DecodeError:
                raise Missing("a job's credentials file") from None
        if job.request.has_body:
            upload = await self._uploads.collect(await self._open(job.upload_file))
            if job.upload_bytes not in (None, upload.length):
                upload.release()
                raise Missing("a job's upload")
        return credentials, upload

    async def remove_request(self, job: Job) -> None:
        if job.has_credentials:
            await self.store.remove(job.credentials_file)
        if job.request.has_body:
            await self.store.remove(job.upload_file)

    async def save_result(self, reply: Reply, outcome: str) -> Result:
        """The reply has been read to its end, and can be saved again if this fails."""
        body = reply.body
        result = Result(reply.status, reply.headers, outcome, reply.links or [])
        if isinstance(body, bytes) and len(body) <= INLINE_RESULT_BYTES:
            return replace(result, body=body)
        name = f"{new_id()}.result"
        await self.store.put(name, body.open() if isinstance(body, Spooled) else as_stream(body))
        return replace(result, file=name)

    async def open_result(self, result: Result) -> Reply:
        body = result.body if result.file is None else await self._open(result.file)
        reply = Reply(result.status, list(result.headers), body)
        reply.links = result.links
        return reply

    async def remove_result(self, result: Result | None) -> None:
        if result is not None and result.file is not None:
            await self.store.remove(result.file)

    async def sweep(self, age: float, stopping: Callable[[], bool]) -> None:
        """Remove files whose record was never written, or was lost."""
        try:
            await self._threads.run(
                sweep, self.store.store, FILE_NAMES, time.time(), age, None, stopping
            )
        except OSError as error:
            self.store.error(error)

    async def _open(self, name: str) -> Stream:
        if (stream := await self.store.open(name)) is None:
            raise Missing(f"a job's {name.rpartition('.')[2]} file")
        return stream
