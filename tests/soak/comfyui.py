"""Every request gets its own picture from ComfyUI, while servers and the gateway are killed."""

import argparse
import contextlib
import itertools
import json
import random
import shlex
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.support.comfyui_case import chain, color_of, node, png, save
from tests.support.processes import ROOT, Gateway, Process, free_port, until

CLIENTS = 8
STAND_IN = f"{sys.executable} -m tests.support.comfyui"
PATIENCE_SECONDS = 120


def workflow(photo):
    """The blur changes nothing in a plain picture, but takes long enough to be killed in."""
    blur = node("ImageBlur", blur_radius=9, sigma=1.0)
    return chain(node("LoadImage", image=photo), blur, node("ImageInvert"), save())


class Client:
    """Each has an address of its own, and all give their uploads the same name."""

    def __init__(self, url, number):
        transport = httpx.HTTPTransport(local_address=f"127.0.0.{number + 2}")
        self.http = httpx.Client(base_url=url, transport=transport, timeout=PATIENCE_SECONDS)

    def _call(self, method, path, **options):
        """Again after a lost connection or a 503, as a client must that outlasts a restart."""

        def answered():
            with contextlib.suppress(httpx.TransportError):
                reply = self.http.request(method, path, **options)
                if reply.status_code != 503 or path.endswith("/result"):
                    return reply
            time.sleep(0.2)

        reply = until(answered, PATIENCE_SECONDS, f"an answer to {path}")
        assert reply.is_success, f"{path}: {reply.status_code} {reply.text}"
        return reply

    def _picture(self, reply):
        (url,) = reply.json()["urls"]
        return self._call("GET", url).content

    def request(self, photo):
        return self._picture(self._call("POST", "/invert", files={"photo": ("a.png", photo)}))

    def job(self, photo):
        headers = {"Prefer": "respond-async", "Idempotency-Key": uuid.uuid4().hex}
        reply = self._call("POST", "/invert", files={"photo": ("a.png", photo)}, headers=headers)
        path = f"{reply.headers.get('location')}/result"
        while reply.status_code == 202:
            reply = self._call("GET", path, headers={"Prefer": "wait=30"})
        return self._picture(reply)

    def prompt(self, photo):
        upload = {"files": {"image": ("a.png", photo)}, "data": {"overwrite": "true"}}
        name = self._call("POST", "/upload/image", **upload).json()["name"]
        known_as = self._call("POST", "/prompt", json={"prompt": workflow(name)}).json()[
            "prompt_id"
        ]

        def ended():
            time.sleep(0.1)
            return self._call("GET", f"/history/{known_as}").json().get(known_as)

        entry = until(ended, PATIENCE_SECONDS, "a prompt's end")
        assert entry["status"]["status_str"] == "success", entry["status"]
        (file,) = entry["outputs"]["4"]["images"]
        return self._call("GET", "/view", params=file).content


class ComfySoak:
    def __init__(self, folder, requests, kills, seed, server=STAND_IN, side=128):
        self.folder, self.requests, self.kills, self.side = folder, requests, kills, side
        self.counts, self.problems = Counter(), []
        self._server = shlex.split(server)
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._begun = self._held_from = 0
        self._lock = threading.Lock()

    def run(self):
        with contextlib.ExitStack() as stack:
            self._start(stack)
            with ThreadPoolExecutor(CLIENTS) as threads:
                clients = [threads.submit(self._load, number) for number in range(CLIENTS)]
                self._kill_things()
            for client in clients:
                client.result()
            if "Traceback" in self.gateway.log:
                self.problems.append(self.gateway.log.partition("Traceback")[2][:2000])
        return self

    def _start(self, stack):
        self.servers = []
        for name in ("one", "two"):
            command = [*self._server, port := free_port(), self.folder / name]
            server = Process(command, self.folder, port, {"PYTHONPATH": str(ROOT)})
            self.servers.append(stack.enter_context(server))
        (self.folder / "invert.json").write_text(json.dumps(workflow("example.png")))
        saved = {"file": "invert.json", "inputs": {"photo": "1.image"}}
        comfy = {
            "kind": "comfyui",
            "workers": [server.url for server in self.servers],
            "health_check": {"interval_seconds": 0.5},
        }
        routes = [{"path": "/invert", "workflow": saved}, {"prefix": "/"}]
        routes = [{"upstream": "comfy", "rate_limit": False, **route} for route in routes]
        config = {"upstreams": {"comfy": comfy}, "routes": routes, "jobs": {}}
        self.gateway = stack.enter_context(Gateway(config, self.folder))

    def _load(self, client_number):
        client = Client(self.gateway.url, client_number)
        ways = (client.request, client.prompt, client.job, client.prompt)
        with client.http:
            while (number := next(self._numbers)) < self.requests:
                until(lambda: number < self._held_from, PATIENCE_SECONDS, "a restart")
                self._begun = max(self._begun, number)
                # Far enough apart that rounding cannot turn one into another.
                color = int.from_bytes(bytes(number >> shift & 31 for shift in (10, 5, 0))) << 3
                way = ways[number % len(ways)]
                try:
                    got = color_of(way(png(color, self.side))) ^ 0xFFFFFF
                    apart = zip(got.to_bytes(3), color.to_bytes(3), strict=True)
                    assert all(abs(a - b) <= 2 for a, b in apart), f"{got:06x} for {color:06x}"
                    self._count(f"own picture: {way.__name__}")
                except Exception as error:
                    self.problems.append(f"{way.__name__} {number}: {error!r}")

    def _count(self, what):
        with self._lock:
            self.counts[what] += 1

    def _kill_things(self):
        """The load waits for a slow restart, so that each kill comes in the thick of it."""
        victims = itertools.cycle([self.servers[0], self.gateway, self.servers[1], self.gateway])
        for number in range(1, self.kills + 1):
            due = self.requests * number // (self.kills + 1)
            self._held_from = due + self.requests // (self.kills + 1) // 2
            until(lambda due=due: self._begun >= due, PATIENCE_SECONDS * 2, "the load to go on")
            time.sleep(self._random.uniform(0, 0.03))
            victim = next(victims)
            victim.kill()
            self._count("killed: gateway" if victim is self.gateway else "killed: server")
            victim.start()
        self._held_from = self.requests


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make soak-comfyui ARGS=...")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--side", type=int, default=128, help="of each picture, in pixels")
    parser.add_argument("--server", default=STAND_IN, help="a command that takes PORT FOLDER")
    with tempfile.TemporaryDirectory() as folder:
        soak = ComfySoak(Path(folder), **vars(parser.parse_args())).run()
    for name, value in sorted(soak.counts.items()):
        print(f"{name}: {value}")
    print(*soak.problems[:20], f"{len(soak.problems)} problems", sep="\n")
    sys.exit(bool(soak.problems))
