"""Passes on what a worker says about a prompt while it runs. No I/O."""

import json

from hairproxy.comfyui.bundle import Manifest
from hairproxy.comfyui.workerapi import Json, as_list, as_object
from hairproxy.drivers.run import RunListener
from hairproxy.feed import Feed

# The end is not among them: it is told once the outputs are stored.
LIVE = ("execution_start", "execution_cached", "executing", "progress", "progress_state")
USUAL_STEPS = 20

# A preview starts with two words: its kind of frame, and its format.
_PREVIEWS = {b"\0\0\0\1\0\0\0\1": b"image/jpeg", b"\0\0\0\1\0\0\0\2": b"image/png"}


def verdict_topic(topic: str) -> str:
    """Where a worker's taking of a prompt is told, as a JSON list of its id and `node_errors`."""
    return f"{topic}:verdict"


def _weight(node: Json) -> float:
    """A guess at a node's share of the time: as much for a sampler's step as for a plain node."""
    steps, name = as_object(node.get("inputs")).get("steps"), str(node.get("class_type"))
    if name.startswith("SamplerCustom"):
        return USUAL_STEPS
    if steps is None or "Scheduler" in name:
        return 1
    return max(steps, 1) if isinstance(steps, int) else USUAL_STEPS


def _share_done(state: Json) -> float:
    value, most = state.get("value"), state.get("max")
    if state.get("state") == "finished":
        return 1
    if isinstance(value, (int, float)) and isinstance(most, (int, float)) and most > 0:
        return min(max(value / most, 0), 1)
    return 0


class News:
    _started = _silent = False
    _fraction = 0.0

    def __init__(
        self, manifest: Manifest, prompt_id: str, listener: RunListener, feed: Feed
    ) -> None:
        self._topic = manifest.topic
        self._shown_id = manifest.shown_id or prompt_id
        self._ids = prompt_id, json.dumps(self._shown_id)[1:-1]
        self._weights = {key: _weight(node) for key, node in manifest.graph.items()}
        self._listener = listener
        self._feed = feed

    def silence(self) -> None:
        """The request has moved on, and may be running elsewhere."""
        self._silent = True

    def taken(self, node_errors: Json) -> None:
        if self._topic is not None:
            verdict = json.dumps([self._shown_id, node_errors]).encode()
            self._feed.publish(verdict_topic(self._topic), verdict)

    def started(self) -> None:
        if not (self._started or self._silent):
            self._started = True
            self._listener.started()

    def heard(self, kind: str, data: Json, text: str) -> None:
        if self._silent or kind not in LIVE:
            return
        if self._topic is not None:
            self._feed.publish(self._topic, b"t" + text.replace(*self._ids).encode())
        if kind == "execution_cached":
            for node in as_list(data.get("nodes")):
                self._weights.pop(str(node), None)
        elif kind == "progress_state" and self._weights:
            done = sum(
                self._weights.get(node, 0) * _share_done(as_object(state))
                for node, state in as_object(data.get("nodes")).items()
            )
            self.reached(done / sum(self._weights.values()))

    def heard_binary(self, frame: bytes) -> None:
        if self._silent:
            return
        if self._topic is not None:
            self._feed.publish(self._topic, b"b" + frame)
        if content_type := _PREVIEWS.get(frame[:8]):
            self._listener.preview(content_type, frame[8:])

    def reached(self, fraction: float) -> None:
        if fraction > self._fraction:
            self._fraction = fraction
            self._listener.progress(fraction)
