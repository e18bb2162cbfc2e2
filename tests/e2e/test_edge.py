"""Routes, rate limits, breakers, CORS and probes."""

import json
import re
import sys

import httpx

from tests.support.case import GROW, GatewayCase
from tests.support.keys import bearer, jwk, jwt_settings
from tests.support.processes import ROOT, Gateway, until
from tests.support.servers import chromium
from tests.support.workers import Call, b64, envelope, picture

TABLE = {
    3002: "iam",
    3003: "teacher admin",
    3009: "student",
    3010: "parent",
    3004: "classes exams homework grades",
    3005: "textbooks chapters knowledge-points questions",
    3006: "analytics dashboard",
    3007: "notifications messages",
    3008: "ai",
}


class ShippedTable(GatewayCase):
    def setUp(self):
        super().setUp()
        text = (ROOT / "etc/edge.example.json").read_text()
        self.services = {port: self.worker() for port in TABLE}
        for port, service in self.services.items():
            text = re.sub(rf"127\.0\.0\.1:{port}\b", f"127.0.0.1:{service.port}", text)
        self.services[3002].handler = lambda call: call.reply({"keys": [jwk()]})
        config = json.loads(text)
        del config["listen"]
        config["rate_limit"]["burst"] = 1000
        self.start(config)

    def test_every_row(self):
        for port, names in TABLE.items():
            for name in names.split():
                for method, tail in (("GET", ""), ("PATCH", "/"), ("PURGE", "/a/b?c=d")):
                    path = f"/api/v1/{name}/v1{tail}"
                    self.assertError(self.http.request(method, path), 401, "GW_UNAUTHORIZED")
                    reply = self.http.request(method, path, headers=bearer(roles=["admin"]))
                    call = self.services[port].calls[-1]
                    self.assertEqual(
                        (reply.status_code, call.method, call.target), (200, method, path)
                    )
                self.assertError(self.http.get(f"/api/v1/{name}/v10"), 404, "GW_NOT_FOUND")
        teacher = bearer(roles=["teacher"])
        self.assertError(self.http.get("/api/v1/admin/v1", headers=teacher), 403, "GW_FORBIDDEN")

    def test_public_paths_are_exact_and_carry_no_identity(self):
        forged = {"X-User-Id": "root", "x_user_roles": "admin", "X-Data-Scope": "all"}
        for tail in ("register", "login", "refresh"):
            reply = self.http.post(f"/api/v1/iam/v1/{tail}", headers=forged)
            self.assertEqual(reply.status_code, 200)
            self.assertNotIn(
                "user", str(self.services[3002].calls[-1].headers).replace("User-Agent", "")
            )
        for tail in ("login/x", "loginx", "LOGIN", "login;x"):
            self.assertEqual(self.raw(f"/api/v1/iam/v1/{tail}").status_code, 401, tail)
        for tail in (
            "login/../users",
            "login/%2e%2E/users",
            "login/..;/users",
            "login%2F..%2Fusers",
        ):
            self.assertError(self.raw(f"/api/v1/iam/v1/{tail}"), 400, "GW_BAD_REQUEST")

    def test_readiness(self):
        self.assertEqual(self.http.get("/healthz").status_code, 200)
        replies = [self.threads.submit(self.http.get, "/readyz") for _ in range(8)]
        self.assertEqual({one.result().json()["degraded"] for one in replies}, {False})
        self.assertLess(len(self.services[3008].probes), 3)
        self.services[3008].stop()
        until(lambda: self.http.get("/readyz").json()["degraded"])
        reply = self.http.get("/readyz")
        self.assertEqual((reply.status_code, reply.json()["upstreams"]["ai"]), (200, "down"))
        self.assertNotIn("127.0.0.1", reply.text)
        self.services[3003].stop()
        until(lambda: self.http.get("/readyz").status_code == 503)


class AbsoluteTargets(GatewayCase):
    def setUp(self):
        super().setUp()
        self.service = self.worker()
        self.start_edge(self.service, route={"public": ["/", "/a"]}, jwt=jwt_settings(self.folder))

    def test_it_is_served_as_its_path_with_its_authority_as_host(self):
        named = self.worker()
        authority = f"127.0.0.1:{named.port}"
        for scheme, rest, forwarded in (
            ("http", "/a?b=%2f//", "/a?b=%2f//"),
            ("HTTPS", "", "/"),
            ("http", "?q=/x", "/?q=/x"),
        ):
            self.assertEqual(self.raw(f"{scheme}://{authority}{rest}").status_code, 200)
            call = self.service.calls[-1]
            seen = (
                call.target,
                call.headers["x-forwarded-host"],
                call.headers["x-forwarded-proto"],
            )
            self.assertEqual(seen, (forwarded, authority, "http"))
        self.assertEqual(named.calls, [])

    def test_it_meets_the_same_checks(self):
        for target, status in (
            ("http://127.0.0.1/secret", 401),
            ("http://127.0.0.1/healthz", 200),
            ("http://127.0.0.1/a/../secret", 400),
            ("http://127.0.0.1/a#b", 400),
            ("http://127.0.0.1#b", 400),
            ("http://user:s3cret@127.0.0.1/a", 400),
            ("http:///a", 400),
            ("ftp://127.0.0.1/a", 400),
            ("127.0.0.1:1", 400),
        ):
            reply = self.raw(target)
            self.assertEqual(reply.status_code, status, target)
            self.assertNotIn("s3cret", str(self.gateway.line(reply.headers["x-request-id"])))
        self.assertEqual(self.service.calls, [])


class Limits(GatewayCase):
    def test_rate_limit_by_address(self):
        self.start_edge(self.worker(), rate_limit={"per_second": 0.01, "burst": 2})

        def get(chain):
            return self.http.get("/x", headers={"X-Forwarded-For": chain})

        forms = ["2001:db8::1", "made-up, [2001:db8::2]:443, 127.0.0.1", "2001:db8::3"]
        replies = [get(form) for form in forms]
        self.assertEqual([one.status_code for one in replies], [200, 200, 429])
        self.assertError(replies[-1], 429, "GW_RATE_LIMITED")
        wait = replies[-1].json()["error"]["retry_after"]
        self.assertEqual(
            (wait in range(90, 101), replies[-1].headers["retry-after"]), (True, str(wait))
        )
        self.assertEqual(get("2001:db8:0:1::1").status_code, 200)
        self.assertEqual({self.http.get("/healthz").status_code for _ in range(4)}, {200})
        self.reload(trusted_proxies=[])
        self.assertEqual([get(f"192.0.2.{n}").status_code for n in range(3)], [200, 200, 429])

    def test_rate_limit_by_user(self):
        route = {"rate_limit": {"per_second": 0.01, "burst": 1, "by": "user"}}
        self.start_edge(self.worker(), route=route, jwt=jwt_settings(self.folder))
        statuses = [self.http.get("/x", headers=bearer(sub=user)).status_code for user in "aba"]
        self.assertEqual(statuses, [200, 200, 429])

    def test_a_group_shares_one_breaker(self):
        failing, healthy = self.worker(lambda call: call.reply(b"theirs", 500)), self.worker()
        breaker = {"min_requests": 3, "open_seconds": 1, "group": "edu"}
        workers = {"a": failing, "b": healthy}
        upstreams = {
            name: {"workers": [one.url], "breaker": breaker} for name, one in workers.items()
        }
        self.start(
            {"upstreams": upstreams, "routes": [{"prefix": f"/{n}", "upstream": n} for n in "ab"]}
        )
        self.assertEqual([self.http.get("/a").content for _ in range(3)], [b"theirs"] * 3)
        reply = self.http.get("/b")
        self.assertError(reply, 503, "GW_CIRCUIT_OPEN")
        self.assertEqual((reply.json()["error"]["retry_after"], healthy.calls), (1, []))
        until(lambda: self.http.get("/b").status_code == 200)
        self.assertEqual(self.http.get("/a").status_code, 500)

    def test_what_may_have_been_received_is_not_sent_again(self):
        def close_when_reused(call):
            reused = any(one.connection is call.connection for one in worker.calls[:-1])
            call.hang_up() if reused else call.reply(b"no", 401)

        worker = self.worker(close_when_reused)
        self.start_edge(worker, {"dispatch": {"request_timeout_seconds": 0.5}})
        self.assertEqual([self.http.get("/x").content for _ in range(2)], [b"no"] * 2)
        self.assertError(self.post(), 503, "GW_UPSTREAM_UNAVAILABLE")
        self.assertEqual([call.method for call in worker.calls], ["GET"] * 3 + ["POST"])
        worker.handler = Call.wait_for_close
        self.assertError(self.post(), 504, "GW_UPSTREAM_TIMEOUT")
        self.assertError(self.post(b"x" * (10 << 20) + b"x"), 413, "GW_REQUEST_TOO_LARGE")

    def test_a_refused_connection_goes_to_the_next_worker(self):
        dead, alive = self.worker(), self.worker()
        dead.stop()
        self.start_edge(alive, {"workers": [dead.url, alive.url]})
        self.assertEqual([self.post().status_code for _ in range(4)], [200] * 4)

    def test_an_unexpected_exception_is_logged_under_the_request_id(self):
        script = (
            "import runpy, sys, hairproxy.drivers.headers as headers;"
            "del headers.Translation.for_worker;"
            "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
        )
        config = {"upstreams": {"default": self.worker().url}, "routes": [{"prefix": "/"}]}
        gateway = self.run_process(
            Gateway(config, self.folder, prefix=[sys.executable, "-c", script])
        )
        reply = httpx.get(gateway.url, headers={"X-Request-Id": "find-me"})
        self.assertError(reply, 500, "GW_INTERNAL_ERROR")
        self.assertNotIn("for_worker", reply.text)
        until(lambda: re.search(r"(?s)request find-me failed.*for_worker", gateway.log))


class Cors(GatewayCase):
    def test_in_a_browser(self):
        def page(call):
            call.reply(b"<title>page</title>", kind="text/html")

        def job(call):
            own = [("Access-Control-Allow-Origin", "*"), ("Vary", "Accept")]
            call.reply(envelope({"x_base64": b64(picture())}), headers=own)

        allowed, other, worker = self.worker(page), self.worker(page), self.worker(job)
        cors = {"origins": [allowed.url + "/"], "credentials": True}
        limit = {"per_second": 0.01, "burst": 2}
        self.start_pool(worker, cors=cors, jwt=jwt_settings(self.folder), rate_limit=limit)
        browser = chromium(self.folder)
        self.addCleanup(browser.quit)

        def fetch(url, **options):
            script = """return fetch(arguments[0], {credentials: "include", ...arguments[1]}).then(
                async (r) => [r.status, r.headers.get("retry-after"), await r.text()],
                () => "blocked")"""
            return browser.execute_script(script, url, options)

        browser.get(allowed.url)
        url = self.gateway.url + GROW
        status, _, text = fetch(url, method="PUT", headers=bearer(), body="photo")
        self.assertEqual((status, fetch(image := json.loads(text)["data"]["x_url"])[0]), (200, 200))
        self.assertEqual(fetch(url)[0], 401)
        status, wait, _ = fetch(url, method="PUT", headers=bearer())
        self.assertEqual((status, wait.isdigit()), (429, True))
        browser.get(other.url)
        self.assertEqual({fetch(image), fetch(url, method="PUT", headers=bearer())}, {"blocked"})
        self.assertEqual(len(worker.calls), 1)
        self.assertEqual(self.http.get(image).headers.get_list("vary"), ["Origin"])
