"""No client can wedge the gateway."""

import contextlib
import os
import time

from tests.support.case import GROW, GatewayCase, post_head, read_reply, read_to_close
from tests.support.keys import jwt_settings
from tests.support.processes import until
from tests.support.workers import Gate

GET = b"GET /gateway-health HTTP/1.1\r\nHost: h\r\n\r\n"


class Refusals(GatewayCase):
    def test_they_come_in_place_of_100_continue(self):
        routes = [{"path": "/open", "public": True, "rate_limit": {"per_second": 0.01, "burst": 1}}]
        self.start_pool(self.worker(), jwt=jwt_settings(self.folder), routes=routes)
        for path, status in (("/open", 413), ("/open", 429), ("/nowhere", 404), (GROW, 401)):
            client = self.connect(post_head(100 << 30, path, "Expect: 100-continue\r\n"))
            self.assertTrue(read_to_close(client).startswith(b"HTTP/1.1 %d" % status), path)

    def test_a_client_that_is_still_sending_reads_its_refusal(self):
        worker = self.worker()
        self.start_pool(worker, max_body_bytes=1_000_000)
        sized = self.connect(post_head(50_000_000) + bytes(50_000_000))
        head = f"POST {GROW} HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        chunked = self.connect(head + (b"10000\r\n" + bytes(0x10000) + b"\r\n") * 500)
        for client in (sized, chunked):
            reply = read_reply(client)
            self.assertEqual((reply.status_code, reply.json()["code"]), (413, 1007))
            self.assertIn("1000000", reply.json()["message"])
        self.assertEqual((self.post(bytes(1_000_000)).status_code, len(worker.calls)), (200, 1))

    def test_malformed_requests_get_the_envelope(self):
        worker = self.worker()
        self.start_edge(worker)
        start = b"POST / HTTP/1.1\r\nHost: h\r\n"
        for sent in (
            b"\x16\x03\x01\x02\x00",
            b"GET / HTTP/9.9\r\n\r\n",
            b"GET / HTTP/1.1\nHost: h\n\n",
            b"GET / HTTP/1.1\r\n\r\n",
            b"GET @127.0.0.1/ HTTP/1.1\r\nHost: h\r\n\r\n",
            start + b"Host: twice\r\n\r\n",
            start + b"Bad Name: 1\r\n\r\n",
            start + b"A: 1\r\n folded\r\n\r\n",
            start + b"A: 1\nB: 2\r\n\r\n",
            start + b"Content-Length: -1\r\n\r\n",
            start + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
            start + b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            start + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
            start + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        ):
            reply = read_reply(self.connect(sent))
            self.assertEqual(reply.status_code, 400, sent)
            self.assertError(reply, 400, "GW_BAD_REQUEST")
        self.assertError(
            self.raw("/", headers=f"A: {'a' * 66_000}\r\n"), 431, "GW_REQUEST_TOO_LARGE"
        )
        self.assertEqual(worker.calls, [])
        self.assertEqual(self.raw("/", headers=f"A: {'a' * 60_000}\r\n").status_code, 200)


class Deadlines(GatewayCase):
    def test_headers_body_and_idle_connections(self):
        limits = {"header_seconds": 0.5, "body_idle_seconds": 0.5, "keepalive_seconds": 0.5}
        self.start_pool(self.worker(lambda call: (time.sleep(1), call.reply())), limits=limits)
        silent, idle, stalled = (
            self.connect(),
            self.connect(GET),
            self.connect(post_head(9) + b"part"),
        )
        dripping = self.connect(f"POST {GROW} HTTP/1.1\r\nA: ".encode())
        steady = self.connect(post_head(10))
        for _ in range(10):
            time.sleep(0.1)
            dripping.sendall(b"a")
            steady.sendall(b"a")
        for client in (dripping, stalled):
            reply = read_reply(client)
            self.assertEqual((reply.status_code, reply.json()["code"]), (408, 1007))
        self.assertEqual((read_to_close(silent), read_to_close(idle)[:12]), (b"", b"HTTP/1.1 200"))
        self.assertEqual(read_reply(steady).status_code, 200)


class Resources(GatewayCase):
    forked = False

    def test_the_cap_on_connections(self):
        self.start_pool(self.worker(), limits={"max_connections": 3})
        held = [self.connect(GET) for _ in range(3)]
        self.assertEqual([read_reply(one).status_code for one in held], [200] * 3)
        reply = self.raw(GROW)
        self.assertEqual((reply.status_code, self.outcome(reply)), (503, "overloaded"))
        held[0].close()
        until(lambda: self.raw(GROW).status_code == 200)

    def test_200_queued_uploads_of_5_mb(self):
        body, wrong = os.urandom(5_000_000), []

        def check(call):
            wrong.extend([call] * (call.body != body))
            call._body = b""
            call.reply()

        self.start_pool(self.worker(gate := Gate(check)), dispatch={"queue_wait_seconds": 600})
        clients = [self.connect(post_head(len(body))) for _ in range(200)]
        for start in range(0, len(body), 500_000):
            for client in clients:
                client.sendall(body[start : start + 500_000])
        until(lambda: self.health()["queue_length"] == 199, 120)
        for client in clients[50:]:
            client.close()
        gate.open()
        self.assertEqual(
            ({read_reply(one).status_code for one in clients[:50]}, wrong), ({200}, [])
        )
        self.assertLess(self.gateway.peak_megabytes(), 300)
        until(lambda: self.gateway.info.num_fds() < 80)

    def test_uploads_are_refused_past_their_total(self):
        limits = {"upload_memory_bytes": 1000, "upload_total_bytes": 250_000}
        self.start_pool(self.worker(gate := Gate()), limits=limits, max_body_bytes=100_000)
        replies = [self.post_later(bytes(100_000)) for _ in range(2)]
        self.until_health(queue_length=1, workers_busy=1)
        self.assertEqual(self.outcome(self.post(bytes(100_000))), "overloaded")
        gate.open()
        self.assertEqual([one.result().status_code for one in replies], [200, 200])
        self.assertEqual(self.post(bytes(100_000)).status_code, 200)

    def test_running_out_of_descriptors(self):
        config = {"workers": [self.worker().url], "health_check": {"interval_seconds": 0.05}}
        self.start(config, prefix=["prlimit", "--nofile=48"])
        self.until_health(workers_online=1)
        with contextlib.ExitStack() as flood:
            for _ in range(200):
                flood.enter_context(self.connect())
            until(lambda: "out of file descriptors" in self.gateway.log)
            time.sleep(0.5)
            self.assertEqual(self.health()["workers_online"], 1)
        until(lambda: self.raw(GROW).status_code == 200)
        self.assertEqual(self.gateway.log.count("[hairproxy#warn]"), 1, self.gateway.log)
