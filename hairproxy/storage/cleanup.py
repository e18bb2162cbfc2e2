"""Removes old files from a store. It blocks, so it runs in a thread of its own."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hairproxy.runtime import warn_once
from hairproxy.storage.store import Entry, Store, name_of_partial

# A client has just been given these, so the size limit spares them.
YOUNG_SECONDS = 600
# Another instance may be writing to a partial file, but not one left alone for this long.
ABANDONED_SECONDS = 3600
BAND_SECONDS = 60
LONG_AGO = -1e18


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
    derived: re.Pattern[str] | None = None,
) -> Usage:
    """Remove our files that are too old, then the oldest until the rest fit.

    Only sizes by minute of age are kept in memory; a second listing finds the files to remove.
    A `derived` file goes no later than the one that the pattern's group `original` names.
    """

    def original_of(name: str) -> str | None:
        found = derived and derived.fullmatch(name)
        return found["original"] if found else None

    def listing() -> Iterator[Entry]:
        previous = Entry("", 0, 0)
        for entry in store.entries():
            if stopping():
                return
            if name := original_of(entry.name):
                # A bucket lists by name, so it need not be asked again.
                original = previous if previous.name == name else store.entry(name)
                if original is None:
                    yield entry._replace(modified=LONG_AGO)
                else:
                    # Another's file stays for ever, so what we made of it has its own age.
                    dated = original if ours.fullmatch(name) else entry
                    yield entry._replace(modified=dated.modified)
                continue
            previous = entry
            if ours.fullmatch(entry.name):
                yield entry
            elif (name := name_of_partial(entry.name)) and now - entry.modified > ABANDONED_SECONDS:
                if ours.fullmatch(name) or original_of(name):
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
        # A derived file has the longer name, and goes first.
        yield from sorted(borderline, key=lambda entry: (entry.modified, -len(entry.name)))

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
