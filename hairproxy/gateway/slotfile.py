"""Where a single instance leaves its note of taken slots for the process that follows it.

Each process writes a file of its own and holds a lock on it, so a file that can be locked is a
dead process's. It is not synced: it has to outlive the process, not the machine.
"""

import fcntl
import hashlib
import os
import tempfile
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hairproxy.runtime import Threads, warn_once
from hairproxy.scheduling.journal import Note

FOLDER = ".hairproxy"


def own_folder(static_dir: Path) -> Path:
    return (Path.cwd() if os.access(".", os.W_OK) else static_dir) / FOLDER


class _Dated(msgspec.Struct):
    time: float
    note: Note


class SlotFile:
    def __init__(self, thread: Threads, static_dir: Path) -> None:
        self._thread = thread
        self._static_dir = static_dir
        # Gateways that share a working directory are told apart by where they keep images.
        self._prefix = f"slots-{hashlib.sha256(bytes(static_dir)).hexdigest()[:12]}-"
        self._descriptor: int | None = None
        self._size = 0
        self._latest: _Dated | None = None
        self._superseded: list[Path] = []

    @property
    def _folder(self) -> Path:
        return own_folder(self._static_dir)

    def inherit(self) -> Note:
        """Blocks. What dead processes have left, brought up to date."""
        merged = Note()
        for path in self._folder.glob(f"{self._prefix}*"):
            try:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._superseded.append(path)
                    dated = msgspec.json.decode(file.read(), type=_Dated)
            except (OSError, msgspec.DecodeError):
                continue
            gone = max(time.time() - dated.time, 0)
            merged.longest_times |= dated.note.longest_times
            merged.running += (
                replace(
                    job, age_seconds=job.age_seconds + gone, seconds_left=job.seconds_left - gone
                )
                for job in dated.note.running
                if job.seconds_left > gone
            )
        return merged

    def save(self, note: Note) -> None:
        """Only the latest note waits for a slow disk."""
        waiting, self._latest = self._latest, _Dated(time.time(), note)
        if waiting is None:
            self._write_latest()

    def _write_latest(self) -> None:
        dated = self._latest

        def written(_: None) -> None:
            if self._latest is dated:
                self._latest = None
            else:
                self._write_latest()

        self._thread.run(self._write, dated).addCallback(written)

    async def flush(self) -> None:
        if self._latest is not None:
            await self._thread.run(self._write, self._latest)

    def _write(self, dated: _Dated) -> None:
        # Padded and written in one call, so that a kill never leaves parts of two notes.
        text = msgspec.json.encode(dated).ljust(self._size)
        try:
            if self._descriptor is None:
                self._folder.mkdir(0o700, exist_ok=True)
                self._descriptor, _ = tempfile.mkstemp(prefix=self._prefix, dir=self._folder)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._size = len(text)
            os.pwrite(self._descriptor, text, 0)
            while self._superseded:
                self._superseded.pop().unlink(missing_ok=True)
        except OSError as error:
            warn_once("slot file", f"cannot note which workers are busy, for a restart: {error}")
