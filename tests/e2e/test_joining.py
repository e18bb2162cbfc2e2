"""Workers that join and leave, through a real twistd."""

import json
import re
import subprocess
import sys

from tests.e2e.test_jobs import ASYNC, JobHelpers
from tests.support.case import ADMIN, GatewayCase
from tests.support.comfyui_case import ComfyCase, chain, plain, png, save
from tests.support.processes import ROOT, Process, until
from tests.support.servers import Redis, program
from tests.support.workers import Gate

JOIN = {"Authorization": "Bearer join-token"}
WORKERS = "/api/upstreams/gpu/workers"


class JoinCase(JobHelpers, GatewayCase):
    def begin(self, join=(), upstream=(), route=(), **config):
        settings = {"join": {"token": "join-token", **dict(join)}, **dict(upstream)}
        routes = [{"upstream": "gpu", **(dict(route) or {"prefix": "/"})}]
        config = {"jobs": {}, "admin": self.admin_settings(), **config}
        return self.start({"upstreams": {"gpu": settings}, "routes": routes, **config})

    def tell(self, method, worker, **about):
        reply = self.admin(method, WORKERS, headers=JOIN, json={"url": worker.url, **about})
        self.assertEqual(reply.status_code, 200, reply.text)
        return reply.json()

    def joined(self, *arguments, **about):
        self.tell("PUT", worker := self.worker(*arguments), **about)
        return worker


class Joining(JoinCase):
    def test_the_curl_line_of_the_manual_gives_a_waiting_job_its_worker(self):
        self.begin(upstream={"shared_password": "secret", "health_check": {}})
        job, worker = self.submit(), self.worker()
        (line,) = re.findall(r"^    (curl .*)", (ROOT / "docs/pool.md").read_text(), re.M)
        line = line.replace(":8081", f":{self.admin_port}").replace(":8001", f":{worker.port}")
        line = line.replace("curl", program("curl"))
        subprocess.run(line, shell=True, env={"JOIN_TOKEN": "join-token"}, check=True, timeout=20)
        self.assertEqual(self.result(job).status_code, 200)
        self.assertEqual(worker.calls[0].headers["x-internal-token"], "secret")

    def test_a_request_is_not_kept_waiting_by_an_empty_pool_but_wakes_it(self):
        self.begin()
        self.assertError(self.post(), 503, "GW_UPSTREAM_UNAVAILABLE")
        self.assertIn('workers_wanted{upstream="gpu"} 1.0', self.admin("GET", "/metrics").text)

    def test_the_join_token_opens_nothing_else(self):
        self.begin()
        calls = ["GET /api/state", "GET /api/usage", "GET /metrics", "POST /api/reload"]
        calls += ["POST /api/drain", "PUT /api/upstreams/other/workers"]
        self.assertEqual(
            {self.admin(*one.split(), headers=JOIN).status_code for one in calls}, {401}
        )

    def test_nor_can_a_worker_join_without_it(self):
        self.begin()
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            reply = self.admin("PUT", WORKERS, headers=headers, json={"url": self.worker().url})
            self.assertEqual((reply.status_code, self.health()["workers_total"]), (401, 0))

    def test_a_bad_announcement_is_told_what_is_wrong(self):
        self.begin()
        for body, word in (({"url": "127.0.0.1:1"}, "http://"), ({"url": "", "slot": 1}, "slot")):
            reply = self.admin("PUT", WORKERS, headers=JOIN, json=body)
            self.assertError(reply, 400, "GW_BAD_REQUEST")
            self.assertIn(word, reply.json()["error"]["message"].partition('"models"')[2])

    def test_a_host_name_is_kept_for_the_worker_to_see(self):
        self.begin()
        worker = self.worker()
        worker.url = f"http://localhost:{worker.port}"
        self.tell("PUT", worker)
        self.post()
        self.assertEqual(worker.calls[0].headers["host"], f"localhost:{worker.port}")

    def test_it_brings_its_models(self):
        self.begin(route={"prefix": "/", "model_from": "model"})
        self.joined(models=["a"])
        wanted = self.joined(models=["b"])
        statuses = [self.http.post("/", json={"model": one}).status_code for one in "bbc"]
        self.assertEqual((statuses, len(wanted.calls)), ([200, 200, 404], 2))

    def test_it_outlasts_a_reload_and_a_crash(self):
        self.begin()
        self.joined()
        self.tell("DELETE", self.joined())
        self.reload()
        self.gateway.kill()
        self.gateway.start()
        self.assertEqual((self.post().status_code, self.health()["workers_total"]), (200, 1))


class Leaving(JoinCase):
    def with_a_job(self, **join):
        self.begin(join)
        worker = self.joined(gate := Gate())
        self.addCleanup(gate.open)
        job = self.submit()
        until(lambda: worker.calls)
        return worker, gate, job

    def test_it_finishes_its_job_and_gets_no_other(self):
        worker, gate, job = self.with_a_job()
        waiting = self.submit()
        self.assertTrue(self.tell("DELETE", worker)["busy"])
        gate.open()
        self.assertEqual(self.result(job).status_code, 200)
        self.assertFalse(self.tell("DELETE", worker)["busy"])
        self.assertEqual((len(worker.calls), self.status(waiting)["status"]), (1, "queued"))

    def test_so_does_one_that_falls_silent(self):
        _, gate, job = self.with_a_job(ttl_seconds=0.5)
        self.until_health(workers_total=0)
        gate.open()
        self.assertEqual(self.result(job).status_code, 200)

    def test_one_that_comes_back_in_mid_job_is_not_given_a_second(self):
        worker, gate, _ = self.with_a_job()
        self.tell("DELETE", worker)
        waiting = self.submit()
        self.assertEqual(self.tell("PUT", worker)["state"], "busy")
        gate.open()
        self.assertEqual((self.result(waiting).status_code, worker.peak), (200, 1))

    def test_a_job_that_it_loses_waits_for_the_next_worker(self):
        worker, _, job = self.with_a_job(ttl_seconds=0.5)
        worker.stop()
        self.until_health(workers_total=0)
        self.reload(upstreams={"gpu": {"join": {"token": "join-token"}}})
        other = self.joined()
        self.assertEqual((self.result(job).status_code, len(other.calls)), (200, 1))


class InAFleet(JoinCase):
    def test_every_instance_knows_of_a_worker_that_told_one(self):
        redis = self.run_process(Redis(self.folder))
        earlier = self.begin(redis=redis.url)
        self.begin(redis=redis.url)
        worker, told = self.joined(), self.admin_port
        later = self.begin(redis=redis.url)
        self.assertEqual([one.http.post("/").status_code for one in (earlier, later)], [200, 200])
        self.admin_port = told
        self.tell("DELETE", worker)
        self.until_health(workers_total=0)


class ComfyUi(JoinCase, ComfyCase):
    def test_a_server_that_joins_runs_the_job_that_waited(self):
        (self.folder / "plain.json").write_text(json.dumps(chain(plain(), save())))
        route = {"path": "/plain", "workflow": {"file": "plain.json"}}
        self.begin(upstream={"kind": "comfyui"}, route=route)
        job = self.http.post("/plain", headers=ASYNC).headers["location"]
        self.tell("PUT", self.servers()[0])
        self.assertEqual(len(self.result(job).json()["urls"]), 1)


class Scaling(JoinCase):
    def test_the_demo_script_scales_from_zero_and_back(self):
        self.begin(upstream={"shared_password": "secret"})
        env = {"ADMIN_TOKEN": ADMIN["Authorization"].split()[1], "DEMO_PASSWORD": "secret"}
        env |= {"DEMO_JOB_SECONDS": "0.05", "PYTHONPATH": str(ROOT)}
        command = [
            sys.executable,
            "-m",
            "demo.scaler",
            f"http://127.0.0.1:{self.admin_port}",
            "gpu",
        ]
        scaler = Process([*command, "--every", 0.1, "--linger", 0.2], self.folder, env=env)
        self.addCleanup(scaler.start(wait=False).stop)
        options = {"files": {"image_file": png(0)}, "headers": ASYNC}
        jobs = [self.http.post("/api/v1/face/features", **options) for _ in range(12)]
        results = [self.result(one.headers["location"]).json()["code"] for one in jobs]
        self.assertEqual((results, self.gateway.log.count("has joined")), ([0] * 12, 2))
        until(lambda: not scaler.info.children())
        self.assertEqual(self.health()["workers_total"], 0)
