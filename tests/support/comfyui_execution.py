"""How the stand-in runs one prompt: the order of its messages, its cache, and its failures."""

import json
import time
import traceback

from tests.support.comfyui_nodes import NODES, needed


class Interrupted(Exception):
    pass


class Execution:
    node_id = None
    interrupted = False

    def __init__(self, server, item):
        self.server, self.item = server, item
        _, self.id, self.graph, self.extra, self._targets = item
        self.client = self.extra.get("client_id")
        self._messages, self._states, self._values, self._outputs = [], {}, {}, {}

    def run(self):
        """Return the prompt's entry in the history."""
        self._note("execution_start")
        order = dict.fromkeys(one for end in self._targets for one in needed(self.graph, end))
        keys = {node_id: self._key(node_id) for node_id in order}
        cache = self.server.cache
        for stale in set(cache) - set(keys.values()):
            del cache[stale]
        self._note("execution_cached", nodes=[one for one in order if keys[one] in cache])
        success = False
        try:
            for node_id, key in keys.items():
                self._run_node(node_id, key, cache)
            self._note("execution_success")
            success = True
        except Interrupted:
            self._note("execution_interrupted", everyone=True, **self._where())
        except Exception as error:
            self._note("execution_error", **self._where(), **self._about(error))
        status = {"status_str": "success" if success else "error", "completed": success}
        return {
            "prompt": self.item,
            "outputs": self._outputs,
            "status": status | {"messages": self._messages},
            "meta": {key: {"node_id": key, "display_node": key} for key in self._outputs},
        }

    def _key(self, node_id):
        node = self.graph[node_id]
        if node["class_type"] == "SaveImageWebsocket":
            return str(time.time())
        inputs = {
            name: self._key(value[0]) if isinstance(value, list) else value
            for name, value in node["inputs"].items()
        }
        if node["class_type"] == "LoadImage":
            path = self.server.annotated(inputs["image"])
            inputs["content"] = path.is_file() and hash(path.read_bytes())
        return json.dumps([node["class_type"], inputs], sort_keys=True)

    def _run_node(self, node_id, key, cache):
        self.node_id, node = node_id, self.graph[node_id]
        kind = NODES[node["class_type"]]
        if key not in cache:
            self._state("running", 0, 1)
            self.send("executing", node=node_id, display_node=node_id)
            self._check()
            if self.server.out_of_memory:
                raise MemoryError("Allocation on device")
            given = {name: node["inputs"][name] for name in kind["inputs"]}
            links = {name: self._values[to[0]] for name, to in given.items() if type(to) is list}
            cache[key] = kind["run"](self, **given | links)
        value = self._values[node_id] = cache[key]
        if value and not kind["gives"]:
            self._outputs[node_id] = value
            self.send("executed", node=node_id, display_node=node_id, output=value)
        self._state("finished", 1, 1)

    def step(self, value, most, frame):
        self._check()
        self._state("running", value, most)
        self.send("progress", value=value, max=most, node=self.node_id)
        self.server.send(frame, self.client)

    def pause(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end or not self.server.gate.is_set():
            self._check()
            time.sleep(0.005)

    def _check(self):
        if self.server.running is not self or (self.interrupted and self.server.interruptible):
            raise Interrupted

    def send(self, kind, everyone=False, **data):
        message = {"type": kind, "data": {**data, "prompt_id": self.id}}
        if self.server.running is self and (self.client is not None or everyone):
            self.server.send(message, self.client)
        return message["data"]

    def _note(self, kind, **data):
        self._messages.append([kind, self.send(kind, timestamp=int(time.time() * 1000), **data)])

    def _state(self, state, value, most):
        ids = dict.fromkeys(("node_id", "display_node_id", "real_node_id"), self.node_id)
        about = {"value": value, "max": most, "state": state, "prompt_id": self.id}
        self._states[self.node_id] = about | ids | {"parent_node_id": None}
        self.send("progress_state", nodes=self._states)

    def _where(self):
        name = self.graph[self.node_id]["class_type"]
        return {"node_id": self.node_id, "node_type": name, "executed": list(self._values)}

    def _about(self, error):
        name = "torch.OutOfMemoryError" if isinstance(error, MemoryError) else type(error).__name__
        inputs = self.graph[self.node_id]["inputs"]
        return {
            "exception_message": f"{error}\n",
            "exception_type": name,
            "traceback": traceback.format_tb(error.__traceback__),
            "current_inputs": {key: [value] for key, value in inputs.items()},
            "current_outputs": list(self.graph),
        }
