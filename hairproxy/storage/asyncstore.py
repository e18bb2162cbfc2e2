"""A store as the reactor uses it: work goes to threads, and unwritten bytes have a bound."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from twisted.internet.defer import Deferred, succeed

from hairproxy.config.schema import KIB, MIB
from hairproxy.errors import Cause, GatewayError
from hairproxy.runtime import Reactor, Signal, Threads, Timer, warn_once, within
from hairproxy.storage.appending import BLOCK_BYTES
from hairproxy.storage.store import Mark, Store, Stored
from hairproxy.streams import CHUNK_BYTES, Stream, require_within

T = TypeVar("T")

WRITE_BYTES = 2 * MIB
BACKLOG_BYTES = 6 * MIB
# What a write counts for however small it is, which bounds their number too.
WRITE_COST_BYTES = 16 * KIB
PRELOAD_BYTES = 8 * MIB
PATIENCE_SECONDS = 60
CHECK_SECONDS = 1


class AsyncStore:
    def __init__(self, reactor: Reactor, store: Store, contents: str) -> None:
        self.store = store
        self.min_free_bytes = 0
        self.free_bytes: int | None = None
        self.trouble: str | None = None
        self._contents = contents
        self._reactor = reactor
        self._writers = Threads(reactor, f"write-{contents}", 8)
        self._readers = Threads(reactor, f"read-{contents}", 8)
        self._backlog = 0
        self._room = Signal(reactor)
        self._checks = Timer(reactor, lambda: self._readers.run(self.check))

    def start(self) -> None:
        self.store.prepare()
        self._checks.start(CHECK_SECONDS, now=False)
        self.check()

    def stop(self) -> None:
        self._checks.stop()

    def check(self) -> None:
        """Blocks. Find out whether the store can take more."""
        try:
            self.free_bytes = free = self.store.free_bytes()
        except OSError as error:
            self.trouble = f"cannot write: {error}"
        else:
            low = f"only {free} bytes are free, below images.min_free_bytes"
            self.trouble = low if free < self.min_free_bytes else None

    def obstacle(self) -> GatewayError | None:
        return None if self.trouble is None else self.error(self.trouble)

    def error(self, trouble: object) -> GatewayError:
        warn_once(
            self._contents, f"cannot store or read {self._contents} in {self.store}: {trouble}"
        )
        return GatewayError(
            Cause.STORAGE, f"the gateway's storage for {self._contents} is full or unavailable"
        )

    async def bounded(self, work: Deferred[T]) -> T:
        """Wait for storage work, but not for ever, and report its failure as the store's."""
        try:
            return await within(self._reactor, PATIENCE_SECONDS, work)
        except OSError as error:
            raise self.error(error) from None

    @property
    def congested(self) -> bool:
        return self._backlog > BACKLOG_BYTES

    async def wait_for_room(self) -> None:
        while self.congested:
            if not await self._room.wait(PATIENCE_SECONDS):
                raise self.error(f"no write finished in {PATIENCE_SECONDS} s")

    def write_after(
        self, earlier: Deferred[Mark | None], name: str, pieces: list[bytes], last: bool
    ) -> None:
        cost = sum(map(len, pieces)) + WRITE_COST_BYTES
        self._backlog += cost

        def written(result: T) -> T:
            self._backlog -= cost
            if not self.congested:
                self._room.fire()
            return result

        write = self.store.write
        earlier.addCallback(lambda mark: self._writers.run(write, name, pieces, last, mark))
        earlier.addBoth(written)

    async def confirm(self, drafts: "Sequence[Draft]") -> None:
        """Raise unless files that were finished a while ago are still whole."""
        if drafts:
            await self.bounded(self.in_reader(self._confirm, drafts))

    def _confirm(self, drafts: "Sequence[Draft]") -> None:
        for draft in drafts:
            self.store.confirm(draft.name, draft.size)

    def remove(self, name: str) -> Deferred[None]:
        """Never fails: the clean-up removes later what cannot be removed now."""
        return self._writers.run(self.store.remove, name).addErrback(lambda _: None)

    def in_reader(self, work: Callable[..., T], *arguments: object) -> Deferred[T]:
        return self._readers.run(work, *arguments)

    async def put(self, name: str, stream: Stream, limit: float = math.inf) -> None:
        draft = Draft(self, name)
        try:
            while chunk := await stream.read():
                draft.add(chunk)
                require_within(draft.size, limit)
                if draft.unsent_bytes >= WRITE_BYTES:
                    draft.send()
                    await self.wait_for_room()
            draft.send(last=True)
            await self.bounded(draft.written)
        except BaseException:
            draft.discard()
            raise
        finally:
            stream.close()

    async def open(self, name: str, only_with: str | None = None) -> "FileStream | None":
        """`only_with` names a file without which this one does not count as there."""
        return await self.bounded(self.in_reader(self._open, name, only_with))

    def _open(self, name: str, only_with: str | None) -> "FileStream | None":
        if only_with is not None and self.store.entry(only_with) is None:
            return None
        stored = self.store.open(name)
        if stored is None:
            return None
        try:
            stored.preload(0, PRELOAD_BYTES)
        except OSError:
            stored.close()
            raise
        return FileStream(self, stored)


class Draft:
    """A file being written. Its writes run one after another, and stop at the first failure."""

    def __init__(self, files: AsyncStore, name: str) -> None:
        self.name = name
        self.size = 0
        self.unsent_bytes = 0
        self.written: Deferred[Mark | None] = succeed(None)
        self._files = files
        self._pieces: list[bytes] = []
        self._started = False

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self.size += len(piece)
        self.unsent_bytes += len(piece)

    def send(self, last: bool = False) -> None:
        pieces, self._pieces, self.unsent_bytes = self._pieces, [], 0
        # Whole blocks can go around the page cache, so the rest waits for the next write.
        if not last and 0 < (extra := self.size % BLOCK_BYTES) < len(pieces[-1]):
            self._pieces, self.unsent_bytes = [pieces[-1][-extra:]], extra
            pieces[-1] = pieces[-1][:-extra]
        self._started = True
        self._files.write_after(self.written, self.name, pieces, last)

    def discard(self) -> None:
        self._pieces = []
        if self._started:
            self._started = False
            self.written.addBoth(lambda _: self._files.remove(self.name))


class FileStream:
    """A stored file, or one range of it, as a body."""

    def __init__(self, files: AsyncStore, stored: Stored) -> None:
        self.stored = stored
        self.length: int | None = stored.size
        self._files = files
        self._offset, self._end = 0, stored.size
        self._open = True

    def narrow(self, start: int, end: int) -> None:
        self._offset, self._end, self.length = start, end, end - start

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        # Each read is a trip to a thread or a bucket, so it takes more than a socket's would.
        count = min(2 * size, self._end - self._offset)
        if not count:
            return b""
        reading = self._files.in_reader(self.stored.read, self._offset, count)
        chunk = await self._files.bounded(reading)
        if not chunk:
            raise self._files.error("a file is shorter than it was")
        self._offset += len(chunk)
        return chunk

    async def next_extent(self) -> tuple[int, int]:
        """The offset and size of the next part, which is in memory; the size is 0 at the end."""
        offset = self._offset
        count = min(PRELOAD_BYTES, self._end - offset)
        if count and offset + count > PRELOAD_BYTES:
            await self._files.bounded(self._files.in_reader(self.stored.preload, offset, count))
        self._offset += count
        return offset, count

    def close(self) -> None:
        if self._open:
            self._open = False
            self.stored.close()
