"""Request bodies, held so that they can be sent again: in memory up to a budget, then on disk."""

import math
import os
import tempfile
from typing import IO

from twisted.internet.defer import Deferred

from hairproxy.config.schema import Limits
from hairproxy.errors import Cause, GatewayError
from hairproxy.runtime import Threads, warn_once
from hairproxy.streams import CHUNK_BYTES, Stream, require_within

# Smaller pieces are joined, so a body sent a byte at a time costs no more than its size.
SMALL_PIECE = 16 * 1024
IN_FLIGHT_BYTES = 16 << 20


class Spool:
    """The budget that all uploads share."""

    def __init__(self, limits: Limits, threads: Threads) -> None:
        self.limits = limits
        self.threads = threads
        self.total_bytes = 0
        self.memory_bytes = 0
        self._collecting = 0

    @property
    def read_bytes(self) -> int:
        """Large reads are faster, but every upload may have one on its way to the disk."""
        return min(max(IN_FLIGHT_BYTES // (self._collecting + 1), 4 * SMALL_PIECE), CHUNK_BYTES)

    def require_room(self, size: int) -> None:
        if self.total_bytes + size > self.limits.upload_total_bytes:
            raise GatewayError(Cause.OVERLOADED, "too many uploads are waiting; try again later")

    async def collect(self, stream: Stream, limit: float = math.inf) -> "Upload":
        upload = Upload(self)
        self._collecting += 1
        try:
            require_within(stream.length or 0, limit)
            self.require_room(stream.length or 0)
            while chunk := await stream.read():
                require_within(upload.length + len(chunk), limit)
                if writing := upload.append(chunk):
                    await writing
        except BaseException:
            upload.release()
            raise
        finally:
            self._collecting -= 1
            stream.close()
        return upload


class Upload:
    """One body: a head in memory, and a tail in an unnamed file if the budget ran out."""

    def __init__(self, spool: Spool) -> None:
        self.length = 0
        self.pieces: list[bytes] = []
        self.memory_bytes = 0
        self._spool = spool
        self._file: IO[bytes] | None = None

    def append(self, chunk: bytes) -> Deferred[None] | None:
        """Add to the body. A Deferred that is returned must fire before the next call."""
        spool, size = self._spool, len(chunk)
        spool.require_room(size)
        spilled = self.length > self.memory_bytes
        spool.total_bytes += size
        self.length += size
        if spilled or spool.memory_bytes + size > spool.limits.upload_memory_bytes:
            return spool.threads.run(self._write, chunk)
        spool.memory_bytes += size
        self.memory_bytes += size
        if self.pieces and len(self.pieces[-1]) + size <= SMALL_PIECE:
            self.pieces[-1] += chunk
        else:
            self.pieces.append(chunk)
        return None

    def _write(self, chunk: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            warn_once("spool", f"cannot write uploads to {tempfile.gettempdir()}: {error}")
            raise GatewayError(Cause.STORAGE, "the gateway cannot hold the upload") from error

    def open(self) -> Stream:
        return _Replay(self)

    def read_tail(self, offset: int) -> Deferred[bytes]:
        return self._spool.threads.run(self._read, self._file, offset)

    @staticmethod
    def _read(file: IO[bytes] | None, offset: int) -> bytes:
        if file is None or file.closed:
            raise EOFError("the upload was released")
        return os.pread(file.fileno(), CHUNK_BYTES, offset)

    def release(self) -> None:
        self._spool.total_bytes -= self.length
        self._spool.memory_bytes -= self.memory_bytes
        self.length = self.memory_bytes = 0
        self.pieces = []
        if self._file is not None:
            # Closing frees the file's blocks, which can be slow; after a failed write it raises.
            self._spool.threads.run(self._file.close).addErrback(lambda _: None)
            self._file = None


class _Replay:
    def __init__(self, upload: Upload) -> None:
        self.length: int | None = upload.length
        self._upload = upload
        self._pieces = iter(upload.pieces)
        self._offset = 0
        self._tail_bytes = upload.length - upload.memory_bytes

    async def read(self) -> bytes:
        chunk = next(self._pieces, b"")
        if not chunk and self._offset < self._tail_bytes:
            chunk = await self._upload.read_tail(self._offset)
            self._offset += len(chunk)
        return chunk

    def close(self) -> None:
        pass
