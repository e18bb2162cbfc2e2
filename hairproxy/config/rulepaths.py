"""The paths of offload rules, such as `data.**.*_base64` or `output.images[].data`."""

import re

ITEM = "[]"
ANY_DEPTH = "**"

_STEP = r"(?:\*\*|\*[\w$@:-]*|[\w$@:-]+)"
_PATH = re.compile(rf"(?:{_STEP}|\[\])(?:\.{_STEP}|\[\])*", re.ASCII)


def steps(path: str) -> tuple[str, ...]:
    if not _PATH.fullmatch(path):
        raise ValueError("expected keys joined by dots, with the wildcards [], *, *ending and **")
    return tuple(re.findall(r"\[\]|[^.\[]+", path))


def is_key(step: str) -> bool:
    return step not in (ITEM, ANY_DEPTH)
