"""Makes a variant of a picture with libvips. Only a converter's process imports this."""

import pyvips

MAX_PIXELS = 8192 * 8192
# The longest side that JPEG can hold, and that WebP can.
MAX_SIDE, MAX_WEBP_SIDE = 65500, 16383
LOADERS = ("Png", "Jpeg", "Webp", "Nsgif", "Heif", "Tiff")
WHITE = 255

# Its other loaders follow links, as SVG's does, or were not written for hostile files.
pyvips.operation_block_set("VipsForeignLoad", True)
for _loader in LOADERS:
    pyvips.operation_block_set(f"VipsForeignLoad{_loader}Source", False)
pyvips.cache_set_max(0)
pyvips.concurrency_set(1)


class Unfit(Exception):
    """The message is for the client, and goes on from "the image"."""


def convert(
    original: bytes, width: int | None, height: int | None, format: str, quality: int
) -> bytes:
    source = pyvips.Source.new_from_memory(original)
    try:
        header = pyvips.Image.new_from_source(source, "", access="sequential")
    except pyvips.Error:
        raise Unfit("is damaged, or is no picture of a kind that has variants") from None
    if header.width * header.height > MAX_PIXELS or max(header.width, header.height) > MAX_SIDE:
        raise Unfit(
            f"has {header.width} by {header.height} pixels; "
            f"the limit is {MAX_PIXELS} in all, and {MAX_SIDE} on a side"
        )
    # The profile is dropped with the metadata, and a picture without one is shown as sRGB.
    colour = {"output_profile": "srgb"} if header.get_typeof("icc-profile-data") else {}
    side = MAX_WEBP_SIDE if format == "webp" else MAX_SIDE
    try:
        image = pyvips.Image.thumbnail_source(
            source,
            width or side,
            height=height or side,
            size="down",
            # Otherwise what is missing is filled with grey. The `fail_on` argument has no effect.
            option_string="fail_on=error",
            **colour,
        )
        return _encode(image, format, quality)
    except pyvips.Error:
        raise Unfit("is damaged, or needs too much memory to decode") from None


def _encode(image: pyvips.Image, format: str, quality: int) -> bytes:
    if image.interpretation not in ("srgb", "b-w"):
        image = image.colourspace("srgb")
    if format == "jpeg" and image.hasalpha():
        image = image.flatten(background=WHITE)
    # To PNG, a quality would mean a palette.
    options = {"filter": "all"} if format == "png" else {"Q": quality}
    encoded: bytes = getattr(image, f"{format}save_buffer")(keep="none", **options)
    return encoded
