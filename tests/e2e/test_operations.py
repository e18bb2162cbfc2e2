"""Start, reload, stop, the command line and the admin API."""

import json
import os
import signal
import socket
import subprocess
import threading
import time

import httpx
import psutil

from tests.support.case import ADMIN, GROW, GatewayCase, post_head, read_reply
from tests.support.keys import Authority, bearer, jwk
from tests.support.processes import BIN, Gateway, free_port, listening, until
from tests.support.workers import Call, Gate


def wanting(password):
    return lambda call: call.reply(
        status=200 if call.headers["x-internal-token"] == password else 401
    )


class Start(GatewayCase):
    forked = False

    def twistd(self, *arguments):
        command = [BIN / "twistd", *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=60)

    def test_faults_end_it_with_a_message_even_as_a_daemon(self):
        worker = self.worker()
        for config, message in (
            (
                {"dispatch": {"max_retrys": 1}},
                "dispatch.max_retrys: unknown key; did you mean max_retries?",
            ),
            ({"listen": f"tcp:{worker.port}:interface=127.0.0.1"}, "Address already in use"),
            ({"listen": "ssl:1:privateKey=none.pem"}, "cannot read none.pem"),
            ({"listen": "systemd:domain=INET:index=0"}, "systemd passed no such socket"),
            ({"static_dir": "/dev/null/images"}, "/dev/null/images"),
        ):
            gateway = Gateway({"workers": [worker.url], **config}, self.folder)
            ran = self.twistd("hairproxy", "--config", gateway.path)
            self.assertEqual(ran.returncode, 1)
            self.assertIn(message, ran.stderr)
            self.assertNotIn("Traceback", ran.stderr)
        self.assertIn("SIGHUP reloads", self.twistd("hairproxy", "--help").stdout)

    def test_as_a_daemon_on_a_unix_socket(self):
        config = {"workers": [self.worker().url], "listen": "unix:gateway.sock"}
        ran = self.twistd("hairproxy", "--config", Gateway(config, self.folder).path)
        self.assertEqual(ran.returncode, 0, ran.stderr)
        daemon = psutil.Process(int((self.folder / "twistd.pid").read_text()))
        self.addCleanup(until, lambda: not (self.folder / "twistd.pid").exists())
        self.addCleanup(daemon.terminate)
        with httpx.Client(
            transport=httpx.HTTPTransport(uds=str(self.folder / "gateway.sock"))
        ) as client:
            reply = client.post(f"http://h{GROW}", headers={"X-Forwarded-For": "192.0.2.7"})
        self.assertEqual(reply.status_code, 200)
        until(
            lambda: (
                '\n{"time":' in (log := (self.folder / "twistd.log").read_text())
                and "192.0.2.7" in log
            )
        )

    def test_a_restart_behind_a_systemd_socket_refuses_nothing(self):
        port = free_port()
        listener = socket.create_server(("127.0.0.1", port))
        notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        notices.bind(str(self.folder / "notify"))
        notices.settimeout(15)
        self.addCleanup(listener.close)
        self.addCleanup(notices.close)
        gateway = self.start(
            {"workers": [self.worker().url], "listen": "systemd:domain=INET:index=0"},
            port=port,
            prefix=[
                "bash",
                "-c",
                f'LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=s exec "$@" 3<&{listener.fileno()}',
                "-",
            ],
            pass_fds=[listener.fileno()],
            env={"NOTIFY_SOCKET": str(self.folder / "notify")},
        )
        self.assertEqual((notices.recv(99), self.post().status_code), (b"READY=1", 200))
        self.assertEqual((gateway.stop(), notices.recv(99)), (0, b"STOPPING=1"))
        meanwhile = self.connect(post_head(0))
        gateway.start()
        self.assertEqual(read_reply(meanwhile).status_code, 200)


class Reload(GatewayCase):
    def test_a_new_worker_takes_the_queue_and_a_removed_one_finishes(self):
        old, new = self.worker(gate := Gate()), self.worker()
        self.start_pool(old, admin=self.admin_settings())
        running = self.post_later()
        until(lambda: old.calls)
        waiting = self.queue(b"next")
        self.reload(workers=[new.url])
        self.assertEqual((waiting.result().status_code, len(new.calls)), (200, 1))
        (upstream,) = self.admin("GET", "/api/state").json()["upstreams"]
        self.assertEqual([one["state"] for one in upstream["workers"]], ["idle", "draining"])
        gate.open()
        self.assertEqual((running.result().status_code, len(old.calls)), (200, 1))

    def test_the_cap_holds_when_a_worker_leaves_and_returns_under_another_name(self):
        worker = self.worker(gate := Gate())
        self.start_pool(worker, dispatch={"per_worker_concurrency": 2})
        replies = [self.post_later() for _ in range(3)]
        self.until_health(queue_length=1)
        del self.gateway.config["workers"], self.gateway.config["dispatch"]
        renamed = {"workers": [worker.url], "dispatch": {"per_worker_concurrency": 1}}
        self.reload(upstreams={"gpu": renamed}, routes=[{"path": GROW, "upstream": "gpu"}])
        replies.append(self.queue(b"after"))
        gate.open(1)
        until(lambda: worker.running == 1)
        time.sleep(0.3)
        self.assertEqual(len(worker.calls), 2)
        gate.open()
        self.assertEqual([one.result().status_code for one in replies], [200] * 4)

    def test_a_bad_file_changes_nothing(self):
        worker = self.worker()
        self.start_pool(worker, admin=self.admin_settings())
        good = self.gateway.config
        for change, message in (
            ({"workers": []}, "workers: expected a list that is not empty"),
            (
                {"listen": f"tcp:{free_port()}:interface=127.0.0.1"},
                "listen: a change here needs a restart",
            ),
            ({"jobs": {}}, "jobs.dir: a change here needs a restart"),
            ({"jwt": {"jwks_url": worker.url}}, "cannot use the key set"),
        ):
            self.gateway.path.write_text(json.dumps({**good, **change}))
            ran = self.cli("reload", "--config", self.gateway.path)
            self.assertEqual(ran.returncode, 1)
            self.assertIn(message, ran.stderr)
            until(lambda text=message: text in self.gateway.log)
        self.gateway.path.write_text("{")
        self.gateway.signal(signal.SIGHUP)
        until(lambda: "line 1, column 2" in self.gateway.log)
        self.assertEqual(self.post().status_code, 200)

    def test_buckets_and_breakers_carry_over_and_tokens_take_effect(self):
        issuer = self.worker(lambda call: call.reply({"keys": [jwk()]}))
        failing = self.worker(lambda call: call.reply(status=500))
        limit = {"per_second": 0.01, "burst": 3}
        self.start_edge(failing, {"breaker": {"min_requests": 1}}, rate_limit=limit)
        self.assertEqual(self.post().status_code, 500)
        self.reload(jwt={"jwks_url": issuer.url})
        self.assertError(self.post(), 401, "GW_UNAUTHORIZED")
        self.assertError(self.post(headers=bearer()), 503, "GW_CIRCUIT_OPEN")
        self.assertError(self.post(headers=bearer()), 429, "GW_RATE_LIMITED")

    def test_a_password_rotation_goes_unnoticed(self):
        checking, lax = self.worker(wanting("old")), self.worker(wanting("old"))
        checking.on_probe = wanting("old")
        check = {"interval_seconds": 0.05, "unhealthy_threshold": 1}
        dispatch = {"retry_on_failure": False}
        self.start_pool(
            checking, lax, shared_password=["new", "old"], health_check=check, dispatch=dispatch
        )

        def burst():
            replies = [self.post_later() for _ in range(20)]
            self.assertEqual({one.result().status_code for one in replies}, {200})

        burst()
        lax.handler = wanting("new")
        burst()
        checking.handler = checking.on_probe = wanting("new")
        burst()
        self.reload(shared_password="new")
        burst()
        self.assertNotIn("is down", self.gateway.log)

    def test_100_reloads_under_load_lose_nothing(self):
        workers = [self.worker(lambda call: (time.sleep(0.002), call.reply())) for _ in range(3)]
        self.start_pool(*workers, admin=self.admin_settings())
        done = threading.Event()

        def load():
            return [self.post().status_code for _ in iter(done.is_set, True)]

        clients = [self.threads.submit(load) for _ in range(6)]
        try:
            for number in range(100):
                self.gateway.save(workers=[workers[(number + step) % 3].url for step in (0, 1)])
                self.assertEqual(self.admin("POST", "/api/reload").status_code, 200)
        finally:
            done.set()
        self.assertEqual({status for one in clients for status in one.result()}, {200})
        self.assertEqual([one.peak for one in workers], [1, 1, 1])


class Stop(GatewayCase):
    def stopping(self, seconds):
        self.gpu = self.worker(gate := Gate())
        self.start_pool(self.gpu, limits={"stop_seconds": seconds})
        running = self.post_later()
        until(lambda: self.gpu.calls)
        waiting = self.queue(b"next")
        self.gateway.signal(signal.SIGTERM)
        until(lambda: not listening(self.gateway.port))
        return gate, running, waiting

    def test_running_and_queued_work_is_finished(self):
        gate, *replies = self.stopping(60)
        gate.open()
        self.assertEqual([one.result().status_code for one in replies], [200, 200])
        self.assertEqual(replies[0].result().headers["connection"], "close")
        self.assertEqual(self.gateway.child.wait(10), 0)

    def test_up_to_a_deadline(self):
        _, running, waiting = self.stopping(0.5)
        self.assertEqual(self.gateway.child.wait(10), 0)
        self.assertUnavailable(waiting.result(), "stopping")
        self.assertIsInstance(running.exception(), httpx.TransportError)


class CommandLine(GatewayCase):
    def test_check_with_probes(self):
        good, other, dead = self.worker(), self.worker(), self.worker()
        other.on_probe = wanting("other")
        dead.stop()
        good.handler = lambda call: call.reply({"keys": [jwk()]})
        config = {"workers": [one.url for one in (good, other, dead)], "shared_password": "s3cret"}
        path = Gateway({**config, "jwt": {"jwks_url": good.url}, "jobs": {}}, self.folder).path
        plain = self.cli("check", "--config", path)
        self.assertEqual((plain.returncode, good.probes), (0, []))
        self.assertIn(
            f"path {GROW} -> default (token, offload suffix, numeric errors)", plain.stdout
        )
        ran = self.cli("check", "--config", path, "--probe")
        self.assertEqual(ran.returncode, 1)
        for text in (
            "ok    worker 1 answers",
            "FAULT worker 2 answers 401: its password differs",
            "FAULT worker 3 does not answer: cannot connect",
            "ok    the key set answers",
            "ok    the image store",
            "ok    the job store",
        ):
            self.assertIn(text, ran.stdout)
        self.assertNotIn("s3cret", ran.stdout + ran.stderr)
        self.assertEqual(os.listdir(self.folder / "static/annotations"), [])
        missing = self.cli("check", "--config", "none.json")
        self.assertEqual((missing.returncode, "cannot read none.json" in missing.stderr), (1, True))

    def test_drain_status_and_resume(self):
        ca = Authority(self.folder)
        for listen in (f"unix:{self.folder}/admin.sock", ca.endpoint(free_port())):
            first, second = self.worker(), self.worker(gate := Gate())
            self.start_pool(first, second, admin={"listen": listen, "token": "t0ken"})
            config = ("--config", self.gateway.path)
            self.assertEqual(self.cli("drain", first.url + "/", *config).returncode, 0)
            self.reload()
            self.post_later(headers={"X-Request-Id": "job-1"})
            until(lambda second=second: second.calls)
            waiting = self.queue(b"next")
            status = self.cli("status", *config).stdout
            self.assertIn(f"1 waiting\n  {first.url}  drained", status)
            self.assertIn(f"{second.url}  busy  job-1 for", status)
            self.assertEqual(self.cli("resume", first.url, *config).returncode, 0)
            self.assertEqual((waiting.result().status_code, len(first.calls)), (200, 1))
            gate.open()
        self.assertIn("there is no worker", self.cli("drain", "http://127.0.0.1:1", *config).stderr)
        self.gateway.stop()
        self.assertIn("cannot reach the admin API", self.cli("status", *config).stderr)


class AdminApi(GatewayCase):
    def test_every_call_needs_the_token_and_none_shows_a_secret(self):
        worker = self.worker(Call.reply)
        images = {"signing_key": "s3cret-key"}
        self.start_pool(
            worker, admin=self.admin_settings(), shared_password="s3cret-pw", images=images
        )
        calls = [("GET", f"/api/{name}") for name in ("state", "history", "usage/today")]
        calls += [("GET", "/metrics"), ("POST", "/api/lookup?id=r")]
        calls += [
            ("POST", f"/api/{name}?worker={worker.url}") for name in ("reload", "drain", "resume")
        ]
        for method, path in calls:
            for headers in ({}, {"Authorization": "Bearer test-admin-toke"}):
                self.assertEqual(self.admin(method, path, headers=headers).status_code, 401)
            reply = self.admin(method, path)
            self.assertEqual(reply.status_code, 200)
            self.assertNotRegex(reply.text, "s3cret|test-admin-token")
            self.assertEqual(self.http.request(method, path, headers=ADMIN).status_code, 404)
        self.assertEqual(self.admin("GET", "/api/reload").status_code, 405)
        self.assertEqual(self.admin("POST", "/api/drain", content=b"[").status_code, 400)
        self.assertEqual(self.admin("GET", "/api/other").status_code, 404)
