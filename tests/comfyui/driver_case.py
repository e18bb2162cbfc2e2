"""The base of tests of the ComfyUI driver behind a real twistd. Saved workflows are the way in."""

import atexit
import functools
import json
import shutil
import tempfile

import httpx

from tests.e2e.test_jobs import ASYNC, JobHelpers
from tests.support.comfyui_case import ComfyCase, chain, color_of, node, plain, png, save, slow
from tests.support.processes import Gateway, free_port, until

COLOR = {"color": "1.color"}
LOAD = node("LoadImage", image="trial.png")
WORKFLOWS = {
    "plain": (chain(plain(), save("secret-prefix")), COLOR),
    "slow": (chain(plain(), slow(), save()), COLOR),
    "invert": (chain(LOAD, node("ImageInvert"), save()), {"photo": "1.image"}),
}


def calls_to(server, path, method="POST"):
    return [one for one in server.calls if (one.method, one.target) == (method, path)]


@functools.cache
def shared_gateway():
    """A start costs more than most tests do, so each test gets this one by a reload."""
    folder, port = tempfile.mkdtemp(prefix="hairproxy-"), free_port()
    atexit.register(shutil.rmtree, folder)
    admin = {"listen": f"tcp:{port}:interface=127.0.0.1", "token": "test-admin-token"}
    config = {"workers": ["http://127.0.0.1:1"], "jobs": {}, "admin": admin}
    gateway = Gateway(config, folder, forked=True)
    atexit.register(gateway.start().kill)
    del gateway.config["workers"]
    return gateway, port


class DriverCase(JobHelpers, ComfyCase):
    def begin(self, servers, workflows=WORKFLOWS, dispatch=(), upstream=(), route=(), **config):
        routes = []
        for name, (graph, inputs) in workflows.items():
            (file := self.folder / f"{name}.json").write_text(json.dumps(graph))
            workflow = {"file": str(file), "inputs": inputs}
            routes.append({"path": f"/{name}", "workflow": workflow, **dict(route)})
        self.start_comfy(servers, routes, {"dispatch": dict(dispatch), **dict(upstream)}, **config)
        self.until_health(workers_online=len(servers))

    def start(self, config):
        self.gateway, self.admin_port = shared_gateway()
        self.http = httpx.Client(base_url=self.gateway.url, timeout=30, trust_env=False)
        self.addCleanup(self.http.close)
        seen = len(self.gateway.log)
        self.addCleanup(lambda: self.assertNotIn("Traceback", self.gateway.log[seen:]))
        for name in self.gateway.stored() if self.gateway.images.exists() else ():
            (self.gateway.images / name).unlink()
        self.reload(**{"limits": {}, **config})

    def ask(self, name, **fields):
        return self.http.post(f"/{name}", json=fields)

    def invert(self, color):
        return self.http.post("/invert", files={"photo": ("photo.png", png(color))})

    def job(self, name, **fields):
        reply = self.http.post(f"/{name}", json=fields, headers=ASYNC)
        self.assertEqual(reply.status_code, 202, reply.text)
        return reply.headers["location"]

    def files(self, reply):
        self.assertEqual(reply.status_code, 200, reply.text)
        return [self.http.get(url).content for url in reply.json()["urls"]]

    def colors(self, reply):
        return [color_of(one) for one in self.files(reply)]

    def held(self):
        """A stand-in whose slow prompts wait for its gate."""
        server = self.stand_in()
        server.gate.clear()
        return server

    def in_slow_node(self, *servers):
        """Wait for a prompt to get there, and return its server."""
        running = lambda: [one for one in servers if (run := one.running) and run.node_id == "2"]  # noqa: E731
        return until(running, what="a slow node")[0]
