"""A request to the pooled server: which of ComfyUI's paths it is for."""

from functools import cached_property
from typing import TypeVar
from urllib.parse import parse_qsl, unquote

import msgspec

from hairproxy.comfyui.pooled.catalog import Catalog
from hairproxy.comfyui.pooled.owner import Owner
from hairproxy.config.schema import MIB
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange
from hairproxy.streams import TooLong, read_all

T = TypeVar("T")

MAX_ORDER_BYTES = MIB


def paths_meant(path: bytes, prefix: str, stripped: bool) -> list[str]:
    """What it may stand for: a prefix that is not stripped may be part of ComfyUI's path."""
    whole = path.decode(errors="replace")
    segments = whole.split("/")[prefix.rstrip("/").count("/") + 1 :]
    readings = ["/".join(["", *segments]), *([] if stripped else [whole])]
    return [one[len("/api") :] if one.startswith("/api/") else one for one in readings]


class Call:
    def __init__(self, exchange: Exchange, catalog: Catalog, argument: str) -> None:
        """`argument` is the prompt id or the class that the path ends in, if it has one."""
        self.exchange = exchange
        self.catalog = catalog
        self.owner = Owner(catalog.pool.name, exchange.request.caller)
        self.argument = unquote(argument)

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.exchange.request.query.decode(errors="replace")))

    def number(self, name: str) -> int | None:
        try:
            return int(self.query[name]) if name in self.query else None
        except ValueError:
            raise GatewayError(Cause.BAD_REQUEST, f"{name} must be a whole number") from None

    async def order(self, kind: type[T]) -> T:
        """A small JSON body, which may be left out."""
        upload = self.exchange.upload
        try:
            body = await read_all(upload.open(), MAX_ORDER_BYTES) if upload else b""
            return msgspec.json.decode(body.strip() or b"{}", type=kind | None) or kind()
        except (msgspec.DecodeError, UnicodeError, RecursionError, TooLong) as error:
            raise GatewayError(Cause.BAD_REQUEST, f"the body cannot be read: {error}") from None
