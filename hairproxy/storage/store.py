"""What a folder and a bucket have in common. Every method blocks, and fails with OSError."""

import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol

PARTIAL_PREFIX, PARTIAL_SUFFIX = ".", ".part"


def partial_name(name: str) -> str:
    return PARTIAL_PREFIX + name + PARTIAL_SUFFIX


def unique_partial_name(name: str) -> str:
    """For a file that several may be writing at once."""
    return partial_name(f"{name}~{os.urandom(8).hex()}")


def name_of_partial(partial: str) -> str | None:
    if partial.startswith(PARTIAL_PREFIX) and partial.endswith(PARTIAL_SUFFIX):
        return partial[len(PARTIAL_PREFIX) : -len(PARTIAL_SUFFIX)].partition("~")[0]
    return None


class Entry(NamedTuple):
    name: str
    modified: float
    size: int


class Mark(NamedTuple):
    """How a write left a file, which tells whether anything has happened to it since."""

    inode: int
    size: int
    modified_ns: int


class Stored(Protocol):
    """An open file. `descriptor` is set if the kernel can send it directly."""

    size: int
    modified: float
    descriptor: int | None

    def read(self, offset: int, count: int) -> bytes: ...

    def preload(self, offset: int, count: int) -> None:
        """Bring a part into memory, so that sending it cannot block."""

    def close(self) -> None: ...


class Store(Protocol):
    def prepare(self) -> None: ...

    def write(self, name: str, pieces: list[bytes], last: bool, after: Mark | None = None) -> Mark:
        """Start a file, or append to it `after` the write that returned that mark.

        After the `last` write, and not before, the file is durable and visible. A write fails
        if the file is no longer what the earlier ones made it.
        """

    def put(self, name: str, content: bytes) -> None:
        """Write a whole file whose name is no secret, and which others may be writing too.

        A crash may lose the file, but never leaves a part of it under that name.
        """

    def confirm(self, name: str, size: int) -> None:
        """Raise if a file that was finished a while ago has been lost since."""

    def open(self, name: str) -> Stored | None: ...

    def entry(self, name: str) -> Entry | None: ...

    def remove(self, name: str) -> None:
        """Remove the file, whole or partial, if it is there."""

    def entries(self) -> Iterator[Entry]:
        """Every file, partial ones too."""

    def free_bytes(self) -> int:
        """Raises if the store is known not to take writes at present."""
