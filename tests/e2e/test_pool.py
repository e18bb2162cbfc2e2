"""Routes, replies, health and dispatch of the worker pool."""

import os
import time

from hairproxy.config.load import WORKER_PATHS
from tests.support.case import GROW, GatewayCase, post_head
from tests.support.processes import until
from tests.support.workers import Call, Gate, envelope

QUICK = {"interval_seconds": 0.1, "timeout_seconds": 0.3}
RARE = {"interval_seconds": 600, "timeout_seconds": 0.5}


def answer(status, body=None):
    return lambda call: call.reply(body or {"detail": "broken"}, status)


class Routes(GatewayCase):
    def test_requests_pass_byte_for_byte_with_our_token(self):
        worker = self.worker()
        self.start_pool(worker, shared_password="s3cret-pw")
        body = os.urandom(3_000_000)
        for path in WORKER_PATHS:
            headers = {"X-Internal-Token": "forged", "x_internal_token": "forged"}
            reply = self.http.put(f"{path}?a=%2F&private=", content=body, headers=headers)
            call = worker.calls[-1]
            self.assertEqual(reply.json(), envelope())
            self.assertEqual((call.method, call.target), ("PUT", f"{path}?a=%2F&private="))
            self.assertTrue(call.body == body)
            self.assertEqual(call.headers.get_all("x-internal-token"), ["s3cret-pw"])
            self.assertNotIn("x_internal_token", call.headers)
        self.assertEqual(worker.probes[0].headers["x-internal-token"], "s3cret-pw")
        line = self.gateway.line(reply.headers["x-request-id"])
        self.assertEqual((line["worker"], line["outcome"]), (worker.url, "ok"))
        self.assertIn("queue_wait_ms", line)
        self.assertLogged("per_worker_concurrency=1")
        self.assertNotIn("s3cret-pw", self.gateway.log)
        self.assertNotIn("private", self.gateway.log)

    def test_no_other_path_is_reachable(self):
        worker = self.worker()
        self.start_pool(worker)
        for path in ("/health", "/docs", f"{GROW}/", f"{GROW}/x", f"{GROW}x", "/metrics", "/"):
            reply = self.http.get(path)
            self.assertEqual((reply.status_code, reply.json()["code"]), (404, 1007), path)
        self.assertEqual(self.raw(f"{GROW}/../../docs").status_code, 400)
        self.assertEqual(worker.calls, [])

    def test_business_codes_pass_whatever_their_status(self):
        first, second = self.worker(), self.worker()
        self.start_pool(first, second)
        for code, status in ((1001, 400), (1003, 200), (1005, 401), (1006, 500), (1008, 503)):
            first.handler = second.handler = answer(status, envelope(code=code))
            reply = self.post()
            self.assertEqual((reply.status_code, reply.json()), (status, envelope(code=code)))
        self.assertEqual(len(first.calls) + len(second.calls), 5)

    def test_errors_can_be_sent_as_200(self):
        worker = self.worker()
        worker.stop()
        self.start_pool(worker, numeric_errors_as_200=True, max_body_bytes=10)
        for reply in (self.post(), self.post(b"x" * 11), self.http.get("/nowhere")):
            self.assertEqual((reply.status_code, reply.json()["code"]), (200, 1007))


class Health(GatewayCase):
    def test_starts_with_every_worker_down_and_follows_it(self):
        worker = self.worker()
        worker.stop()
        self.start_pool(worker, health_check=QUICK)
        self.assertUnavailable(self.post(), "no_worker")
        self.assertEqual(self.health()["workers_online"], 0)
        worker.start()
        self.until_health(workers_online=1)
        self.assertEqual(self.post().status_code, 200)
        worker.on_probe = answer(500)
        self.until_health(workers_online=0)

    def test_a_request_waits_for_the_first_probe(self):
        worker = self.worker()
        worker.on_probe = gate = Gate()
        self.start_pool(worker, health_check={"timeout_seconds": 20})
        waiting = self.queue(b"early")
        gate.open()
        self.assertEqual(waiting.result().status_code, 200)

    def test_a_probe_that_times_out_during_a_job_does_not_count(self):
        worker = self.worker(gate := Gate())
        self.start_pool(worker, health_check={**QUICK, "timeout_seconds": 0.1})
        running = self.post_later()
        until(lambda: worker.calls)
        worker.on_probe, seen = Call.wait_for_close, len(worker.probes)
        until(lambda: len(worker.probes) > seen + 4)
        self.assertEqual((self.health()["workers_online"], self.health()["workers_busy"]), (1, 1))
        gate.open()
        self.assertEqual(running.result().status_code, 200)
        self.until_health(workers_online=0)

    def test_queued_requests_are_answered_when_the_last_worker_dies(self):
        worker = self.worker(Gate())
        self.start_pool(worker, health_check=RARE)
        running = self.post_later()
        until(lambda: worker.calls)
        waiting = self.queue(b"second")
        worker.stop()
        self.assertUnavailable(running.result(), "retries_spent")
        self.assertUnavailable(waiting.result(), "no_worker")


class Dispatch(GatewayCase):
    def test_no_worker_exceeds_its_cap(self):
        def job(call):
            time.sleep(0.02)
            call.reply(envelope(call.body.decode()))

        workers = [self.worker(job) for _ in range(3)]
        self.start_pool(*workers, dispatch={"per_worker_concurrency": 2})
        replies = [self.post_later(b"%d" % number) for number in range(60)]
        self.assertEqual([one.result().json()["data"] for one in replies], [*map(str, range(60))])
        self.assertEqual([worker.peak for worker in workers], [2, 2, 2])
        self.until_health(workers_busy=0, queue_length=0)

    def test_two_upstreams_share_a_workers_cap(self):
        worker = self.worker(lambda call: (time.sleep(0.01), call.reply()))
        other = {"workers": [worker.url], "dispatch": {"per_worker_concurrency": 1}}
        routes = [{"path": "/other", "upstream": "other"}]
        self.start_pool(worker, upstreams={"other": other}, routes=routes)
        replies = [self.post_later(path=path) for path in (GROW, "/other") * 10]
        self.assertEqual({one.result().status_code for one in replies}, {200})
        self.assertEqual(worker.peak, 1)

    def test_queue_is_in_order_bounded_and_skips_who_left(self):
        worker = self.worker(gate := Gate())
        self.start_pool(worker, dispatch={"max_queue": 3})
        self.connect(post_head(10) + b"half")  # An unfinished upload takes no slot.
        replies = [self.post_later(b"0")]
        until(lambda: worker.calls)
        replies.append(self.queue(b"1"))
        leaver = self.connect(post_head(4) + b"gone")
        self.until_health(queue_length=2)
        replies.append(self.queue(b"2"))
        self.assertUnavailable(self.post(), "queue_full")
        leaver.close()
        self.until_health(queue_length=2)
        gate.open()
        self.assertEqual([one.result().status_code for one in replies], [200] * 3)
        self.assertEqual([call.body for call in worker.calls], [b"0", b"1", b"2"])

    def test_a_hang_up_in_mid_job_leaves_the_slot_taken(self):
        worker = self.worker(gate := Gate())
        self.start_pool(worker, dispatch={"queue_wait_seconds": 0.3})
        with self.connect(post_head(1) + b"x"):
            until(lambda: worker.calls)
        self.assertUnavailable(self.post(), "queue_timeout")
        gate.open()
        self.assertEqual(self.post().status_code, 200)
        self.assertEqual(worker.peak, 1)

    def test_on_disconnect_cancel_closes_the_workers_connection(self):
        closed = []
        worker = self.worker(lambda call: closed.append(call.wait_for_close()))
        self.start_pool(worker, dispatch={"on_disconnect": "cancel"})
        with self.connect(post_head(1) + b"x"):
            until(lambda: worker.calls)
        self.assertEqual(until(lambda: closed), [True])
        self.until_health(workers_busy=0, workers_online=1)

    def test_many_waiters_that_fail_at_once_lose_no_slot(self):
        worker = self.worker(gate := Gate())
        self.start_pool(worker)
        clients = [self.connect(post_head(1) + b"x") for _ in range(400)]
        self.until_health(queue_length=399)
        for client in clients:
            client.close()
        gate.open()
        self.until_health(queue_length=0, workers_busy=0)
        self.assertEqual(self.post().status_code, 200)


class Retries(GatewayCase):
    def cut(self, call):
        call.start(headers=[("Content-Length", 100)])
        call.send(b'{"code": 0')
        call.hang_up()

    def test_each_kind_of_failure_goes_to_another_worker_which_blames_the_first(self):
        failures = [
            Call.hang_up,
            self.cut,
            answer(500),
            answer(401),
            answer(503, envelope(code=1007)),
            lambda call: call.reply(b"<html>", 502, kind="text/html"),
            lambda call: call.reply(b'{"code": 0, "data": '),
            lambda call: call.reply(envelope({"x_base64": "not base64!"})),
            lambda call: call.send(b"SSH-2.0\r\n"),
            lambda call: call.wait_for_close(),
        ]
        bad, good = [self.worker(one) for one in failures], self.worker()
        dispatch = {"max_retries": len(bad), "request_timeout_seconds": 0.5}
        self.start_pool(*bad, good, dispatch=dispatch)
        self.until_health(workers_online=len(bad) + 1)
        body = os.urandom(500_000)
        self.assertEqual(self.post(body).json(), envelope())
        got = [[call.body == body for call in one.calls] for one in [*bad, good]]
        self.assertEqual(got, [[True]] * (len(bad) + 1), self.gateway.log)
        self.assertEqual(self.post().status_code, 200)
        self.assertEqual((self.health()["workers_online"], len(good.calls)), (1, 2))

    def test_blame_lifts_when_no_other_worker_is_online(self):
        bad, good = self.worker(answer(500)), self.worker()
        self.start_pool(bad, good, health_check=RARE)
        self.until_health(workers_online=2)
        self.assertEqual(self.post().status_code, 200)
        self.until_health(workers_online=1)
        bad.handler = Call.reply
        good.stop()
        self.assertEqual(self.post().status_code, 200)
        self.assertEqual(len(bad.calls), 2)

    def test_one_bad_upload_costs_no_outage(self):
        def job(call):
            call.reply(status=500 if call.body == b"poison" else 200)

        workers = [self.worker(job), self.worker(job)]
        self.start_pool(*workers, health_check={**RARE, "timeout_seconds": 10})
        for _ in range(3):
            self.assertUnavailable(self.post(b"poison"), "retries_spent")
            self.assertEqual(self.post().status_code, 200)
        self.until_health(workers_online=2)

    def test_the_workers_own_1007_is_passed_on_last(self):
        own = {**envelope(code=1007), "message": "out of GPU memory"}
        worker = self.worker(answer(500, own))
        self.start_pool(worker)
        reply = self.post()
        self.assertEqual((reply.status_code, reply.json(), len(worker.calls)), (500, own, 1))

    def test_no_retry_if_it_is_turned_off(self):
        workers = [self.worker(answer(500)), self.worker(answer(500))]
        self.start_pool(*workers, dispatch={"retry_on_failure": False})
        self.assertUnavailable(self.post(), "retries_spent")
        self.assertEqual(sum(len(one.calls) for one in workers), 1)

    def test_a_timed_out_job_keeps_its_slot_until_the_worker_answers(self):
        worker = self.worker(gate := Gate())
        self.start_pool(worker, dispatch={"request_timeout_seconds": 1.5})
        self.assertUnavailable(self.post(), "upstream_timeout")
        waiting = self.queue(b"next")
        self.until_health(workers_online=1, workers_busy=1, queue_length=1)
        gate.open()
        self.assertEqual((waiting.result().status_code, worker.peak), (200, 1))

    def test_a_dripping_json_reply_times_out(self):
        def drip(call):
            call.start(headers=[("Content-Length", 1000)])
            for _ in range(1000):
                call.send(b" ")
                time.sleep(0.05)

        self.start_pool(self.worker(drip), dispatch={"request_timeout_seconds": 0.4})
        self.assertUnavailable(self.post(), "upstream_timeout")

    def test_a_stale_connection_is_no_failed_attempt(self):
        def close_when_reused(call):
            reused = any(one.connection is call.connection for one in worker.calls[:-1])
            call.hang_up() if reused else call.reply()

        worker = self.worker(close_when_reused)
        self.start_pool(worker, health_check=RARE, dispatch={"retry_on_failure": False})
        self.assertEqual([self.post(b"%d" % n).status_code for n in (1, 2)], [200, 200])
        self.assertEqual([call.body for call in worker.calls], [b"1", b"2", b"2"])
        self.assertEqual(len(worker.probes), 1)

    def test_without_a_health_check_a_connect_decides(self):
        worker = self.worker(answer(500))
        self.start_pool(worker, health_check=None)
        self.assertUnavailable(self.post(), "retries_spent")
        self.until_health(workers_online=1)
        worker.stop()
        self.assertUnavailable(self.post(), "retries_spent")
        self.assertUnavailable(self.post(), "no_worker")
        worker.handler = Call.reply
        worker.start()
        self.until_health(workers_online=1)
        self.assertEqual((self.post().status_code, worker.probes), (200, []))


class OtherServers(GatewayCase):
    def test_expect_json_reads_the_probes_body(self):
        worker = self.worker()
        worker.on_probe = lambda call: call.reply({"status": "STARTING"})
        self.start_pool(
            worker, health_check={**QUICK, "expect_json": {"status": ["READY", "BUSY"]}}
        )
        self.assertUnavailable(self.post(), "no_worker")
        worker.on_probe = lambda call: call.reply({"status": "BUSY", "setup": {}})
        self.until_health(workers_online=1)

    def test_a_busy_status_requeues_without_blame_or_spinning(self):
        free_at = []

        def job(call):
            free_at.append(time.monotonic() + 1)
            call.reply(status=200 if time.monotonic() > free_at[0] else 409)

        worker = self.worker(job)
        self.start_pool(worker, health_check=RARE, dispatch={"busy_statuses": [409]})
        self.assertEqual(self.post().status_code, 200)
        self.assertLessEqual(len(worker.calls), 4)
        self.assertEqual(len(worker.probes), 1)


class Fairness(GatewayCase):
    def client(self, number):
        return {"headers": {"X-Forwarded-For": f"127.0.1.{number}"}}

    def hold(self, **config):
        self.gpu = self.worker(gate := Gate())
        self.start_pool(self.gpu, **config)
        self.post_later(b"running")
        until(lambda: self.gpu.calls)
        return gate

    def served(self, count):
        until(lambda: len(self.gpu.calls) == count + 1)
        return b" ".join(call.body for call in self.gpu.calls[1:])

    def test_clients_take_turns_after_a_higher_priority(self):
        gate = self.hold(routes=[{"path": "/urgent", "priority": 1}])
        for name, number in (("a1", 1), ("a2", 1), ("a3", 1), ("b1", 2), ("b2", 2), ("c1", 3)):
            self.queue(name.encode(), **self.client(number))
        self.queue(b"urgent", path="/urgent", **self.client(1))
        gate.open()
        self.assertEqual(self.served(7), b"urgent a1 b1 c1 a2 b2 a3")

    def test_a_full_queue_refuses_whoever_has_most_in_it(self):
        gate = self.hold(dispatch={"max_queue": 3})
        greedy = [self.queue(b"a%d" % number, **self.client(1)) for number in (1, 2, 3)]
        self.post_later(b"b1", **self.client(2))
        self.assertUnavailable(greedy[-1].result(), "queue_full")
        self.assertUnavailable(self.post(b"a4", **self.client(1)), "queue_full")
        gate.open()
        self.assertEqual(self.served(3), b"a1 b1 a2")

    def test_retry_after_comes_from_measured_job_times(self):
        worker = self.worker(lambda call: (time.sleep(1.1), call.reply(b"x", kind="image/png")))
        self.start_pool(worker, dispatch={"max_queue": 2})
        self.post()
        worker.handler = Gate()
        for _ in range(3):
            self.post_later()
        self.until_health(queue_length=2)
        self.assertIn(self.post().headers["retry-after"], ("3", "4"))

    def test_the_fastest_idle_worker_is_preferred(self):
        slow, fast = self.worker(lambda call: (time.sleep(0.4), call.reply())), self.worker()
        self.start_pool(slow, fast)
        self.until_health(workers_online=2)
        for _ in range(6):
            self.post()
        self.assertEqual((len(slow.calls), len(fast.calls)), (1, 5))
