"""Offload written plainly on json.loads, and a way to run the real rewriter to compare."""

import base64
import json

from hairproxy.images.rewriter import Rewriter
from hairproxy.images.rules import preset


class MemoryImage:
    def __init__(self, head):
        self.name, self.content, self.state = "", b"", "open"

    def add(self, piece):
        assert self.state == "open"
        self.content += piece

    def finish(self):
        self.state = "whole"

    def discard(self):
        self.state = "discarded"


def rewrite(text, rules="suffix", cuts=()):
    """Return the output, with `image:` and the image's bytes in hex in place of each URL."""
    images = []

    def new_image(head):
        images.append(MemoryImage(head))
        images[-1].name = str(len(images) - 1)
        return images[-1]

    rewriter = Rewriter(preset(rules) if isinstance(rules, str) else rules, new_image, 1 << 26)
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        rewriter.feed(text[start:end])
    document = rewriter.finish().document
    output = document.text
    for offset, name in reversed(document.links):
        output = output[:offset] + link(images[int(name)].content).encode() + output[offset:]
    linked = {name for _, name in document.links}
    assert all(one.state == ("whole" if one.name in linked else "discarded") for one in images)
    return output


def link(content):
    return f"image:{content.hex()}"


def _url(text):
    if text and text[:5].lower() == "data:":
        text = text.partition(";base64,")[2]
    digits = (text or "").replace("\r", "").replace("\n", "").rstrip("=")
    digits = digits.replace("-", "+").replace("_", "/")
    content = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    return link(content) if content else None


def _is_text(value):
    return value is None or isinstance(value, str)


def _offload(node):
    if isinstance(node, list):
        return [_offload(item) for item in node]
    if not isinstance(node, dict):
        return node
    result, urls = {}, {}
    for key, value in node.items():
        listed = isinstance(value, list) and all(map(_is_text, value))
        if key.endswith("_base64") and (listed or _is_text(value)):
            urls[key.removesuffix("base64") + "url"] = (
                [*map(_url, value)] if listed else _url(value)
            )
        else:
            result[key] = _offload(value)
    for key, url in urls.items():
        if key not in result or (any(url) if isinstance(url, list) else url):
            result[key] = url
    return result


def expected(text):
    reply = json.loads(text)
    if isinstance(reply, dict) and "data" in reply:
        reply["data"] = _offload(reply["data"])
    return reply
