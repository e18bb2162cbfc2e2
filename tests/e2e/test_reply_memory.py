"""Replies share one bound on memory, and a slow reader holds no worker."""

import json
import socket

from tests.e2e.test_jobs import JobHelpers
from tests.support.case import GatewayCase, post_head, read_reply
from tests.support.processes import until
from tests.support.workers import b64, envelope, picture

READERS = 30


class SlowReaders(JobHelpers, GatewayCase):
    forked = False

    def stalled(self, request):
        client = socket.socket()
        self.addCleanup(client.close)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        client.settimeout(60)
        client.connect(("127.0.0.1", self.gateway.port))
        client.sendall(request)
        return client

    def held_bytes(self):
        text = self.http.get("/metrics").text
        return float(text.partition("\nhairproxy_reply_held_bytes ")[2].split()[0])

    def large_text(self):
        self.data = {"text": "x" * 20_000_000, "x_base64": b64(image := picture())}
        body = json.dumps(envelope(self.data)).encode()
        return self.worker(lambda call: call.reply(body)), image

    def check_one_of(self, clients, image):
        for client in clients:
            client.recv(1, socket.MSG_PEEK)
        reply = read_reply(clients[-1])
        self.assertTrue(reply.json()["data"]["text"] == self.data["text"])
        self.assertEqual(self.image(reply), image)

    def test_of_large_json(self):
        gpu, image = self.large_text()
        self.start_pool(gpu, dispatch={"per_worker_concurrency": READERS}, metrics=True)
        before = self.gateway.peak_megabytes()
        request = post_head(0).replace(b"Host: h", b"Host: 127.0.0.1:%d" % self.gateway.port)
        clients = [self.stalled(request) for _ in range(READERS)]
        self.check_one_of(clients, image)
        self.assertLess(self.gateway.peak_megabytes() - before, 220)
        for client in clients:
            client.close()
        until(lambda: self.held_bytes() == 0)

    def test_of_one_job_result(self):
        gpu, image = self.large_text()
        self.start_pool(gpu, jobs={})
        self.status(job := self.submit(), {"Prefer": "wait=25"})
        before = self.gateway.peak_megabytes()
        request = f"GET {job}/result HTTP/1.1\r\nHost: 127.0.0.1:{self.gateway.port}\r\n\r\n"
        self.check_one_of([self.stalled(request.encode()) for _ in range(READERS)], image)
        self.assertLess(self.gateway.peak_megabytes() - before, 50)

    def raw_picture(self, **limits):
        image = picture(12_000_000)
        gpu = self.worker(lambda call: call.reply(image, kind="image/png"))
        self.start_pool(gpu, limits=limits, metrics=True)
        client = self.stalled(post_head(0))
        client.recv(1, socket.MSG_PEEK)
        return client, image

    def test_of_a_raw_picture_free_the_slot(self):
        client, image = self.raw_picture(reply_memory_bytes=1_000_000)
        self.until_health(workers_busy=0)
        self.assertTrue(read_reply(client).content == image)
        until(lambda: self.held_bytes() == 0)

    def test_past_the_shared_bound_set_the_pace(self):
        client, image = self.raw_picture(reply_total_bytes=1_000_000)
        until(self.held_bytes)
        self.assertLessEqual(self.held_bytes(), 1_000_000)
        self.assertEqual(self.health()["workers_busy"], 1)
        self.assertTrue(read_reply(client).content == image)
