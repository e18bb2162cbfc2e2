"""Tells the kind of a media file from its first bytes.

Only kinds that a browser cannot run as a page are known here. SVG and PDF are not among them.
"""

import re

import filetype

# No signature lies further in, so the answer does not depend on how a reply was cut.
SIGNATURE_BYTES = 1500

_BOX = rb"\0\0..ftyp"
_ANY_BRAND = _BOX + rb"(?:....){0,12}?"
_EBML = rb"\x1aE\xdf\xa3.{0,64}?"
_OGG = rb"OggS\0.{23}"

# The first that matches wins.
_KINDS = (
    ("png", "image/png", rb"\x89PNG"),
    ("jpg", "image/jpeg", rb"\xff\xd8\xff"),
    ("webp", "image/webp", rb"RIFF....WEBP"),
    ("gif", "image/gif", rb"GIF8[79]a"),
    ("bmp", "image/bmp", rb"BM.{13}\0\0\0"),
    ("jxl", "image/jxl", rb"\xff\x0a|\0\0\0\x0cJXL "),
    ("jp2", "image/jp2", rb"\0\0\0\x0cjP  .{8}ftypjp2 "),
    ("exr", "image/x-exr", rb"v/1\x01"),
    ("hdr", "image/vnd.radiance", rb"#\?(?:RADIANCE|RGBE)"),
    ("avif", "image/avif", _ANY_BRAND + rb"avi[fs]"),
    ("heic", "image/heic", _ANY_BRAND + rb"he(?:i[cxms]|v[cxms])"),
    ("heif", "image/heif", _BOX + rb"m[is]f1"),
    ("m4a", "audio/mp4", _BOX + rb"(?:M4[ABP]|F4[AB]) "),
    ("m4v", "video/x-m4v", _BOX + rb"M4V"),
    ("mov", "video/quicktime", _BOX + rb"qt  |\0...(?:moov|mdat|wide)"),
    ("3gp", "video/3gpp", _BOX + rb"3g"),
    ("mp4", "video/mp4", _BOX + rb"(?!crx )"),
    ("webm", "video/webm", _EBML + rb"webm"),
    ("mkv", "video/x-matroska", _EBML + rb"matroska"),
    ("ts", "video/mp2t", rb"G[\0@].{186}G.{187}G"),
    ("opus", "audio/ogg", _OGG + rb"OpusHead"),
    ("ogv", "video/ogg", rb"OggS.{24,400}?\x80theora"),
    ("ogg", "audio/ogg", rb"OggS"),
    ("wav", "audio/wav", rb"(?:RIFF|RF64)....WAVE"),
    ("flac", "audio/flac", rb"fLaC"),
    ("aiff", "audio/x-aiff", rb"FORM....AIF[FC]"),
    ("aac", "audio/aac", rb"\xff[\xf0\xf1\xf8\xf9]"),
    ("mp3", "audio/mpeg", rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\0-\xef]"),
    ("glb", "model/gltf-binary", rb"glTF[\x01\x02]\0"),
    ("gltf", "model/gltf+json", rb'\s*\{.*?"asset"\s*:\s*\{[^}]*"version"\s*:\s*"2\.0"'),
    ("usdz", "model/vnd.usdz+zip", rb"PK\x03\x04.{26}[\w ./-]+\.usd"),
    ("fbx", "model/x-fbx", rb"Kaydara FBX Binary"),
    ("ply", "model/x-ply", rb"ply\r?\nformat "),
    ("stl", "model/stl", rb"solid[^\n]*\n\s*facet "),
    ("obj", "model/obj", rb"(?>(?:#|mtllib |usemtl |[og] )[^\n]*\n|\s)*v(?: +-?\d[\d.e+-]*){3}"),
)
_SIGNATURES = re.compile(b"|".join(b"(%b)" % kind[2] for kind in _KINDS), re.DOTALL)
_TAG = re.compile(rb"ID3[\x02-\x04]..([\0-\x7f]{4})", re.DOTALL)
_TYPES = {extension: content_type for extension, content_type, _ in _KINDS}
# For the rarer kinds. It takes words for some of those above, and misses others.
_MATCHERS = [
    kind
    for kind in (*filetype.image_matchers, *filetype.video_matchers, *filetype.audio_matchers)
    if kind.extension not in _TYPES
]

CONTENT_TYPES: dict[str, str] = {
    **{kind.extension: kind.mime for kind in _MATCHERS},
    **_TYPES,
    "jpeg": "image/jpeg",
}


def extension_of(content: bytes) -> str | None:
    head = content[:SIGNATURE_BYTES]
    if found := _SIGNATURES.match(head):
        assert found.lastindex is not None
        return _KINDS[found.lastindex - 1][0]
    if tag := _TAG.match(head):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1])))
        tagged = extension_of(head[tag.end() + size :])
        return tagged if tagged in ("aac", "flac") else "mp3"
    kind = filetype.match(head, _MATCHERS) if head else None
    return None if kind is None else str(kind.extension)
