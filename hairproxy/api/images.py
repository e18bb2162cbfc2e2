"""Serves stored images."""

import time
from typing import Any

from twisted.web import http, static
from twisted.web.server import NOT_DONE_YET

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.gateway.core import Gateway
from hairproxy.images import names
from hairproxy.storage.ranges import narrow

CACHE_SECONDS = 86400


class ImageFile(static.File):
    """The image folder or, as its child, one image.

    A plain File lists folders, serves temporary files, calls unknown types HTML, multiplies a
    file by its ranges, and reads the disk on the reactor.
    """

    contentTypes: Any = {f".{key}": value for key, value in names.CONTENT_TYPES.items()}  # noqa: RUF012

    def __init__(self, path: str, gateway: Gateway) -> None:
        super().__init__(path, defaultType="application/octet-stream")
        self._gateway = gateway

    def getChild(self, path: Any, request: Any) -> "ImageFile":
        if not names.SERVED.fullmatch(path):
            raise _no_such_image()
        return ImageFile(f"{self.path}/{path}", self._gateway)

    def render_GET(self, request: Any) -> Any:
        request.answer(self._reply(request.exchange))
        return NOT_DONE_YET

    render_HEAD = render_GET

    async def _reply(self, exchange: Exchange) -> Reply:
        name = self.basename()
        valid_for = self._gateway.links.seconds_valid(name, exchange.request.query, time.time())
        body = await self._gateway.image_store.files.open(name)
        if body is None:
            raise _no_such_image()
        # A name is never used for other bytes.
        tag = b'"%b-%x"' % (name[:36].encode(), body.stored.size)
        headers = [
            (b"ETag", tag),
            (b"Cache-Control", b"private, max-age=%d, immutable" % min(valid_for, CACHE_SECONDS)),
            (b"X-Content-Type-Options", b"nosniff"),
        ]
        known = exchange.fields.get(b"if-none-match", b"")
        if tag in known or known == b"*":
            body.close()
            return Reply(304, headers)
        modified = http.datetimeToString(int(body.stored.modified))
        headers += (
            (b"Content-Type", self.contentTypes.get(name[36:], self.defaultType).encode()),
            (b"Last-Modified", modified),
            (b"Accept-Ranges", b"bytes"),
        )
        unchanged = exchange.fields.get(b"if-range", tag) in (tag, modified)
        if unchanged and (part := narrow(body, exchange.fields.get(b"range", b""))):
            return Reply(206, [*headers, (b"Content-Range", part)], body)
        return Reply(200, headers, body)


def _no_such_image() -> GatewayError:
    return GatewayError(Cause.NOT_FOUND, "there is no such image")
