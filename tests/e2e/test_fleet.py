"""Several instances on one Redis, and on one bucket."""

import signal
import time

import httpx

from tests.e2e.test_jobs import JobHelpers, echo_as_image
from tests.support.case import GROW, GatewayCase
from tests.support.keys import Authority
from tests.support.processes import Gateway, free_port, until
from tests.support.servers import S3, Redis
from tests.support.workers import Call, Gate, picture


class FleetCase(JobHelpers, GatewayCase):
    def fleet(self, worker, *redis_options, **config):
        """Start two instances; `self.http` speaks to the second."""
        self.redis = self.run_process(Redis(self.folder, *redis_options))
        config = {"redis": self.redis.url, **config}
        instances = [
            self.start_pool(worker, admin=self.admin_settings(), **config) for _ in range(2)
        ]
        until(lambda: not self.redis.ask("KEYS", "*settling"))
        return instances

    def through(self, instance, body=b"photo"):
        return self.threads.submit(instance.http.post, GROW, content=body)


class Slots(FleetCase):
    def test_the_cap_holds_and_instances_take_turns(self):
        worker = self.worker(gate := Gate(lambda call: (time.sleep(0.03), call.reply())))
        instances = self.fleet(worker)
        replies = [
            self.through(one, b"%d" % n) for n, one in enumerate(instances) for _ in range(10)
        ]
        self.until_health(queue_length=19)
        gate.open()
        self.assertEqual(({one.result().status_code for one in replies}, worker.peak), ({200}, 1))
        self.assertIn(sum(int(call.body) for call in worker.calls[:10]), (4, 5, 6))

    def test_waiting_polls_nothing_and_a_waiter_that_left_blocks_nobody(self):
        worker = self.worker(gate := Gate())
        first, second = self.fleet(worker, dispatch={"queue_wait_seconds": 1.5})
        self.through(first)
        until(lambda: worker.calls)
        waiting = self.through(second)
        until(lambda: self.redis.ask("KEYS", "*waiters*"))
        self.redis.ask("CONFIG", "RESETSTAT")
        self.assertEqual(waiting.result().status_code, 503)
        self.assertNotIn("zremrangebyscore", self.redis.ask("INFO", "commandstats"))
        gate.open()
        self.assertEqual(self.through(first).result().status_code, 200)

    def test_a_probe_that_times_out_during_anothers_job_does_not_count(self):
        worker = self.worker(Gate())
        first, _ = self.fleet(
            worker, health_check={"interval_seconds": 0.1, "timeout_seconds": 0.1}
        )
        self.through(first)
        until(lambda: worker.calls)
        worker.on_probe, seen = Call.wait_for_close, len(worker.probes)
        until(lambda: len(worker.probes) > seen + 12)
        self.until_health(workers_online=1, workers_busy=1)

    def test_a_dead_instances_lease_outlasts_its_jobs_timeout(self):
        began = []
        worker = self.worker(
            lambda call: (
                began.append(time.monotonic()),
                began[1:] or time.sleep(2.5),
                call.reply(),
            )
        )
        first, _ = self.fleet(worker, dispatch={"request_timeout_seconds": 3})
        self.through(first)
        until(lambda: worker.calls)
        first.kill()
        self.assertEqual(self.post().status_code, 200)
        self.assertGreater(began[1] - began[0], 3)

    def test_a_drain_and_the_view_cover_the_fleet(self):
        worker = self.worker(gate := Gate())
        first, _ = self.fleet(worker)
        self.threads.submit(first.http.post, GROW, headers={"X-Request-Id": "elsewhere"})
        until(lambda: "elsewhere" in self.admin("GET", "/api/state").text)
        self.admin("POST", "/api/drain", json={"worker": worker.url})
        gate.open()
        waiting = self.through(first)
        self.until_health(queue_length=1, workers_busy=0)
        self.redis.ask("FLUSHALL")
        until(lambda: self.redis.ask("SMEMBERS", "hairproxy:drained") == worker.url)
        until(lambda: not self.redis.ask("KEYS", "*settling"))
        self.assertEqual(first.http.get("/gateway-health").json()["workers_online"], 0)
        self.admin("POST", "/api/resume", json={"worker": worker.url})
        self.assertEqual(waiting.result().status_code, 200)

    def test_instances_can_share_a_port(self):
        redis, port, worker = self.run_process(Redis(self.folder)), free_port(), self.worker()
        config = {"workers": [worker.url], "redis": redis.url, "reuse_port": True}
        instances = [self.start(config, port=port) for _ in range(2)]
        self.assertEqual({self.raw(GROW).status_code for _ in range(40)}, {200})
        until(lambda: all(one.lines() for one in instances))


class Outages(FleetCase):
    def test_one_bucket_which_falls_back_to_local_ones(self):
        service = self.worker()
        edge = {
            "upstreams": {"service": service.url},
            "routes": [{"prefix": "/s", "upstream": "service"}],
        }
        instances = self.fleet(self.worker(), rate_limit={"per_second": 0.01, "burst": 4}, **edge)
        replies = [one.http.get("/s") for one in instances * 3]
        self.assertEqual([one.status_code for one in replies], [200] * 4 + [429] * 2)
        self.assertIn(int(replies[-1].headers["retry-after"]), range(90, 101))
        self.redis.signal(signal.SIGSTOP)
        self.assertEqual([self.http.get("/s").status_code for _ in range(5)], [200] * 4 + [429])

    def test_frozen_then_restarted_empty(self):
        worker = self.worker(gate := Gate())
        first, second = self.fleet(worker, jobs={})
        running = self.through(first)
        until(lambda: worker.calls)
        job = self.submit()
        self.redis.signal(signal.SIGSTOP)
        self.assertUnavailable(self.post(), "redis_down")
        ready = self.http.get("/readyz")
        self.assertEqual((ready.status_code, ready.json()["degraded"]), (200, True))
        self.assertEqual(self.http.get(job).status_code, 503)
        self.redis.kill()
        self.redis.start()
        until(lambda: not self.http.get("/readyz").json()["degraded"])
        waiting = self.through(second)
        time.sleep(2.5)
        self.assertEqual(len(worker.calls), 1)
        gate.open()
        replies = [running.result(), waiting.result(), self.result(job)]
        self.assertEqual(([one.status_code for one in replies], worker.peak), ([200] * 3, 1))
        self.assertEqual(second.log.count("cannot use Redis"), 1)

    def test_password_tls_and_prefix(self):
        ca, port = Authority(self.folder), free_port()
        key, chain = ca.issue("redis")
        tls = [
            "--tls-port",
            port,
            "--tls-cert-file",
            chain,
            "--tls-key-file",
            key,
            "--tls-auth-clients",
            "no",
        ]
        redis = self.run_process(Redis(self.folder, *tls, "--requirepass", "p@ss"))
        url = f"rediss://:p%40ss@127.0.0.1:{port}/2"
        config = {"workers": [self.worker().url], "redis": url, "redis_prefix": "mine:"}
        self.start({**config, "redis_tls": {"ca_file": ca.file}})
        self.assertEqual(self.post().status_code, 200)
        keys = redis.ask("-a", "p@ss", "-n", "2", "KEYS", "*").split()
        self.assertEqual({key[:5] for key in keys}, {"mine:"})
        self.assertNotRegex(self.gateway.log, "p@ss|p%40ss")
        wrong = {**config, "redis": url.replace("p%40", "x"), "redis_tls": {"ca_file": ca.file}}
        for faulty, message in ((config, "certificate verify failed"), (wrong, "WRONGPASS")):
            ran = self.cli("check", "--probe", "--config", Gateway(faulty, self.folder).path)
            self.assertEqual(
                (ran.returncode, message in ran.stdout), (1, True), ran.stdout + ran.stderr
            )


class SharedWork(FleetCase):
    def test_jobs_and_keys_work_through_any_instance(self):
        worker = self.worker(gate := Gate(echo_as_image))
        first, _ = self.fleet(worker, jobs={})
        key = {"Idempotency-Key": "k"}
        running = self.submit(b"one", key, through=first)
        until(lambda: worker.calls)
        cancelled = self.submit(b"two", through=first)
        self.assertEqual(
            (self.status(cancelled)["position"], self.submit(b"one", key)), (1, running)
        )
        self.assertEqual(self.http.delete(cancelled).status_code, 200)
        joining = self.post_later(b"one", headers=key)
        gate.open()
        self.assertEqual(self.image(joining.result()), b"one")
        self.assertEqual((self.post().status_code, len(worker.calls)), (201, 2))

    def test_with_a_bucket_nothing_is_on_one_instance(self):
        s3 = self.run_process(S3(self.folder))
        redis = self.run_process(Redis(self.folder))
        worker = self.worker(echo_as_image)
        config = {
            "redis": redis.url,
            "images": {"s3": s3.settings},
            "health_check": {"interval_seconds": 0.1},
        }
        first, second = (
            self.start_pool(worker, static_dir=n, jobs={"dir": f"{n}-jobs"}, **config) for n in "ab"
        )
        photo = picture(12_000_000)
        url = httpx.URL(first.http.post(GROW, content=photo).json()["data"]["x_url"])
        self.assertTrue(second.http.get(url.path).content == photo)
        self.assertEqual(second.http.get(url.path, headers={"Range": "bytes=1-3"}).content, b"PNG")
        self.assertEqual(first.stored(), [])

        worker.stop()
        until(lambda: first.http.get("/gateway-health").json()["workers_online"] == 0)
        job = self.submit(photo, through=first)
        self.assertLess(int(redis.ask("INFO", "memory").split("used_memory:")[1].split()[0]), 5e6)
        first.kill()
        worker.start()
        self.assertTrue(self.image(self.result(job)) == photo)

        self.reload(
            images={"s3": s3.settings, "retention_days": 1e-5, "cleanup_interval_seconds": 0.3}
        )
        until(lambda: second.http.head(url.path).status_code == 404)
        s3.kill()
        reply = self.post()
        self.assertEqual((reply.status_code, self.outcome(reply)), (503, "storage_failed"))
        self.assertEqual(self.health()["workers_online"], 1)
        self.assertNotIn(s3.settings["secret_key"], second.log)
