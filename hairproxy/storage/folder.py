"""Files in a folder, which several instances may share."""

import contextlib
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from hairproxy.storage.appending import append
from hairproxy.storage.store import Entry, Mark, Stored, partial_name, unique_partial_name


class Folder:
    def __init__(self, path: Path, fsync: bool, private: bool = False) -> None:
        self.path = path
        self.fsync = fsync
        self._private = private
        self._mode = 0o600 if private else 0o666
        self._syncer = ThreadPoolExecutor(1, "sync-folder")
        self._next_sync: Future[None] | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return str(self.path)

    def prepare(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self._private:
            self.path.chmod(0o700)

    @contextlib.contextmanager
    def appended(
        self, name: str, pieces: list[bytes], after: Mark | None, direct: bool = False
    ) -> Iterator[tuple[int, Mark]]:
        """Append to the partial file, and yield its descriptor and its new mark."""
        # Only the first write may create it, or a file that was removed would get just its tail.
        flags = os.O_RDWR | os.O_APPEND | (0 if after else os.O_CREAT | os.O_EXCL)
        descriptor = os.open(f"{self.path}/{partial_name(name)}", flags, self._mode)
        try:
            _require(after is None or after == _mark(os.fstat(descriptor)))
            size = after.size if after else 0
            append(descriptor, size, pieces, direct)
            mark = _mark(os.fstat(descriptor))
            _require(mark.size == size + sum(map(len, pieces)))
            yield descriptor, mark
        finally:
            os.close(descriptor)

    def write(self, name: str, pieces: list[bytes], last: bool, after: Mark | None = None) -> Mark:
        with self.appended(name, pieces, after, direct=self.fsync) as (descriptor, mark):
            if last:
                # Renaming first lets one journal commit cover the data and the name. Nobody
                # is told the name until both syncs are done.
                os.rename(f"{self.path}/{partial_name(name)}", f"{self.path}/{name}")
                if self.fsync:
                    folder_synced = self._sync_folder_soon()
                    os.fsync(descriptor)
                    folder_synced.result()
                self.require_unchanged(name, mark)
            return mark

    def put(self, name: str, content: bytes) -> None:
        partial = self.path / unique_partial_name(name)
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self._mode)
        try:
            append(descriptor, 0, [content], direct=False)
            if self.fsync:
                os.fsync(descriptor)
            partial.rename(self.path / name)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)

    def require_unchanged(self, name: str, mark: Mark) -> None:
        _require(_mark(os.stat(f"{self.path}/{name}")) == mark)

    def confirm(self, name: str, size: int) -> None:
        _require(os.stat(f"{self.path}/{name}").st_size == size)

    def _sync_folder_soon(self) -> Future[None]:
        """It runs beside the file's own sync, and covers every rename made before it starts.

        That makes image replies 1.1 times as fast as syncing one after the other.
        """
        with self._lock:
            self._next_sync = self._next_sync or self._syncer.submit(self._sync_folder)
            return self._next_sync

    def _sync_folder(self) -> None:
        with self._lock:
            self._next_sync = None
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def open(self, name: str) -> Stored | None:
        try:
            descriptor = os.open(f"{self.path}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return _OpenFile(descriptor, status)
        os.close(descriptor)
        return None

    def entry(self, name: str) -> Entry | None:
        try:
            status = os.stat(f"{self.path}/{name}")
        except FileNotFoundError:
            return None
        regular = stat.S_ISREG(status.st_mode)
        return Entry(name, status.st_mtime, status.st_size) if regular else None

    def remove(self, name: str) -> None:
        for one in (partial_name(name), name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.path}/{one}")

    def entries(self) -> Iterator[Entry]:
        with os.scandir(self.path) as listing:
            for entry in listing:
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue  # Another instance's cleaner was quicker.
                if stat.S_ISREG(status.st_mode):
                    yield Entry(entry.name, status.st_mtime, status.st_size)

    def free_bytes(self) -> int:
        if not os.access(self.path, os.W_OK):
            self.prepare()
            if not os.access(self.path, os.W_OK):
                raise PermissionError(f"{self.path} is not writable")
        return shutil.disk_usage(self.path).free


def _mark(status: os.stat_result) -> Mark:
    return Mark(status.st_ino, status.st_size, status.st_mtime_ns)


def _require(intact: bool) -> None:
    if not intact:
        raise OSError("something else changed a file while it was being written")


@cache
def _null_device() -> int:
    return os.open(os.devnull, os.O_WRONLY)


class _OpenFile:
    def __init__(self, descriptor: int, status: os.stat_result) -> None:
        self._descriptor = descriptor
        self.descriptor: int | None = descriptor
        self.size = status.st_size
        self.modified = status.st_mtime

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

    def preload(self, offset: int, count: int) -> None:
        # This waits for the disk, and copies nothing.
        os.sendfile(_null_device(), self._descriptor, offset, count)

    def close(self) -> None:
        os.close(self._descriptor)
