"""Smaller forms of the stored images. Each is made when it is first asked for, and then stored."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from queue import LifoQueue

import msgspec

from hairproxy.config.schema import Variant
from hairproxy.errors import Cause, GatewayError
from hairproxy.images import names
from hairproxy.images.converter import Converter, Unavailable, Unconvertible
from hairproxy.runtime import Reactor, Shared, Threads, spawn, warn_once, within
from hairproxy.storage.asyncstore import AsyncStore, FileStream

PICTURES = ("png", "jpg", "jpeg", "webp", "gif", "avif", "tif")
MAX_CONVERTERS = 4
MAX_WAITING = 1000
WAIT_SECONDS = 60
FAILURES_KEPT = 4096
FAILURE_SECONDS = 600


class Failures:
    """Why some variants could not be made, so that asking again costs nothing for a while."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, float]] = {}

    def add(self, name: str, reason: str, now: float) -> None:
        self._known.pop(name, None)
        self._known[name] = reason, now + FAILURE_SECONDS
        if len(self._known) > FAILURES_KEPT:
            del self._known[next(iter(self._known))]

    def reason(self, name: str, now: float) -> str | None:
        reason, until = self._known.get(name, (None, now))
        return reason if now < until else None


class Variants:
    def __init__(self, reactor: Reactor, files: AsyncStore, stored: Callable[[int], None]) -> None:
        """`stored` is told the size of each new variant."""
        self._reactor = reactor
        self._files = files
        self._stored = stored
        self._named: dict[str, tuple[Variant, str]] = {}
        self._making: dict[str, Shared[None]] = {}
        self._failures = Failures()
        self._running = False
        count = min(max((os.cpu_count() or 1) // 2, 1), MAX_CONVERTERS)
        self._threads = Threads(reactor, "variants", count)
        self._converters = [Converter() for _ in range(count)]
        # The last to be used is the next, so further processes start only in a burst.
        self._idle: LifoQueue[Converter] = LifoQueue()
        for converter in self._converters:
            self._idle.put(converter)

    def configure(self, variants: dict[str, Variant]) -> None:
        self._named = {name: (one, _suffix(one)) for name, one in variants.items()}
        if self._running and variants:
            spawn(self._warm_up())

    def start(self) -> None:
        self._running = True
        if self._named:
            spawn(self._warm_up())

    def stop(self) -> None:
        self._running = False
        for converter in self._converters:
            converter.interrupt()

    async def _warm_up(self) -> None:
        """The first request need not wait for a process, and a broken libvips shows at once."""

        def start() -> None:
            with self._converter() as converter:
                converter.start()

        try:
            await self._threads.run(start)
        except Unavailable as error:
            self._unavailable(error)

    async def open(self, original: str, asked: str) -> tuple[str, FileStream | None]:
        """The variant's name in the store, and its body unless there is no such original."""
        if asked not in self._named:
            known = ", ".join(self._named) or "none"
            raise GatewayError(Cause.NOT_FOUND, f"there is no such variant (there are: {known})")
        variant, suffix = self._named[asked]
        name = original + suffix
        if body := await self._files.open(name, only_with=original):
            return name, body
        # A wrong URL takes no place in the queue.
        if not await self._files.bounded(self._files.in_reader(self._files.store.entry, original)):
            return name, None
        if name not in self._making:
            self._admit(original, name)
            self._making[name] = Shared(partial(self._make, original, name, variant))
        try:
            await within(self._reactor, WAIT_SECONDS, self._making[name]())
        except TimeoutError:
            raise _busy() from None
        return name, await self._files.open(name, only_with=original)

    def _admit(self, original: str, name: str) -> None:
        if original.rpartition(".")[2] not in PICTURES:
            raise _no_variant(f"is not one of these: {', '.join(PICTURES)}")
        if reason := self._failures.reason(name, self._reactor.seconds()):
            raise _no_variant(reason)
        if obstacle := self._files.obstacle():
            raise obstacle
        if len(self._making) >= MAX_WAITING:
            raise _busy()

    async def _make(self, original: str, name: str, variant: Variant) -> None:
        deadline = self._reactor.seconds() + WAIT_SECONDS
        try:
            if size := await self._threads.run(self._store, original, name, variant, deadline):
                self._stored(size)
        except Unconvertible as error:
            self._failures.add(name, str(error), self._reactor.seconds())
            raise _no_variant(str(error)) from None
        except Unavailable as error:
            raise self._unavailable(error) from None
        except OSError as error:
            # The whole error of a folder would show the file's name, which is its key.
            raise self._files.error(error.strerror or error) from None
        finally:
            del self._making[name]

    def _store(self, original: str, name: str, variant: Variant, deadline: float) -> int:
        """Blocks. Return the number of bytes that this added to the store."""
        if not self._running or self._reactor.seconds() > deadline:
            raise _busy()
        store = self._files.store
        # Another instance may have made it meanwhile, or the clean-up removed the original.
        if store.entry(name) or (source := store.open(original)) is None:
            return 0
        with contextlib.closing(source), self._converter() as converter:
            content = converter.convert(source, variant)
        store.put(name, content)
        return len(content)

    @contextlib.contextmanager
    def _converter(self) -> Iterator[Converter]:
        converter = self._idle.get()
        try:
            yield converter
        finally:
            self._idle.put(converter)

    def _unavailable(self, error: Unavailable) -> GatewayError:
        if self._running:
            warn_once("variants", f"cannot make variants: {error}")
        return GatewayError(Cause.OVERLOADED, "the gateway cannot make variants at present")


def _suffix(variant: Variant) -> str:
    """It holds the settings and not the name, so other settings are another file."""
    digest = hashlib.sha256(msgspec.json.encode(variant)).hexdigest()
    return names.variant_suffix(digest, variant.format)


def _no_variant(reason: str) -> GatewayError:
    return GatewayError(Cause.BAD_REQUEST, f"no variant can be made: the image {reason}")


def _busy() -> GatewayError:
    return GatewayError(Cause.OVERLOADED, "too many variants are waiting to be made")
