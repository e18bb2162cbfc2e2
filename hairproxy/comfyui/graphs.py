"""Reads a graph from an operator's file, and follows its links."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from hairproxy.comfyui.bundle import Graph
from hairproxy.comfyui.fileinputs import is_link
from hairproxy.config.jsonfile import read_object
from hairproxy.config.values import ConfigError

EXPORT = "in ComfyUI, choose Export (API) from the File or Workflow menu"

# Common nodes that are not output nodes. Any other may be one, for all that a file says.
NO_OUTPUT = frozenset(
    {
        *("CheckpointLoaderSimple", "CLIPLoader", "DualCLIPLoader", "UNETLoader", "VAELoader"),
        *("LoraLoader", "LoraLoaderModelOnly", "ControlNetLoader", "UpscaleModelLoader"),
        *("CLIPTextEncode", "CLIPSetLastLayer", "FluxGuidance", "ControlNetApplyAdvanced"),
        *("EmptyLatentImage", "EmptySD3LatentImage", "LatentUpscale", "LatentUpscaleBy"),
        *("KSampler", "KSamplerAdvanced", "VAEDecode", "VAEEncode", "VAEEncodeForInpaint"),
        *("EmptyImage", "LoadImage", "LoadImageMask", "LoadAudio", "LoadVideo", "CreateVideo"),
        *("ImageBatch", "ImageBlur", "ImageCrop", "ImageInvert", "ImageScale", "ImageScaleBy"),
        *("ImageSharpen", "ImageUpscaleWithModel", "PrimitiveInt", "PrimitiveString"),
    }
)


def read_graph(path: Path) -> Graph:
    """Blocks. A fault names ids and inputs but no value, since a reload logs it."""
    written = read_object(path)
    # The body of a POST /prompt.
    if isinstance(inner := written.get("prompt"), dict) and "class_type" not in inner:
        written = inner
    if isinstance(written.get("nodes"), list):
        raise ConfigError(f"{path} is in the editor's format, not the API format; {EXPORT}")
    if not any(isinstance(node, dict) and "class_type" in node for node in written.values()):
        raise ConfigError(f"{path} is not a workflow in the API format; {EXPORT}")
    if faults := [fault for node_id in written for fault in _node_faults(written, node_id)]:
        raise ConfigError("\n".join(f"{path}: {fault}" for fault in faults))
    if all(node["class_type"] in NO_OUTPUT for node in written.values()):
        raise ConfigError(f"{path} has no output node; add one such as Save Image")
    try:
        msgspec.json.encode(written)
    except UnicodeEncodeError:
        raise ConfigError(f"{path} holds half of a \\u escape pair") from None
    # A graph from a PNG notes the state of its files, and ComfyUI would take its word for it.
    return {
        node_id: {key: value for key, value in node.items() if key != "is_changed"}
        for node_id, node in written.items()
    }


def _node_faults(written: dict[str, Any], node_id: str) -> Iterator[str]:
    node = written[node_id]
    if not isinstance(node, dict) or not isinstance(node.get("inputs"), dict):
        yield f"{node_id} is not a node, which has `class_type` and `inputs`"
        return
    if not isinstance(node.get("class_type"), str):
        yield f"node {node_id} has no class_type; export it from a ComfyUI that has that node"
    for name, value in node["inputs"].items():
        match value:
            case [str(source), int()] if source in written:
                pass
            case [str(source), int()]:
                yield f"{node_id}.{name} is linked to node {source}, which is not there"
            case [int(source), int()] if str(source) in written:
                yield f"{node_id}.{name} is a link, so the node's id needs quotes"


def sources(graph: Graph, links: Iterable[object]) -> set[str]:
    """Every node that any of these values, where they are links, is made from."""
    found: set[str] = set()
    pending = list(links)
    while pending:
        link: Any = pending.pop()
        if is_link(link) and link and str(link[0]) in graph and str(link[0]) not in found:
            found.add(str(link[0]))
            pending += graph[str(link[0])]["inputs"].values()
    return found


def needed_by(graph: Graph, outputs: Iterable[str]) -> set[str]:
    """The nodes that run for these, and they themselves."""
    return sources(graph, ([node_id, 0] for node_id in outputs))
