"""Refuses a fraction for an input that counts, which ComfyUI would cut off without a word.

The saved workflow does not show which inputs those are, so the worker is asked.
"""

from hairproxy.comfyui.bundle import Manifest
from hairproxy.comfyui.fields import Kind
from hairproxy.comfyui.fileinputs import declared
from hairproxy.comfyui.workerapi import WorkerApi
from hairproxy.drivers.run import Rejected
from hairproxy.forms import bad_field


class Counts:
    def __init__(self) -> None:
        # Each type of node and input that takes fractions on this worker. Only fields get here.
        self._measures: set[tuple[str, str]] = set()

    async def check(self, api: WorkerApi, manifest: Manifest) -> None:
        for node_id, node in manifest.graph.items() if manifest.field_names else ():
            for name, value in node["inputs"].items():
                if isinstance(value, float) and not value.is_integer():
                    field = manifest.field_names.get(f"{node_id}.{name}")
                    if field and await self._is_count(api, node["class_type"], name):
                        error = bad_field(field, f"takes {Kind.WHOLE.value}")
                        raise Rejected(error.cause, error.message, details=error.details)

    async def _is_count(self, api: WorkerApi, class_type: str, name: str) -> bool:
        if (class_type, name) in self._measures:
            return False
        types = await api.node_type(class_type)
        count = declared(types, class_type, name)[:1] == ["INT"]
        if class_type in types and not count:
            self._measures.add((class_type, name))
        return count
