"""A usable answer reaches the client, on routes that have no numeric contract."""

import gzip
import json
import threading
import time

from tests.e2e.test_jobs import ASYNC, JobHelpers
from tests.support.case import GatewayCase
from tests.support.processes import until
from tests.support.sdks import openai_client
from tests.support.workers import Gate, b64, envelope, picture

CHUNKED = [("Transfer-Encoding", "chunked")]


class Failures(JobHelpers, GatewayCase):
    def begin(self, *handlers, **settings):
        self.gpus = [self.worker(handler) for handler in handlers]
        self.start_gpu(*self.gpus, **{"route": {"offload": "a1111"}, **settings})

    def calls(self):
        return sum(len(one.calls) for one in self.gpus)

    def test_the_last_workers_own_500(self):
        def fail(call):
            call.reply({"detail": f"cannot decode init image {self.calls()}"}, 500)

        self.begin(fail, fail)
        reply = self.post()
        self.assertEqual(reply.json(), {"detail": "cannot decode init image 2"})
        self.assertEqual((reply.status_code, self.outcome(reply)), (500, "upstream_error"))

    def test_its_500_is_not_lost_when_the_next_worker_is_dead(self):
        self.begin(lambda call: call.reply(b"<p>no</p>", 502, kind="text/html"), None)
        self.gpus[1].stop()
        self.assertEqual(self.post().text, "<p>no</p>")

    def test_a_401_to_the_clients_own_key_blames_nobody(self):
        self.begin(*[lambda call: call.reply(b"wrong key", 401)] * 2)
        reply = self.post(headers={"Authorization": "Bearer mine"})
        self.assertEqual((reply.status_code, reply.text, self.calls()), (401, "wrong key", 1))
        self.assertNotIn("detail", self.gateway.line(reply.headers["x-request-id"]))

    def test_a_401_to_the_gateways_key_is_not_shown(self):
        def quote(call):
            call.reply(f"wrong key {call.headers['authorization']}".encode(), 401)

        self.begin(quote, quote, upstream={"headers": {"Authorization": "s3cret"}})
        reply = self.post(headers={"Authorization": "mine"})
        self.assertEqual((reply.status_code, self.calls()), (503, 2))
        self.assertNotIn("s3cret", reply.text + self.gateway.log)

    def test_a_reply_that_is_not_what_its_label_says(self):
        self.begin(None, None)
        cases = [
            (b"size must be a multiple of 64", 400, ()),
            (picture(2_000_000), 200, ()),
            (b'{"images": ["s3://shots/1.png"]}', 200, ()),
            (b'{"images": [', 200, ()),
            (b'{"error": "plain"}', 400, [("Content-Encoding", "gzip")]),
            (b"", 200, ()),
        ]
        for count, case in enumerate(cases, 1):
            for gpu in self.gpus:
                gpu.handler = lambda call, case=case: call.reply(*case)
            reply = self.post()
            self.assertTrue((reply.content, reply.status_code) == case[:2], reply.text[:99])
            self.assertEqual(self.calls(), count)

    def test_retry_after_is_obeyed_and_told_to_a_client_that_cannot_wait(self):
        busy = [("Retry-After", "30")]
        dispatch = {"busy_statuses": [429], "queue_wait_seconds": 20}
        self.begin(lambda call: call.reply({}, 429, busy), dispatch=dispatch, jobs={})
        replies = [self.post(), self.post()]
        seen = {(one.status_code, self.outcome(one)) for one in replies}
        self.assertEqual(seen, {(503, "workers_busy")})
        self.assertIn(int(replies[1].headers["retry-after"]), range(20, 31))
        self.assertEqual(self.status(self.submit(), {"Prefer": "wait=1"})["status"], "queued")
        self.assertEqual(self.calls(), 1)

    def test_a_client_that_can_wait_is_served_after_it(self):
        times = []

        def job(call):
            times.append(time.monotonic())
            call.reply({}, 200 if times[1:] else 503, [("Retry-After", "1")])

        self.begin(job, dispatch={"busy_statuses": [503]})
        self.assertEqual(self.post().status_code, 200)
        self.assertGreaterEqual(times[1] - times[0], 1)


class RealServersWays(GatewayCase):
    def test_headers_replace_the_clients_on_requests_and_probes(self):
        (self.folder / "key").write_text("Bearer s3cret\n")
        headers = {"Authorization": {"file": "key"}, "x-goog-api-key": "s3cret"}
        self.start_pool(gpu := self.worker(), headers=headers)
        self.post(headers={"Authorization": "mine", "x_goog_api_key": "mine"})
        for call in (gpu.probes[0], gpu.calls[0]):
            got = sorted(
                value for _, value in call.headers.items() if value[-4:] in ("cret", "mine")
            )
            self.assertEqual(got, ["Bearer s3cret", "s3cret"])
        self.assertNotIn("s3cret", self.gateway.log)

    def test_a_worker_that_is_not_ready_because_of_our_job_is_not_down(self):
        gpu = self.worker(gate := Gate())
        gpu.on_probe = lambda call: call.reply({}, 503 if gpu.running else 200)
        self.start_pool(gpu, health_check={"interval_seconds": 0.05})
        running = self.post_later()
        until(lambda: gpu.calls)
        waiting, seen = self.queue(b"next"), len(gpu.probes)
        until(lambda: len(gpu.probes) > seen + 4)
        gate.open()
        self.assertEqual([one.result().status_code for one in (running, waiting)], [200, 200])
        self.assertNotIn("is down", self.gateway.log)


class NoBase64(JobHelpers, GatewayCase):
    def test_json_under_any_label(self):
        image, gpu = picture(500_000), self.worker()
        text = json.dumps(envelope({"x_base64": b64(image)})).encode()
        self.start_pool(gpu)
        for kind, body, headers in (
            (None, text, ()),
            ("text/html; charset=utf-8", text + b"\n", ()),
            ("application/octet-stream", text, ()),
            ("text/plain", gzip.compress(text), [("Content-Encoding", "gzip")]),
        ):
            gpu.handler = lambda call, b=body, h=headers, k=kind: call.reply(b, 200, h, k)
            self.assertTrue(self.image(self.post()) == image, kind)

    def partial_images(self, images, seen):
        def events(call):
            call.start(headers=CHUNKED, kind="text/event-stream")
            for number, image in enumerate(images):
                event = {"type": "image_generation.partial_image", "b64_json": b64(image)}
                event["partial_image_index"] = number
                call.chunk(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
                seen.acquire(timeout=10)  # The next goes only once this one has arrived.
            call.chunk(b"")

        return self.worker(events)

    def test_events_are_rewritten_one_by_one(self):
        images, seen = [picture(size) for size in (3000, 4_000_000, 3000)], threading.Semaphore(0)
        self.start_gpu(self.partial_images(images, seen), route={"offload": "openai"})
        got = []
        with openai_client(base_url=self.gateway.url, timeout=5) as client:
            for event in client.images.generate(prompt="a fringe", stream=True):
                got.append(self.http.get(event.url).content)
                seen.release()
        self.assertTrue(got == images)

    def test_a_job_keeps_its_events_with_fresh_links(self):
        images = [picture(), picture()]
        gpu = self.partial_images(images, threading.Semaphore(9))
        self.start_gpu(gpu, route={"offload": "openai"}, jobs={})
        job = self.post(headers=ASYNC).headers["location"]
        self.reload(images={"signing_key": "key"})
        lines = self.result(job).text.splitlines()
        urls = [json.loads(line[5:])["url"] for line in lines if line.startswith("data:")]
        self.assertEqual([self.http.get(url).content for url in urls], images)

    def test_a_stream_that_is_cut_in_an_image_leaves_no_file(self):
        def cut(call):
            call.start(headers=CHUNKED, kind="text/event-stream")
            call.chunk(b'data: {"b64_json": "' + b64(picture(6_000_000)).encode())
            call.hang_up()

        self.start_gpu(self.worker(cut), route={"offload": "openai"})
        self.assertIsNotNone(self.post_later(headers={"X-Request-Id": "cut"}).exception())
        self.assertEqual(self.gateway.line("cut")["outcome"], "reply_cut")
        until(lambda: self.gateway.stored() == [])
