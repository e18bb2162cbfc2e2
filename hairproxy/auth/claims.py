"""Reads names out of a token's claims, in the shapes that identity providers write."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from hairproxy.config.schema import Jwt, as_list

# OAuth separates these by spaces. In any other claim, a space may be part of a name.
SCOPE_CLAIMS = ("scope", "scp")
# Where an object holds a role's name. A stable key comes before a name for display.
NAME_KEYS = ("key", "value", "authority", "role", "name")

_DIRECTORY_NAME = re.compile(r"\w+=.*, ?\w+=")


def claim(claims: dict[str, Any], name: str) -> Any:
    """A claim by its name, which may be a URL, or else by a dotted path."""
    return claims[name] if name in claims else _follow(claims, name.split("."))


def _follow(value: Any, steps: list[str]) -> Any:
    """A key may hold dots itself, as a client's id does. The shortest that leads anywhere wins."""
    if not steps:
        return value
    for end in range(1, len(steps) + 1) if isinstance(value, dict) else ():
        if (found := _follow(value.get(".".join(steps[:end])), steps[end:])) is not None:
            return found
    return None


def text(value: object) -> str | None:
    """A string or a whole number as text that can be sent on, and None for anything else."""
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        return None
    try:
        return str(value).encode().decode()
    except ValueError:  # Half a surrogate pair, or an endless number.
        return None


def items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def user(claims: dict[str, Any], settings: Jwt) -> str | None:
    values = (claim(claims, name) for name in as_list(settings.user_claim))
    return text(next((value for value in values if value not in (None, "")), None))


def roles(claims: dict[str, Any], settings: Jwt, route_roles: Collection[str]) -> list[str]:
    """Whatever is not understood grants nothing. A name in `route_roles` is never split."""
    found: list[object] = []
    for name in as_list(settings.roles_claim):
        value = claim(claims, name)
        if isinstance(value, str) and value not in route_roles:
            value = _split(value, name, settings.roles_separator)
        for item in items(value):
            found += _names(item) if isinstance(item, dict) else [item]
    return list(dict.fromkeys(filter(None, map(text, found))))


def _split(value: str, claim_name: str, separator: str | None) -> object:
    if separator is None:
        if value.startswith("[") and value.endswith("]"):  # A list that was made a string.
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(value)
            value = value[1:-1]
        if _DIRECTORY_NAME.match(value):
            return value
        separator = " " if claim_name in SCOPE_CLAIMS else ","
    if not separator or separator not in value:
        return value
    return [part.strip() for part in value.split(separator)]


def _names(item: dict[str, Any]) -> Iterator[str]:
    """An object is either one role, or a role for each key."""
    if name := next((item[key] for key in NAME_KEYS if isinstance(item.get(key), str)), None):
        yield name
    elif all(map(_is_grant, item.values())):
        yield from (name for name, grant in item.items() if grant is not False)


def _is_grant(value: object) -> bool:
    """A flag, or the organisations in which a role holds. Other keys are not roles."""
    if isinstance(value, dict):
        return all(isinstance(one, str) for one in value.values())
    return isinstance(value, bool)
