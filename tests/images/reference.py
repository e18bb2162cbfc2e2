"""Offload written plainly on json.loads, and a way to run the real rewriter to compare."""

import base64
import json
from itertools import pairwise

from hairproxy.images.events import EventRewriter
from hairproxy.images.rewriter import Rewriter
from hairproxy.images.rules import preset
from tests.support.workers import PNG, b64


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


class Images(list):
    """The images of one reply."""

    def new(self, head):
        self.append(MemoryImage(head))
        self[-1].name = str(len(self) - 1)
        return self[-1]

    def render(self, results):
        """The output, with `image:` and the image's bytes in hex in place of each URL."""
        output, linked = b"", set()
        for document, images, _ in results:
            text = bytes(document.text)
            for offset, name in reversed(document.links):
                text = text[:offset] + link(self[int(name)].content).encode() + text[offset:]
            assert [name for _, name in document.links] == [image.name for image in images]
            linked.update(images)
            output += text
        assert all(one.state == ("whole" if one in linked else "discarded") for one in self)
        return output


def pieces(text, cuts):
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


def rewrite(text, rules="suffix", cuts=(), strict=True):
    images = Images()
    rules = preset(rules) if isinstance(rules, str) else rules
    rewriter = Rewriter(rules, images.new, 1 << 26, strict=strict)
    for piece in pieces(text, cuts):
        rewriter.feed(piece)
    return images.render([rewriter.finish()])


def rewrite_events(text, rules="openai", cuts=(), lines=False):
    images = Images()
    rewriter = EventRewriter(preset(rules), images.new, 1 << 26, lines)
    results = [result for piece in pieces(text, cuts) for result in rewriter.feed(piece)]
    return images.render(results + rewriter.finish())


def link(content):
    return f"image:{content.hex()}"


PICTURE = PNG + bytes(range(256)) * 9


def sent(template):
    """In a template, IMG stands for a picture's base64 and URL for its link."""
    return template.replace("IMG", b64(PICTURE)).encode()


def received(template):
    return sent(template).replace(b"URL", link(PICTURE).encode())


def _url(text):
    if text and text[:5].lower() == "data:":
        text = text.partition(",")[2]
    digits = "".join((text or "").split()).rstrip("=")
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
