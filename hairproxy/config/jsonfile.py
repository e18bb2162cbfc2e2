"""Reads a JSON file that a person has written or saved, and says where it is at fault."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from hairproxy.config.values import ConfigError


def read_object(path: Path, parse_float: Callable[[str], float] = float) -> dict[str, Any]:
    try:
        written = json.loads(
            path.read_bytes(),
            object_pairs_hook=_Object,
            parse_float=parse_float,
            parse_constant=_refuse,
        )
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}: line {error.lineno}, column {error.colno}: {_syntax_fault(error)}"
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}: line {line}: not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    for repeated in _repeated_keys(written, ""):
        raise ConfigError(f"{path}: {repeated}: the key is repeated")
    if not isinstance(written, dict):
        raise ConfigError(f"{path} must hold one JSON object")
    return written


class _Object(dict[str, Any]):
    """A JSON object that remembers which of its keys came twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs) if len(pairs) > len(self) else {}
        self.repeated = [key for key, count in counts.items() if count > 1]


def _repeated_keys(value: Any, where: str) -> Iterator[str]:
    if isinstance(value, _Object):
        yield from (f"{where}.{key}".lstrip(".") for key in value.repeated)
        for key, item in value.items():
            yield from _repeated_keys(item, f"{where}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _repeated_keys(item, f"{where}[{index}]")


def _syntax_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "the last item must have no comma after it"
    return error.msg


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")
