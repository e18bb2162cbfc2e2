"""A job's events, and cancelling one that runs: alone, and through another instance of a fleet."""

import base64
import contextlib
import json
import socket
import struct
import time

from tests.e2e.test_jobs import ASYNC, JobHelpers, echo_as_image
from tests.support.case import GROW
from tests.support.comfyui_case import ComfyCase, chain, plain, save, slow
from tests.support.keys import bearer, jwt_settings
from tests.support.processes import until
from tests.support.servers import Redis, chromium
from tests.support.workers import Gate, picture

FOLLOW = """
    window.seen = [];
    window.source = new EventSource(arguments[0]);
    source.addEventListener("status", (event) => seen.push(JSON.parse(event.data).status));
"""


def parse_events(lines):
    fields = {}
    for line in lines:
        name, _, value = line.partition(": ")
        if line:
            fields[name] = value
        elif "data" in fields:
            yield json.loads(fields["data"]) if fields["event"] == "status" else fields["data"]
            fields = {}


def next_with(events, **expected):
    return next(one for one in events if isinstance(one, dict) and expected.items() <= one.items())


class FollowingCase(JobHelpers, ComfyCase):
    """Jobs go in through `self.holder`, and are followed through `self.gateway`."""

    def instances(self, start, **config):
        self.holder = start(jobs={}, **config)

    def begin(self, handler, **config):
        self.gpu = self.worker(handler)
        self.instances(lambda **more: self.start_pool(self.gpu, **more), **config)

    def begin_comfy(self, **config):
        self.comfy = self.stand_in()
        self.comfy.gate.clear()
        (self.folder / "flow.json").write_text(json.dumps(chain(plain(), slow(steps=4), save())))
        routes = [{"path": GROW, "workflow": {"file": "flow.json", "inputs": {"color": "1.color"}}}]
        self.instances(lambda **more: self.start_comfy([self.comfy], routes, **more), **config)

    def job(self, headers=()):
        return self.submit(picture(), headers, self.holder)

    def prompt(self, color):
        reply = self.holder.http.post(GROW, json={"color": color}, headers=ASYNC)
        return reply.headers["location"]

    def follow(self, job, headers=None):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        url = self.status(job, headers)["events_url"]
        reply = stack.enter_context(self.http.stream("GET", url))
        self.assertEqual(reply.headers["content-type"], "text/event-stream")
        return parse_events(reply.iter_lines())


class Contract:
    def test_position_progress_previews_and_the_end_are_events(self):
        self.begin_comfy()
        running, ahead, job = (self.prompt(color) for color in (1, 2, 3))
        until(lambda: self.status(running)["progress"])
        events = self.follow(job)
        self.assertEqual(next_with(events, position=2)["progress"], None)
        self.http.delete(ahead)
        next_with(events, position=1)
        # ComfyUI is interrupted, or the shut gate would hold the next prompt back.
        self.assertEqual(self.http.delete(running).json()["status"], "cancelled")
        preview = next(one for one in events if isinstance(one, str))
        kind, _, content = preview.partition(",")
        self.assertEqual(
            (kind, base64.b64decode(content)[:2]), ("data:image/jpeg;base64", b"\xff\xd8")
        )
        self.assertTrue(0 < self.status(job)["progress"] < 1)
        self.comfy.gate.set()
        *before, last = (one for one in events if isinstance(one, dict))
        progress = [one["progress"] for one in before]
        self.assertEqual((progress, last["status"]), (sorted(progress), "done"))
        self.assertTrue(progress)
        self.assertEqual(list(self.follow(job)), [last])

    def test_a_cancelled_job_keeps_its_slot_and_its_result_is_dropped(self):
        self.begin(gate := Gate(echo_as_image))
        cancelled, following = self.job(), self.job()
        events = self.follow(cancelled)
        next_with(events, status="running")
        self.assertEqual(self.http.delete(cancelled).json()["status"], "cancelled")
        self.assertEqual([one["status"] for one in events], ["cancelled"])
        time.sleep(0.3)
        self.assertEqual((self.status(following)["status"], len(self.gpu.calls)), ("queued", 1))
        gate.open()
        self.assertEqual(self.image(self.result(following)), self.gpu.calls[1].body)
        self.assertEqual((self.result(cancelled).status_code, self.gpu.peak), (409, 1))
        until(lambda: [path.suffix for path in self.job_files()] == [".result"])
        self.assertEqual(len(list(self.gateway.images.rglob("*.png"))), 1)

    def test_a_worker_that_stops_on_a_hang_up_is_hung_up_on(self):
        closed = []
        self.begin(
            lambda call: closed.append(call.wait_for_close(30)),
            dispatch={"on_disconnect": "cancel"},
        )
        job = self.job()
        until(lambda: self.gpu.calls)
        self.http.delete(job)
        until(lambda: closed == [True])


class Alone(Contract, FollowingCase):
    def test_only_its_key_or_its_owner_opens_a_guarded_stream(self):
        self.begin(echo_as_image, jwt=jwt_settings(self.folder))
        job, other = self.job(bearer()), self.job(bearer())
        key, other_key = (
            self.status(one, bearer())["events_url"].partition("?key=")[2] for one in (job, other)
        )
        for query, headers, status in (
            (key, {}, 200),
            ("", bearer(), 200),
            ("", {}, 401),
            (other_key, {}, 401),
            ("%ff", {}, 401),
            (other_key, bearer(sub="another"), 404),
        ):
            reply = self.http.get(f"{job}/events?key={query}", headers=headers)
            self.assertEqual(reply.status_code, status)
        self.assertEqual(self.http.delete(f"{job}?key={key}").status_code, 401)
        self.outcome(reply)
        self.assertNotIn(key, self.gateway.log)

    def test_a_client_that_leaves_ends_its_request(self):
        self.begin(Gate())
        with self.connect(
            f"GET {self.job()}/events HTTP/1.1\r\nHost: h\r\n\r\n".encode()
        ) as client:
            client.recv(1)
        until(lambda: any(line["outcome"] == "client_gone" for line in self.gateway.lines()))

    def test_a_reader_that_has_stalled_holds_up_no_other_and_no_stop(self):
        self.begin_comfy(limits={"stop_seconds": 60})
        job = self.prompt(1)
        until(lambda: self.status(job)["progress"])
        request = f"GET {job}/events HTTP/1.1\r\nHost: h\r\n\r\n".encode()
        stalled, events = self.connect(request), self.follow(job)
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        next(events)
        for _ in range(8):
            self.comfy.send(struct.pack(">II", 1, 2) + picture(1_000_000))
            next(one for one in events if len(one) > 1_000_000)
        self.comfy.gate.set()
        next_with(events, status="done")
        self.assertEqual(self.gateway.stop(10), 0)

    def test_a_stop_ends_the_streams_of_jobs_that_it_leaves_queued(self):
        self.begin(Gate(), limits={"stop_seconds": 60})
        self.gpu.stop()
        events = self.follow(self.job())
        next_with(events, status="queued")
        self.assertEqual(self.gateway.stop(10), 0)
        self.assertEqual({one["status"] for one in events} - {"queued"}, set())

    def pass_on(self, call):
        """A hop in front of the gateway, at which a connection can be cut."""
        call.hang_up()
        call.headers.replace_header("Connection", "close")
        lines = "".join(f"{name}: {value}\r\n" for name, value in call.headers.items())
        head = f"{call.method} {call.target} HTTP/1.1\r\n{lines}\r\n"
        with socket.create_connection(("127.0.0.1", self.gateway.port)) as gateway:
            gateway.sendall(head.encode())
            while data := gateway.recv(1 << 16):
                call.send(data)

    def test_a_browser_on_another_origin_resumes_a_guarded_job_and_stops_at_its_end(self):
        browser = chromium(self.folder)
        self.addCleanup(browser.quit)
        page = self.worker(lambda call: call.reply(b"<title>app</title>", kind="text/html"))
        browser.get(page.url)
        hop = self.worker(self.pass_on)
        guarded = {"jwt": jwt_settings(self.folder), "cors": {"origins": [page.url]}}
        self.begin(echo_as_image, public_base_url=hop.url, health_check=None, **guarded)
        self.gpu.stop()

        def seen():
            return browser.execute_script("return seen")

        browser.execute_script(FOLLOW, self.status(self.job(bearer()), bearer())["events_url"])
        until(seen)
        hop.stop()
        hop.start()
        until(lambda: len(seen()) > 1)
        self.gateway.kill()
        self.gpu.start()
        self.gateway.start()
        until(lambda: browser.execute_script("return source.readyState == source.CLOSED"))
        self.assertEqual((seen()[:2], seen()[-1]), (["queued", "queued"], "done"))
        self.assertEqual((seen().count("done"), hop.calls[-1].headers["last-event-id"]), (1, "end"))


class InAFleet(Contract, FollowingCase):
    def instances(self, start, **config):
        self.redis = self.run_process(Redis(self.folder))
        self.join = lambda: start(jobs={}, redis=self.redis.url, **config)
        self.holder = self.join()
        self.join()

    def test_an_instance_that_joins_in_mid_run_learns_the_progress(self):
        self.begin_comfy()
        job = self.prompt(1)
        progress = until(lambda: self.status(job)["progress"])
        self.join()
        next_with(self.follow(job), progress=progress)

    def test_while_redis_is_away_a_browser_is_asked_to_come_back(self):
        self.begin(Gate())
        url = self.status(self.job())["events_url"]
        self.redis.kill()
        until(lambda: self.http.get("/readyz").json()["redis"] == "down")
        self.assertEqual(self.http.get(url).status_code, 503)
        reply = self.http.get(url, headers={"Accept": "text/event-stream"})
        self.assertEqual((reply.status_code, list(parse_events(reply.iter_lines()))), (200, []))
