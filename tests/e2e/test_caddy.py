"""etc/Caddyfile, with a real Caddy that keeps to loopback and asks nobody for a certificate."""

import contextlib
import http.client
import json
import os
import subprocess
import threading

import httpx
from websockets.sync.client import connect

from tests.e2e import test_proxying
from tests.support.case import GROW, GatewayCase
from tests.support.keys import Authority
from tests.support.processes import ROOT, Process, free_port, until
from tests.support.servers import program
from tests.support.workers import Gate, b64, envelope, picture

VERSIONS = ("1.1", "2")
OFFLINE = "{\nadmin off\nauto_https off\nskip_install_trust\nocsp_stapling off\n"


class Caddy(GatewayCase):
    def in_front(self):
        caddy, self.ca, port = program("caddy"), Authority(self.folder), free_port()
        key, chain = self.ca.issue("caddy")
        self.origin = f"https://127.0.0.1:{port}"
        text = (ROOT / "etc/Caddyfile").read_text()
        for shipped, here in (
            ("\n{\n", f"\n{OFFLINE}"),
            ("hair.example {", f"{self.origin} {{\nbind 127.0.0.1\ntls {chain} {key}"),
            (":8080", f":{self.gateway.port}"),
        ):
            self.assertEqual(text.count(shipped), 1)
            text = text.replace(shipped, here)
        (self.folder / "Caddyfile").write_text(text)
        home = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(self.folder))
        command = [caddy, "run", "--config", "Caddyfile"]
        self.caddy = self.run_process(Process(command, self.folder, port, home))
        self.assertEqual({one.laddr.ip for one in self.caddy.info.net_connections()}, {"127.0.0.1"})
        client = httpx.Client(
            base_url=self.origin, verify=self.ca.client_context(), timeout=60, trust_env=False
        )
        self.addCleanup(client.close)
        return client

    def curl(self, version, path, *arguments):
        """Unlike httpx, curl speaks HTTP/2. Return its process, with the reply's head unread."""
        command = [program("curl"), "-siN", "-m", "20", f"--http{version}", "--noproxy", "*"]
        command += ["--cacert", self.ca.file, "-H", "Expect:", *arguments, self.origin + path]
        curl = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE)
        self.addCleanup(curl.communicate)
        self.addCleanup(curl.kill)
        return curl

    def head(self, reply, version, status):
        self.assertEqual(reply.readline().decode().split()[:2], [f"HTTP/{version}", str(status)])
        return http.client.parse_headers(reply)

    def body(self, version, path, *arguments):
        reply = self.curl(version, path, *arguments).stdout
        self.head(reply, version, 200)
        return reply

    def test_uploads_images_and_forwarding_headers(self):
        image = picture()
        worker = self.worker(lambda call: call.reply(envelope({"x_base64": b64(image)})))
        self.start_pool(worker, metrics=True)
        client = self.in_front()
        (self.folder / "upload").write_bytes(upload := os.urandom(1 << 20) * 64)
        forged = ["X-Forwarded-For: 192.0.2.1", "X-Real-IP: 192.0.2.1", "Forwarded: forged"]
        forged += [f"X-Forwarded-{one}: forged" for one in ("Host", "Proto", "Port", "Prefix")]
        options = ["--interface", "127.0.0.7", "--data-binary", "@upload"]
        options += [f"-H{header}" for header in forged]
        for version in VERSIONS:
            url = json.load(self.body(version, GROW, *options))["data"]["x_url"]
            self.assertTrue(url.startswith(self.origin) and client.get(url).content == image)
            call = worker.calls.pop()
            self.assertTrue(call.body == upload)
            self.assertNotRegex(str(call.headers), r"192\.0\.2|forged|gzip")
            self.assertEqual(self.gateway.line(call.headers["x-request-id"])["client"], "127.0.0.7")
        self.assertEqual(client.get("/metrics").status_code, 404)
        self.assertIn("h3=", client.get("/healthz").headers["alt-svc"])

    def test_a_large_body_is_the_gateways_to_refuse(self):
        self.start_edge(self.worker())
        self.in_front()
        (self.folder / "upload").write_bytes(bytes((64 << 20) + 1))
        for version in VERSIONS:
            reply = self.curl(version, "/", "--data-binary", "@upload").stdout
            line = self.gateway.line(self.head(reply, version, 413)["x-request-id"])
            self.assertIn("the body is over the limit", line["detail"])
            # When curl cuts an HTTP/2 upload short at an error, Caddy may drop the reply's body,
            # even that of a reply of its own.
            if version == "1.1":
                self.assertEqual(json.load(reply)["error"]["code"], "GW_REQUEST_TOO_LARGE")

    def test_a_large_head_is_the_gateways_to_refuse(self):
        self.start_edge(self.worker())
        client = self.in_front()
        for version in VERSIONS:
            self.body(version, "/", "-H", f"Authorization: Bearer {'a' * 60_000}")
        reply = client.get("/", headers={"Authorization": "a" * 70_000})
        self.assertError(reply, 431, "GW_REQUEST_TOO_LARGE")

    def test_each_event_arrives_before_the_next_is_sent(self):
        seen = threading.Semaphore(0)
        events = [b"data: %d\n\n" % number for number in range(3)]

        def stream(call):
            sized = call.target == "/sized"
            framing = ("Content-Length", 27) if sized else ("Transfer-Encoding", "chunked")
            call.start(headers=[framing], kind="text/plain" if sized else "text/event-stream")
            for event in events:
                (call.send if sized else call.chunk)(event)
                seen.acquire(timeout=30)
            if not sized:
                call.chunk(b"")

        self.start_edge(self.worker(stream))
        self.in_front()
        for version in VERSIONS:
            for path in ("/events", "/sized"):
                reply = self.body(version, path)
                for event in events:
                    self.assertEqual(reply.read(len(event)), event)
                    seen.release()
                self.assertEqual(reply.read(), b"")

    def test_a_websocket(self):
        self.start_edge(test_proxying.echo_server(self))
        self.in_front()
        url = self.origin.replace("https:", "wss:")
        with connect(url, ssl=self.ca.client_context(), proxy=None, subprotocols=["a"]) as socket:
            self.assertEqual((socket.subprotocol, socket.recv(10)), ("a", "nobody"))
            for message in ("text", os.urandom(500_000)):
                socket.send(message)
                self.assertTrue(socket.recv(10) == message)

    def test_a_client_that_hangs_up_leaves_the_queue(self):
        self.start_pool(worker := self.worker(gate := Gate()))
        self.addCleanup(gate.open)
        self.in_front()
        self.post_later()
        until(lambda: worker.calls)
        for version in VERSIONS:
            curl = self.curl(version, GROW, "-d", "photo")
            self.until_health(queue_length=1)
            curl.kill()
            self.until_health(queue_length=0)

    def test_its_log_holds_no_url_or_header(self):
        def cut(call):
            call.start(headers=[("Transfer-Encoding", "chunked")], kind="text/event-stream")
            call.chunk(b"data: 1\n\n")
            call.hang_up()

        self.start_edge(self.worker(cut))
        client = self.in_front()
        asked = client.build_request("GET", "/private?key=private", headers={"X-Key": "private"})
        with contextlib.suppress(httpx.RemoteProtocolError):
            client.send(asked)
        self.gateway.stop()
        self.assertEqual(client.send(asked).status_code, 502)
        until(lambda: "connection refused" in self.caddy.log)
        self.assertNotIn("private", self.caddy.log)
