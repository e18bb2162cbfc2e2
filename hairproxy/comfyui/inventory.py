"""What a worker lacks to run a saved workflow, going by its /object_info."""

import difflib
import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from hairproxy.comfyui.fields import Kind, Target
from hairproxy.comfyui.fileinputs import NodeTypes, Role, declared, role_of, split_annotation
from hairproxy.comfyui.graphs import needed_by
from hairproxy.comfyui.workflow import SavedWorkflow
from hairproxy.config.values import BaseUrl
from hairproxy.drivers.access import Access
from hairproxy.drivers.probe import ask
from hairproxy.http.failures import CallFailed

# A worker looks through its model folders before it answers.
ANSWER_SECONDS = 30


async def node_types(
    access: Access, worker: BaseUrl, workflows: Iterable[SavedWorkflow]
) -> NodeTypes:
    """Ask for one node at a time, since all of them can come to tens of megabytes."""
    types: dict[str, Any] = {}
    for name in sorted({node["class_type"] for one in workflows for node in one.graph.values()}):
        status, body = await ask(access, worker, f"/object_info/{quote(name, '')}", ANSWER_SECONDS)
        try:
            found = json.loads(body) if status == 200 else None
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise CallFailed(f"its answer ({status}) about {name} is not ComfyUI's")
        if isinstance(found.get(name), dict):
            types[name] = found[name]
    return types


def obstacles(workflow: SavedWorkflow, types: NodeTypes) -> Iterator[str]:
    """Each finishes the sentence "the worker …"."""
    graph = workflow.graph
    missing = sorted({node["class_type"] for node in graph.values()} - set(types))
    yield from (f"lacks the node {name}" for name in missing)
    known = {
        key: types[node["class_type"]] for key, node in graph.items() if node["class_type"] in types
    }
    outputs = [key for key in graph if key not in known or known[key].get("output_node")]
    if not outputs:
        yield "finds no output node in it"
    # ComfyUI passes over what no output needs.
    running = needed_by(graph, outputs)
    for node_id in known:
        if node_id in running:
            yield from _node_obstacles(workflow, node_id, types)
    for name, targets in workflow.fields.items():
        for target in targets:
            if fault := _field_fault(target, types):
                yield f"takes {target} (the field {name}) for {fault}"


def _node_obstacles(workflow: SavedWorkflow, node_id: str, types: NodeTypes) -> Iterator[str]:
    class_type, inputs = workflow.graph[node_id]["class_type"], workflow.graph[node_id]["inputs"]
    match types[class_type]:
        case {"input": {"required": dict(required)}}:
            # An input that grows, such as `images`, is saved as `images.image1` and so on.
            given = {*inputs, *(name.partition(".")[0] for name in inputs)}
            for name in required:
                if name not in given:
                    yield f"wants an input {node_id}.{name}, which the file does not have"
    for name, value in inputs.items():
        place, choices = f"{node_id}.{name}", _choices(types, class_type, name)
        if not isinstance(value, str) or choices is None or value in choices:
            continue
        role = role_of(class_type, name, value, types)
        if role is not None and role.takes_upload:
            # Only the top of the input folder is listed.
            listed = "/" not in value and split_annotation(value)[1] is None
            if place in workflow.field_names or not listed:
                continue
        what = "choice" if role is None else "model file" if role is Role.MODEL else "file"
        close = difflib.get_close_matches(value, choices, 1, 0.8)
        yield f"lacks the {what} {value} ({place})" + (f"; it has {close[0]}" if close else "")


def _choices(types: NodeTypes, class_type: str, name: str) -> list[str] | None:
    match declared(types, class_type, name):
        case [list(choices), *_] | ["COMBO", {"options": list(choices)}]:
            return [str(one) for one in choices]
    return None


def _field_fault(target: Target, types: NodeTypes) -> str | None:
    """Where the worker knows better than the file what an input is."""
    class_type, name = target.class_type, target.input
    wanted = declared(types, class_type, name)[:1]
    if target.kind is Kind.TEXT and wanted in (["INT"], ["FLOAT"], ["BOOLEAN"]):
        return f"the type {wanted[0]}; write its value without quotes in the file"
    if target.kind is Kind.WHOLE and wanted == ["FLOAT"]:
        return f"a number with a fraction; write it as {target.saved}.0 in the file"
    if target.kind is Kind.TEXT:
        values = [target.saved, *(_choices(types, class_type, name) or ())]
        if any(role_of(class_type, name, value, types) for value in values):
            return "a file's name; save the workflow with a file chosen there, or drop the field"
    return None
