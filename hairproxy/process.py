"""Settings of the process itself, and its word to systemd."""

import contextlib
import ctypes
import gc
import os
import resource
import socket
import time

from hairproxy.config.schema import MIB
from hairproxy.runtime import Reactor

MAX_DESCRIPTORS = 1 << 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def tune(reactor: Reactor) -> None:
    # Timeouts and buckets must not jump when the wall clock is set.
    reactor.seconds = time.monotonic
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    # A full collection stops everything for as long as it takes to look at every object, which
    # beside 5,000 event streams is 0.4 s. These make it rare, and spare it the loaded code.
    gc.freeze()
    gc.set_threshold(10_000)
    if _is_glibc:
        # By default each freed socket buffer goes back to the kernel, to be faulted in again.
        # Keeping them makes `streams` 1.14 times as fast, and a worker's idle gap a quarter less.
        _libc.mallopt(M_MMAP_THRESHOLD, 4 * MIB)
        _libc.mallopt(M_TRIM_THRESHOLD, 32 * MIB)


def release_free_memory() -> None:
    """Hand back what the thresholds above keep, once there is no load. Blocks briefly."""
    if any(gc.get_count()[1:]):  # Something has outlived a collection since the last full one.
        gc.collect()
    if _is_glibc:
        _libc.malloc_trim(0)


def notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            with contextlib.suppress(OSError):
                sender.sendto(state.encode(), address.replace("@", "\0", address[0] == "@"))
