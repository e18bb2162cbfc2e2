"""What the admin API and the commands say and do, short of a browser."""

import json

from tests.e2e.test_fleet import FleetCase
from tests.e2e.test_jobs import JobHelpers
from tests.support.case import GatewayCase
from tests.support.customers import ACME, BOLT, clients, works
from tests.support.processes import until
from tests.support.workers import Call, Gate


class AdminCase(JobHelpers, GatewayCase):
    def state(self):
        return self.admin("GET", "/api/state").json()

    def command(self, *arguments):
        return self.cli(*arguments, "--config", self.gateway.path)

    def look_up(self, text):
        return self.admin("POST", "/api/lookup", json={"id": text}).json()["found"]


class Verdicts(AdminCase):
    def test_a_restart_keeps_drains_and_a_stored_job_waits(self):
        gpu = self.worker()
        config = {"admin": self.admin_settings(), "jobs": {}, "health_check": None}
        self.start_pool(gpu, **config)
        self.command("drain", gpu.url)
        job = self.submit()
        self.gateway.kill()
        self.start_pool(gpu, **config)
        self.until_health(queue_length=1)
        status = self.command("status").stdout
        self.assertTrue(status.startswith("FAULT: default: No worker takes work: 1 drained."))
        self.assertIn("caller anonymous at 127.0.0.1: 1 waiting", status)
        self.assertEqual(gpu.calls, [])
        self.command("resume", gpu.url)
        self.assertEqual(self.result(job).status_code, 200)
        self.gateway.kill()
        self.start_pool(gpu, **config)
        self.assertEqual(self.state()["problems"], [])
        (stored,) = self.look_up(job.removeprefix("/jobs/"))
        self.assertEqual((stored["job"], stored["status"]), ("done", 200))

    def test_an_upstream_with_no_health_check_is_judged_by_its_requests(self):
        service = self.worker()
        service.stop()
        breaker = {"breaker": {"min_requests": 2, "open_seconds": 0.5}}
        self.start_edge(service, breaker, admin=self.admin_settings())
        self.assertEqual(self.state()["upstreams"][0]["verdict"]["level"], "unknown")
        self.post()
        (upstream,) = self.state()["upstreams"]
        self.assertEqual(upstream["verdict"]["level"], "bad")
        self.assertRegex(upstream["verdict"]["text"], "is failing: .*refused")
        self.post()
        self.assertIn("breaker", json.dumps(self.state()["problems"]))
        service.start()
        until(lambda: self.post().status_code == 200)
        (upstream,) = self.state()["upstreams"]
        self.assertEqual(upstream["workers"][0]["condition"], "idle")
        self.assertEqual(upstream["verdict"]["level"], "warn")

    def test_an_empty_pool_is_well_until_it_turns_a_request_away(self):
        upstream = {
            "join": {"token": "a-join-token-0123"},
            "dispatch": {"per_worker_concurrency": 1},
        }
        routes = [{"prefix": "/", "upstream": "gpu"}]
        self.start(
            {"upstreams": {"gpu": upstream}, "routes": routes, "admin": self.admin_settings()}
        )
        self.assertEqual(self.state()["problems"], [])
        self.post()
        self.assertIn("no worker has joined", self.state()["problems"][0]["text"])

    def test_jobs_that_a_quota_holds_back_wait_for_no_gpu(self):
        gpu, quota = self.worker(gate := Gate(works(0.2))), {"quota": {"gpu_seconds_per_day": 0.1}}
        self.start_pool(gpu, admin=self.admin_settings(), jobs={}, clients=clients(bolt=quota))
        # Or the first job's own time would use the quota up before the last is let in.
        self.admin("POST", "/api/drain", json={"worker": gpu.url})
        for _ in range(9):
            self.submit(headers=BOLT)
        self.admin("POST", "/api/resume", json={"worker": gpu.url})
        gate.open()
        until(lambda: self.state()["jobs"]["done"] and self.state()["waiting"][0]["held"] == 8)
        state = self.state()
        self.assertEqual((state["problems"], state["waiting"][0]["caller"]), ([], "bolt"))
        (today,) = self.admin("GET", "/api/usage/today").json()["callers"]
        self.assertEqual((today["caller"], today["gpu_seconds_per_day"]), ("bolt", 0.1))


class Fleet(FleetCase, AdminCase):
    def test_a_silent_instance_is_owned_up_to_and_a_new_one_knows_the_drains(self):
        other, own = self.fleet(gpu := self.worker())
        self.command("drain", gpu.url)
        other.kill()
        self.assertIn("1 instance did not answer", json.dumps(self.state()["problems"]))
        own.kill()
        self.start_edge(gpu, redis=self.redis.url)
        self.assertEqual((self.post().status_code, gpu.calls), (503, []))


class LookingUp(AdminCase):
    def test_a_workers_error_is_found_though_its_status_was_200(self):
        worker = self.worker(lambda call: call.reply({"code": 1002, "message": "no face"}))
        self.start_pool(worker, admin=self.admin_settings())
        (found,) = self.look_up(self.post().headers["x-request-id"])
        self.assertEqual((found["status"], found["worker_code"]), (200, 1002))

    def test_requests_that_ended_wait_or_run(self):
        gpu = self.worker(lambda call: call.reply({}, 422))
        self.start_pool(gpu, admin=self.admin_settings(), clients=clients())
        self.post(headers={**ACME, "X-Request-Id": "own-error"}, params={"sig": "s3cret"})
        shown = self.command("lookup", "own-error").stdout
        for line in ("status +422", "caller +acme", "attempts +1", f"worker +{gpu.url}", "wait_ms"):
            self.assertRegex(shown, line)
        self.assertNotRegex(shown, "s3cret|sk-the")
        gpu.handler = gate = Gate(Call.reply)
        self.addCleanup(gate.open)
        self.post_later(headers={**ACME, "X-Request-Id": "first"})
        until(lambda: gpu.running)
        self.queue(b"", headers={**BOLT, "X-Request-Id": "second"})
        outcomes = [one["outcome"] for name in ("first", "second") for one in self.look_up(name)]
        self.assertEqual(outcomes, ["running", "queued"])
        missing = self.command("lookup", "other")
        self.assertEqual((missing.returncode, "no recent request" in missing.stderr), (1, True))

    def test_a_cancelled_job_is_found_while_its_worker_still_runs_it(self):
        gpu = self.worker(Gate())
        self.start_pool(gpu, admin=self.admin_settings(), jobs={})
        job = self.submit()
        until(lambda: gpu.running)
        self.http.delete(job)
        self.assertEqual([one["outcome"] for one in self.look_up(job[6:18])], ["cancelled"])

    def test_a_job_is_cancelled_and_its_whole_id_is_never_shown(self):
        gpu = self.worker(gate := Gate())
        self.start_pool(gpu, admin=self.admin_settings(), jobs={})
        first, second = (self.submit().removeprefix("/jobs/") for _ in range(2))
        shown = json.dumps([self.state(), self.look_up(second)])
        self.assertIn("is cancelled", self.command("cancel", second[:12]).stdout)
        self.assertEqual(self.status(f"/jobs/{second}")["status"], "cancelled")
        self.assertIn("no such job is open", self.command("cancel", second).stderr)
        gate.open()
        self.result(f"/jobs/{first}")
        found = [
            *until(lambda: [one for one in self.look_up(first) if one["time"]]),
            *self.look_up(second),
        ]
        self.assertEqual([one["outcome"] for one in found], ["ok", "cancelled"])
        self.assertIn(second[:12], shown)
        self.assertNotRegex(shown + json.dumps(found) + self.gateway.log, f"{first}|{second}")

        for path, body in (("lookup", {"id": 7}), ("lookup", {"id": ""}), ("cancel", {"job": "0"})):
            self.assertEqual(self.admin("POST", f"/api/{path}", json=body).status_code, 400)
        self.assertEqual(self.admin("GET", "/api/history?seconds=0").status_code, 400)
