"""The base of tests that drive a real twistd."""

import http.client
import re
import shutil
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from twisted.trial.unittest import SynchronousTestCase

from tests.support import forking
from tests.support.processes import BIN, Gateway, free_port, until
from tests.support.workers import Worker

GROW = "/api/v1/hair/grow"
UNAVAILABLE = "后端服务暂不可用，请稍后重试"
ADMIN = {"Authorization": "Bearer test-admin-token"}


class FolderCase(SynchronousTestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hairproxy-"))
        self.addCleanup(shutil.rmtree, self.folder)

    def run_process(self, process):
        process.start()
        self.addCleanup(process.kill)
        return process


class GatewayCase(FolderCase):
    """`self.gateway` is the latest one started. No gateway may log a traceback."""

    # Tests of start-up, memory and descriptors turn this off, to run the twistd command itself.
    forked = True

    def setUp(self):
        super().setUp()
        self.threads = ThreadPoolExecutor(64)
        self.addCleanup(self.threads.shutdown, wait=False)

    def worker(self, *arguments, **options):
        worker = Worker(*arguments, **options)
        self.addCleanup(worker.stop)
        return worker

    def start(self, config, verify=False, **options):
        config = {"limits": {}, **config}
        config["limits"] = {"stop_seconds": 1, **config["limits"]}
        # A prefix, an environment or a descriptor of its own needs a new interpreter.
        options.setdefault("forked", self.forked and options.keys() <= {"port"})
        gateway = self.gateway = Gateway(config, self.folder, **options).start()
        self.addCleanup(self._stop, gateway)
        gateway.http = self.http = httpx.Client(
            base_url=gateway.url.replace("http:", "https:") if verify else gateway.url,
            timeout=30,
            trust_env=False,
            verify=verify,
        )
        self.addCleanup(gateway.http.close)
        return gateway

    def _stop(self, gateway):
        gateway.stop()
        self.assertFalse("Traceback" in gateway.log, gateway.log[-5000:])

    def start_pool(self, *workers, **config):
        """The worker-pool shorthand."""
        return self.start({"workers": [one.url for one in workers], **config})

    def start_edge(self, worker, upstream=(), route=(), **config):
        """One uncapped upstream under the prefix /."""
        upstreams = {"service": {"workers": [worker.url], **dict(upstream)}}
        routes = [{"prefix": "/", "upstream": "service", **dict(route)}]
        return self.start({"upstreams": upstreams, "routes": routes, **config})

    def start_gpu(self, *workers, dispatch=(), upstream=(), route=(), **config):
        """One capped upstream under the prefix /, without the shorthand's numeric errors."""
        settings = {"workers": [one.url for one in workers], **dict(upstream)}
        settings["dispatch"] = {"per_worker_concurrency": 1, **dict(dispatch)}
        return self.start_edge(workers[0], settings, route, **config)

    def admin_settings(self):
        self.admin_port = free_port()
        return {"listen": f"tcp:{self.admin_port}:interface=127.0.0.1", "token": "test-admin-token"}

    def admin(self, method, path, port=None, headers=ADMIN, **options):
        url = f"http://127.0.0.1:{port or self.admin_port}{path}"
        return self.http.request(method, url, headers=headers, **options)

    def reload(self, **changes):
        before = self.gateway.log.count("] reloaded ")
        self.gateway.save(**changes)
        self.gateway.signal(signal.SIGHUP)
        until(lambda: self.gateway.log.count("] reloaded ") > before, what="a reload")

    def cli(self, *arguments):
        return forking.run([BIN / "hairproxy", *map(str, arguments)], self.folder, timeout=60)

    def post(self, body=b"photo", path=GROW, **options):
        return self.http.post(path, content=body, **options)

    def post_later(self, *arguments, **options):
        return self.threads.submit(self.post, *arguments, **options)

    def health(self):
        return self.http.get("/gateway-health").json()

    def until_health(self, **expected):
        until(lambda: expected.items() <= self.health().items(), what=expected)

    def queue(self, body, **options):
        """Post, and return once the request is waiting in the queue."""
        before = self.health()["queue_length"]
        future = self.post_later(body, **options)
        self.until_health(queue_length=before + 1)
        return future

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.gateway.port), 15)
        self.addCleanup(connection.close)
        connection.sendall(data)
        return connection

    def raw(self, target, method="GET", headers="", body=b""):
        """Send a request that no client library has tidied."""
        head = f"{method} {target} HTTP/1.1\r\nHost: gateway.test\r\n{headers}\r\n"
        with self.connect(head.encode("latin-1") + body) as connection:
            return read_reply(connection, method)

    def assertLogged(self, pattern):
        """A thread writes the log, so a line may come after the reply that it is about."""
        until(lambda: re.search(pattern, self.gateway.log), what=f"{pattern} in the log")

    def outcome(self, reply):
        return self.gateway.line(reply.headers["x-request-id"])["outcome"]

    def assertUnavailable(self, reply, outcome):
        request_id = reply.headers["x-request-id"]
        expected = {"code": 1007, "message": UNAVAILABLE, "request_id": request_id, "data": None}
        self.assertEqual((reply.status_code, reply.json()), (503, expected))
        self.assertGreaterEqual(int(reply.headers["retry-after"]), 1)
        self.assertEqual(self.outcome(reply), outcome)

    def assertError(self, reply, status, code):
        body = reply.json()
        self.assertEqual((reply.status_code, body["error"]["code"]), (status, code), body)
        self.assertIs(body["success"], False)
        self.assertEqual(body["error"]["request_id"], reply.headers["x-request-id"])


def read_reply(connection, method="GET"):
    response = http.client.HTTPResponse(connection, method=method)
    response.begin()
    with response:
        return httpx.Response(
            response.status, headers=response.getheaders(), content=response.read()
        )


def read_to_close(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def post_head(length, path=GROW, more=""):
    return f"POST {path} HTTP/1.1\r\nHost: h\r\nContent-Length: {length}\r\n{more}\r\n".encode()
