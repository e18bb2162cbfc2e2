"""Clients of the pooled server, and a gateway that tests share."""

import atexit
import contextlib
import json
import random
import uuid

import websocket

from tests.support.comfyui_case import ComfyCase, chain, color_of, node, plain, png, save, slow
from tests.support.keys import bearer, jwt_settings, token
from tests.support.processes import until

ROUTES = [
    {"prefix": "/", "token_in_query": True},
    {"prefix": "/cut", "strip_prefix": True},
    {"prefix": "/whole/way"},
    {"prefix": "/numeric", "errors": "numeric"},
]


def picture(color=1):
    return chain(plain(color), save())


def from_file(name):
    return chain(node("LoadImage", image=name), save())


def lengthy(color=1):
    """No two are alike, or the worker's cache would answer."""
    return chain(plain(color), slow(random.random() / 1000), save())


class Caller:
    def __init__(self, case, gateway, user=None, prefix=""):
        self.case, self.gateway, self.user = case, gateway, user or uuid.uuid4().hex
        self.headers, self.prefix = bearer(sub=self.user), prefix

    def call(self, method, path, headers=(), **options):
        headers = self.headers | dict(headers)
        return self.gateway.http.request(method, self.prefix + path, headers=headers, **options)

    def get(self, path, **query):
        return self.call("GET", path, params=query).raise_for_status().json()

    def post(self, path, **body):
        return self.call("POST", path, json=body)

    def submit(self, graph, **more):
        return self.post("/prompt", prompt=graph, **more).raise_for_status().json()["prompt_id"]

    def entry(self, prompt_id):
        return until(lambda: self.get(f"/history/{prompt_id}"), 30, "its history")[prompt_id]

    def output(self, prompt_id):
        (output,) = self.entry(prompt_id)["outputs"].values()
        return output["images"][0]

    def view(self, **file):
        return self.call("GET", "/view", params=file)

    def color(self, prompt_id):
        return color_of(self.view(**self.output(prompt_id)).raise_for_status().content)

    def upload(self, color, name="a.png", **fields):
        return self.call("POST", "/upload/image", files={"image": (name, png(color))}, data=fields)

    def queue(self):
        queue = self.get("/queue")
        return [[item[1] for item in queue[key]] for key in ("queue_running", "queue_pending")]

    def start(self, graph, **more):
        prompt_id = self.submit(graph, **more)
        until(lambda: prompt_id in self.queue()[0], what="its start")
        return prompt_id

    def connect(self, client_id="c"):
        query = f"clientId={client_id}&access_token={token(sub=self.user)}"
        socket = websocket.create_connection(
            f"ws://127.0.0.1:{self.gateway.port}/ws?{query}", 15, http_no_proxy=["*"]
        )
        self.case.addCleanup(socket.shutdown)
        self.greeting = json.loads(socket.recv())
        return socket


def heard(socket, prompt_id):
    """The kind and data of each message, up to the one that says that the prompt is over."""
    messages = []
    while ("executing", {"node": None, "prompt_id": prompt_id}) not in messages:
        text = socket.recv()
        message = json.loads(text) if isinstance(text, str) else {"type": "binary", "data": text}
        messages.append((message["type"], message["data"]))
    return messages


def ids_in(messages):
    return {data["prompt_id"] for kind, data in messages if kind not in ("status", "binary")}


class SharedGateway(ComfyCase):
    """One gateway serves all the tests of a class, and each test has callers of its own."""

    host = None

    @classmethod
    def make_workers(cls, host):
        return host.servers(2)

    def setUp(self):
        cls = type(self)
        if cls.host is None:
            cls.host = share(cls)
        self.workers, gateway = cls.host.workers, cls.host.gateway
        self.ann, self.bob = Caller(self, gateway), Caller(self, gateway)
        self.addCleanup(lambda: self.assertNotIn("Traceback", gateway.log))


def share(cls):
    """trial has no fixtures for a class, so this one lasts until the next is needed."""
    end_sharing()
    host = ComfyCase()
    host.addCleanup = lambda *call, **options: _shared.callback(*call, **options)
    host.setUp()
    host.workers = cls.make_workers(host)
    host.start_comfy(host.workers, ROUTES, jwt=jwt_settings(host.folder))
    _shared.callback(setattr, cls, "host", None)
    return host


_shared = contextlib.ExitStack()
end_sharing = _shared.close
atexit.register(end_sharing)
