"""Which inputs of a graph name a file on the worker.

A graph does not say, so this goes by the nodes that are known, by /object_info where that is at
hand, and otherwise by the input's name and the look of its value.
"""

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from hairproxy.comfyui.bundle import Graph
from hairproxy.exchange import Models
from hairproxy.images.media import CONTENT_TYPES

# The answer to GET /object_info, or the part of it about some nodes.
NodeTypes = Mapping[str, Any]


class Role(Enum):
    # A file in the worker's input folder, which an upload can supply.
    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"
    FILE = "file"
    MODEL = "model"
    # The start of the names of saved files, which may hold folders.
    PREFIX = "prefix"
    # Any other place that the worker reads or writes.
    PATH = "path"

    @property
    def takes_upload(self) -> bool:
        return self in (Role.IMAGE, Role.AUDIO, Role.VIDEO, Role.FILE)


_KNOWN = {
    ("LoadImage", "image"): Role.IMAGE,
    ("LoadImageMask", "image"): Role.IMAGE,
    ("LoadImageOutput", "image"): Role.IMAGE,
    ("LoadImageSetNode", "images"): Role.IMAGE,
    ("WebcamCapture", "image"): Role.IMAGE,
    ("LoadAudio", "audio"): Role.AUDIO,
    ("RecordAudio", "audio"): Role.AUDIO,
    ("LoadVideo", "file"): Role.VIDEO,
    ("LoadLatent", "latent"): Role.FILE,
    ("Load3D", "model_file"): Role.FILE,
    ("Load3D", "image"): Role.PATH,
    ("Load3DAnimation", "model_file"): Role.FILE,
    ("Load3DAnimation", "image"): Role.PATH,
    ("Preview3D", "model_file"): Role.PATH,
    ("Preview3DAnimation", "model_file"): Role.PATH,
    ("GeminiInputFiles", "file"): Role.FILE,
    ("OpenAIInputFiles", "file"): Role.FILE,
    ("DiffusersLoader", "model_path"): Role.MODEL,
    ("VHS_LoadVideo", "video"): Role.VIDEO,
    ("VHS_LoadVideoFFmpeg", "video"): Role.VIDEO,
    ("VHS_LoadAudioUpload", "audio"): Role.AUDIO,
    ("VHS_LoadAudio", "audio_file"): Role.PATH,
    # These hold a picture as text, whatever they are called.
    ("ETN_LoadImageBase64", "image"): None,
    ("ETN_LoadMaskBase64", "mask"): None,
}
_FLAGS = {
    "image_upload": Role.IMAGE,
    "audio_upload": Role.AUDIO,
    "video_upload": Role.VIDEO,
    "file_upload": Role.FILE,
}
_EXTENSIONS = {
    **dict.fromkeys(("latent", "txt", "csv", "json", "npy", "pdf", "zip", "srt"), Role.FILE),
    **{
        extension: _FLAGS.get(f"{kind.partition('/')[0]}_upload", Role.FILE)
        for extension, kind in CONTENT_TYPES.items()
    },
    **dict.fromkeys(("tiff", "jfif"), Role.IMAGE),
    **dict.fromkeys(
        ("safetensors", "sft", "ckpt", "pt", "pt2", "pth", "bin", "pkl", "gguf", "onnx", "engine"),
        Role.MODEL,
    ),
}

_ANNOTATION = re.compile(r"\[(input|output|temp)\]\Z")
_MODEL_NAME = re.compile(
    r"(?:ckpt|lora|vae|unet|clip|control_net|gligen|hypernetwork|config)_name_?\d*"
)
_PLACE_NAME = re.compile(
    r"(?:.*_)?(?:(?:file)?paths?|dir|directory|(?:sub)?folder|file_?name|urls?)(?:_?\d+)?"
)
_LOADED_NAME = re.compile(r"(?:.*_)?(image|audio|video|file)(?:_?\d+)?")
# What people write in these may end like a file's name and be none.
_PROSE_NAME = re.compile(r"(?:.*_)?(?:text|prompt|caption|positive|negative)(?:_\w|_?\d+)?")
_ROOTED = re.compile(r"(?:[a-z]:|~|\.\.?)?[/\\][^\s/\\]|\\\\\w|file:|.*[/\\]\.\.[/\\]")
_HANDLES_FILES = re.compile(r"load|save|read|write|file|import|export", re.IGNORECASE)
_MAX_PATH = 4096


def is_link(value: object) -> bool:
    """Whether an input takes another node's output. ComfyUI reads every list so."""
    return isinstance(value, list)


def split_annotation(value: str) -> tuple[str, str | None]:
    """ComfyUI reads "a.png [output]" as a.png in its output folder."""
    if found := _ANNOTATION.search(value[-8:]):
        # It drops the character before the bracket, whatever that is.
        return value[: -len(found[0]) - 1], found[1]
    return value, None


def declared(types: NodeTypes | None, class_type: str, name: str) -> list[Any]:
    """What /object_info says of an input: its type or choices, then perhaps its options."""
    for group in ("required", "optional"):
        try:
            found = (types or {})[class_type]["input"][group][name]
        except (KeyError, TypeError):
            continue
        return found if isinstance(found, list) else []
    return []


def role_of(
    class_type: str, name: str, value: object, types: NodeTypes | None = None
) -> Role | None:
    """None if the input names no file. For a link, only the names can tell."""
    if (class_type, name) in _KNOWN:
        return _KNOWN[class_type, name]
    match declared(types, class_type, name):
        case [_, dict(options)]:
            for flag, role in _FLAGS.items():
                if options.get(flag):
                    return role
    if not (isinstance(value, str) or is_link(value)):
        return None
    name = re.sub(r"[ .-]", "_", name[-100:].lower())
    if name == "filename_prefix":
        return Role.PREFIX
    if _MODEL_NAME.fullmatch(name):
        return Role.MODEL
    by_value = None
    if isinstance(value, str) and not _PROSE_NAME.fullmatch(name):
        by_value = _role_by_value(value)
    if by_value is not Role.MODEL and _PLACE_NAME.fullmatch(name):
        return Role.PATH
    if by_value in (Role.MODEL, Role.PATH) or not isinstance(value, str):
        return by_value
    loader, loaded = class_type.lower(), _LOADED_NAME.fullmatch(name)
    if loaded and "load" in loader and "base64" not in loader:
        return Role.PATH if "path" in loader or "url" in loader else by_value or Role(loaded[1])
    return by_value


def names_a_file(class_type: str, name: str, text: str) -> bool:
    """Whether a text, in an input whose saved value named no file, may be taken for one."""
    return bool(_HANDLES_FILES.search(class_type) and role_of(class_type, name, text))


def _role_by_value(value: str) -> Role | None:
    if len(value) > _MAX_PATH or "\n" in value:
        return None
    path, folder = split_annotation(value.lower())
    stem, _, extension = path.rpartition(".")
    role = _EXTENSIONS.get(extension) if stem else None
    if role is not Role.MODEL and (_ROOTED.match(path) or (role and "://" in path)):
        return Role.PATH
    return role or (Role.FILE if folder else None)


def file_inputs(graph: Graph, types: NodeTypes | None = None) -> Iterator[tuple[str, str, Role]]:
    """Each node and input that names a file, those that are links too."""
    for node_id, node in graph.items():
        inputs = node.get("inputs")
        for name, value in inputs.items() if isinstance(inputs, dict) else ():
            if role := role_of(str(node.get("class_type")), name, value, types):
                yield node_id, name, role


def models_of(graph: Graph, types: NodeTypes | None = None) -> Models:
    """The model files that the graph loads."""
    places = [(key, name) for key, name, role in file_inputs(graph, types) if role is Role.MODEL]
    values = [graph[key]["inputs"][name] for key, name in places]
    return tuple(sorted({value for value in values if isinstance(value, str)}))
