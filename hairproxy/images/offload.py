"""Reads a worker's JSON reply through the rewriter, and makes the client's reply of it."""

import re
import zlib
from collections.abc import Iterator

from twisted.internet.task import deferLater

from hairproxy.config.schema import Limits
from hairproxy.exchange import Exchange, Header, Reply
from hairproxy.http.call import BadReply, Call
from hairproxy.images.edits import Unusable
from hairproxy.images.links import Links
from hairproxy.images.rewriter import Rewriter, Rewritten
from hairproxy.images.rules import RuleSet
from hairproxy.images.store import Batch, ImageStore
from hairproxy.streams import CHUNK_BYTES

_JSON_TYPE = re.compile(rb"\s*[\w.+-]+/(?:[\w.+-]+\+)?json\s*(?:;|$)", re.IGNORECASE)
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# These describe the worker's bytes, which the client does not get.
_OUTDATED = frozenset(
    {b"content-encoding", b"etag", b"content-md5", b"digest", b"content-digest", b"repr-digest"}
)


class Offload:
    """With no rules it changes nothing, and only finds the reply's business code."""

    def __init__(
        self, rules: RuleSet, image_store: ImageStore, links: Links, limits: Limits
    ) -> None:
        self.rewrites = bool(rules.rules)
        self._rules = rules
        self._image_store = image_store
        self._links = links
        self._limits = limits

    def require_space(self) -> None:
        if self.rewrites:
            self._image_store.files.require_space()

    @staticmethod
    def can_read(call: Call) -> bool:
        return _JSON_TYPE.match(call.fields.get(b"content-type", b"")) is not None

    async def read(self, call: Call) -> "Offloaded":
        batch = Batch(self._image_store)
        rewriter = Rewriter(self._rules, batch.new_image, self._limits.reply_text_bytes)
        clock = call.origin.reactor
        empty = True
        try:
            inflater = _Inflater.wanted_by(call, self._limits.reply_inflated_bytes)
            while chunk := await call.read():
                empty = False
                for piece in inflater.feed(chunk) if inflater else (chunk,):
                    rewriter.feed(piece)
                    batch.send_if_large()
                    if batch.files.congested:
                        await _wait_for_disk(batch, call)
                    elif inflater and len(piece) == CHUNK_BYTES:
                        await deferLater(clock, 0)  # One chunk can inflate a thousandfold.
            if inflater and not empty:
                inflater.finish()
            return Offloaded(None if empty else rewriter.finish(), batch, self._links)
        except BaseException as error:
            batch.discard()
            if isinstance(error, Unusable):
                raise BadReply(str(error)) from None
            raise


async def _wait_for_disk(batch: Batch, call: Call) -> None:
    """The time that the disk takes does not count against the worker."""
    clock = call.origin.reactor
    began = clock.seconds()
    await batch.files.wait_for_room()
    if call.finish_by is not None:
        call.finish_by += clock.seconds() - began


class Offloaded:
    """A reply that has been read, while its images may still be on their way to the store."""

    def __init__(self, rewritten: Rewritten | None, batch: Batch, links: Links) -> None:
        self.code = rewritten.code if rewritten else None
        self._document = rewritten.document if rewritten else None
        self._batch = batch
        self._links = links

    async def reply(self, exchange: Exchange, status: int, headers: list[Header]) -> Reply:
        try:
            await self._batch.commit()
        except BaseException:
            self.discard()
            raise
        reply = Reply(status, [one for one in headers if one[0].lower() not in _OUTDATED])
        if self._document is not None:
            reply.document = self._document
            reply.body = self._links.render(self._document, exchange)
            exchange.images = len(self._document.links)
        return reply

    def discard(self) -> None:
        self._batch.discard()


class _Inflater:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)

    @classmethod
    def wanted_by(cls, call: Call, limit: int) -> "_Inflater | None":
        encoding = call.fields.get(b"content-encoding", b"").strip().lower()
        if encoding in (b"gzip", b"x-gzip", b"deflate"):
            return cls(limit)
        if encoding not in (b"", b"identity"):
            raise Unusable("the reply has a Content-Encoding other than gzip")
        return None

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._zlib.eof:
                if not data:
                    return
                self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)  # Another gzip member follows.
            try:
                piece = self._zlib.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise Unusable("the reply is not valid gzip") from None
            data = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            self._size += len(piece)
            if self._size > self._limit:
                raise Unusable(f"the reply inflates to over {self._limit} bytes")
            yield piece
            if not data and len(piece) < CHUNK_BYTES:
                return

    def finish(self) -> None:
        if not self._zlib.eof:
            raise Unusable("the reply's gzip stream ends too soon")
