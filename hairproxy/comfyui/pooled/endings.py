"""How a prompt's job ended, in ComfyUI's words: as an entry of /history, and as messages."""

from typing import Any, NamedTuple

import msgspec

from hairproxy.comfyui.pooled.files import output_name
from hairproxy.comfyui.pooled.prompts import Prompt
from hairproxy.errors import Cause
from hairproxy.jobs.files import JobFiles, Missing
from hairproxy.jobs.record import Job
from hairproxy.streams import as_stream, read_all

MAX_RESULT_BYTES = 256 << 20

Message = tuple[str, dict[str, Any]]

_NOWHERE = {"node_id": "", "node_type": "", "executed": []}
_BLANK_ERROR = {**_NOWHERE, "traceback": [], "current_inputs": {}, "current_outputs": []}


class Ending(NamedTuple):
    kind: str
    data: dict[str, Any]
    outputs: dict[str, Any]
    # The body of ComfyUI's 400, if a worker would not run it.
    refusal: dict[str, Any] | None = None
    # Why some outputs were left out of a prompt that ran.
    node_errors: dict[str, Any] | None = None

    def last_message(self, prompt: Prompt, ended_at: float) -> Message:
        return self.kind, self.data | _stamp(prompt, ended_at)

    def messages(self, prompt: Prompt, ended_at: float) -> list[Message]:
        executed: list[Message] = [
            ("executed", {"node": key, "display_node": key, "output": one, "prompt_id": prompt.id})
            for key, one in self.outputs.items()
        ]
        return [*executed, self.last_message(prompt, ended_at)]

    def entry(self, prompt: Prompt, item: msgspec.Raw, ended_at: float) -> dict[str, Any]:
        success = self.kind == "execution_success"
        start = ("execution_start", _stamp(prompt, prompt.created))
        return {
            "prompt": item,
            "outputs": self.outputs,
            **({"node_errors": self.node_errors} if self.node_errors else {}),
            "status": {
                "status_str": "success" if success else "error",
                "completed": success,
                "messages": [start, self.last_message(prompt, ended_at)],
            },
            "meta": {
                key: {"node_id": key, "display_node": key, "parent_node": None, "real_node_id": key}
                for key in self.outputs
            },
        }


def _stamp(prompt: Prompt, seconds: float) -> dict[str, Any]:
    return {"prompt_id": prompt.id, "timestamp": int(seconds * 1000)}


def failure(kind: str, message: str, **more: Any) -> Ending:
    data = {**_BLANK_ERROR, "exception_type": kind, "exception_message": message, **more}
    return Ending("execution_error", data, {})


LOST = failure("lost", "the gateway no longer has this prompt's result")


async def read_ending(files: JobFiles, job: Job) -> Ending:
    if job.result is None:
        return Ending("execution_interrupted", _NOWHERE, {})
    try:
        reply = await files.open_result(job.result)
    except Missing:
        return LOST
    body = msgspec.json.decode(await read_all(as_stream(reply.body), MAX_RESULT_BYTES))
    if job.status == "done":
        result = body["data"] if job.numeric_errors else body
        stored = {name for _, name in job.result.links}
        outputs = _renamed(result["outputs"], job.id, stored)
        return Ending("execution_success", {}, outputs, node_errors=result.get("node_errors"))
    error = body if job.numeric_errors else body["error"]
    details, outcome = error.get("data" if job.numeric_errors else "details"), job.result.outcome
    if outcome == Cause.PROMPT_REFUSED.label and isinstance(details, dict):
        return _refused(details, error["message"])
    if outcome == Cause.PROMPT_FAILED.label and isinstance(details, dict):
        blank = failure(outcome, error["message"])
        return blank._replace(data=blank.data | details)
    return failure(outcome, error["message"])


def _renamed(value: Any, job_id: str, stored: set[str]) -> Any:
    if isinstance(value, list):
        return [_renamed(one, job_id, stored) for one in value]
    if not isinstance(value, dict):
        return value
    if isinstance(name := value.get("filename"), str) and name in stored:
        file = {key: one for key, one in value.items() if key != "url"}
        return file | {"filename": output_name(job_id, name)}
    return {key: _renamed(one, job_id, stored) for key, one in value.items()}


def _refused(details: dict[str, Any], message: str) -> Ending:
    nodes = details.get("node_errors") or {}
    error = details.get("error")
    if not isinstance(error, dict):
        error = {"type": "invalid_prompt", "message": message, "details": "", "extra_info": {}}
    faults = [fault for node in nodes.values() for fault in node.get("errors", ())]
    reasons = [f"{fault.get('message')}: {fault.get('details')}" for fault in faults]
    first = next(iter(nodes), "")
    ending = failure(
        str(error.get("type")),
        "\n".join([str(error.get("message")), *reasons]),
        node_id=first,
        node_type=nodes.get(first, {}).get("class_type", ""),
    )
    return ending._replace(refusal={"error": error, "node_errors": nodes})
