"""No job is lost or doubled, and no slot held for nothing, whatever goes wrong around them."""

import resource
import signal
import sys
import time

from websockets.sync.client import connect

from tests.e2e.test_fleet import FleetCase
from tests.e2e.test_jobs import ASYNC, JobHelpers, echo_as_image
from tests.e2e.test_proxying import echo_server
from tests.support.case import GROW, GatewayCase
from tests.support.processes import ROOT, until
from tests.support.workers import Call, Gate, b64, envelope, picture

QUICK = {"interval_seconds": 0.1}


class FaultCase(JobHelpers, GatewayCase):
    def setUp(self):
        super().setUp()
        self.gpu = self.worker()

    def begin(self, handler, **config):
        self.gpu.handler = handler
        self.start_pool(self.gpu, **{"jobs": {}, "admin": self.admin_settings(), **config})

    def submit_many(self, count):
        return list(self.threads.map(lambda number: self.submit(b"%d" % number), range(count)))

    def state(self):
        return self.admin("GET", "/api/state").json()

    def ended(self):
        until(lambda: self.state()["jobs"].items() >= {("queued", 0), ("running", 0)}, 60)
        jobs = self.state()["jobs"]
        return jobs["done"], jobs["failed"]

    def worker_state(self):
        return self.state()["upstreams"][0]["workers"][0]["state"]


class QueuedJobs(FaultCase):
    def test_wait_out_a_full_disk(self):
        self.begin(gate := Gate())
        self.submit_many(200)
        self.reload(images={"min_free_bytes": 1 << 60})
        until(lambda: self.http.get("/readyz").json()["job_store"] == "down")
        gate.open()
        self.until_health(workers_busy=0, queue_length=199)
        self.reload(images={})
        self.assertEqual((self.ended(), len(self.gpu.calls)), ((200, 0), 200))

    def test_wait_out_a_worker_that_fails_everything(self):
        failing_until = []

        def job(call):
            failing_until.append(time.monotonic() + 3)
            call.reply(status=200 if time.monotonic() > failing_until[0] else 503)

        self.begin(gate := Gate(job))
        self.submit_many(500)
        gate.open()
        self.assertEqual(self.ended(), (500, 0))
        self.assertLess(len(self.gpu.calls), 510)

    def test_follow_their_route_to_a_renamed_upstream(self):
        self.begin(Gate())
        self.submit_many(4)
        plain = self.queue(b"plain")
        self.admin("POST", "/api/drain", json={"worker": self.gpu.url})
        del self.gateway.config["workers"]
        spare, dispatch = self.worker(), {"per_worker_concurrency": 1}
        renamed = {"gpu": {"workers": [self.gpu.url, spare.url], "dispatch": dispatch}}
        self.reload(upstreams=renamed, routes=[{"path": GROW, "upstream": "gpu"}])
        self.assertEqual(plain.result().status_code, 200)
        self.gpu.handler.open()
        self.assertEqual((self.ended(), len(self.gpu.calls)), ((4, 0), 1))

    def test_wait_for_a_route_that_has_left_the_config(self):
        self.begin(gate := Gate(), routes=[{"path": "/extra"}])
        self.submit()
        job = self.post(path="/extra", headers=ASYNC).headers["location"]
        self.reload(routes=[])
        gate.open()
        self.until_health(workers_busy=0)
        self.assertEqual(self.status(job)["status"], "queued")
        self.reload(routes=[{"path": "/extra"}])
        self.assertEqual(self.result(job).status_code, 200)

    def test_leave_a_place_for_a_newcomer(self):
        self.begin(gate := Gate(), dispatch={"max_queue": 3})
        for _ in range(4):
            self.submit()
        self.assertUnavailable(self.post(headers=ASYNC), "queue_full")
        job = self.submit(headers={"X-Forwarded-For": "127.0.1.1"})
        plain = self.queue(b"plain", headers={"X-Forwarded-For": "127.0.1.2"})
        gate.open()
        self.assertEqual([self.result(job).status_code, plain.result().status_code], [200, 200])


class BusyWorkers(FaultCase):
    def begin_busy(self):
        dispatch, limits = {"busy_statuses": [409]}, {"stop_seconds": 120}
        jobs = {"max_runs": 1}
        self.begin(lambda call: call.reply({}, 409), dispatch=dispatch, limits=limits, jobs=jobs)
        job = self.submit()
        until(lambda: len(self.gpu.calls) > 1)
        return job

    def test_leave_a_job_queued_so_that_it_can_be_cancelled(self):
        job = self.begin_busy()
        self.assertEqual({self.status(job)["status"] for _ in range(50)}, {"queued"})
        self.assertEqual(self.http.delete(job).json()["status"], "cancelled")

    def test_delay_no_stop_and_use_up_no_run(self):
        job = self.begin_busy()
        self.assertEqual(self.gateway.stop(10), 0)
        self.gpu.handler = Call.reply
        self.gateway.start()
        self.assertEqual(self.result(job).status_code, 200)


class Stuck(FaultCase):
    def time_out(self, **dispatch):
        self.begin(gate := Gate(), dispatch={"request_timeout_seconds": 0.2, **dispatch})
        self.assertUnavailable(self.post(), "upstream_timeout")
        self.gpu.handler = Call.reply
        return gate, self.submit()

    def test_the_slot_is_held_and_shown_until_the_worker_answers(self):
        gate, job = self.time_out()
        self.assertEqual(self.status(job, {"Prefer": "wait=1"})["status"], "queued")
        self.assertEqual(self.worker_state(), "stuck")
        gate.open()
        self.assertEqual((self.result(job).status_code, self.gpu.peak), (200, 1))

    def test_or_restarts(self):
        _, job = self.time_out()
        self.gpu.stop()
        self.gpu.start()
        self.reload(health_check=QUICK)
        self.assertEqual(self.result(job).status_code, 200)

    def test_or_an_operator_frees_it(self):
        _, job = self.time_out()
        ran = self.cli("free", self.gpu.url, "--config", self.gateway.path)
        self.assertIn("stuck slots freed: 1", ran.stdout)
        self.assertEqual(self.result(job).status_code, 200)

    def test_or_stuck_seconds_pass(self):
        _, job = self.time_out(stuck_seconds=0.5)
        self.assertEqual(self.result(job).status_code, 200)

    def test_a_reply_that_drips_for_ever_ends_its_job_and_its_slot(self):
        def drip(call):
            call.start(headers=[("Transfer-Encoding", "chunked")], kind="text/event-stream")
            while True:
                call.chunk(b": still here\n\n")
                time.sleep(0.05)

        self.begin(drip, dispatch={"request_timeout_seconds": 0.4})
        self.assertEqual(self.status(self.submit(), {"Prefer": "wait=20"})["status"], "failed")
        self.until_health(workers_busy=0)


class Crashes(FaultCase):
    def crash_during_a_job(self, headers, **config):
        self.gpu.handler = lambda call: (time.sleep(float(call.body)), call.reply())
        self.start_pool(self.gpu, health_check=QUICK, **config)
        self.post(b"1.5")
        self.post_later(b"2.5", headers={"X-Request-Id": "cut-off", **headers})
        until(lambda: len(self.gpu.calls) == 2)
        (note,) = self.folder.glob(".hairproxy/*")
        until(lambda: "cut-off" in note.read_text(), what="the slot to be noted")
        self.gateway.kill()
        self.gateway.start()

    def test_the_slot_of_a_plain_request_stays_taken_for_a_while(self):
        self.crash_during_a_job({})
        self.assertEqual((self.post(b"0").status_code, self.gpu.peak), (200, 1))

    def test_a_job_is_not_run_again_beside_itself(self):
        self.crash_during_a_job(ASYNC, jobs={})
        until(lambda: len(self.gpu.calls) == 3)
        self.assertEqual(self.gpu.peak, 1)

    def test_a_worker_that_has_restarted_too_is_free(self):
        self.begin(Gate(), health_check=QUICK)
        self.post_later()
        until(lambda: self.gpu.calls and self.worker_state() == "busy")
        self.gateway.kill()
        self.gateway.start()
        self.assertEqual(self.worker_state(), "stuck")
        self.gpu.stop()
        until(lambda: self.worker_state() == "down")
        self.gpu.handler = Call.reply
        self.gpu.start()
        self.assertEqual(self.result(self.submit()).status_code, 200)

    def test_a_clean_restart_keeps_no_slot(self):
        self.begin(Call.reply)
        self.post()
        self.gateway.stop()
        self.gateway.start()
        self.assertEqual(self.health()["workers_busy"], 0)


class Stores(FaultCase):
    def test_a_job_store_that_cannot_be_written_holds_no_slot_and_shows(self):
        self.begin(gate := Gate())
        jobs = [self.submit(b"%d" % number) for number in range(3)]
        until(lambda: self.gpu.calls)
        # The ledger's files are already longer than this, and the log is not yet.
        self.gateway.info.rlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        gate.open()
        until(lambda: self.http.get("/readyz").json()["job_store"] == "down")
        self.assertEqual(self.post().status_code, 200)
        self.assertEqual(self.post(headers=ASYNC).status_code, 503)
        self.gateway.info.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        self.assertEqual([self.result(job).status_code for job in jobs], [200] * 3)
        self.assertEqual(len(self.gpu.calls), 4)
        until(lambda: not self.http.get("/readyz").json()["degraded"])

    def test_an_upload_that_was_cut_short_on_disk_reaches_no_worker(self):
        self.gpu.stop()
        self.begin(Call.reply)
        job = self.submit()
        self.gateway.stop()
        (upload,) = self.job_files()
        upload.write_bytes(b"pho")
        self.gpu.start()
        self.gateway.start()
        self.assertEqual((self.result(job).status_code, self.gpu.calls), (503, []))

    def test_an_image_store_that_hangs_holds_no_slot(self):
        image, stall = picture(3_000_000), self.folder / "stall"
        body = envelope({"x_base64": [b64(image)] * 12})
        self.gpu.handler = lambda call: call.reply(body)
        stall.touch()
        prefix = [sys.executable, ROOT / "tests/support/stalling_disk.py", stall]
        self.start({"workers": [self.gpu.url]}, prefix=prefix)
        reply = self.post_later()
        until(lambda: self.gpu.calls)
        self.until_health(workers_busy=0)
        stall.unlink()
        self.assertTrue(self.http.get(reply.result().json()["data"]["x_url"][-1]).content == image)


class Redis(FleetCase):
    def test_at_maxmemory_work_goes_on_and_records_expire(self):
        gpu = self.worker(lambda call: call.reply(b"x" * 2000, kind="text/plain"))
        self.fleet(gpu, jobs={"keep_seconds": 3})
        jobs = list(self.threads.map(lambda _: self.submit(), range(150)))
        self.result(jobs[-1])
        used = int(self.redis.ask("INFO", "memory").split("used_memory:")[1].split()[0])
        self.redis.ask("CONFIG", "SET", "maxmemory", str(used - 150_000))
        self.assertEqual(self.outcome(self.post(headers=ASYNC)), "storage_failed")
        self.assertEqual(self.post().status_code, 200)
        until(lambda: self.post(headers=ASYNC).status_code == 202)

    def test_an_instance_starts_while_it_is_full(self):
        self.fleet(self.worker(), jobs={})
        self.redis.ask("CONFIG", "SET", "maxmemory", "1")
        self.gateway.stop()
        self.gateway.start()
        self.assertEqual(self.post().status_code, 200)
        self.assertEqual(self.http.get("/readyz").json()["job_store"], "down")

    def test_a_pause_neither_doubles_nor_loses_a_job(self):
        gpu = self.worker(gate := Gate(echo_as_image))
        instances = self.fleet(gpu, jobs={})
        jobs = {b"%d" % n: self.submit(b"%d" % n, through=instances[n % 2]) for n in range(6)}
        until(lambda: gpu.calls)
        self.redis.signal(signal.SIGSTOP)
        refused = self.post(b"unsure", headers=ASYNC)
        time.sleep(5)
        self.redis.signal(signal.SIGCONT)
        self.assertEqual(refused.status_code, 503)
        until(lambda: not self.http.get("/readyz").json()["degraded"])
        jobs[b"unsure"] = self.submit(b"unsure")
        until(lambda: not self.redis.ask("KEYS", "*unheard"))
        time.sleep(1.1)  # Each instance has now looked for jobs to take up.
        gate.open()
        self.assertEqual([self.image(self.result(job)) for job in jobs.values()], list(jobs))
        self.assertEqual(sorted(call.body for call in gpu.calls), sorted(jobs))
        until(lambda: {path.suffix for path in self.job_files()} == {".result"})

    def test_an_instance_that_was_frozen_does_not_run_what_another_took_up(self):
        gpu = self.worker(echo_as_image)
        first, _ = self.fleet(gpu, jobs={})
        self.admin("POST", "/api/drain", json={"worker": gpu.url})
        job = self.submit(through=first)
        first.signal(signal.SIGSTOP)
        until(lambda: "taking up 1" in self.gateway.log)
        first.signal(signal.SIGCONT)
        self.admin("POST", "/api/resume", json={"worker": gpu.url})
        self.assertEqual(self.image(self.result(job)), b"photo")
        self.until_health(queue_length=0, workers_busy=0)
        self.assertEqual(len(gpu.calls), 1)

    def test_a_stuck_slot_is_freed_through_any_instance(self):
        gpu = self.worker(Gate())
        first, _ = self.fleet(gpu, dispatch={"request_timeout_seconds": 0.3})
        self.assertEqual(self.through(first).result().status_code, 503)
        gpu.handler = Call.reply
        until(lambda: '"state":"stuck"' in self.admin("GET", "/api/state").text)
        freed = self.admin("POST", "/api/free", json={"worker": gpu.url}).json()["freed"]
        self.assertEqual((freed, self.post().status_code), (1, 200))


class WebSockets(GatewayCase):
    def test_they_fail_over_from_a_dead_worker(self):
        dead, alive = self.worker(), echo_server(self)
        dead.stop()
        for dispatch in ({}, {"per_worker_concurrency": 1}):
            upstream = {"workers": [dead.url, alive.url], "dispatch": dispatch}
            self.start_edge(alive, upstream, {"websocket": True})
            for _ in range(24):
                with connect(self.gateway.url.replace("http", "ws"), proxy=None) as peer:
                    self.assertEqual(peer.recv(10), "nobody")
