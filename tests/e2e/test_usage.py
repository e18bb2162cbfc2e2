"""Usage and quotas, on a real gateway."""

import csv
import time

import websocket

from tests.support.case import GatewayCase, post_head, read_reply
from tests.support.comfyui_case import ComfyCase, chain, plain, save, slow
from tests.support.customers import ACME, ASYNC, BOLT, KEYS, UsageHelpers, clients, works
from tests.support.processes import until
from tests.support.workers import Gate, b64, envelope, picture


class Usage(UsageHelpers, GatewayCase):
    def test_only_what_was_served_is_charged_and_it_outlives_a_kill(self):
        def handler(call):
            time.sleep(0.2 if call.body == b"photo" else 0.6)
            if call.body == b"bad":
                return call.reply({}, 500)
            return call.reply(envelope({"a_base64": b64(picture()), "b_base64": b64(picture())}))

        name = '=cmd|"/C calc"!A0'
        named = clients() | {name: {"key": "sk-of-a-client-with-an-odd-name"}}
        gateway = self.start_pool(self.worker(handler), clients=named, admin=self.admin_settings())
        self.assertEqual(self.post(headers=ACME).status_code, 200)
        self.assertEqual(self.post(headers={"X-Api-Key": named[name]["key"]}).status_code, 200)
        self.assertEqual(self.post(b"bad", headers=BOLT).status_code, 503)
        time.sleep(0.4)
        gateway.kill()
        gateway.start()
        odd, acme = self.usage()
        self.assertEqual(acme["day"], time.strftime("%Y-%m-%d", time.gmtime()))
        self.assertEqual((acme["caller"], acme["requests"], acme["images"]), ("acme", 1, 2))
        self.assertGreaterEqual(acme["gpu_seconds"], 0.19)
        self.assertEqual(self.usage(caller=name), [odd])
        self.assertEqual(self.usage(to="2020-01-01"), [])
        for query in ("from=yesterday", "from=2027-01-02&to=2027-01-01"):
            self.assertError(self.admin("GET", f"/api/usage?{query}"), 400, "GW_BAD_REQUEST")
        printed = self.cli("usage", "-c", gateway.path, "--csv").stdout.splitlines()
        self.assertEqual([row["caller"] for row in csv.DictReader(printed)], [f"'{name}", "acme"])
        self.assertRegex(self.cli("usage", "-c", gateway.path).stdout, r"total +2 +\S+ +4\n")

    def test_a_cancelled_job_pays_for_what_it_used_and_addresses_are_one(self):
        worker = self.worker(lambda call: call.wait_for_close())
        dispatch = {"on_disconnect": "cancel"}
        self.start_gpu(worker, dispatch=dispatch, jobs={}, admin=self.admin_settings())
        jobs = [
            self.post(headers=ASYNC | {"X-Forwarded-For": f"127.0.2.{n}"}).headers["location"]
            for n in range(3)
        ]
        self.http.delete(jobs.pop())
        for started, job in enumerate(jobs, 1):
            until(lambda started=started: len(worker.calls) == started)
            time.sleep(0.1)
            self.http.delete(job)
        (row,) = until(lambda: [one for one in self.usage() if one["gpu_seconds"] > 0.19])
        self.assertEqual((row["caller"], row["requests"]), ("anonymous", 2))


class Quotas(UsageHelpers, GatewayCase):
    def test_max_open_counts_requests_and_jobs_and_a_retry_finds_its_job(self):
        gateway = self.start_gpu(
            self.worker(Gate()), clients=clients(), quota={"max_open": 2}, jobs={}
        )
        keyed = ACME | ASYNC | {"Idempotency-Key": "k"}
        job = self.post(headers=keyed).headers["location"]
        waiting = self.queue(b"", headers=ACME)
        unsent = self.connect(post_head(5000, more=f"X-Api-Key: {KEYS['acme']}\r\n"))
        self.assertQuota(read_reply(unsent), "max_open")
        self.assertEqual(self.post(headers=keyed).headers["location"], job)
        self.assertEqual(self.post(headers=BOLT | ASYNC).status_code, 202)
        gateway.kill()
        waiting.exception()
        gateway.start()
        self.assertEqual([self.post(headers=ACME | ASYNC).status_code for _ in "12"], [202, 429])
        self.http.delete(job, headers=ACME)
        self.assertEqual(self.post(headers=ACME | ASYNC).status_code, 202)

    def test_a_flood_of_jobs_on_many_workers_stays_within_the_quota_and_is_not_lost(self):
        workers = [self.worker(works(0.2)) for _ in range(6)]
        quota = {"gpu_seconds_per_day": 0.3}
        gateway = self.start_gpu(*workers, clients=clients(), quota=quota, jobs={})
        replies = [self.post_later(headers=ACME | ASYNC) for _ in range(8)]
        jobs = [one.result().headers.get("location") for one in replies]
        until(lambda: "used up" in self.post(headers=ACME).text)
        gateway.stop()
        gateway.start()
        refused = self.post(headers=ACME)
        self.assertQuota(refused, "gpu_seconds_per_day")
        self.assertLess(abs(int(refused.headers["retry-after"]) - -time.time() % 86400), 30)
        self.assertLessEqual(sum(len(one.calls) for one in workers), 2)
        self.assertEqual(self.post(headers=BOLT).status_code, 200)
        self.reload(quota=None)
        for job in filter(None, jobs):
            status = self.http.get(job, headers=ACME | {"Prefer": "wait=10"}).json()["status"]
            self.assertEqual(status, "done")

    def test_requests_wait_for_a_first_measurement_and_are_not_refused(self):
        workers = [self.worker(works(0.1)) for _ in range(2)]
        self.start_gpu(*workers, quota={"gpu_seconds_per_day": 60})
        replies = [self.post_later() for _ in range(4)]
        self.assertEqual({one.result().status_code for one in replies}, {200})

    def test_the_jobs_of_a_removed_client_wait_for_its_return(self):
        worker = self.worker(gate := Gate())
        self.start_gpu(worker, clients=clients(), jobs={})
        first, second = (self.post(headers=ACME | ASYNC).json() for _ in range(2))
        self.reload(clients={"bolt": clients()["bolt"]})
        self.assertEqual(self.http.get(first["events_url"]).status_code, 401)
        gate.open()
        self.post(headers=BOLT)
        self.assertEqual(len(worker.calls), 2)
        self.reload(clients=clients())
        self.assertIn('"done"', self.http.get(second["events_url"]).text)

    def test_openais_client_is_told_why_and_can_still_list_models(self):
        import openai  # It is slow to import.

        def llm(call):
            time.sleep(0.02)
            call.reply({"object": "list", "data": [{"id": "m"}], "choices": [], "id": "c"})

        upstream = {"kind": "openai", "headers": {"Authorization": "Bearer the-pools-own"}}
        quota = {"gpu_seconds_per_day": 0.01}
        gateway = self.start_edge(self.worker(llm), upstream, clients=clients(), quota=quota)
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-no", max_retries=0) as client:
            error = self.assertRaises(openai.AuthenticationError, client.models.list)
            self.assertEqual(error.code, "invalid_api_key")
            client.api_key, chat = KEYS["acme"], client.chat.completions.create
            self.assertEqual(chat(model="m", messages=[]).id, "c")
            error = self.assertRaises(openai.RateLimitError, chat, model="m", messages=[])
            self.assertEqual(error.code, "insufficient_quota")
            self.assertEqual([one.id for one in client.models.list()], ["m"])


class PooledPrompts(UsageHelpers, ComfyCase):
    def test_prompts_count_reading_goes_on_and_a_reload_ends_the_socket(self):
        settings = {"clients": clients(), "quota": {"max_open": 1}, "admin": self.admin_settings()}
        self.start_comfy([self.stand_in()], [{"prefix": "/", "token_in_query": True}], **settings)

        def submit(**headers):
            prompt = {"prompt": chain(plain(count=2), slow(1), save())}
            return self.http.post("/api/prompt", json=prompt, headers=ACME | headers)

        keyed = {"Idempotency-Key": "k"}
        prompt_id = submit(**keyed).json()["prompt_id"]
        self.assertQuota(submit(), "max_open")
        self.assertEqual(submit(**keyed).json()["prompt_id"], prompt_id)
        self.assertEqual(self.http.post("/queue", json={}, headers=ACME).status_code, 200)
        until(lambda: prompt_id in self.http.get("/history", headers=ACME).json())
        self.assertEqual(self.http.get("/history", headers=BOLT).json(), {})
        (row,) = self.usage()
        self.assertEqual((row["caller"], row["requests"], row["images"]), ("acme", 1, 2))
        url = f"ws://127.0.0.1:{self.gateway.port}/ws?access_token={KEYS['acme']}"
        socket = websocket.create_connection(url, 10)
        self.addCleanup(socket.shutdown)
        self.assertIn("status", socket.recv())
        self.reload(clients={})
        self.assertRaises(
            (ConnectionError, websocket.WebSocketConnectionClosedException), socket.recv
        )
