"""Serves stored images."""

import time
from typing import Any
from urllib.parse import parse_qsl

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
        name, store = self.basename(), self._gateway.image_store
        query = dict(parse_qsl(exchange.request.query.decode("latin-1")))
        valid_for = self._gateway.links.seconds_valid(name, query, time.time())
        if variant := query.get("variant"):
            name, body = await store.variants.open(name, variant)
            # A reload may give this URL other bytes, so a cache must ask each time.
            version, caching = name, b"private, no-cache"
        else:
            body = await store.files.open(name)
            version = name[:36]
            caching = b"private, max-age=%d, immutable" % min(valid_for, CACHE_SECONDS)
        if body is None:
            raise _no_such_image()
        # A stored name is never used for other bytes.
        tag = b'"%b-%x"' % (version.encode(), body.stored.size)
        headers = [
            (b"ETag", tag),
            (b"Cache-Control", caching),
            (b"X-Content-Type-Options", b"nosniff"),
        ]
        known = exchange.fields.get(b"if-none-match", b"")
        if tag in known or known == b"*":
            body.close()
            return Reply(304, headers)
        content_type = self.contentTypes.get(name[name.rindex(".") :], self.defaultType)
        headers += ((b"Content-Type", content_type.encode()), (b"Accept-Ranges", b"bytes"))
        validators = [tag]
        if not variant:  # A date cannot tell one setting's picture from another's.
            validators.append(modified := http.datetimeToString(int(body.stored.modified)))
            headers.append((b"Last-Modified", modified))
        unchanged = exchange.fields.get(b"if-range", tag) in validators
        if unchanged and (part := narrow(body, exchange.fields.get(b"range", b""))):
            return Reply(206, [*headers, (b"Content-Range", part)], body)
        return Reply(200, headers, body)


def _no_such_image() -> GatewayError:
    return GatewayError(Cause.NOT_FOUND, "there is no such image")
