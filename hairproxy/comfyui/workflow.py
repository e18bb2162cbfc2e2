"""A route's saved workflow, checked against the fields that its operator has named."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from hairproxy.comfyui.bundle import Graph
from hairproxy.comfyui.fields import Kind, Target
from hairproxy.comfyui.fileinputs import Role, file_inputs, is_link, role_of
from hairproxy.comfyui.graphs import NO_OUTPUT, needed_by, read_graph, sources
from hairproxy.config.schema import Config, Workflow, as_list
from hairproxy.config.values import ConfigError
from hairproxy.routing import route_name

_FIELD_NAME = re.compile(r"\w[\w.:\[\] -]{0,63}")


@dataclass
class SavedWorkflow:
    graph: Graph = field(repr=False)
    fields: dict[str, list[Target]] = field(repr=False)

    @cached_property
    def file_fields(self) -> set[str]:
        return {name for name, targets in self.fields.items() if targets[0].takes_upload}

    @cached_property
    def field_names(self) -> dict[str, str]:
        return {str(one): name for name, targets in self.fields.items() for one in targets}

    def describe(self) -> Iterator[str]:
        for name, targets in self.fields.items():
            kinds = " and ".join(dict.fromkeys(one.kind.value for one in targets))
            places = ", ".join(f"{one} of {one.class_type}" for one in targets)
            yield f"{name}: {kinds}{', required' * (name in self.file_fields)} ({places})"

    def warnings(self) -> Iterator[str]:
        graph = self.graph
        ends = [key for key, node in graph.items() if node["class_type"] not in NO_OUTPUT]
        if all(graph[key]["class_type"] == "PreviewImage" for key in ends):
            yield "it only previews, so `urls` will be empty; add a Save Image node"
        running = needed_by(graph, ends)
        for name, targets in self.fields.items():
            if not any(one.node in running for one in targets):
                yield f"the field {name} changes nothing, because its node leads to no output"


def load_workflows(config: Config) -> dict[str, SavedWorkflow]:
    """By the name of each route that has one. Blocks on files."""
    workflows, faults = {}, []
    for index, route in enumerate(config.routes):
        try:
            if route.workflow is not None:
                workflows[route_name(route)] = load_workflow(route.workflow)
        except ConfigError as error:
            faults += [f"routes[{index}].workflow.{line}" for line in str(error).splitlines()]
    if faults:
        raise ConfigError("\n".join(faults))
    return workflows


def load_workflow(settings: Workflow) -> SavedWorkflow:
    try:
        graph = read_graph(settings.file)
    except ConfigError as error:
        raise ConfigError("\n".join(f"file: {one}" for one in str(error).splitlines())) from None
    fields: dict[str, list[Target]] = {}
    faults = []
    for name, places in settings.inputs.items():
        try:
            fields[name] = _field(graph, name, as_list(places), fields)
        except ConfigError as error:
            faults.append(f"inputs.{name}: {error}")
    if faults:
        raise ConfigError("\n".join(faults))
    return SavedWorkflow(graph, fields)


def _field(
    graph: Graph, name: str, places: list[str], others: dict[str, list[Target]]
) -> list[Target]:
    if not _FIELD_NAME.fullmatch(name) or name.endswith(" "):
        raise ConfigError("a field's name has up to 64 letters, digits, - and _")
    targets = [_target(graph, place) for place in dict.fromkeys(places)]
    if len({one.takes_upload for one in targets}) > 1:
        raise ConfigError("some of its inputs take a file and some do not")
    for other, taken in others.items():
        if shared := [one for one in targets if one in taken]:
            raise ConfigError(f"the field {other} already sets {shared[0]}")
    return targets


def _target(graph: Graph, place: str) -> Target:
    node_id, name = _find(graph, place)
    class_type, saved = graph[node_id]["class_type"], graph[node_id]["inputs"][name]
    if is_link(saved):
        source = saved[0] if saved and str(saved[0]) in graph else None
        advice = f"; name an input of node {source} ({_settable(graph, str(source))})"
        raise ConfigError(f"{place} is a link from another node{advice if source else ''}")
    if not isinstance(saved, str | int | float):
        raise ConfigError(f"{place} must hold text, a number, true or false in the file")
    target = Target(node_id, name, class_type, saved, role_of(class_type, name, saved))
    if target.role is Role.MODEL:
        raise ConfigError(
            f"{place} names a model file on the worker, which a client may not choose; "
            "give each model a route of its own"
        )
    if target.role is Role.PATH:
        raise ConfigError(
            f"{place} is a path or a URL that the worker opens, which a client may not choose; "
            "use a node that takes an upload, such as Load Image"
        )
    if target.kind is Kind.TEXT:
        for key, reader, _ in file_inputs(graph):
            if node_id in sources(graph, [graph[key]["inputs"][reader]]):
                raise ConfigError(
                    f"{place} is text that is linked into {key}.{reader}, "
                    "so a client could name a file on the worker"
                )
    return target


def _find(graph: Graph, place: str) -> tuple[str, str]:
    """An id may hold dots, and so may an input's name."""
    splits = [(place[: dot.start()], place[dot.end() :]) for dot in re.finditer(r"\.", place)]
    for node_id, name in splits:
        if node_id in graph and name in graph[node_id]["inputs"]:
            return node_id, name
    advice = f"; did you mean {near}?" if (near := _nearest(graph, place)) else ""
    for node_id, name in splits:
        if node_id in graph:
            advice = advice or f" ({_settable(graph, node_id)})"
            raise ConfigError(f"{place}: node {node_id} has no input {name}{advice}")
    if not splits:
        raise ConfigError(
            f"{place}: expected a node's id, a dot and an input, as in 3.seed{advice}"
        )
    raise ConfigError(f"{place}: there is no node {splits[0][0]}{advice}")


def _values(graph: Graph, node_id: str) -> list[str]:
    return [name for name, value in graph[node_id]["inputs"].items() if not is_link(value)]


def _settable(graph: Graph, node_id: str) -> str:
    return f"it has: {', '.join(_values(graph, node_id)) or 'only links'}"


def _nearest(graph: Graph, place: str) -> str:
    """A near name on the same node, or else the same name on other nodes."""
    node_id, name = place.partition(".")[0].lstrip("#"), place.rpartition(".")[2].lower()
    if node_id in graph and (close := difflib.get_close_matches(name, _values(graph, node_id), 1)):
        return f"{node_id}.{close[0]}"
    having = [key for key in graph if name in _values(graph, key)]

    def likeness(key: str) -> float:
        # People write a node's type or title for its id.
        meta = graph[key].get("_meta")
        names = (key, graph[key]["class_type"], meta.get("title") if isinstance(meta, dict) else "")
        return max(difflib.SequenceMatcher(None, node_id, str(one)).ratio() for one in names)

    return " or ".join(f"{key}.{name}" for key in sorted(having, key=likeness, reverse=True)[:3])
