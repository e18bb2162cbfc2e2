"""The stored images: batches that are kept or dropped whole, and the periodic clean-up."""

import time
from collections.abc import Collection

from twisted.internet.defer import FirstError, gatherResults
from twisted.python.failure import Failure

from hairproxy.config.schema import Images
from hairproxy.images import names
from hairproxy.images.variants import Variants
from hairproxy.runtime import Reactor, Threads, Timer, log, warn_once
from hairproxy.storage.asyncstore import WRITE_BYTES, WRITE_COST_BYTES, AsyncStore, Draft
from hairproxy.storage.cleanup import Usage, sweep
from hairproxy.storage.store import Store


class ImageStore:
    def __init__(self, reactor: Reactor, store: Store, settings: Images) -> None:
        self.files = AsyncStore(reactor, store, "images")
        self.usage = Usage(0, 0, 0)
        self.images_stored = self.bytes_stored = 0
        self.variants = Variants(reactor, self.files, lambda size: self._add_usage(1, size))
        self._cleaner = Threads(reactor, "clean-images", 1)
        self._timer = Timer(reactor, self._clean)
        self.configure(settings)

    def configure(self, settings: Images) -> None:
        self._settings = settings
        self.files.min_free_bytes = settings.min_free_bytes
        self.variants.configure(settings.variants)
        if self._timer.running and self._timer.interval != settings.cleanup_interval_seconds:
            self._timer.interval = settings.cleanup_interval_seconds
            self._timer.reset()

    def start(self) -> None:
        self.files.start()
        self.variants.start()
        self._timer.start(self._settings.cleanup_interval_seconds)

    def stop(self) -> None:
        self.files.stop()
        self.variants.stop()
        self._timer.stop()

    def count(self, images: int, size: int) -> None:
        self.images_stored += images
        self.bytes_stored += size
        self._add_usage(images, size)

    def _add_usage(self, files: int, size: int) -> None:
        self.usage = Usage(self.usage.files + files, self.usage.bytes + size, 0)

    async def _clean(self) -> None:
        try:
            self.usage = await self._cleaner.run(
                sweep,
                self.files.store,
                names.OURS,
                time.time(),
                self._settings.retention_days * 86400,
                self._settings.max_bytes,
                lambda: not self._timer.running,
                names.VARIANT,
            )
        except OSError as error:
            warn_once("clean-images", f"cannot clean up {self.files.store}: {error}")
        else:
            if self.usage.removed:
                log.info("removed {count} old images", count=self.usage.removed)


class _Image(Draft):
    def __init__(self, batch: "Batch", name: str) -> None:
        super().__init__(batch.files, name)
        self.finished = self.discarded = False
        self._batch = batch

    def add(self, piece: bytes) -> None:
        super().add(piece)
        self._batch.unsent[self] = None
        self._batch.unsent_bytes += len(piece)

    def finish(self) -> None:
        self.finished = True
        self._batch.unsent_bytes += WRITE_COST_BYTES

    def discard(self) -> None:
        self.discarded = True
        self._batch.unsent.pop(self, None)
        super().discard()


class Batch:
    """The images of one reply. Small writes are put off, so the worker is read first."""

    def __init__(self, image_store: ImageStore) -> None:
        self.files = image_store.files
        self.unsent: dict[_Image, None] = {}
        self.unsent_bytes = 0
        self._image_store = image_store
        self._images: list[_Image] = []

    def new_image(self, head: bytes) -> _Image:
        self._images.append(image := _Image(self, names.new_name(head)))
        return image

    def send_if_large(self) -> None:
        if self.unsent_bytes >= WRITE_BYTES:
            self._send()

    def _send(self) -> None:
        for image in list(self.unsent):
            if image.finished or image.unsent_bytes >= WRITE_BYTES:
                image.send(last=image.finished)
                if image.finished:
                    del self.unsent[image]
        self.unsent_bytes = sum(image.unsent_bytes for image in self.unsent)

    async def commit(self, only: Collection[object] | None = None) -> None:
        """Return once every image, or each of those given, is whole and durable."""
        kept = [one for one in self._images if not one.discarded and (only is None or one in only)]
        early = [one for one in kept if one not in self.unsent]
        self._send()
        if kept:
            written = gatherResults([image.written for image in kept], consumeErrors=True)
            await self.files.bounded(written.addErrback(_first_failure))
            await self.files.confirm(early)
            self._image_store.count(len(kept), sum(image.size for image in kept))
        done = set(kept)
        self._images = [one for one in self._images if not (one in done or one.discarded)]

    def discard(self) -> None:
        for image in self._images:
            image.discard()
        self._images = []


def _first_failure(failure: Failure) -> Failure:
    assert isinstance(failure.value, FirstError)
    return failure.value.subFailure
