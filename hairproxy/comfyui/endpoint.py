"""The stage that fills a saved workflow with a request's fields."""

import contextlib
import hashlib
import json
from urllib.parse import parse_qsl

from hairproxy.comfyui.bundle import File, Manifest, pack
from hairproxy.comfyui.fields import Value, extension_for, typed
from hairproxy.comfyui.fileinputs import models_of
from hairproxy.comfyui.jsonform import MAX_OUTLINE_BYTES, JsonForm
from hairproxy.comfyui.workflow import SavedWorkflow
from hairproxy.errors import Cause, GatewayError, wrong_method
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.forms import (
    MAX_PARTS,
    Part,
    bad_field,
    large_piece,
    media_type,
    read_parts,
    run_on,
)
from hairproxy.images.media import extension_of
from hairproxy.images.sniff import is_json_type
from hairproxy.images.syntax import BOM
from hairproxy.runtime import Threads
from hairproxy.spool import Spool, Spooled
from hairproxy.streams import Stream, TooLong, Whole, read_all

# Each field as it was sent: a Part if it is a file, else text or any value of JSON.
Given = list[tuple[str, object]]


def fill_workflow(
    workflow: SavedWorkflow, uploads: Spool, threads: Threads, following: Handler
) -> Handler:
    async def fill(exchange: Exchange) -> None:
        content_type = exchange.fields.get(b"content-type", b"")
        body = exchange.upload or Spooled(uploads)
        given: Given = []
        with contextlib.ExitStack() as decoded:
            if body.length and media_type(content_type).startswith(b"multipart/"):
                given = await _multipart(workflow, body, content_type, threads)
            elif body.length:
                text = await _as_json(workflow, body, content_type, threads)
                form = JsonForm(text, workflow.file_fields, threads)
                body = decoded.enter_context(contextlib.closing(await uploads.collect(form)))
                given = form.members()
            manifest, parts, exchange.digest = _filled(workflow, given)
            files = [part.open(body) for part in parts]
            await pack(exchange, uploads, manifest, models_of(manifest.graph), files)

    async def stage(exchange: Exchange) -> Reply:
        if exchange.request.method != b"POST":
            raise wrong_method([b"POST"])
        # To pass over it would run the workflow with the saved value.
        for name, _ in parse_qsl(exchange.request.query.decode("latin-1")):
            if name in workflow.fields:
                raise bad_field(name, "belongs in the body, not in the URL")
        await fill(exchange)
        return await following(exchange)

    return stage


async def _multipart(
    workflow: SavedWorkflow, body: Spooled, content_type: bytes, threads: Threads
) -> Given:
    parts = await read_parts(body, content_type, threads)
    # Only the operator's fields are read into memory, and each only once.
    _check_names(workflow, [part.name for part in parts])
    given: Given = []
    for part in parts:
        # Some libraries give a file no name.
        nameless = part.name in workflow.file_fields and extension_of(part.head)
        is_file = part.filename is not None or nameless
        given.append((part.name, part if is_file else await part.text(body)))
    return given


async def _as_json(
    workflow: SavedWorkflow, body: Spooled, content_type: bytes, threads: Threads
) -> Stream:
    # Unless they are told otherwise, curl calls JSON a form, and fetch calls it plain text.
    start = await large_piece(body.open(0, min(body.length, 256)))
    if is_json_type(content_type) or start.removeprefix(BOM).lstrip().startswith(b"{"):
        return body.open()
    if media_type(content_type) != b"application/x-www-form-urlencoded":
        message = "send the fields as multipart/form-data, as a URL-encoded form or as JSON"
        raise GatewayError(Cause.BAD_REQUEST, message)
    try:
        text = await read_all(body.open(), MAX_OUTLINE_BYTES)
    except TooLong as error:
        raise GatewayError(Cause.TOO_LARGE, f"{error}; send it as multipart or JSON") from None
    return Whole(await run_on(text, lambda form: _form_as_json(workflow, form), threads))


def _form_as_json(workflow: SavedWorkflow, form: bytes) -> bytes:
    try:
        pairs = parse_qsl(form.decode(), True, errors="strict", max_num_fields=MAX_PARTS)
    except ValueError:
        message = f"the form must be UTF-8, with at most {MAX_PARTS} fields"
        raise GatewayError(Cause.BAD_REQUEST, message) from None
    members = []
    for name, value in pairs:
        # A + of base64 that was not escaped has become a space.
        text = value.replace(" ", "+") if name in workflow.file_fields else value
        members.append(f"{json.dumps(name)}:{json.dumps(text, ensure_ascii=False)}")
    return f"{{{','.join(members)}}}".encode()


def _check_names(workflow: SavedWorkflow, names: list[str]) -> None:
    for index, name in enumerate(names):
        if name not in workflow.fields:
            raise bad_field(name, f"is unknown (there are: {', '.join(workflow.fields) or 'none'})")
        if name in names[:index]:
            raise bad_field(name, "is given more than once")


def _filled(workflow: SavedWorkflow, given: Given) -> tuple[Manifest, list[Part], bytes]:
    """The prompt, its files, and a hash of what the client has chosen."""
    _check_names(workflow, [name for name, _ in given])
    values, graph = dict(given), dict(workflow.graph)
    manifest = Manifest(graph, secret=True, field_names=workflow.field_names)
    parts: list[Part] = []
    chosen: dict[str, object] = {}
    for name, targets in workflow.fields.items():
        value = values.get(name)
        if name in workflow.file_fields:
            # The saved name is that of the operator's own trial file.
            if name not in values:
                raise bad_field(name, f"is required: {targets[0].kind.value}")
            extensions = [extension_for(name, target, value) for target in targets]
            assert isinstance(value, Part)
            places = [(target.node, target.input) for target in targets]
            manifest.files.append(File(places, extensions[0], value.size, value.sha256))
            parts.append(value)
            chosen[name] = value.sha256
        elif name in values:
            for target in targets:
                node = graph[target.node]
                setting: Value = typed(name, target, value)
                graph[target.node] = node | {"inputs": node["inputs"] | {target.input: setting}}
            # As text, so that it is the same in a form and in JSON, and after a reload.
            chosen[name] = json.dumps(value) if isinstance(value, bool) else value
    return manifest, parts, hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).digest()
