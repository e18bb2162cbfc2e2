"""Routing by model, control calls and sticky clients, through a real twistd."""

import gzip
import json
import time

from tests.comfyui.driver_case import DriverCase
from tests.e2e.test_jobs import ASYNC
from tests.support.case import GatewayCase
from tests.support.comfyui_case import chain, node, plain, save
from tests.support.processes import until
from tests.support.servers import Redis
from tests.support.workers import Gate


class ByModel(GatewayCase):
    def begin(self, key="model", handler=None, **config):
        self.a, self.b = (self.worker(*filter(None, [handler])) for _ in range(2))
        workers = [{"url": self.a.url, "models": ["a"]}, {"url": self.b.url, "models": ["b", "7"]}]
        self.start_gpu(self.a, upstream={"workers": workers}, route={"model_from": key}, **config)

    def test_every_way_of_naming_it_reaches_its_worker_with_the_same_bytes(self):
        self.begin()
        ways = [
            {"json": {"prompt": {"model": "a"}, "model": "b"}},
            {"json": {"model": 7}},
            {"content": b'\xef\xbb\xbf\r\n{ "model" : " b " }\r\n'},
            {"content": json.dumps({"photo": "x" * 5_000_000, "model": "b"}).encode()},
            {"data": {"prompt": "model=a&", "model": "b"}},
            {"files": {"photo": b"x" * 2_000_000, "model": (None, "b")}},
        ]
        for way in ways:
            request = self.http.build_request("POST", "/", **way)
            self.assertEqual(self.http.send(request).status_code, 200)
            self.assertEqual(self.b.calls[-1].body, request.read())
        self.assertEqual((len(self.a.calls), len(self.b.calls)), (0, len(ways)))

    def test_a_dotted_path(self):
        self.begin("input.model")
        self.http.post("/", json={"model": "a", "input": {"model": "b"}})
        self.assertEqual(len(self.b.calls), 1)

    def test_an_unknown_model_is_a_404_that_says_so_for_a_job_too(self):
        self.begin(jobs={})
        for headers in ({}, ASYNC):
            reply = self.http.post("/", json={"model": "c"}, headers=headers)
            self.assertError(reply, 404, "GW_MODEL_NOT_FOUND")
            self.assertEqual(reply.json()["error"]["message"], "no worker has the model c")

    def test_a_body_whose_model_cannot_be_read_is_refused_not_sent_to_any(self):
        self.begin()
        body = gzip.compress(b'{"model": "b"}')
        self.assertError(
            self.post(body, headers={"Content-Encoding": "gzip"}), 400, "GW_BAD_REQUEST"
        )

    def test_a_failure_is_not_retried_on_a_worker_without_the_model(self):
        self.begin(handler=lambda call: call.reply({}, 500))
        self.assertEqual(self.http.post("/", json={"model": "b"}).status_code, 500)
        self.assertEqual(self.a.calls, [])

    def test_a_job_keeps_its_model_over_a_restart(self):
        self.begin(handler=(gate := Gate()), jobs={})
        for _ in range(4):
            job = self.http.post("/", json={"model": "b"}, headers=ASYNC).headers["location"]
        self.threads.submit(lambda: until(lambda: "stopping" in self.gateway.log) and gate.open())
        self.gateway.stop()
        self.gateway.start()
        result = self.http.get(f"{job}/result", headers={"Prefer": "wait=20"})
        self.assertEqual((result.status_code, len(self.a.calls), len(self.b.calls)), (200, 0, 4))


class OfAPrompt(DriverCase):
    def test_it_is_the_model_files_that_the_prompt_loads(self):
        servers = self.servers()
        graph = chain(plain(), save()) | {"9": node("VAELoader", vae_name="v.safetensors")}
        graph["8"] = node("CheckpointLoaderSimple", ckpt_name="x.safetensors")
        workers = [{"url": one.url, "models": ["x.safetensors"]} for one in servers]
        self.begin(servers, {"draw": (graph, {})}, upstream={"workers": workers})
        message = self.ask("draw").json()["error"]["message"]
        self.assertEqual(message, "no worker has the model v.safetensors with x.safetensors")


class WorkerObjects(GatewayCase):
    def test_each_worker_gets_its_own_headers_on_requests_and_probes(self):
        own, usual = self.worker(), self.worker()
        entries = [{"url": own.url, "headers": {"x-key": "own"}}, usual.url]
        self.start({"workers": entries, "headers": {"X-Key": "usual"}})
        self.until_health(workers_online=2)
        for _ in range(2):
            self.post(headers={"X-Key": "client's"})
        for worker, key in ((own, "own"), (usual, "usual")):
            for call in (worker.calls[0], worker.probes[0]):
                self.assertEqual(call.headers.get_all("x-key"), [key])

    def test_a_control_call_takes_no_slot(self):
        gate = Gate()
        self.addCleanup(gate.open)
        worker = self.worker(lambda call: call.reply({}) if call.target == "/stop" else gate(call))
        self.start_pool(worker, routes=[{"path": "/stop", "slot": False}])
        self.post_later()
        self.until_health(workers_busy=1)
        self.queue(b"next")
        self.assertEqual(self.post(path="/stop").status_code, 200)
        self.assertEqual(self.health()["queue_length"], 1)

    def test_a_control_call_goes_to_the_worker_that_has_its_callers_request(self):
        gate = Gate()
        self.addCleanup(gate.open)

        def answer(call):
            return call.reply({}) if call.target == "/stop" else gate(call)

        workers = self.worker(answer), self.worker(answer)
        self.start_pool(*workers, routes=[{"path": "/stop", "slot": False}])
        self.until_health(workers_online=2)
        self.post_later()
        until(lambda: any(one.calls for one in workers))
        for _ in range(3):
            self.post(path="/stop")
        self.assertEqual(sorted(len(one.calls) for one in workers), [0, 4])

    def test_without_jobs_a_pools_worker_is_still_not_asked_to_answer_early(self):
        self.start_pool(worker := self.worker())
        self.post(headers={"Prefer": "respond-async, return=minimal"})
        self.assertEqual(worker.calls[0].headers["prefer"], "return=minimal")

    def test_a_sticky_clients_control_calls_go_where_its_work_does(self):
        workers = [self.worker() for _ in range(3)]
        routes = [{"path": "/progress", "slot": False}]
        self.start_pool(*workers, routes=routes, dispatch={"sticky": True})
        self.until_health(workers_online=3)
        for number in list(range(12)) * 2:
            address = {"X-Forwarded-For": f"192.0.2.{number}"}
            self.post(b"%d" % number, headers=address)
            self.post(b"%d" % number, "/progress", headers=address)
        seen = [{call.body for call in one.calls} for one in workers]
        self.assertEqual(sum(map(len, seen)), 12)
        self.assertGreater(sum(map(bool, seen)), 1)


class InAFleet(GatewayCase):
    def test_an_instance_prefers_the_worker_that_another_has_warmed(self):
        workers, redis = [self.worker() for _ in range(3)], self.run_process(Redis(self.folder))
        config = {"redis": redis.url, "route": {"model_from": "model"}}
        first, second = (self.start_gpu(*workers, **config) for _ in range(2))
        until(lambda: not redis.ask("KEYS", "*settling"))
        for instance, models in ((first, "abc"), (second, "cabbca")):
            for model in models:
                instance.http.post("/", json={"model": model})
                time.sleep(0.02)
        self.assertEqual([len({call.body for call in one.calls}) for one in workers], [1, 1, 1])

    def test_every_instance_sends_a_sticky_client_to_the_same_worker(self):
        workers, redis = [self.worker() for _ in range(3)], self.run_process(Redis(self.folder))
        config = {"redis": redis.url, "dispatch": {"sticky": True}}
        for instance in [self.start_gpu(*workers, **config) for _ in range(2)]:
            for number in range(12):
                address = {"X-Forwarded-For": f"192.0.2.{number}"}
                instance.http.post("/", json=number, headers=address).raise_for_status()
        self.assertEqual(sum(len({call.body for call in one.calls}) for one in workers), 12)
