"""Reads the body of POST /prompt, and finds the faults that need no worker. It blocks.

A fault that a node could overrule, such as a value out of range, is left to the worker. A file
is another matter: a prompt may name only its caller's own.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from hairproxy.comfyui.bundle import Graph
from hairproxy.comfyui.fileinputs import Role, declared, is_link, models_of, role_of
from hairproxy.comfyui.pooled.nodes import NodeType
from hairproxy.comfyui.staging import UPLOAD_NAME

MAX_NODES = 10_000
MAX_FAULTY_NODES = 20
MAX_DEPTH = 100

Id = Annotated[str, msgspec.Meta(max_length=200)]

_ESCAPES = re.compile(
    r"^(?:[A-Za-z]:|~)?[/\\]|(?:^|[/\\])\.\.(?:[/\\]|$)|\[(?:in|out)put]$|\[temp]$"
)


class Submission(msgspec.Struct):
    """`number` and `front` are not here, since nobody may jump the queue."""

    prompt: Annotated[Graph, msgspec.Meta(max_length=MAX_NODES)] | None = None
    prompt_id: Id | int | None = None
    client_id: Id | int | None = None
    extra_data: dict[str, Any] | None = None
    partial_execution_targets: list[str] | None = None


class Refused(Exception):
    """`body` is what ComfyUI's 400 holds."""

    def __init__(self, error: dict[str, Any], node_errors: dict[str, Any] | None = None) -> None:
        self.body = {"error": error, "node_errors": node_errors or {}}


def problem(kind: str, message: str, details: str = "", **extra: object) -> dict[str, Any]:
    return {"type": kind, "message": message, "details": details, "extra_info": extra}


def parse(body: bytes) -> Submission:
    try:
        # Graphs that were read out of a PNG hold NaN. Encoding finds text that is not Unicode.
        given = msgspec.json.decode(
            msgspec.json.encode(_shallow(json.loads(body))), type=Submission
        )
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        details = str(error) if isinstance(error, msgspec.ValidationError) else "It is not JSON."
        raise Refused(problem("invalid_prompt", "The body cannot be read", details)) from None
    if given.prompt is None:
        raise Refused(problem("no_prompt", "No prompt provided", "No prompt provided"))
    return given


def _shallow(value: object) -> object:
    """What can just be parsed here might overflow the stack wherever it goes next."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [inner for one in level for inner in _inside(one)]
    if level:
        raise msgspec.ValidationError(f"It is nested more than {MAX_DEPTH} deep.")
    return value


def _inside(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


class Named(NamedTuple):
    """An input that has to be one of the caller's files."""

    node_id: str
    name: str
    # None if it is not a plain name.
    file: str | None
    # Whether it could do without, since ComfyUI is not going to read it.
    idle: bool


class Vetted:
    def __init__(self, given: Submission, types: Mapping[str, NodeType]) -> None:
        self.graph = {key: _checked(key, node, types) for key, node in (given.prompt or {}).items()}
        self._types = types
        self._outlines = {
            node["class_type"]: types[node["class_type"]].outline for node in self.graph.values()
        }
        wanted = set(given.partial_execution_targets or self.graph)
        self.outputs = [
            key
            for key, node in self.graph.items()
            if key in wanted and self._outlines[node["class_type"]]["output_node"]
        ]
        if not self.outputs:
            raise Refused(problem("prompt_no_outputs", "Prompt has no outputs"))
        sources: dict[str, list[str]] = {key: [] for key in self.graph}
        self._users: dict[str, list[str]] = {key: [] for key in self.graph}
        for key, node in self.graph.items():
            for source in filter(None, map(self._source, node["inputs"].values())):
                sources[key].append(source)
                self._users[source].append(key)
        needed = _reach(self.outputs, sources)
        faults = {key: list(self._faults(key)) for key in self.graph if key in needed}
        faults = {key: found for key, found in faults.items() if found}
        # As in ComfyUI, one sound output is enough.
        if _reach(faults, self._users).issuperset(self.outputs):
            raise self._refusal(faults)
        self.node_errors = self._refusal(faults).body["node_errors"]
        self.named = [one for key in self.graph for one in self._named(key, key in needed)]
        self.models = models_of({key: self.graph[key] for key in needed}, self._outlines)

    def _source(self, value: Any) -> str | None:
        linked = is_link(value) and len(value) == 2 and isinstance(value[0], str)
        return value[0] if linked and value[0] in self.graph else None

    def _faults(self, key: str) -> Iterator[dict[str, Any]]:
        inputs = self.graph[key]["inputs"]
        required = self._outlines[self.graph[key]["class_type"]]["input"].get("required", {})
        for name, (kind, _) in required.items():
            # Later versions have kinds of input that stand for several others.
            if name not in inputs and not kind.startswith("COMFY_"):
                message = "Required input is missing"
                yield problem("required_input_missing", message, name, input_name=name)
            elif is_link(inputs.get(name)) and self._source(inputs[name]) is None:
                message = "A link must be [node_id, slot_index], and its node must exist"
                yield problem("bad_linked_input", message, name, input_name=name)

    def _named(self, key: str, needed: bool) -> Iterator[Named]:
        class_type = self.graph[key]["class_type"]
        for name, value in self.graph[key]["inputs"].items():
            spec = declared(self._outlines, class_type, name)
            idle = not (needed and spec)
            if self._source(value) is not None:
                # Another node could make up any name.
                role = role_of(class_type, name, value, self._outlines)
                listed = name in self._types[class_type].listing_files
                if listed or role not in (None, Role.MODEL, Role.PREFIX):
                    yield Named(key, name, None, idle)
                continue
            if isinstance(value, dict):
                value = value.get("__value__", value)
            by_name = role_of(class_type, name, "", self._outlines)
            prose = spec and spec[1].get("multiline") and by_name is None
            texts = () if prose else _texts(value)
            always = by_name is not None and by_name.takes_upload
            if always or any(self._is_file(class_type, name, one) for one in texts):
                yield Named(key, name, value if isinstance(value, str) else None, idle)

    def _is_file(self, class_type: str, name: str, text: str) -> bool:
        role = role_of(class_type, name, text, self._outlines)
        if role is not Role.PREFIX and UPLOAD_NAME.search(text):
            return True
        if role in (Role.MODEL, Role.PREFIX):
            return _ESCAPES.search(text) is not None
        return role is not None and text != ""

    def do_without(self, missing: Iterable[Named]) -> None:
        """Deal with inputs that name none of the caller's files."""
        faults: dict[str, list[dict[str, Any]]] = {}
        for key, name, file, idle in missing:
            if idle:
                del self.graph[key]["inputs"][name]
                continue
            what = "it must name a file" if file is None else f"{file[:200]} is not a file"
            details = f"{name} - {what} that you have uploaded"
            fault = problem("custom_validation_failed", "Invalid file", details, input_name=name)
            faults.setdefault(key, []).append(fault)
        if faults:
            raise self._refusal(faults)

    def _refusal(self, faults: dict[str, list[dict[str, Any]]]) -> Refused:
        nodes = {
            key: {
                "errors": faults[key],
                "dependent_outputs": sorted(_reach([key], self._users).intersection(self.outputs)),
                "class_type": self.graph[key]["class_type"],
            }
            for key in list(faults)[:MAX_FAULTY_NODES]
        }
        lines = (f"{one['message']}: {one['details']}" for key in nodes for one in faults[key])
        kind, message = "prompt_outputs_failed_validation", "Prompt outputs failed validation"
        return Refused(problem(kind, message, "\n".join(lines)), nodes)


def _checked(key: str, node: dict[str, Any], types: Mapping[str, NodeType]) -> dict[str, Any]:
    """A copy whose inputs can be changed."""
    class_type, inputs, where = node.get("class_type"), node.get("inputs", {}), f"Node ID '#{key}'"
    if not isinstance(class_type, str) or not isinstance(inputs, dict):
        message = "Cannot execute because a node lacks its class_type or its inputs."
        raise Refused(problem("invalid_prompt", message, where))
    if class_type not in types:
        message = f"Cannot execute because node {class_type[:200]} does not exist."
        raise Refused(problem("invalid_prompt", message, where))
    # ComfyUI would take the word of `is_changed` for what its cache may answer.
    return {name: node[name] for name in node if name != "is_changed"} | {"inputs": dict(inputs)}


def _reach(starts: Iterable[str], edges: Mapping[str, list[str]]) -> set[str]:
    pending = list(starts)
    seen = set(pending)
    while pending:
        new = set(edges[pending.pop()]) - seen
        seen |= new
        pending += new
    return seen


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in _inside(value):
        yield from _texts(inner)
