"""What stored images are called, and what type each name stands for."""

import os
import re

import filetype

URL_PREFIX = "/static/annotations/"

# Only types that a browser cannot run as a page. SVG is not among them.
_MATCHERS = [*filetype.image_matchers, *filetype.video_matchers, *filetype.audio_matchers]
CONTENT_TYPES: dict[str, str] = {kind.extension: kind.mime for kind in _MATCHERS} | {
    "jpeg": "image/jpeg"
}

_UUID = r"[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}\.[a-z0-9]{2,5}"
# Any UUID is served, but only version 8 is ours to remove: another gateway's files are version 4.
SERVED = re.compile(_UUID % "[0-9a-f]")
OURS = re.compile(_UUID % "8")


def random_uuid(version: str) -> str:
    digits = os.urandom(16).hex()
    variant = "89ab"[int(digits[16], 16) & 3]
    return (
        f"{digits[:8]}-{digits[8:12]}-{version}{digits[13:16]}-"
        f"{variant}{digits[17:20]}-{digits[20:]}"
    )


def new_name(head: bytes) -> str:
    kind = filetype.match(head[:8192], _MATCHERS)
    extension = "bin" if kind is None else "png" if kind.extension == "apng" else kind.extension
    return f"{random_uuid('8')}.{extension}"
