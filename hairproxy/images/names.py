"""What stored images are called, and what type each name stands for."""

import os
import re

from hairproxy.images import media

URL_PREFIX = "/static/annotations/"
CONTENT_TYPES = media.CONTENT_TYPES

_UUID = r"[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}\.[a-z0-9]{2,5}"
# Any UUID is served, but only version 8 is ours to remove: another gateway's files are version 4.
SERVED = re.compile(_UUID % "[0-9a-f]")
OURS = re.compile(_UUID % "8")
# No URL has such a name: a variant is reached only through its original's.
VARIANT = re.compile(rf"(?P<original>{SERVED.pattern})\.[0-9a-f]{{16}}\.[a-z]{{3,4}}")


def uuid_from(bits: bytes, version: str) -> str:
    digits = bits.hex()
    variant = "89ab"[int(digits[16], 16) & 3]
    return (
        f"{digits[:8]}-{digits[8:12]}-{version}{digits[13:16]}-"
        f"{variant}{digits[17:20]}-{digits[20:]}"
    )


def variant_suffix(digest: str, extension: str) -> str:
    """What follows the original's name in a variant's."""
    return f".{digest[:16]}.{extension}"


def new_name(head: bytes) -> str:
    return f"{uuid_from(os.urandom(16), '8')}.{media.extension_of(head) or 'bin'}"
