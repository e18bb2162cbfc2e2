"""Faults of `images.variants`."""

import re
from collections.abc import Iterable, Iterator

_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


def variant_faults(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if not _NAME.fullmatch(name):
            yield (
                f"images.variants: the name {name!r} goes in URLs, so it must be 1 to 64 "
                "letters, digits, dots, - and _"
            )
