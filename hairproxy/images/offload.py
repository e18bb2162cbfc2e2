"""Reads a worker's reply through the rewriter that suits it, and makes the client's reply of it."""

from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hairproxy.config.schema import Limits
from hairproxy.exchange import Answer, Exchange, Link, Reply
from hairproxy.headers import Fields
from hairproxy.images.budget import TextBudget
from hairproxy.images.edits import Unusable
from hairproxy.images.events import EventRewriter
from hairproxy.images.inflating import ENCODINGS, Inflated, inflated_start
from hairproxy.images.links import Links
from hairproxy.images.rewriter import Rewriter, Rewritten
from hairproxy.images.rules import RuleSet
from hairproxy.images.sniff import SNIFF_BYTES, Body, is_json_type, sniff
from hairproxy.images.store import Batch, ImageStore
from hairproxy.spool import Spool, Spooled
from hairproxy.streams import (
    CHUNK_BYTES,
    SMALL_CHUNK_BYTES,
    Peeked,
    Stream,
    Whole,
    read_all,
)

# These describe the worker's bytes, which the client does not get.
_OUTDATED = frozenset(
    {b"content-encoding", b"etag", b"content-md5", b"digest", b"content-digest", b"repr-digest"}
)


@dataclass(frozen=True)
class Offload:
    """With no rules it changes nothing, and only reads replies that have to be whole."""

    clock: IReactorTime
    rules: RuleSet
    images: ImageStore
    links: Links
    replies: Spool
    budget: TextBudget
    limits: Limits

    @property
    def rewrites(self) -> bool:
        return bool(self.rules.rules)

    async def read(
        self, exchange: Exchange, reply: Reply, body: Stream, fields: Fields, whole: bool
    ) -> Answer:
        """Change the reply in place. Unless it must be `whole`, a stream stays one."""
        strict = exchange.numeric_errors and is_json_type(fields.get(b"content-type", b""))
        kind, encoding = Body.OTHER, fields.get(b"content-encoding", b"").strip().lower()
        reply.body = peeked = Peeked(body)
        # Without rules only the code is wanted, which a long reply does not have.
        if reply.status != 206 and (self.rewrites or (body.length or 0) <= SMALL_CHUNK_BYTES):
            kind, encoding = await _identify(peeked, fields, encoding, strict and self.rewrites)
        if kind is Body.OTHER or (kind is not Body.JSON and not self.rewrites):
            if not encoding and self.rewrites:
                reply.headers = [
                    one for one in reply.headers if one[0].lower() != b"content-encoding"
                ]
            if whole:
                reply.body = await self._keep(peeked)
            return Answer(reply)
        source: Stream = peeked
        if encoding in ENCODINGS:
            source = Inflated(self.clock, peeked, self.limits.reply_inflated_bytes)
        if self.rewrites or source is not peeked:
            reply.headers = [one for one in reply.headers if one[0].lower() not in _OUTDATED]
        batch, text_bytes = Batch(self.images), self.limits.reply_text_bytes
        if kind is Body.JSON:
            rewriter = Rewriter(self.rules, batch.new_image, text_bytes, strict=strict)
            await self._read_document(_Reading(self, source, batch), rewriter, reply)
        else:
            events = EventRewriter(self.rules, batch.new_image, text_bytes, kind is Body.LINES)
            reply.body = stream = _Events(_Reading(self, source, batch), events, exchange)
            if not whole:
                return Answer(reply)
            reply.body, reply.links = await self._keep(stream.unlinked()), stream.links
        exchange.record.images = len(reply.links or ())
        return Answer(reply, batch)

    async def _read_document(self, reading: "_Reading", rewriter: Rewriter, reply: Reply) -> None:
        try:
            empty = True
            while chunk := await reading.next(rewriter.held_bytes):
                rewriter.feed(chunk)
                empty = False
            reply.body = b""
            if not empty:
                (text, reply.links), _, reply.code = rewriter.finish()
                small = len(text) <= SMALL_CHUNK_BYTES
                reply.body = bytes(text) if small else await self._keep(Whole(text))
        except BaseException:
            reading.batch.discard()
            raise
        finally:
            reading.end()

    async def _keep(self, body: Stream) -> bytes | Spooled:
        kept = await self.replies.collect(body, self.limits.reply_inflated_bytes)
        if kept.length > SMALL_CHUNK_BYTES:
            return kept
        return await read_all(kept, SMALL_CHUNK_BYTES)


async def _identify(
    body: Peeked, fields: Fields, encoding: bytes, strict: bool
) -> tuple[Body, bytes]:
    """What the body is, and its true encoding, whatever its labels say."""
    if encoding not in (b"", b"identity", *ENCODINGS):
        if strict:
            raise Unusable("the reply has a Content-Encoding other than gzip")
        return Body.OTHER, encoding
    if strict:
        return Body.JSON, encoding
    label, head, ended = fields.get(b"content-type", b""), b"", False
    while True:
        text = inflated_start(head, SNIFF_BYTES) if encoding in ENCODINGS else head
        if text is None and encoding == b"deflate":
            return Body.OTHER, encoding  # It may be raw deflate, which has no mark to know it by.
        if text is None:
            encoding, text = b"", head
        enough = ended or len(head) >= SNIFF_BYTES
        if (text or enough or encoding not in ENCODINGS) and (kind := sniff(label, text, enough)):
            return kind, encoding
        more = await body.peek()
        head, ended = head + more[:SNIFF_BYTES], not more


class _Reading:
    """Reads a reply only as fast as the image store and the shared memory allow."""

    def __init__(self, offload: Offload, source: Stream, batch: Batch) -> None:
        self.offload = offload
        self._source = source
        self.batch = batch

    async def next(self, held_bytes: int, size: int = CHUNK_BYTES) -> bytes:
        budget, files = self.offload.budget, self.batch.files
        self.batch.send_if_large()
        budget.hold(self, held_bytes)
        if files.congested:
            await files.wait_for_room()
        if budget.must_wait(self):
            await budget.wait_for_room(self)
        return await self._source.read(size)

    def end(self) -> None:
        self.offload.budget.hold(self, 0)
        self._source.close()


class _Events:
    """Each event goes on as soon as it is whole and its images are stored."""

    length: int | None = None

    def __init__(self, reading: _Reading, rewriter: EventRewriter, exchange: Exchange) -> None:
        self.links: list[Link] = []
        self._reading = reading
        self._rewriter: EventRewriter | None = rewriter
        self._exchange = exchange
        self._offset: int | None = None

    def unlinked(self) -> "_Events":
        """For a reply that is kept: gather the links, and leave the images to its answer."""
        self._offset = 0
        return self

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        text = b""
        while not text and (rewriter := self._rewriter) is not None:
            if chunk := await self._reading.next(rewriter.held_bytes, size):
                ready = rewriter.feed(chunk)
            else:
                ready = rewriter.finish()
                self._rewriter = None
            text = b"".join([await self._text(one) for one in ready])
        return text

    async def _text(self, event: Rewritten) -> bytes:
        text, links = event.document
        if self._offset is not None:
            self.links += [(self._offset + offset, name) for offset, name in links]
            self._offset += len(text)
        elif links:
            await self._reading.batch.commit(event.images)
            self._exchange.record.images += len(links)
            return self._reading.offload.links.render(text, links, self._exchange.request.origin)
        return text

    def close(self) -> None:
        if self._offset is None or self._rewriter is not None:
            self._reading.batch.discard()
        self._reading.end()
