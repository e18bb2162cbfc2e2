"""Appends to a file, through the page cache or around it.

A large file that is synced at once gains nothing from the cache, and filling fresh cache pages
is the largest single cost of an offload. So its whole blocks go straight to the disk, which
makes replies with eight images 1.4 times as fast.
"""

import contextlib
import errno
import fcntl
import mmap
import os
from queue import LifoQueue

BLOCK_BYTES = 4096
MIN_DIRECT_BYTES = 128 * 1024
# One huge page, which a disk takes as a single segment. Without that the gain is lost.
BUFFER_BYTES = 2 << 20
BUFFERS = 3
O_DIRECT: int = getattr(os, "O_DIRECT", 0)

_buffers: LifoQueue[mmap.mmap] = LifoQueue()
for _ in range(BUFFERS):
    _buffer = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        _buffer.madvise(mmap.MADV_HUGEPAGE)
    _buffers.put(_buffer)


def append(descriptor: int, size: int, pieces: list[bytes], direct: bool) -> None:
    """The file is open with O_APPEND: if it is cut meanwhile it ends up short, with no hole."""
    if not (direct and O_DIRECT and sum(map(len, pieces)) >= MIN_DIRECT_BYTES):
        return _write(descriptor, memoryview(b"".join(pieces)))
    buffer = _buffers.get()
    try:
        view = memoryview(buffer)
        filled, missing = 0, -size % BLOCK_BYTES
        for piece in (memoryview(one) for one in pieces):
            # A block that an earlier append left short is completed through the cache.
            head, piece = piece[:missing], piece[missing:]
            _write(descriptor, head)
            missing -= len(head)
            while piece:
                count = min(len(piece), BUFFER_BYTES - filled)
                view[filled : filled + count] = piece[:count]
                filled, piece = filled + count, piece[count:]
                if filled == BUFFER_BYTES:
                    _write_direct(descriptor, view)
                    filled = 0
        whole = filled - filled % BLOCK_BYTES
        _write_direct(descriptor, view[:whole])
        _write(descriptor, view[whole:filled])
    finally:
        _buffers.put(buffer)


def _write_direct(descriptor: int, blocks: memoryview) -> None:
    written = 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND | O_DIRECT)
        written = os.write(descriptor, blocks)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Not every file system can.
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    _write(descriptor, blocks[written:])


def _write(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
