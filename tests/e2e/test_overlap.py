"""`overlap_transfers`, on real servers and on one that misbehaves."""

import hashlib
import itertools
import os
import threading
import time
from collections import namedtuple

from tests.e2e.test_jobs import ASYNC
from tests.support.case import GatewayCase, post_head
from tests.support.keys import Authority
from tests.support.processes import BIN, ROOT, Process, free_port, until, uvicorn
from tests.support.workers import Gate

OVERLAP = {"overlap_transfers": True}
Job = namedtuple("Job", "digest head_came began ended")


def photo(start=b""):
    return start + os.urandom(300_000)


def digest(data):
    return hashlib.sha256(data).hexdigest()


class OnARealServer:
    sees_heads_early = True

    def begin(self, **config):
        self.start_gpu(self.run_process(self.server()), dispatch=OVERLAP, **config)
        self.post(photo(), "/")

    def jobs(self):
        rows = map(str.split, (self.folder / "jobs.txt").read_text().splitlines())
        return [Job(name, *map(float, times)) for name, *times in rows]

    def test_uploads_go_ahead_and_no_two_jobs_run_at_once(self):
        self.begin()
        photos = [photo() for _ in range(6)]
        ways = [{"content": one} for one in photos[:3]]
        ways += [{"files": {"photo": one}} for one in photos[3:]]
        replies = self.threads.map(lambda way: self.http.post("/", **way), ways)
        self.assertEqual([one.json()["sha256"] for one in replies], list(map(digest, photos)))
        pairs = list(itertools.pairwise(self.jobs()))
        self.assertEqual([one for one, next_one in pairs if next_one.began < one.ended], [])
        early = [one for one, next_one in pairs if next_one.head_came < one.ended]
        self.assertEqual(bool(early), self.sees_heads_early)

    def held(self):
        """A job runs, and the gateway has sent the one behind it ahead."""
        self.begin()
        running = self.post_later(photo(b"slow"), "/")
        self.until_health(workers_busy=1)
        connection = self.connect(post_head(300_000, "/") + photo())
        self.until_health(queue_length=1)
        time.sleep(0.3)
        return running, connection

    def test_one_whose_client_leaves_never_runs(self):
        running, connection = self.held()
        connection.close()
        running.result()
        self.post(b"last", "/")
        self.assertEqual(len(self.jobs()), 3)

    def test_nor_does_one_whose_gateway_is_killed(self):
        self.held()
        self.gateway.kill()
        until(lambda: len(self.jobs()) > 1)
        time.sleep(0.4)
        self.assertEqual(len(self.jobs()), 2)


class OnUvicorn(OnARealServer, GatewayCase):
    def server(self):
        return uvicorn("tests.support.counting:asgi", self.folder)


class OnFlask(OnARealServer, GatewayCase):
    def server(self):
        command = [BIN / "flask", "--app", ROOT / "tests/support/counting.py:wsgi", "run"]
        return Process([*command, "--port", port := free_port()], self.folder, port)


class OnGunicorn(OnARealServer, GatewayCase):
    threads_each = 4

    def server(self):
        command = [BIN / "gunicorn", "tests.support.counting:wsgi", "--pythonpath", ROOT]
        command += ["--threads", self.threads_each, "--graceful-timeout", 1, "--no-control-socket"]
        server = Process(
            [*command, "--bind", f"127.0.0.1:{(port := free_port())}"], self.folder, port
        )
        server.kill = lambda: (server.child.terminate(), server.child.wait())  # It has children.
        return server


class OnGunicornWithOneThread(OnGunicorn):
    threads_each, sees_heads_early = 1, False


class OnAStandIn(GatewayCase):
    def slow_reply(self, kind, **dispatch):
        """Return how many requests the worker has seen while its first reply is unfinished."""
        rest = threading.Event()
        self.addCleanup(rest.set)

        def answer(call):
            call.start(200, [("Content-Length", 2)], kind)
            call.send(b"a")
            rest.wait(20)
            call.send(b"b")

        self.start_gpu(worker := self.worker(answer), dispatch=dispatch)
        replies = [self.post_later() for _ in range(4)]
        until(lambda: len(worker.calls) + self.health()["queue_length"] == 4)
        time.sleep(0.2)
        seen = len(worker.calls)
        rest.set()
        self.assertEqual([one.result().content for one in replies], [b"ab"] * 4)
        return seen

    def test_the_next_job_runs_while_one_reply_is_read_but_not_while_two_are(self):
        self.assertEqual(self.slow_reply("image/png", **OVERLAP), 2)

    def test_a_stream_keeps_its_slot(self):
        self.assertEqual(self.slow_reply("text/event-stream", **OVERLAP), 1)

    def test_it_is_off_by_default(self):
        self.assertEqual(self.slow_reply("image/png"), 1)

    def behind_a_running_job(self, meet_early, headers=(), authority=None, overrun=0.1):
        """`meet_early` is the worker's answer to a request that comes while it is busy."""
        gate, early = Gate(), threading.Event()

        def answer(call):
            if worker.running > 1 and not early.is_set():
                early.set()
                return meet_early(call)
            return gate(call) if call.body == b"held" else call.reply({"sha256": digest(call.body)})

        worker = self.worker(answer, authority and authority.server_context(), eager=True)
        upstream = {"tls": {"ca_file": authority.file}} if authority else {}
        self.start_gpu(worker, dispatch=OVERLAP, upstream=upstream, jobs={})
        self.post(photo())
        self.post_later(b"held")
        until(lambda: worker.running)
        reply = self.post_later(sent := photo(), headers=dict(headers))
        self.assertTrue(early.wait(10))
        time.sleep(overrun)
        gate.open()
        return reply.result(), digest(sent)

    def test_a_worker_that_hangs_up_on_it_gets_it_again_in_its_turn(self):
        reply, expected = self.behind_a_running_job(lambda call: call.hang_up())
        self.assertEqual(reply.json(), {"sha256": expected})
        self.assertEqual(self.gateway.line(reply.headers["x-request-id"])["attempts"], 1)

    def test_so_does_one_that_says_that_it_is_busy(self):
        reply, expected = self.behind_a_running_job(lambda c: (c.reply({}, 503), c.hang_up()))
        self.assertEqual(reply.json(), {"sha256": expected})

    def test_it_goes_ahead_over_tls(self):
        reply, expected = self.behind_a_running_job(
            lambda call: call.reply({"sha256": digest(call.body)}), authority=Authority(self.folder)
        )
        self.assertEqual(reply.json(), {"sha256": expected})

    def test_a_worker_with_a_short_read_timeout_is_kept_waiting_through_an_overrun(self):
        def read_impatiently(call):
            call.connection.settimeout(1.2)
            call.reply({"sha256": digest(call.body), "first_try": True})

        reply, expected = self.behind_a_running_job(read_impatiently, overrun=2)
        self.assertEqual(reply.json(), {"sha256": expected, "first_try": True})

    def test_a_job_is_sent_ahead_too(self):
        reply, expected = self.behind_a_running_job(
            lambda call: call.reply({"sha256": digest(call.body)}), ASYNC
        )
        result = self.http.get(f"{reply.headers['location']}/result", headers={"Prefer": "wait=20"})
        self.assertEqual(result.json(), {"sha256": expected})


class GpuTime(GatewayCase):
    def test_a_slow_reply_counts_as_transfer_and_the_rest_as_computing(self):
        def answer(call):
            time.sleep(0.2)
            call.start(200, [("Content-Length", 1)], "image/png")
            time.sleep(0.4)
            call.send(b"x")

        self.start_gpu(self.worker(answer))
        self.post()
        lines = self.http.get("/metrics").text.splitlines()
        spent = {
            line.split('"')[1]: float(line.split()[-1])
            for line in lines
            if line.startswith("hairproxy_gpu_seconds_total")
        }
        self.assertEqual(sorted(spent), ["computing", "idle", "loading", "transfer"])
        self.assertGreaterEqual(spent["computing"], 0.2)
        self.assertGreater(spent["transfer"], 0.2)
