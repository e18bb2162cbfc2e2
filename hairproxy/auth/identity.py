"""Who a credential stands for, and the headers that tell a worker so."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from hairproxy.headers import Header

_VISIBLE = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) != "%")
_VISIBLE_IN_LIST = _VISIBLE.replace(",", "")
_LIKE_A_CLIENT = re.compile("(?:user:)*client:")


class Identity(NamedTuple):
    """It has either a token's user or a client's name."""

    user: str | None
    roles: frozenset[str]
    headers: list[Header]
    expires: float
    customer: str | None = None


def client_identity(name: str, roles: Sequence[str]) -> Identity:
    return Identity(None, frozenset(roles), headers_for(f"client:{name}", roles), math.inf, name)


def apart_from_clients(user: str) -> str:
    """An id for a token's user that no client has, and no other user."""
    return f"user:{user}" if _LIKE_A_CLIENT.match(user) else user


def headers_for(user_id: str, roles: Sequence[str]) -> list[Header]:
    return [(b"x-user-id", encoded(user_id)), (b"x-user-roles", joined(roles))]


def encoded(text: str) -> bytes:
    return quote(text, _VISIBLE).encode()


def joined(texts: Sequence[str]) -> bytes:
    return ",".join(quote(text, _VISIBLE_IN_LIST) for text in texts).encode()
