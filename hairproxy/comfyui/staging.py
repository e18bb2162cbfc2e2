"""The names that a prompt's files have on a worker."""

import hashlib
import os
import re

from hairproxy.comfyui.bundle import Graph

FOLDER = "hairproxy"
UPLOAD_NAME = re.compile(rf"(?:\w+/)?{FOLDER}-[0-9a-f]{{32}}(?: \(\d+\))?(?:\.\w+)?")


def output_mark(prompt_id: str) -> str:
    """What the name of each file holds that this prompt alone can have written."""
    return hashlib.sha256(prompt_id.encode()).hexdigest()[:16]


def with_own_outputs(graph: Graph, prompt_id: str) -> Graph:
    """A copy whose files nobody can guess or overwrite.

    The prefix is new each time, so that the cache never answers with a file that may be gone. Only
    the nodes that save miss the cache for it.
    """
    unique = output_mark(prompt_id) + os.urandom(8).hex()
    copy: Graph = {}
    for node_id, node in graph.items():
        copy[node_id] = node = dict(node)
        if isinstance(inputs := node.get("inputs"), dict):
            node["inputs"] = inputs = dict(inputs)
            if (prefix := inputs.get("filename_prefix")) is not None:
                start = prefix if isinstance(prefix, str) else "ComfyUI"
                inputs["filename_prefix"] = f"{start.replace('..', '_').lstrip('/')}_{unique}"
    return copy
