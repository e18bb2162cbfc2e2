"""A worker's /object_info, without the names of the files on that worker. It blocks."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from hairproxy.comfyui.fileinputs import Role, role_of
from hairproxy.comfyui.staging import FOLDER, UPLOAD_NAME
from hairproxy.images.media import CONTENT_TYPES

_TO_NAME = re.compile(r"\s*[{,]\s*(?=\")")
_TO_VALUE = re.compile(r"\s*:\s*")
_MEDIA = (Role.IMAGE, Role.AUDIO, Role.VIDEO)
# Stands where a list of choices goes.
_GAP = object()


class NodeType(NamedTuple):
    # Its entry as JSON, cut where each list of choices goes. By its input, what kind of file each
    # list takes, and what it holds apart from uploads. Any that takes no upload may hold models.
    pieces: list[bytes]
    gaps: dict[tuple[str, str], tuple[Role, list[Any]]]
    # Its entry with only what the check of a prompt needs, and the inputs that list files.
    outline: dict[str, Any]
    listing_files: frozenset[str]

    def text(self, uploads: dict[Role, list[str]]) -> Iterator[bytes]:
        for piece, (role, others) in zip(self.pieces, self.gaps.values(), strict=False):
            yield piece
            yield json.dumps(others + uploads.get(role, [])).encode()
        yield self.pieces[-1]


def combined(first: dict[str, NodeType], second: dict[str, NodeType]) -> dict[str, NodeType]:
    """The nodes of two workers, each with the models of both."""
    types = second | first
    for class_type in first.keys() & second.keys():
        gaps = dict(first[class_type].gaps)
        for key, (role, theirs) in second[class_type].gaps.items():
            if role is Role.MODEL and key in gaps and gaps[key][0] is role:
                ours = gaps[key][1]
                new = {one for one in theirs if isinstance(one, str)} - set(map(str, ours))
                models = [one for one in new if role_of(class_type, key[1], one) is role]
                gaps[key] = role, ours + sorted(models)
        types[class_type] = first[class_type]._replace(gaps=gaps)
    return types


def is_staged(name: str) -> bool:
    """Whether it is what a worker calls somebody's upload, or their folder."""
    return FOLDER in name and (name == FOLDER or UPLOAD_NAME.search(name) is not None)


def by_role(names: list[str]) -> dict[Role, list[str]]:
    """Sorted as ComfyUI does: a loader of pictures lists only pictures."""
    names = sorted(names)
    kinds = [CONTENT_TYPES.get(name.rpartition(".")[2].lower(), "") for name in names]
    return {Role.FILE: names} | {
        role: [name for name, kind in zip(names, kinds, strict=True) if kind.startswith(role.value)]
        for role in _MEDIA
    }


def read_node_types(body: bytes) -> dict[str, NodeType]:
    """Raise ValueError unless it is an /object_info."""
    return {name: _node_type(name, about) for name, about in _members(body.decode())}


def _members(text: str) -> Iterator[tuple[str, Any]]:
    """One at a time, since parsing holds the GIL. Python writes NaN, which only `json` reads."""
    decode, at = json.JSONDecoder().raw_decode, 0
    while start := _TO_NAME.match(text, at):
        name, at = decode(text, start.end())
        if (colon := _TO_VALUE.match(text, at)) is None:
            break
        about, at = decode(text, colon.end())
        yield name, about
    if not at or text[at:].strip() != "}":
        raise ValueError("it is not a JSON object of nodes")


def _node_type(class_type: str, about: Any) -> NodeType:
    if not isinstance(about, dict) or not isinstance(groups := about.get("input"), dict):
        raise ValueError("a node has no inputs")
    outline: dict[str, Any] = {"input": {}, "output_node": about.get("output_node") is True}
    gaps, listing_files = {}, set()
    for group, inputs in groups.items():
        brief = outline["input"][group] = {}
        for name, spec in inputs.items() if isinstance(inputs, dict) else ():
            if not (isinstance(spec, list) and spec):
                continue
            options = spec[1] if len(spec) > 1 and isinstance(spec[1], dict) else {}
            flags = {key: True for key, value in options.items() if value is True}
            brief[name] = [spec[0] if isinstance(spec[0], str) else "COMBO", flags]
            holder: Any
            holder, key = (spec, 0) if isinstance(spec[0], list) else (options, "options")
            choices = holder[0] if holder is spec else options.get("options")
            if isinstance(choices, list):
                if found := _files_among(choices, class_type, name, {class_type: outline}):
                    listing_files.add(name)
                    options.pop("default", None)
                gaps[group, name] = found or (Role.MODEL, choices)
                holder[key] = _GAP
    return NodeType(_cut(about), gaps, outline, frozenset(listing_files))


def _cut(about: dict[str, Any]) -> list[bytes]:
    # No worker can know this mark, so no text of its own is taken for it.
    mark = secrets.token_hex(16)
    return json.dumps(about, default=lambda _: mark).encode().split(b'"%b"' % mark.encode())


def _files_among(
    choices: list[Any], class_type: str, name: str, types: dict[str, Any]
) -> tuple[Role, list[Any]] | None:
    """If an input lists a worker's files: what it takes, and its other choices."""

    def role(choice: object) -> Role | None:
        found = role_of(class_type, name, choice, types)
        if isinstance(choice, str) and is_staged(choice):
            return found if found and found.takes_upload else Role.FILE
        return None if found in (Role.MODEL, Role.PREFIX) else found

    if always := role(""):
        return always, []
    # Lists of models are long, and one name with each extension tells as much as all.
    samples = {one.rpartition(".")[2]: one for one in choices if isinstance(one, str)}
    staged = [one for one in choices if isinstance(one, str) and is_staged(one)]
    roles = set(map(role, [*samples.values(), *staged[:1]])) - {None}
    if not roles:
        return None
    only = roles.pop() if len(roles) == 1 else None
    return only or Role.FILE, [one for one in choices if role(one) is None]
