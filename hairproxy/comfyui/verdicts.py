"""Whose fault a refused or failed prompt is, and what its client may be told of it. No I/O.

ComfyUI's errors quote inputs, paths on the worker, and lists of files that other callers uploaded.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hairproxy.comfyui.bundle import Manifest
from hairproxy.comfyui.staging import UPLOAD_NAME
from hairproxy.comfyui.workerapi import Json, as_list, as_object
from hairproxy.drivers.run import Rejected, RunFailed, Trouble, Unsuited
from hairproxy.errors import Cause

TEXT_CHARACTERS = 2000
SHORTEST_SECRET = 3

_PRIVATE = ("traceback", "input_config", "current_inputs", "current_outputs", "prompt_id")
_PATH = re.compile(r"""(?<=['"])(?:[A-Za-z]:|)[/\\][^'"\n]+|(?<![\w./\\:])(?:[A-Za-z]:)?[/\\]\S+""")
_CHOICES = re.compile(r" not in \[.*")
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{1,11}")
_WORKERS_FAULT = re.compile(
    r"OutOfMemory|MemoryError|AcceleratorError|out of memory|Allocation on device|"
    r"(?:can't allocate|not enough) memory|(?:CUDA|HIP|cuDNN) error|CUBLAS_STATUS|"
    r"No space left on device",
    re.IGNORECASE,
)


class _Fault(NamedTuple):
    node_id: str
    input: str
    error: Json


def _clean(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _clean(one) for key, one in value.items() if key not in _PRIVATE}
    if isinstance(value, list):
        return [_clean(one) for one in value]
    if not isinstance(value, str):
        return value
    text = _CHOICES.sub(" not in the list", value[:TEXT_CHARACTERS])
    return UPLOAD_NAME.sub("<upload>", _PATH.sub("<path>", text)).strip()


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, repr(value)[1:-1], *value.splitlines())
    elif isinstance(value, dict):
        for one in value.values():
            yield from _strings(one)


def _without_graph(text: object, manifest: Manifest) -> str:
    """Blank out each name and text of the graph's, but for those that the client gave."""
    secrets: set[str] = set()
    for node_id, node in manifest.graph.items():
        secrets.update(_strings(node.get("class_type")), _strings(node.get("_meta")))
        for name, value in as_object(node.get("inputs")).items():
            if f"{node_id}.{name}" not in manifest.field_names:
                secrets.update(_strings(value))
    shown = str(text)
    for secret in sorted((one.strip() for one in secrets), key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET and secret in shown:
            shown = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "<hidden>", shown)
    return str(_clean(shown))


def _faults(answer: Json) -> list[_Fault]:
    return [
        _Fault(node_id, str(as_object(error.get("extra_info")).get("input_name")), error)
        for node_id, node in as_object(answer.get("node_errors")).items()
        for error in map(as_object, as_list(as_object(node).get("errors")))
    ]


def _lacks_node(error: Json) -> bool:
    """Later versions have a type for it."""
    return error.get("type") == "missing_node_type" or "does not exist" in str(error.get("message"))


def _lacks_model(fault: _Fault) -> bool:
    value = str(as_object(fault.error.get("extra_info")).get("received_value"))
    return fault.error.get("type") == "value_not_in_list" and bool(_FILE_NAME.fullmatch(value))


def faults_an_upload(answer: Json, manifest: Manifest) -> bool:
    nodes = {node_id for file in manifest.files for node_id, _ in file.places}
    return any(fault.node_id in nodes for fault in _faults(answer))


def node_errors(answer: Json) -> Json:
    return as_object(_clean(answer.get("node_errors")))


def refusal(answer: Json, manifest: Manifest) -> Rejected:
    """For an answer to POST /prompt that has an `error`, or only `node_errors`."""
    error, faults = as_object(answer.get("error")), _faults(answer)
    lacks = _lacks_node(error) or (bool(faults) and all(map(_lacks_model, faults)))
    kind = Unsuited if lacks else Rejected
    if not manifest.secret:
        reasons = [f"{one.node_id}.{one.input}: {one.error.get('message')}" for one in faults]
        reason = "; ".join(reasons) or str(error.get("message", "the prompt is invalid"))
        details = {"error": _clean(error), "node_errors": node_errors(answer)}
        return kind(Cause.PROMPT_REFUSED, _clean(reason), details=details)
    by_field: Json = {}
    reasons = []
    for fault in faults:
        if field := manifest.field_names.get(f"{fault.node_id}.{fault.input}"):
            message = _without_graph(fault.error.get("message"), manifest)
            shown = {"type": fault.error.get("type"), "message": message}
            by_field.setdefault(field, {"errors": []})["errors"].append(shown)
            reasons.append(f"the field {field} is refused: {message}")
    fault_text = "needs a node or a model that no online worker has" if lacks else "is not valid"
    reason = "; ".join(dict.fromkeys(reasons)) or f"the workflow {fault_text}"
    summary = {"type": error.get("type", "prompt_outputs_failed_validation"), "message": reason}
    return kind(Cause.PROMPT_REFUSED, reason, details={"error": summary, "node_errors": by_field})


def refusal_for_log(answer: Json) -> str:
    """Where the fault lies, for the operator. It holds no value."""
    error = as_object(answer.get("error"))
    places = [f"{one.node_id}.{one.input}: {one.error.get('type')}" for one in _faults(answer)]
    text = "; ".join(places) or f"{error.get('message')} {error.get('details', '')}"
    return f"refused the prompt: {_clean(text)}"


def _messages(entry: Json) -> dict[str, Json]:
    messages = map(as_list, as_list(as_object(entry.get("status")).get("messages")))
    return {str(one[0]): as_object(one[1]) for one in messages if len(one) == 2}


def failure(entry: Json, manifest: Manifest) -> Rejected | RunFailed | None:
    """For an entry of the history. None means that the prompt has succeeded."""
    messages = _messages(entry)
    if "execution_interrupted" in messages:
        # An interrupt without an id stops whatever runs, so it need not have meant this prompt.
        return RunFailed(Trouble.FAILED, "was interrupted by someone else")
    if (data := messages.get("execution_error")) is None:
        succeeded = as_object(entry.get("status")).get("status_str") == "success"
        return None if succeeded else RunFailed(Trouble.FAILED, "failed, and gave no reason")
    kind, text = str(data.get("exception_type")), str(data.get("exception_message"))
    # Without the graph's texts, so that a client cannot make a worker look broken by naming them.
    own_words = _without_graph(text, Manifest(manifest.graph))
    if found := _WORKERS_FAULT.search(f"{kind} {own_words}"):
        return RunFailed(Trouble.FAILED, f"could not run node {data.get('node_id')}: {found[0]}")
    if manifest.secret:
        details = {"exception_type": kind, "exception_message": _without_graph(text, manifest)}
    else:
        details = _clean(data)
    return Rejected(Cause.PROMPT_FAILED, details.get("exception_message") or kind, details=details)


def failure_for_log(entry: Json) -> str:
    data = _messages(entry).get("execution_error", {})
    return f"node {data.get('node_id')} raised {data.get('exception_type')}"
