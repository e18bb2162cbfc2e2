"""Where a single instance keeps its drains for the process that follows it."""

import os
from pathlib import Path

import msgspec

from hairproxy.runtime import Threads, warn_once


class DrainFile:
    def __init__(self, thread: Threads, path: Path) -> None:
        self._thread = thread
        self._path = path

    def read(self) -> set[str]:
        """Blocks, so that no work can be dispatched before the drains are known."""
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=set[str])
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, msgspec.DecodeError) as error:
            warn_once("drains", f"cannot read {self._path}, so no worker is drained: {error}")
        return set()

    async def save(self, urls: set[str]) -> None:
        try:
            await self._thread.run(self._write, msgspec.json.encode(sorted(urls)))
        except OSError as error:
            warn_once("drains", f"a restart will forget this drain or resume: {error}")

    def _write(self, text: bytes) -> None:
        self._path.parent.mkdir(0o700, exist_ok=True)
        draft = self._path.with_suffix(".new")
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
