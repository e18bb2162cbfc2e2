"""The stand-in's nodes, and its validation of a prompt. An IMAGE is a list of Pillow images.

Slow, and the nodes that follow it, exist only here: tests of real servers cannot use them.
"""

import io
import json
import re
import struct
import wave
from pathlib import Path

from PIL import Image, ImageFilter, ImageOps
from PIL.PngImagePlugin import PngInfo

NODES = {}
IMAGE, TEXT = ["IMAGE"], ["STRING", {"default": ""}]
PREFIX = ["STRING", {"default": "ComfyUI"}]
# Lists that differ from server to server.
UPLOADS, MODELS = "uploads", "models"


def whole(low, high):
    return ["INT", {"default": low, "min": low, "max": high}]


def real(low, high):
    return ["FLOAT", {"default": low, "min": low, "max": high}]


def node(name, gives=("IMAGE",), **inputs):
    """A node that gives nothing is an output node, and returns what history shows of it."""

    def register(function):
        NODES[name] = {"run": function, "gives": list(gives), "inputs": inputs}
        return function

    return register


SIDE = whole(1, 16384)


@node("EmptyImage", width=SIDE, height=SIDE, batch_size=whole(1, 4096), color=whole(0, 0xFFFFFF))
def empty_image(run, width, height, batch_size, color):
    return [Image.new("RGB", (width, height), tuple(color.to_bytes(3)))] * batch_size


@node("LoadImage", gives=("IMAGE", "MASK"), image=UPLOADS)
def load_image(run, image):
    with Image.open(run.server.annotated(image)) as opened:
        return [opened.convert("RGB")]


@node("ImageInvert", image=IMAGE)
def invert(run, image):
    return [ImageOps.invert(one) for one in image]


@node("ImageBlur", image=IMAGE, blur_radius=whole(1, 31), sigma=real(0.1, 10.0))
def blur(run, image, blur_radius, sigma):
    return [one.filter(ImageFilter.GaussianBlur(sigma)) for one in image]


@node(
    "ImageScale",
    image=IMAGE,
    upscale_method=[["nearest-exact", "bilinear", "area", "bicubic", "lanczos"]],
    width=whole(0, 16384),
    height=whole(0, 16384),
    crop=[["disabled", "center"]],
)
def scale(run, image, upscale_method, width, height, crop):
    return [one.resize((width or one.width, height or one.height)) for one in image]


@node("ImageBatch", image1=IMAGE, image2=IMAGE)
def batch(run, image1, image2):
    return image1 + [one.resize(image1[0].size) for one in image2]


@node("CheckpointLoaderSimple", gives=("MODEL", "CLIP", "VAE"), ckpt_name=MODELS)
def load_checkpoint(run, ckpt_name):
    return ckpt_name


@node("CheckpointSave", (), model=["MODEL"], clip=["CLIP"], vae=["VAE"], filename_prefix=PREFIX)
def save_checkpoint(run, **_):
    return None


def _save(run, prefix, extension, content, kind="output"):
    root = run.server.folder / kind
    path = (root / prefix).resolve()
    if not path.is_relative_to(root.resolve()):
        raise Exception(f"Saving image outside the output folder is not allowed: {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    pattern = re.compile(re.escape(path.name) + r"_(\d+)_")
    used = [int(found[1]) for one in path.parent.iterdir() if (found := pattern.match(one.name))]
    name = f"{path.name}_{max(used, default=0) + 1:05}_.{extension}"
    (path.parent / name).write_bytes(content)
    return {"filename": name, "subfolder": "/".join(Path(prefix).parts[:-1]), "type": kind}


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def _notes(run):
    notes = {"prompt": run.graph, **run.extra.get("extra_pnginfo", {})}
    return {key: json.dumps(value) for key, value in notes.items()}


@node("SaveImage", (), images=IMAGE, filename_prefix=PREFIX)
def save_image(run, images, filename_prefix, kind="output"):
    info = PngInfo()
    for key, text in _notes(run).items():
        info.add_text(key, text)
    files = [encoded(one, pnginfo=info) for one in images]
    return {"images": [_save(run, filename_prefix, "png", one, kind) for one in files]}


@node("PreviewImage", (), images=IMAGE)
def preview_image(run, images):
    return save_image(run, images, "ComfyUI_temp_abcde", "temp")


@node(
    "SaveAnimatedPNG",
    (),
    images=IMAGE,
    filename_prefix=PREFIX,
    fps=real(0.01, 1000.0),
    compress_level=whole(0, 9),
)
def save_animated_png(run, images, filename_prefix, fps, compress_level):
    info = PngInfo()
    for key, text in _notes(run).items():
        info.add(b"comf", f"{key}\0{text}".encode(), after_idat=True)
    content = encoded(images[0], pnginfo=info, save_all=True, append_images=images[1:])
    return {"images": [_save(run, filename_prefix, "png", content)], "animated": [True]}


@node(
    "SaveAnimatedWEBP",
    (),
    images=IMAGE,
    filename_prefix=PREFIX,
    fps=real(0.01, 1000.0),
    lossless=["BOOLEAN", {"default": True}],
    quality=whole(0, 100),
    method=[["default", "fastest", "slowest"]],
)
def save_animated_webp(run, images, filename_prefix, fps, lossless, quality, method):
    exif = Image.Exif()
    exif[0x0110] = "prompt:" + _notes(run)["prompt"]
    options = {"save_all": True, "append_images": images[1:], "lossless": lossless}
    content = encoded(images[0], "WEBP", exif=exif, **options)
    return {"images": [_save(run, filename_prefix, "webp", content)], "animated": [True]}


@node("SaveImageWebsocket", (), images=IMAGE)
def save_to_socket(run, images):
    for step, image in enumerate(images):
        run.step(step, len(images), struct.pack(">II", 1, 2) + encoded(image))


@node("Slow", image=IMAGE, seconds=real(0, 600), steps=whole(1, 1000))
def slow(run, image, seconds, steps):
    """Like a sampler. While the server's `gate` is shut, it waits after its first step."""
    for step in range(1, steps + 1):
        run.step(step, steps, struct.pack(">II", 1, 1) + encoded(image[0], "JPEG"))
        run.pause(seconds / steps)
    return image


@node("Fail", image=IMAGE, message=TEXT)
def fail(run, image, message):
    raise RuntimeError(message)


@node("SaveBytes", (), images=IMAGE, filename_prefix=PREFIX, key=TEXT, size=whole(0, 1 << 30))
def save_bytes(run, images, filename_prefix, key, size):
    """A 3D model of any size, under any key."""
    return {key: [_save(run, filename_prefix, "glb", b"glTF\2\0\0\0".ljust(size, b"\0"))]}


@node("SaveTestVideo", (), images=IMAGE, filename_prefix=PREFIX)
def save_video(run, images, filename_prefix):
    """As the Video Helper Suite reports one."""
    boxes = {b"ftyp": b"isom\0\0\2\0isom", b"mdat": images[0].tobytes()}
    content = b"".join((8 + len(data)).to_bytes(4) + kind + data for kind, data in boxes.items())
    file = _save(run, filename_prefix, "mp4", content)
    path = str(run.server.folder / "output" / file["subfolder"] / file["filename"])
    more = {"format": "video/h264-mp4", "fullpath": path, "workflow": file["filename"] + ".png"}
    return {"gifs": [file | more]}


@node("SaveTestAudio", (), images=IMAGE, filename_prefix=PREFIX)
def save_audio(run, images, filename_prefix):
    with wave.open(buffer := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(images[0].tobytes())
    return {"audio": [_save(run, filename_prefix, "wav", buffer.getvalue())]}


@node("SaveUnderOneName", (), images=IMAGE)
def save_under_one_name(run, images):
    (run.server.folder / "output" / "latest.png").write_bytes(encoded(images[0]))
    return {"images": [{"filename": "latest.png", "subfolder": "", "type": "output"}]}


@node("ShowText", (), text=TEXT)
def show_text(run, text):
    return {"text": [text]}


def inputs_of(server, name):
    uploads = sorted(one.name for one in (server.folder / "input").iterdir() if one.is_file())
    lists = {UPLOADS: [uploads, {"image_upload": True}], MODELS: [server.models, {}]}
    inputs = NODES[name]["inputs"]
    return {key: lists[kind] if isinstance(kind, str) else kind for key, kind in inputs.items()}


def describe(server, name):
    gives, inputs = NODES[name]["gives"], inputs_of(server, name)
    return {
        "input": {"required": inputs},
        "input_order": {"required": list(inputs)},
        "output": gives,
        "output_is_list": [False] * len(gives),
        "output_name": gives,
        "name": name,
        "display_name": name,
        "description": "",
        "python_module": "nodes",
        "category": "image",
        "output_node": not gives,
    }


def problem(kind, message, details="", **extra):
    return {"type": kind, "message": message, "details": details, "extra_info": extra}


def needed(graph, node_id):
    """The node, after all that it depends on."""
    links = [one for one in graph[node_id].get("inputs", {}).values() if isinstance(one, list)]
    before = [one for link in links if link[0] in graph for one in needed(graph, link[0])]
    return list(dict.fromkeys([*before, node_id]))


def validate(server, graph):
    """Return the error or None, the output nodes that can run, and `node_errors`."""
    for node_id, one in graph.items():
        if (name := one.get("class_type")) not in server.node_names:
            why = f"node {name} does not exist" if name else "a node has no class_type"
            error = problem("invalid_prompt", f"Cannot execute because {why}.")
            return error | {"details": f"Node ID '#{node_id}'"}, [], {}
    outputs = [key for key, one in graph.items() if not NODES[one["class_type"]]["gives"]]
    if not outputs:
        return problem("prompt_no_outputs", "Prompt has no outputs"), [], {}
    good, errors = list(outputs), {}
    for output in outputs:
        for node_id in needed(graph, output):
            if faults := list(_faults(server, graph, node_id)):
                name = graph[node_id]["class_type"]
                entry = {"errors": faults, "dependent_outputs": [], "class_type": name}
                errors.setdefault(node_id, entry)["dependent_outputs"].append(output)
                good = [one for one in good if one != output]
    failed = problem("prompt_outputs_failed_validation", "Prompt outputs failed validation")
    return None if good else failed, good, errors


def _faults(server, graph, node_id):
    name, given = graph[node_id]["class_type"], graph[node_id].get("inputs", {})
    for key, config in inputs_of(server, name).items():
        if key not in given:
            yield problem(
                "required_input_missing", "Required input is missing", key, input_name=key
            )
        elif fault := _fault(server, graph, given, key, config):
            yield problem(*fault, input_name=key, input_config=config, received_value=given[key])


def _fault(server, graph, given, key, config):
    value, kind, options = given[key], config[0], config[-1] if len(config) > 1 else {}
    if isinstance(value, list):
        if value[0] not in graph:
            return "exception_during_validation", "Exception when validating node", repr(value[0])
        if NODES[graph[value[0]]["class_type"]]["gives"][value[1] : value[1] + 1] != [kind]:
            return "return_type_mismatch", "Return type mismatch between linked nodes", key
    elif "image_upload" in options:
        if not server.annotated(str(value)).is_file():
            details = f"{key} - Invalid image file: {value}"
            return "custom_validation_failed", "Custom validation failed for node", details
    elif isinstance(kind, list):
        if value not in kind:
            return "value_not_in_list", "Value not in list", f"{key}: '{value}' not in {kind}"
    elif kind in ("INT", "FLOAT"):
        try:
            value = given[key] = (int if kind == "INT" else float)(value)
        except (TypeError, ValueError) as error:
            message = f"Failed to convert an input value to a {kind} value"
            return "invalid_input_type", message, f"{key}, {value}, {error}"
        if value < (low := options["min"]):
            return "value_smaller_than_min", f"Value {value} smaller than min of {low}", key
        if value > (high := options["max"]):
            return "value_bigger_than_max", f"Value {value} bigger than max of {high}", key
