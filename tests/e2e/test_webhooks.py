"""Webhooks through a real twistd, checked by the specification's own library."""

import base64
import contextlib
import json
import re
import sqlite3
import time
from datetime import datetime

from msgspec.structs import replace
from standardwebhooks import Webhook, WebhookVerificationError

from hairproxy.jobs.record import WEBHOOK_SECONDS, decode, encode
from hairproxy.jobs.webhooks.pacing import PER_LANE, PER_ORIGIN
from tests.e2e.test_jobs import ASYNC, JobHelpers, echo_as_image
from tests.support.case import GROW, GatewayCase
from tests.support.comfyui_case import ComfyCase, chain, color_of, plain, save
from tests.support.keys import Authority, bearer, jwt_settings
from tests.support.processes import until
from tests.support.servers import Redis
from tests.support.workers import Call, Gate, envelope, picture

SECRET, NEW_SECRET = (f"whsec_{base64.b64encode(one * 32).decode()}" for one in (b"a", b"b"))


def verified(call, secret=SECRET):
    return Webhook(secret).verify(call.body, dict(call.headers))


def answering(*statuses, headers=()):
    """A handler that gives these statuses in turn, and then the last for good."""
    left = list(statuses)
    return lambda call: call.reply({}, left.pop(0) if left[1:] else left[0], headers)


class WebhookCase(JobHelpers, GatewayCase):
    def shared(self):
        return {}

    def begin(self, receive=Call.reply, work=echo_as_image, jobs=(), **config):
        self.gpu, self.receiver = self.worker(work), self.worker(receive)
        self.config = {"jobs": {**self.listing(self.receiver), **dict(jobs)}, **config}
        self.config |= {"metrics": True, **self.shared()}
        return self.start_pool(self.gpu, **self.config)

    def listing(self, *receivers, **settings):
        origins = [one.url for one in receivers]
        return {"webhooks": {"origins": origins, "secret": SECRET, **settings}}

    def ask(self, body=b"photo", target="/hook", to=None, headers=(), **options):
        url = (to or self.receiver).url + target
        return self.submit(body, {"Webhook-Url": url, **dict(headers)}, **options)

    def received(self, count=1, at=None):
        calls = (at or self.receiver).calls
        until(lambda: len(calls) >= count, what=f"{count} webhooks")
        return calls[count - 1]

    def metric(self, name):
        time.sleep(0.1)  # They are dear to render, and are asked for in loops.
        text = self.http.get("/metrics").text
        return float(re.search(rf"^hairproxy_{re.escape(name)} (.*)", text, re.MULTILINE)[1])

    def until_attempts(self, result, count=1):
        until(lambda: self.metric(f'webhook_attempts_total{{result="{result}"}}') == count)

    def until_none_is_owed(self, result="delivered", count=1):
        self.until_attempts(result, count)
        until(lambda: self.metric("webhooks_pending") == 0)


class Contract:
    def test_each_kind_of_end_is_told(self):
        def work(call):
            call.reply(status=500) if call.body == b"bad" else echo_as_image(call)

        self.begin(work=(gate := Gate(work)), dispatch={"retry_on_failure": False})
        photo, began = picture(), time.time()
        done, cancelled, failed = self.ask(photo), self.ask(), self.ask(b"bad")
        self.http.delete(cancelled)
        gate.open()
        self.until_none_is_owed(count=3)
        told = {one["type"]: one for one in map(verified, self.receiver.calls)}
        data = {kind: one["data"] for kind, one in told.items()}
        self.assertEqual(
            {kind: (f"/jobs/{one['id']}", one["status"]) for kind, one in data.items()},
            {
                "job.done": (done, "done"),
                "job.cancelled": (cancelled, "cancelled"),
                "job.failed": (failed, "failed"),
            },
        )
        self.assertEqual(self.http.get(data["job.done"]["result"]["data"]["x_url"]).content, photo)
        self.assertEqual(data["job.failed"]["result"], self.result(failed).json())
        self.assertIsNone(data["job.cancelled"]["result"])
        ended = datetime.fromisoformat(told["job.done"]["timestamp"]).timestamp()
        self.assertTrue(began < ended < time.time())

    def test_it_outlives_kill_9_and_keep_seconds_and_then_the_job_goes(self):
        self.begin(answering(500), jobs={"keep_seconds": 0.1}, images={"signing_key": "key"})
        job = self.ask(photo := picture())
        first = self.received()
        self.until_attempts("failed")
        time.sleep(1.2)
        self.gateway.kill()
        self.receiver.handler = Call.reply
        self.gateway.start()
        self.until_none_is_owed()
        last = self.receiver.calls[-1]
        self.assertEqual(last.headers["webhook-id"], first.headers["webhook-id"])
        self.assertGreater(last.headers["webhook-timestamp"], first.headers["webhook-timestamp"])
        old, fresh = (verified(one)["data"]["result"]["data"]["x_url"] for one in (first, last))
        self.assertNotEqual(old, fresh)
        self.assertEqual(self.http.get(fresh).content, photo)
        until(lambda: self.http.get(job).status_code == 404 and not self.job_files())

    def test_receivers_that_hang_hold_up_no_other_path_or_origin_and_no_stop(self):
        self.begin(
            lambda call: call.wait_for_close(30) if "hangs" in call.target else call.reply(),
            Call.reply,
        )
        self.reload(jobs=self.listing(self.receiver, other := self.worker()))
        for number in range(PER_LANE + 4):
            self.ask(b"", f"/hangs?order={number}")
        self.received(PER_LANE)
        self.ask()
        self.until_attempts("delivered")
        self.assertEqual(len(self.receiver.calls), PER_LANE + 1)
        for number in range(PER_ORIGIN - PER_LANE + 4):
            self.ask(b"", f"/hangs/{number}")
        self.received(PER_ORIGIN + 1)
        self.ask(to=other)
        self.received(at=other)
        self.assertEqual(len(self.receiver.calls), PER_ORIGIN + 1)
        self.assertEqual(self.gateway.stop(10), 0)


class OnSqlite(Contract, WebhookCase):
    def test_a_request_that_would_get_no_webhook_is_refused_before_any_work(self):
        self.gpu, self.receiver = self.worker(), self.worker()
        capped = {"workers": [self.gpu.url], "dispatch": {"per_worker_concurrency": 1}}
        self.start(
            {
                "upstreams": {"gpu": capped},
                "routes": [{"path": "/gpu", "upstream": "gpu"}],
                "jobs": self.listing(self.receiver),
            }
        )

        def assert_refused(why, url=self.receiver.url, headers=ASYNC):
            reply = self.post(path="/gpu", headers={"Webhook-Url": f"{url}/?s3cret", **headers})
            self.assertError(reply, 400, "GW_BAD_REQUEST")
            self.assertIn(why, reply.text)
            self.outcome(reply)
            self.assertNotIn("s3cret", reply.text + self.gateway.log)

        assert_refused("origin", url=self.gpu.url)
        assert_refused("expected one http(s) URL", url="hook")
        assert_refused("respond-async", headers={"Idempotency-Key": "k"})
        self.reload(jobs={})
        assert_refused("sends no webhooks")
        self.assertEqual(self.gpu.calls + self.receiver.calls, [])

    def test_a_strangers_host_header_does_not_decide_where_its_links_point(self):
        self.begin()
        self.ask(picture(), headers={"Host": "other.example", "X-Forwarded-For": "192.0.2.1"})
        link = verified(self.received())["data"]["result"]["data"]["x_url"]
        self.assertRegex(link, r"\A/static/annotations/")

    def test_where_no_job_is_made_the_header_is_the_upstreams_own(self):
        worker = self.worker()
        capped = {"workers": [worker.url], "dispatch": {"per_worker_concurrency": 1}}
        routes = [{"path": f"/{name}", "upstream": name} for name in ("gpu", "plain")]
        self.start(
            {"upstreams": {"gpu": capped, "plain": worker.url}, "routes": routes, "jobs": {}}
        )
        self.post(path="/plain", headers={"Webhook-Url": "hook", **ASYNC})
        self.post(path="/gpu", headers={"Webhook-Url": "hook"})
        self.assertEqual([call.headers["webhook-url"] for call in worker.calls], ["hook"] * 2)

    def test_a_410_ends_it_and_only_the_receiver_has_seen_the_url(self):
        self.begin(answering(410))
        job = self.ask(target="/hook?token=s3cret&a[]=%2f")
        self.until_none_is_owed("given_up")
        self.assertEqual(
            [one.target for one in self.receiver.calls], ["/hook?token=s3cret&a[]=%2f"]
        )
        self.assertRegex(
            self.gateway.log, r"gave up the webhook of request \S+ to \S+: answered 410"
        )
        shown = [self.gateway.log, self.http.get(job).text, self.http.get("/metrics").text]
        self.assertNotIn("s3cret", "".join([*shown, str(self.gpu.calls[0].headers)]))

    def test_it_is_given_up_after_a_day_or_once_its_job_has_expired(self):
        self.begin(answering(500))
        old, expired = (self.ask().removeprefix("/jobs/") for _ in range(2))
        self.received(2)
        self.gateway.stop()
        with contextlib.closing(sqlite3.connect(self.folder / "state/jobs.sqlite3")) as db, db:
            job = decode(db.execute("SELECT record FROM jobs WHERE id = ?", (old,)).fetchone()[0])
            record = encode(replace(job, ended=job.ended - WEBHOOK_SECONDS))
            db.execute("UPDATE jobs SET record = ? WHERE id = ?", (record, old))
            db.execute("DELETE FROM jobs WHERE id = ?", (expired,))
        self.gateway.start()
        self.until_none_is_owed("given_up", 2)
        self.assertLogged("a day has passed; answered 500")

    def test_a_redirect_is_a_failure_and_retry_after_is_minded(self):
        times = []
        answer = answering(307, 200, headers=[("Location", "/elsewhere"), ("Retry-After", "3")])
        self.begin(lambda call: (times.append(time.monotonic()), answer(call)))
        self.ask()
        self.assertEqual(self.received(2).target, "/hook")
        self.assertGreaterEqual(times[1] - times[0], 3)

    def test_an_endless_answer_is_cut_off_and_its_status_counts(self):
        closed = []

        def endless(call):
            call.start(200, [("Transfer-Encoding", "chunked")])
            try:
                while True:
                    call.chunk(b"x" * (1 if "drips" in call.target else 50_000))
                    time.sleep(0.02)
            finally:
                closed.append(call)

        self.begin(endless)
        self.ask(target="/drips")
        self.ask(target="/floods")
        self.until_none_is_owed(count=2)
        until(lambda: len(closed) == 2)

    def test_each_delivery_goes_by_the_origins_and_secrets_in_force(self):
        self.begin(work=(gate := Gate()))
        self.ask()
        self.reload(jobs=self.listing(self.worker()))
        gate.open()
        until(lambda: "its origin is not in jobs.webhooks.origins" in self.gateway.log)
        self.assertEqual(self.receiver.calls, [])
        self.reload(jobs=self.listing(self.receiver, secret=[NEW_SECRET, SECRET]))
        call = self.received()
        self.assertEqual(verified(call, NEW_SECRET), verified(call, SECRET))
        self.assertRaises(WebhookVerificationError, verified, call, "whsec_" + "c" * 32)

    def test_a_retry_with_a_key_gets_one_webhook_and_cannot_move_it(self):
        self.begin()
        key = {"Idempotency-Key": "k"}
        job = self.ask(headers=key)
        self.until_none_is_owed()
        self.assertEqual([self.ask(headers=key), self.submit(headers=key)], [job, job])
        moved = {**ASYNC, **key, "Webhook-Url": f"{self.receiver.url}/other"}
        self.assertEqual(self.post(headers=moved).status_code, 422)
        self.ask(target="/later")
        self.assertEqual(self.received(2).target, "/later")

    def test_result_url_opens_any_other_reply_and_nothing_else_on_a_guarded_route(self):
        replies = {
            b"large": (json.dumps(envelope("x" * 100_000)).encode(), "application/json"),
            b"film": (b"12", "video/mp4"),
            b"broken": (b'{"a": "\xff"}', "application/json"),
        }
        self.gpu = self.worker(
            lambda call: call.reply(replies[call.body][0], kind=replies[call.body][1])
        )
        self.receiver = self.worker()
        self.start_gpu(self.gpu, jobs=self.listing(self.receiver), jwt=jwt_settings(self.folder))
        for count, (name, (content, _)) in enumerate(replies.items(), 1):
            job = self.ask(name, headers=bearer())
            url = verified(self.received(count))["data"]["result_url"]
            self.assertEqual(self.http.get(url).content, content)
        key = url.partition("?")[2]
        events_key = self.status(job, bearer())["events_url"].partition("?")[2]
        for other in (f"{job}?{key}", f"{job}/events?{key}", f"{job}/result?{events_key}"):
            self.assertEqual(self.http.get(other).status_code, 401)

    def test_a_receivers_certificate_is_checked(self):
        authority = Authority(self.folder)
        self.receiver = self.worker(tls=authority.server_context())
        self.start_pool(self.worker(), jobs=self.listing(self.receiver))
        self.ask()
        until(lambda: "will be retried" in self.gateway.log)
        self.assertEqual(self.receiver.calls, [])
        self.reload(jobs=self.listing(self.receiver, tls={"ca_file": authority.file}))
        self.assertEqual(verified(self.received())["type"], "job.done")


class OnComfyUi(WebhookCase, ComfyCase):
    def test_a_workflow_sends_one_and_comfyuis_own_api_does_not(self):
        self.receiver = self.worker()
        (self.folder / "flow.json").write_text(json.dumps(graph := chain(plain(), save())))
        routes = [
            {"path": GROW, "workflow": {"file": "flow.json", "inputs": {"color": "1.color"}}},
            {"prefix": "/comfy", "strip_prefix": True},
        ]
        self.start_comfy(self.servers(), routes, jobs=self.listing(self.receiver))
        self.ask(b'{"color": 7}', headers={"Content-Type": "application/json"})
        (url,) = verified(self.received())["data"]["result"]["urls"]
        self.assertEqual(color_of(self.http.get(url).content), 7)
        headers = {**ASYNC, "Webhook-Url": self.receiver.url}
        reply = self.http.post("/comfy/prompt", json={"prompt": graph}, headers=headers)
        self.assertIn("makes no jobs", reply.text)


class OnRedis(Contract, WebhookCase):
    def shared(self):
        return {"redis": self.run_process(Redis(self.folder)).url}

    def test_in_a_fleet_each_is_sent_once_whoever_ends_it(self):
        first = self.begin(work=(gate := Gate()))
        self.start_pool(self.gpu, **self.config)
        jobs = [self.ask(through=(first, self.gateway)[number % 2]) for number in range(20)]
        self.assertEqual(self.http.delete(jobs[-2]).status_code, 200)
        gate.open()
        self.received(20)
        until(lambda: self.metric("webhooks_pending") == 0)
        told = [f"/jobs/{verified(call)['data']['id']}" for call in self.receiver.calls]
        self.assertEqual(sorted(told), sorted(jobs))

    def test_another_instance_sends_what_a_dead_one_was_sending(self):
        first = self.begin(lambda call: call.wait_for_close(30))
        self.ask()
        cut = self.received()
        self.receiver.handler = Call.reply
        self.start_pool(self.gpu, **self.config)
        first.kill()
        self.assertEqual(self.received(2).headers["webhook-id"], cut.headers["webhook-id"])
