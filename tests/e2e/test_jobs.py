"""Jobs and idempotency keys, once on SQLite and once on Redis."""

import os
import signal
import time

from tests.support.case import GROW, UNAVAILABLE, GatewayCase, post_head
from tests.support.keys import bearer, jwt_settings
from tests.support.processes import Gateway, until
from tests.support.servers import Redis
from tests.support.workers import Gate, b64, envelope, picture

ASYNC = {"Prefer": "respond-async"}


def echo_as_image(call):
    data = {"x_base64": b64(call.body), "landmarks": list(range(1000))}
    call.reply(envelope(data), 201, [("X-Model", "v2")])


def multipart(boundary, photo):
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="f"\r\n\r\n'.encode()
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}", "Idempotency-Key": "k"}
    return head + photo + f"\r\n--{boundary}--\r\n".encode(), headers


class JobHelpers:
    def submit(self, body=b"photo", headers=(), through=None):
        http = (through or self.gateway).http
        reply = http.post(GROW, content=body, headers={**ASYNC, **dict(headers)})
        self.assertEqual(reply.status_code, 202, reply.text)
        return reply.headers["location"]

    def status(self, job, headers=None):
        return self.http.get(job, headers=headers).json()

    def result(self, job, headers=()):
        return self.http.get(f"{job}/result", headers={"Prefer": "wait=25", **dict(headers)})

    def image(self, reply):
        return self.http.get(reply.json()["data"]["x_url"]).content

    def job_files(self):
        return [path for path in (self.folder / "state").iterdir() if "sqlite" not in path.name]


class JobContract(JobHelpers):
    def begin(self, handler=echo_as_image, **config):
        self.gpu = self.worker(handler)
        self.start_pool(self.gpu, **{"jobs": {}, **self.shared(), **config})

    def test_a_job_from_202_to_its_result(self):
        self.begin(gate := Gate(echo_as_image))
        photo = picture(3_000_000)
        first = self.submit(photo, {"Prefer": "respond-async, other=1"})
        until(lambda: self.gpu.calls)
        second, third = self.submit(b"second"), self.submit(b"third")
        self.assertRegex(first, r"^/jobs/[0-9a-f]{32}$")
        states = [self.status(job) for job in (first, second, third)]
        seen = [(one["status"], one["position"]) for one in states]
        self.assertEqual(seen, [("running", None), ("queued", 1), ("queued", 2)])
        self.assertLess(states[1]["eta_seconds"], states[2]["eta_seconds"])
        self.assertEqual(self.http.get(f"{first}/result").status_code, 202)
        self.assertEqual(self.status(first, {"Prefer": "wait=1"})["status"], "running")
        self.assertEqual(self.http.delete(second).json()["status"], "cancelled")
        until(lambda: self.status(third)["position"] == 1)
        self.assertEqual(self.result(second).status_code, 409)
        polling = self.threads.submit(self.status, third, {"Prefer": "wait=25"})
        gate.open()
        self.assertEqual(polling.result()["status"], "done")
        # The worker takes the next job while a large result is stored, so this one can end last.
        reply = self.result(first)
        self.assertEqual(self.http.delete(first).status_code, 409)
        self.assertEqual((reply.status_code, reply.headers["x-model"]), (201, "v2"))
        self.assertTrue(self.image(reply) == photo)
        self.assertTrue([call.body for call in self.gpu.calls] == [photo, b"third"])
        self.assertEqual(self.gpu.calls[0].headers["prefer"], "other=1")
        self.assertEqual(self.http.get(f"/jobs/{'0' * 32}").status_code, 404)
        until(lambda: {path.suffix for path in self.job_files()} == {".result"})
        quick = self.post(headers={"Prefer": "respond-async, wait=20"})
        self.assertEqual(self.image(quick), b"photo")

    def test_results_that_are_not_json_are_kept_and_then_removed(self):
        film = os.urandom(5_000_000)
        self.begin(lambda call: call.reply(film, kind="video/mp4"), jobs={"keep_seconds": 2})
        job = self.submit()
        self.assertTrue(self.result(job).content == film)
        until(lambda: self.http.get(job).status_code == 404 and not self.job_files())

    def files_with(self, text):
        files = [path for path in self.folder.rglob("*") if path.is_file()]
        return [path for path in files if text.encode() in path.read_bytes()]

    def test_only_the_owner_sees_it(self):
        self.begin(jwt=jwt_settings(self.folder))
        job = self.submit(headers=bearer(sub="owner"))
        for method, path in (("GET", job), ("GET", f"{job}/result"), ("DELETE", job)):
            self.assertEqual(self.http.request(method, path).status_code, 401)
            self.assertEqual(self.http.request(method, path, headers=bearer()).status_code, 404)
        self.assertEqual(self.result(job, bearer(sub="owner")).status_code, 201)
        self.assertNotIn(job, self.gateway.log)

    def test_credentials_are_kept_as_privately_as_the_upload_and_go_with_it(self):
        self.begin(gate := Gate())
        job = self.submit(headers=dict.fromkeys(("Authorization", "Cookie", "X-Api-Key"), "s3cret"))
        (kept,) = self.files_with("s3cret")
        modes = [path.stat().st_mode & 0o777 for path in (kept, kept.parent)]
        self.assertEqual((kept.parent.name, modes), ("state", [0o600, 0o700]))
        gate.open()
        self.result(job)
        until(lambda: not self.job_files())
        self.assertEqual(self.files_with("s3cret"), [])

    def test_jobs_wait_out_an_empty_pool_within_the_queues_bound(self):
        dispatch = {"queue_wait_seconds": 0.1, "max_queue": 2}
        self.begin(dispatch=dispatch, health_check={"interval_seconds": 0.1})
        self.gpu.stop()
        self.until_health(workers_online=0)
        jobs = [self.submit(), self.submit()]
        self.assertUnavailable(self.post(headers=ASYNC), "queue_full")
        time.sleep(0.3)
        self.gpu.start()
        self.assertEqual([self.result(job).status_code for job in jobs], [201, 201])
        self.gpu.stop()
        self.until_health(workers_online=0)
        self.reload(jobs={"wait_seconds": 0.3})
        reply = self.result(job := self.submit())
        self.assertEqual((reply.status_code, reply.json()["message"]), (503, UNAVAILABLE))
        self.assertEqual(self.status(job)["status"], "failed")

    def test_a_job_outlasts_a_worker_that_died_unnoticed(self):
        self.begin(health_check=None)
        self.gpu.stop()
        job = self.submit()
        self.until_health(workers_online=0)
        self.gpu.start()
        self.assertEqual(self.result(job).status_code, 201)

    def test_jobs_survive_kill_9_but_a_crashing_one_is_given_up(self):
        def job(call):
            call.wait_for_close(60) if call.body == b"crash" else echo_as_image(call)

        self.begin(job, jobs={"max_runs": 2}, dispatch={"request_timeout_seconds": 3})
        finished = self.submit(b"finished")
        self.result(finished)
        crashing = self.submit(b"crash")
        waiting = self.submit(photo := picture(2_000_000))
        for runs in (2, 3):
            until(lambda runs=runs: len(self.gpu.calls) == runs, 30)
            self.gateway.kill()
            self.gateway.start()
        self.assertTrue(self.image(self.result(waiting)) == photo)
        self.assertEqual(self.image(self.result(finished)), b"finished")
        self.assertEqual((self.result(crashing).status_code, len(self.gpu.calls)), (503, 4))

    def test_a_stop_finishes_the_running_job_and_keeps_the_queued(self):
        self.begin(gate := Gate(echo_as_image), limits={"stop_seconds": 30})
        jobs = [self.submit(body, {"Authorization": "mine"}) for body in (b"first", b"second")]
        until(lambda: self.gpu.calls)
        self.gateway.signal(signal.SIGTERM)
        until(lambda: "stopping" in self.gateway.log)
        gate.open()
        self.assertEqual((self.gateway.child.wait(20), len(self.gpu.calls)), (0, 1))
        self.gateway.start()
        self.assertEqual([self.image(self.result(job)) for job in jobs], [b"first", b"second"])
        self.assertEqual([call.headers["authorization"] for call in self.gpu.calls], ["mine"] * 2)

    def test_a_retry_joins_or_replays_and_the_gpu_runs_once(self):
        self.begin(gate := Gate(echo_as_image), images={"signing_key": "key"})
        photo = picture(1_200_000)
        body, headers = multipart("first", photo)
        more = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        with self.connect(post_head(len(body), more=more) + body):
            until(lambda: self.gpu.calls)
        again, headers = multipart("a-longer-boundary", photo)
        joining = self.post_later(again, headers={**headers, "X-Forwarded-For": "127.0.1.9"})
        other, other_headers = multipart("first", photo + b"!")
        self.assertEqual(self.post(other, headers=other_headers).status_code, 422)
        self.assertEqual(self.post(again, f"{GROW}?a", headers=headers).status_code, 422)
        gate.open()
        self.assertTrue(self.image(joined := joining.result()) == body)
        time.sleep(1.1)
        replayed = self.post(again, headers=headers)
        old, fresh = (one.json()["data"]["x_url"].split("?") for one in (joined, replayed))
        self.assertEqual((fresh[0], fresh[1] == old[1]), (old[0], False))
        self.assertEqual(
            (replayed.headers["idempotent-replayed"], len(self.gpu.calls)), ("true", 1)
        )
        self.assertEqual(self.post(again, f"{GROW}-b", headers=headers).status_code, 201)
        self.assertEqual(len(self.gpu.calls), 2)

    def test_keys_belong_to_a_user_and_forget_our_own_errors(self):
        self.begin(lambda call: call.reply(status=500), jwt=jwt_settings(self.folder))

        def send(user):
            return self.post(headers={"Idempotency-Key": "same", **bearer(sub=user)})

        self.assertUnavailable(send("a"), "retries_spent")
        self.gpu.handler = lambda call: call.reply(envelope(call.headers["x-user-id"]))
        replies = [self.threads.submit(send, user) for user in "ab" * 5]
        self.assertEqual([one.result().json()["data"] for one in replies], list("ab" * 5))
        self.assertEqual(len(self.gpu.calls), 3)


class OnSqlite(JobContract, GatewayCase):
    def shared(self):
        return {}

    def test_a_key_does_not_cross_callers_whom_only_the_worker_knows(self):
        def job(call):
            call.reply(envelope(call.headers["authorization"]), headers=[("Set-Cookie", "s=1")])

        def send(name):
            reply = self.raw(GROW, "POST", f"Idempotency-Key: k\r\nAuthorization: {name}\r\n")
            return reply.json()["data"], reply.headers.get("set-cookie")

        self.begin(job)
        self.assertEqual([*map(send, "aba")], [("a", "s=1"), ("b", "s=1"), ("a", None)])
        self.assertEqual(len(self.gpu.calls), 2)

    def test_a_key_remembers_only_a_final_answer(self):
        answers = [(envelope(), 200), (envelope(code=1007), 200), ({}, 429)]
        self.begin(lambda call: call.reply(*answers.pop()), routes=[{"path": "/plain"}])
        replies = [self.post(path="/plain", headers={"Idempotency-Key": "k"}) for _ in range(4)]
        seen = [(one.status_code, one.json().get("code")) for one in replies]
        self.assertEqual(seen, [(429, None), (200, 1007), (200, 0), (200, 0)])

    def test_its_location_keeps_the_path_of_public_base_url(self):
        self.begin(public_base_url="https://hair.example/gpu/")
        self.assertRegex(self.submit(), r"^/gpu/jobs/[0-9a-f]{32}$")

    def test_a_second_gateway_cannot_take_the_same_folder(self):
        self.begin()
        second = Gateway({"workers": [self.gpu.url], "jobs": {}}, self.folder).start(wait=False)
        self.addCleanup(second.kill)
        self.assertEqual(second.child.wait(30), 1)
        self.assertIn("is another hairproxy using it?", second.log)

    def test_without_the_setting_the_headers_change_nothing(self):
        self.start_pool(worker := self.worker())
        for _ in range(2):
            self.assertEqual(self.post(headers={**ASYNC, "Idempotency-Key": "k"}).status_code, 200)
        self.assertEqual(len(worker.calls), 2)


class OnRedis(JobContract, GatewayCase):
    def shared(self):
        return {"redis": self.run_process(Redis(self.folder, "--appendonly", "yes")).url}
