"""Objects in an S3 bucket. Each is put together in a local folder, then uploaded."""

import contextlib
from collections.abc import Iterator

import obstore
from obstore.exceptions import BaseError, NotFoundError

from hairproxy.config.schema import MIB, S3
from hairproxy.storage import s3
from hairproxy.storage.folder import Folder
from hairproxy.storage.store import PARTIAL_SUFFIX, Entry, Mark, Stored, partial_name

PART_BYTES = 5 * MIB


class Bucket:
    def __init__(self, settings: S3, prefix: str, staging: Folder) -> None:
        self._name = f"bucket {settings.bucket}"
        self._staging = staging
        self._failing = False
        self._s3 = s3.client(settings, prefix)

    def __str__(self) -> str:
        return self._name

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            self._failing = True
            raise OSError(f"{self._name}: {s3.describe(error)}") from None

    def prepare(self) -> None:
        self._staging.prepare()

    def write(self, name: str, pieces: list[bytes], last: bool, after: Mark | None = None) -> Mark:
        with self._staging.appended(name, pieces, after) as (_, mark):
            if last:
                self._upload(name, mark)
            return mark

    def _upload(self, name: str, mark: Mark) -> None:
        staged = self._staging.path / partial_name(name)
        try:
            with self._calling():
                obstore.put(self._s3, name, staged, chunk_size=PART_BYTES, max_concurrency=1)
            # The client uploads whatever it finds there, however short.
            self._staging.require_unchanged(staged.name, mark)
        finally:
            staged.unlink(missing_ok=True)

    def put(self, name: str, content: bytes) -> None:
        with self._calling():
            obstore.put(self._s3, name, content, chunk_size=PART_BYTES, max_concurrency=1)

    def confirm(self, name: str, size: int) -> None:
        """What has been uploaded no longer depends on the folder."""

    def open(self, name: str) -> Stored | None:
        found = self._head(name)
        # If it is not there, it may date from before the bucket was set.
        return (
            _Object(self, name, found.size, found.modified) if found else self._staging.open(name)
        )

    def entry(self, name: str) -> Entry | None:
        return self._head(name) or self._staging.entry(name)

    def _head(self, name: str) -> Entry | None:
        with self._calling():
            try:
                found = obstore.head(self._s3, name)
            except (NotFoundError, FileNotFoundError):
                return None
        return Entry(name, found["last_modified"].timestamp(), found["size"])

    def read(self, name: str, offset: int, count: int) -> bytes:
        with self._calling():
            return bytes(obstore.get_range(self._s3, name, start=offset, length=count))

    def remove(self, name: str) -> None:
        self._staging.remove(name)
        if not name.endswith(PARTIAL_SUFFIX):
            with self._calling(), contextlib.suppress(NotFoundError, FileNotFoundError):
                obstore.delete(self._s3, name)

    def entries(self) -> Iterator[Entry]:
        yield from self._staging.entries()
        with self._calling():
            for page in obstore.list(self._s3, chunk_size=1000):
                for one in page:
                    yield Entry(one["path"], one["last_modified"].timestamp(), one["size"])

    def free_bytes(self) -> int:
        if self._failing:
            with self._calling():
                obstore.put(self._s3, "write-check", b"")
            # Images can be stored even if none can be deleted.
            with contextlib.suppress(BaseError, FileNotFoundError):
                obstore.delete(self._s3, "write-check")
            self._failing = False
        return self._staging.free_bytes()


class _Object:
    descriptor: int | None = None

    def __init__(self, bucket: Bucket, name: str, size: int, modified: float) -> None:
        self._bucket = bucket
        self._name = name
        self.size = size
        self.modified = modified

    def read(self, offset: int, count: int) -> bytes:
        return self._bucket.read(self._name, offset, count)

    def preload(self, offset: int, count: int) -> None:
        pass

    def close(self) -> None:
        pass
