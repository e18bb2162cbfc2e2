"""Takes the workflow out of a file as it is copied.

ComfyUI writes it wherever a format has room for notes. Where a format holds sizes or offsets, the
notes are overwritten with padding, so that nothing moves. Other formats are copied as they are,
unless the workflow shows in them.
"""

import math
import re
import zlib
from collections.abc import Awaitable, Callable

import msgspec

from hairproxy.comfyui.workerapi import as_object, decode_object
from hairproxy.drivers.run import Rejected
from hairproxy.errors import Cause
from hairproxy.streams import require_within

# The most that is held in memory of one file.
TEXT_BYTES = 16 << 20

# Each node of a graph has it, however the JSON is quoted.
_GRAPH_SIGN = b"class_type"
# It goes by the lines of the indented JSON, since a client's text in there may hold "]]>".
_SVG_NOTE = re.compile(
    rb"<metadata>\s*+<!\[CDATA\[\s*+\{(?:\r?\n  [^\n]*+)++(?:\n\}\s*+\]\]>\s*+</metadata>)?"
)
_PNG_NOTES = (b"tEXt", b"zTXt", b"iTXt", b"eXIf", b"comf")
_WEBP_NOTE_FLAGS = 0x0C
_JPEG_NOTES, _JPEG_SCAN = (0xE1, 0xFE), 0xDA
_FLAC_PADDING, _FLAC_COMMENT, _FLAC_LAST = 1, 4, 0x80
_EBML_SEGMENT, _EBML_TAGS, _EBML_VOID = b"\x18\x53\x80\x67", b"\x12\x54\xc3\x67", b"\xec"
_OGG_CONTINUED = 1
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Copy:
    """A file on its way from `read` to `write`. Near its end, each step does what it still can."""

    def __init__(
        self, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], None]
    ) -> None:
        self.write = write
        self._read = read
        self._left = memoryview(b"")

    async def _next(self, most: float) -> bytes:
        if most > 0 and not self._left:
            self._left = memoryview(await self._read())
        size = int(max(min(most, len(self._left)), 0))
        piece, self._left = self._left[:size], self._left[size:]
        return bytes(piece)

    async def _pass(self, size: float, to: Callable[[bytes], object]) -> None:
        while piece := await self._next(size):
            size -= len(piece)
            to(piece)

    async def take(self, size: int) -> bytes:
        pieces: list[bytes] = []
        await self._pass(size, pieces.append)
        return b"".join(pieces)

    async def header(self, size: int) -> bytes | None:
        """None at the end, where anything shorter is kept."""
        if len(head := await self.take(size)) == size:
            return head
        self.write(head)
        return None

    def keep(self, size: float = math.inf) -> Awaitable[None]:
        return self._pass(size, self.write)

    def drop(self, size: int) -> Awaitable[None]:
        return self._pass(size, len)

    def blank(self, size: int) -> Awaitable[None]:
        return self._pass(size, lambda piece: self.write(bytes(len(piece))))


async def _png(copy: Copy) -> None:
    await copy.keep(8)
    while head := await copy.header(8):
        size = int.from_bytes(head[:4]) + 4
        if head[4:] in _PNG_NOTES:
            await copy.drop(size)
        else:
            copy.write(head)
            await copy.keep(size)


async def _jpeg(copy: Copy) -> None:
    await copy.keep(2)
    while head := await copy.header(4):
        size = int.from_bytes(head[2:]) - 2
        if head[0] == 0xFF and head[1] in _JPEG_NOTES:
            await copy.drop(size)
            continue
        copy.write(head)
        if head[0] != 0xFF or head[1] == _JPEG_SCAN:
            break
        await copy.keep(size)


async def _webp(copy: Copy) -> None:
    await copy.keep(12)
    while head := await copy.header(8):
        size = int.from_bytes(head[4:], "little")
        size += size % 2
        if head[:4] in (b"EXIF", b"XMP "):
            copy.write(b"JUNK" + head[4:])
            await copy.blank(size)
            continue
        copy.write(head)
        if head[:4] == b"VP8X" and (flags := await copy.take(1)):
            copy.write(bytes([flags[0] & ~_WEBP_NOTE_FLAGS]))
            size -= 1
        await copy.keep(size)


async def _flac(copy: Copy) -> None:
    await copy.keep(4)
    while head := await copy.header(4):
        last, size = head[0] & _FLAC_LAST, int.from_bytes(head[1:])
        if head[0] - last == _FLAC_COMMENT:
            copy.write(bytes([last | _FLAC_PADDING]) + head[1:])
            await copy.blank(size)
        else:
            copy.write(head)
            await copy.keep(size)
        if last:
            break


async def _mp3(copy: Copy) -> None:
    head = await copy.header(10) or b""
    if head.startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
        await copy.drop(size + (10 if head[5] & 0x10 else 0))
    else:
        copy.write(head)


def _ogg_checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with the bits in the other order, and with nothing inverted."""
    crc = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4).translate(_MIRRORED)


async def _opus(copy: Copy) -> None:
    """The tags have pages of their own, after the first. Zeros there are an empty list."""
    while head := await copy.header(27):
        sizes = await copy.take(head[26])
        body = await copy.take(sum(sizes))
        first = body.startswith(b"OpusTags")
        if not (first or head[5] & _OGG_CONTINUED):
            copy.write(head + sizes + body)
            if body.startswith(b"OpusHead"):
                continue
            break
        rest = head[26:] + sizes + (b"OpusTags" if first else b"").ljust(len(body), b"\0")
        copy.write(head[:22] + _ogg_checksum(head[:22] + bytes(4) + rest) + rest)


async def _mp4(copy: Copy) -> None:
    while head := await copy.header(8):
        size, kind = int.from_bytes(head[:4]), head[4:]
        if size == 1:
            head += await copy.take(8)
            size = int.from_bytes(head[8:])
        if kind in (b"udta", b"meta"):
            copy.write(head[:4] + b"free" + head[8:])
            await copy.blank(size - len(head))
            continue
        copy.write(head)
        if size < len(head):
            break  # It runs to the end of the file.
        if kind != b"moov":  # Whose children come next.
            await copy.keep(size - len(head))


async def _ebml_number(copy: Copy) -> bytes:
    """Its first set bit says how many bytes it has."""
    first = await copy.take(1)
    return first and first + await copy.take(8 - first[0].bit_length())


async def _matroska(copy: Copy) -> None:
    while name := await _ebml_number(copy):
        written = await _ebml_number(copy)
        unknown = (1 << 7 * len(written)) - 1
        size = int.from_bytes(written) & unknown
        whole = len(name) + len(written) + size
        if name == _EBML_TAGS and size != unknown and whole >= 9:
            copy.write(_EBML_VOID + b"\x01" + (whole - 9).to_bytes(7))
            await copy.drop(9 - len(name) - len(written))
            copy.write(bytes(max(len(name) + len(written) - 9, 0)))
            await copy.blank(min(size, whole - 9))
        else:
            copy.write(name + written)
            if name != _EBML_SEGMENT and size != unknown:  # Or else its children come next.
                await copy.keep(size)


async def _glb(copy: Copy) -> None:
    if head := await copy.header(20):
        size = int.from_bytes(head[12:16], "little")
        require_within(size, TEXT_BYTES)
        text = await copy.take(size)
        if (document := decode_object(text)) is not None:
            asset = as_object(document.get("asset"))
            if [asset.pop(key) for key in ("metadata", "extras") if key in asset]:
                text = msgspec.json.encode(document).ljust(size)
        copy.write(head + text)


async def _safetensors(copy: Copy) -> None:
    if head := await copy.header(8):
        size = int.from_bytes(head, "little")
        text = await copy.take(size if size <= TEXT_BYTES else 0)
        if (document := decode_object(text)) and document.pop("__metadata__", None):
            text = msgspec.json.encode(document).ljust(size)
        copy.write(head + text)


async def _svg(copy: Copy) -> None:
    copy.write(_SVG_NOTE.sub(b"", await copy.take(TEXT_BYTES)))


# These have no signature, so they go by the name that the worker gave.
_BY_NAME = {"svg": _svg, **dict.fromkeys(("latent", "safetensors", "sft"), _safetensors)}
_STRIPPERS = {
    "png": _png,
    "jpg": _jpeg,
    "webp": _webp,
    "flac": _flac,
    "mp3": _mp3,
    "opus": _opus,
    "glb": _glb,
    **dict.fromkeys(("mp4", "mov", "m4a", "m4v"), _mp4),
    **dict.fromkeys(("webm", "mkv"), _matroska),
}


def _refusing_graphs(write: Callable[[bytes], None]) -> Callable[[bytes], None]:
    tail, size = b"", len(_GRAPH_SIGN)

    def checked(piece: bytes) -> None:
        nonlocal tail
        if _GRAPH_SIGN in piece or _GRAPH_SIGN in tail + piece[:size]:
            message = "an output holds the workflow; its worker needs --disable-metadata"
            raise Rejected(Cause.PROMPT_FAILED, message)
        tail = (tail + piece[-size:])[-size:]
        write(piece)

    return checked


async def copy_without_notes(copy: Copy, extension: str, filename: str = "") -> None:
    """`extension` is what the first bytes say, and `filename` what the worker calls the file."""
    copy.write = _refusing_graphs(copy.write)
    if strip := _BY_NAME.get(filename.rpartition(".")[2].lower()) or _STRIPPERS.get(extension):
        await strip(copy)
    await copy.keep()
