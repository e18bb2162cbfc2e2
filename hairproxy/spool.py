"""Bodies that have to wait: in memory up to a shared budget, and beyond it in unnamed files."""

import math
import os
import tempfile
from collections import deque
from collections.abc import Callable
from typing import IO, TypeVar

from twisted.internet.defer import Deferred

from hairproxy.errors import Cause, GatewayError
from hairproxy.runtime import Threads, warn_once
from hairproxy.streams import CHUNK_BYTES, Stream, chunk_bytes, require_within

T = TypeVar("T")

# Smaller pieces are joined, so a body sent a byte at a time costs no more than its size.
SMALL_PIECE = 16 * 1024


class Spool:
    """The budget that all uploads, or all replies, share."""

    def __init__(self, contents: str, threads: Threads) -> None:
        self.contents = contents
        self.threads = threads
        self.memory_bytes = self.total_bytes = 0
        self._collecting = 0
        self.set_limits(0, 0)

    def set_limits(self, memory: int, total: int) -> None:
        self.memory_limit, self._total_limit = memory, total

    def has_room(self, size: int) -> bool:
        return self.total_bytes + size <= self._total_limit

    def require_room(self, size: int) -> None:
        if not self.has_room(size):
            message = f"too many {self.contents} are waiting; try again later"
            raise GatewayError(Cause.OVERLOADED, message)

    async def collect(self, stream: Stream, limit: float = math.inf) -> "Spooled":
        body = Spooled(self)
        self._collecting += 1
        try:
            require_within(stream.length or 0, limit)
            self.require_room(stream.length or 0)
            while chunk := await stream.read(chunk_bytes(self._collecting)):
                require_within(body.length + len(chunk), limit)
                if writing := body.append(chunk):
                    await writing
        except BaseException:
            body.release()
            raise
        finally:
            self._collecting -= 1
            stream.close()
        return body


class Spooled:
    """One body: a head in memory, and a tail in a file if the budget ran out."""

    def __init__(self, spool: Spool) -> None:
        self.pieces: deque[bytes] = deque()
        self._spool = spool
        self._memory_bytes = 0
        self._file: _File | None = None
        # The part of the file that is the tail, and all that has been charged for the file.
        self._start = self._end = self._file_bytes = 0
        self._writing = False

    @property
    def length(self) -> int:
        return self._memory_bytes + self._end - self._start

    def append(self, chunk: bytes) -> Deferred[None] | None:
        """Add to the body. A Deferred that is returned must fire before the next call."""
        spool, size = self._spool, len(chunk)
        spool.require_room(size)
        if self._end or spool.memory_bytes + size > spool.memory_limit:
            return self._append_to_file(chunk)
        self._charge_memory(size)
        if self.pieces and len(self.pieces[-1]) + size <= SMALL_PIECE:
            self.pieces[-1] += chunk
        else:
            self.pieces.append(chunk)
        return None

    def _append_to_file(self, chunk: bytes) -> Deferred[None]:
        spool, end = self._spool, self._end + len(chunk)
        spool.total_bytes += max(end - self._file_bytes, 0)
        self._file_bytes = max(end, self._file_bytes)
        self._file = file = self._file or _File(spool)
        self._writing = True

        def written(_: None) -> None:
            if self._file is file:
                self._end, self._writing = end, False

        return file.write(chunk, self._end).addCallback(written)

    def _charge_memory(self, size: int) -> None:
        self._memory_bytes += size
        self._spool.memory_bytes += size
        self._spool.total_bytes += size

    def open(self, start: int = 0, size: int | None = None) -> Stream:
        """The body or a part of it, which can be opened again."""
        return _Replay(self, start, self.length - start if size is None else size)

    async def read_tail(self, offset: int, size: int) -> bytes:
        if self._file is None:
            raise EOFError("the body was released")
        return await self._file.read(offset, min(size, self._end - offset))

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        """Take the first piece out, so that the body serves as a queue."""
        if self.pieces:
            piece = self.pieces.popleft()
            self._charge_memory(-len(piece))
            return piece
        if self._start == self._end:
            return b""
        piece = await self.read_tail(self._start, size)
        self._start = min(self._start + len(piece), self._end)
        if self._start == self._end and not self._writing:
            self._start = self._end = 0
        return piece

    def release(self) -> None:
        self._charge_memory(-self._memory_bytes)
        self._spool.total_bytes -= self._file_bytes
        self._start = self._end = self._file_bytes = 0
        self.pieces = deque()
        if self._file is not None:
            self._file.close()
            self._file = None

    close = release


class _Replay:
    def __init__(self, body: Spooled, start: int, size: int) -> None:
        self.length: int | None = size
        self._body = body
        self._pieces = iter(body.pieces)
        self._left = size
        # What is still to be skipped in memory; once the pieces are behind, the place in the file.
        self._offset = start

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        if not self._left:
            return b""
        for piece in self._pieces:
            chunk = piece[self._offset : self._offset + self._left]
            self._offset = max(self._offset - len(piece), 0)
            if chunk:
                break
        else:
            chunk = await self._body.read_tail(self._offset, min(size, self._left))
            self._offset += len(chunk)
        self._left -= len(chunk)
        return chunk

    def close(self) -> None:
        pass


class _File:
    """It is closed only once no thread uses it, or its descriptor could become another's."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._file: IO[bytes] | None = None
        self._users = 1

    def write(self, chunk: bytes, offset: int) -> Deferred[None]:
        def write() -> None:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            done = 0
            while done < len(chunk):
                done += os.pwrite(self._file.fileno(), memoryview(chunk)[done:], offset + done)

        return Deferred.fromCoroutine(self._use(write))

    async def read(self, offset: int, size: int) -> bytes:
        file = self._file
        assert file is not None
        return await self._use(lambda: os.pread(file.fileno(), size, offset))

    async def _use(self, work: Callable[[], T]) -> T:
        self._users += 1
        try:
            return await self._spool.threads.run(work)
        except OSError as error:
            contents = self._spool.contents
            warn_once("spool", f"cannot keep {contents} in {tempfile.gettempdir()}: {error}")
            raise GatewayError(Cause.STORAGE, f"the gateway cannot hold {contents}") from error
        finally:
            self.close()

    def close(self) -> None:
        self._users -= 1
        if not self._users and self._file is not None:
            # Closing frees the file's blocks, which can be slow.
            self._spool.threads.run(self._file.close).addErrback(lambda _: None)
