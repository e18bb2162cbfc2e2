"""Removes old files from a store. It blocks, so it runs in a thread of its own."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hairproxy.runtime import warn_once
from hairproxy.storage.store import PARTIAL_PREFIX, PARTIAL_SUFFIX, Entry, Store

# A client has just been given these, so the size limit spares them.
YOUNG_SECONDS = 600
# Another instance may be writing to a partial file, but not one left alone for this long.
ABANDONED_SECONDS = 3600
BAND_SECONDS = 60


class Usage(NamedTuple):
    files: int
    bytes: int
    removed: int


def sweep(
    store: Store,
    ours: re.Pattern[str],
    now: float,
    keep_seconds: float,
    max_bytes: int | None = None,
    stopping: Callable[[], bool] = lambda: False,
) -> Usage:
    """Remove our files that are too old, then the oldest until the rest fit.

    Only sizes by minute of age are kept in memory; a second listing finds the files to remove.
    """

    def listing() -> Iterator[Entry]:
        for entry in store.entries():
            if stopping():
                return
            if ours.fullmatch(entry.name):
                yield entry
            elif (
                entry.name.endswith(PARTIAL_SUFFIX)
                and now - entry.modified > ABANDONED_SECONDS
                and ours.fullmatch(entry.name[len(PARTIAL_PREFIX) : -len(PARTIAL_SUFFIX)])
                and entry.name.startswith(PARTIAL_PREFIX)
            ):
                _remove(store, entry.name)

    files = total = removed = 0
    bands: Counter[float] = Counter()
    for name, modified, size in listing():
        if now - modified > keep_seconds and _remove(store, name):
            removed += 1
        else:
            files += 1
            total += size
            if max_bytes is not None and now - modified >= YOUNG_SECONDS:
                bands[modified // BAND_SECONDS] += size
    if max_bytes is None or total <= max_bytes or not bands:
        return Usage(files, total, removed)

    excess = total - max_bytes
    for last_band in sorted(bands):
        excess -= bands[last_band]
        if excess <= 0:
            break

    def oldest_first() -> Iterator[Entry]:
        borderline = []
        for entry in listing():
            band = entry.modified // BAND_SECONDS
            if band < last_band:
                yield entry
            elif band == last_band and now - entry.modified >= YOUNG_SECONDS:
                borderline.append(entry)
        yield from sorted(borderline, key=lambda entry: entry.modified)

    for name, _, size in oldest_first():
        if total <= max_bytes:
            break
        if _remove(store, name):
            files, total, removed = files - 1, total - size, removed + 1
    return Usage(files, total, removed)


def _remove(store: Store, name: str) -> bool:
    """One file that is stuck must not keep all those that are listed after it."""
    try:
        store.remove(name)
    except OSError as error:
        # The whole error of a folder would show the file's name, which is its key.
        warn_once(f"clean {store}", f"cannot clean up {store}: {error.strerror or error}")
        return False
    return True
