"""Routes, tokens, rate limits, breakers, CORS, probes, metrics and tracing."""

import json
import subprocess
import sys
import time
from urllib.parse import parse_qs, urlsplit

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.case import GROW, GatewayCase
from tests.support.keys import Authority, bearer, jwk, jwt_settings, token
from tests.support.processes import BIN, ROOT, Gateway, Process, free_port, until
from tests.support.servers import chromium, program
from tests.support.workers import Call, Gate, b64, envelope, picture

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
            text = text.replace(f"127.0.0.1:{port}", f"127.0.0.1:{service.port}")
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


class Tokens(GatewayCase):
    def start_with_key_set(self, **settings):
        self.keys = [jwk()]
        self.issuer = self.worker(lambda call: call.reply({"keys": self.keys}))
        self.service = self.worker()
        self.start_edge(self.service, jwt={"jwks_url": f"{self.issuer.url}/keys", **settings})

    def status(self, *arguments, **claims):
        return self.http.get("/x", headers=bearer(*arguments, **claims)).status_code

    def test_identity_headers(self):
        self.start_with_key_set()
        headers = bearer(sub="张 100%\r\n", roles=["a,b", "c"], data_scope="school:1")
        self.http.get("/x", headers={**headers, "x-user-id": "root", "Connection": "x-user-roles"})
        got = self.service.calls[-1].headers
        self.assertEqual(got.get_all("x-user-id"), ["%E5%BC%A0%20100%25%0D%0A"])
        self.assertEqual((got["x-user-roles"], got["x-data-scope"]), ("a%2Cb,c", "school:1"))
        self.assertError(self.http.get("/x", headers=bearer(exp=1)), 401, "GW_INVALID_TOKEN")
        self.assertError(self.http.get("/x", headers=bearer(sub=None)), 401, "GW_INVALID_CLAIMS")
        self.assertNotIn(headers["Authorization"][-30:], self.gateway.log)

    def test_an_unknown_kid_forces_one_shared_refresh(self):
        self.start_with_key_set()
        self.assertEqual(self.status(), 200)
        self.keys = [jwk("second")]
        remembered = bearer()
        self.http.get("/x", headers=remembered)
        self.issuer.handler = gate = Gate(self.issuer.handler)
        bearer("second")
        waiting = [self.threads.submit(self.status, "second") for _ in range(10)]
        until(lambda: len(self.issuer.calls) == 2)
        gate.open()
        self.assertEqual([one.result() for one in waiting], [200] * 10)
        self.assertEqual(self.http.get("/x", headers=remembered).status_code, 401)
        self.assertEqual({self.status(kid=f"made-up-{n}") for n in range(5)}, {401})
        self.assertEqual(len(self.issuer.calls), 2)

    def test_old_keys_last_one_more_period(self):
        self.start_with_key_set(cache_seconds=1.5)
        self.issuer.stop()
        until(lambda: "cannot use the key set" in self.gateway.log)
        self.assertEqual(self.status(), 200)
        until(lambda: self.status() == 503)
        reply = self.http.get("/x", headers=bearer())
        self.assertError(reply, 503, "GW_AUTH_UNAVAILABLE")
        self.assertIn("retry-after", reply.headers)
        self.issuer.start()
        until(lambda: self.status() == 200)

    def test_no_start_without_keys(self):
        issuer = self.worker(lambda call: call.reply(status=302, headers=[("Location", "/other")]))
        config = {"workers": [issuer.url], "jwt": {"jwks_url": f"{issuer.url}/keys"}}
        gateway = Gateway(config, self.folder).start(wait=False)
        self.assertEqual(gateway.child.wait(60), 1)
        self.assertIn(f"{issuer.url}/keys: it answers 302", gateway.log)
        self.assertNotIn("Traceback", gateway.log)

    def test_stray_slashes_and_spaces_change_nothing(self):
        issuer = self.worker(
            lambda call: call.reply({"keys": [jwk()]}, 200 if call.target == "/keys" else 404)
        )
        settings = {"jwks_url": f" {issuer.url}/keys/", "issuer": f"{issuer.url}/ "}
        self.start_edge(self.worker(), route={"roles": [" admin"]}, jwt=settings)
        self.assertEqual(self.status(iss=issuer.url, roles=["admin"]), 200)

    def test_a_key_set_over_https(self):
        ca = Authority(self.folder)
        issuer = self.worker(
            lambda call: call.reply({"keys": [jwk()]}), ca.server_context("localhost")
        )
        url = f"https://localhost:{issuer.port}/keys"
        settings = {"jwks_url": url, "ca_file": ca.file, "issuer": "me", "audience": False}
        self.start_edge(self.worker(), jwt=settings)
        self.assertEqual((self.status(iss="me"), self.status(iss="other")), (200, 401))

    def test_a_real_oidc_server(self):
        port = free_port()
        provider = self.run_process(
            Process([BIN / "oidc-provider-mock", "--port", port], self.folder, port)
        )
        origin = f"http://localhost:{provider.port}"
        about = httpx.get(f"{origin}/.well-known/openid-configuration").json()
        httpx.put(f"{origin}/users/pupil-7", json={"roles": ["student"]})
        client = {"client_id": "app", "redirect_uri": "http://127.0.0.1/back"}
        asked = {**client, "response_type": "code", "scope": "openid"}
        granted = httpx.post(about["authorization_endpoint"], params=asked, data={"sub": "pupil-7"})
        code = parse_qs(urlsplit(granted.headers["location"]).query)["code"][0]
        form = {**client, "grant_type": "authorization_code", "code": code}
        tokens = httpx.post(about["token_endpoint"], data=form, auth=("app", "secret")).json()
        service = self.worker()
        settings = {"jwks_url": about["jwks_uri"], "issuer": about["issuer"], "audience": "app"}
        self.start_edge(service, route={"roles": ["student"]}, jwt=settings)
        reply = self.http.get("/x", headers={"Authorization": f"Bearer {tokens['id_token']}"})
        self.assertEqual(
            (reply.status_code, service.calls[0].headers["x-user-id"]), (200, "pupil-7")
        )

    def test_the_token_command_works_on_gpu_routes(self):
        signed = self.cli("token", "--sub", "dev", "--roles", "a,b").stdout.strip()
        worker = self.worker()
        self.start_pool(worker, jwt={"public_key_file": "keys/public.pem"})
        self.assertEqual((self.post().status_code, self.post().json()["code"]), (401, 1007))
        self.assertEqual(self.post(headers={"Authorization": f"bearer  {signed}"}).status_code, 200)
        self.assertEqual(worker.calls[0].headers["x-user-roles"], "a,b")
        self.assertEqual((self.folder / "keys/private.pem").stat().st_mode & 0o777, 0o600)

    def test_a_role_that_a_route_names_is_not_split(self):
        routes = [{"path": "/both", "roles": ["a,b"]}, {"path": "/one", "roles": ["b"]}]
        self.start_pool(self.worker(), routes=routes, jwt=jwt_settings(self.folder))
        statuses = [
            self.http.get(path, headers=bearer(roles=roles)).status_code
            for path, roles in (("/both", "a,b"), ("/one", "a,b"), ("/one", "c,b"))
        ]
        self.assertEqual(statuses, [200, 403, 200])

    def test_a_token_in_the_query_is_kept_nowhere(self):
        worker, tokens = self.worker(), [token(jti="first"), token(jti="renewed")]
        routes = [{"path": "/run", "token_in_query": True}]
        self.start_pool(worker, routes=routes, jwt=jwt_settings(self.folder), jobs={})
        for one in tokens:
            reply = self.post(path=f"/run?access_token={one}&a=1", headers={"Idempotency-Key": "k"})
        self.assertEqual(reply.headers["idempotent-replayed"], "true")
        self.assertEqual([call.target for call in worker.calls], ["/run?a=1"])
        self.gateway.stop()
        kept = b"".join(path.read_bytes() for path in self.folder.rglob("*") if path.is_file())
        self.assertIn(b"/run", (self.folder / "state/jobs.sqlite3").read_bytes())
        for one in tokens:
            self.assertNotIn(one[-30:], kept.decode("latin-1") + str(worker.calls[0].headers))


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
        self.assertRegex(gateway.log, r"(?s)request find-me failed.*for_worker")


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


class Telemetry(GatewayCase):
    def test_metrics(self):
        promtool = program("promtool")
        worker = self.worker(lambda call: call.reply(envelope({"x_base64": b64(picture(84))})))
        limit = {"per_second": 0.01, "burst": 2}
        self.start_pool(worker, metrics=True, jwt=jwt_settings(self.folder), rate_limit=limit)
        for headers in (bearer(sub="someone"), {}, {}):
            self.post(headers=headers)
        self.http.request("MADEUP", "/made/up")
        text = self.http.get("/metrics").text
        for sample in (
            f'requests_total{{method="POST",outcome="ok",route="{GROW}",status="200"}} 1.0',
            'auth_failures_total{reason="no_token"} 1.0',
            f'rate_limited_total{{route="{GROW}"}} 1.0',
            'queue_wait_seconds_count{upstream="default"} 1.0',
            'upstream_duration_seconds_count{upstream="default"} 1.0',
            'workers_up{upstream="default"} 1.0',
            "images_stored_total 1.0",
            "image_stored_bytes_total 100.0",
        ):
            self.assertIn(f"hairproxy_{sample}\n", text)
        self.assertIn("process_resident_memory_bytes", text)
        self.assertNotRegex(text.lower(), r"127\.0|someone|made")
        checked = subprocess.run(
            [promtool, "check", "metrics"], input=text, capture_output=True, text=True
        )
        self.assertEqual(checked.returncode, 0, checked.stderr)
        for name in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "X-Forwarded-Proto"):
            self.assertEqual(
                self.http.get("/metrics", headers={name: "127.0.0.1"}).status_code, 404
            )

    def test_request_ids_and_trace_context(self):
        worker = self.worker()
        self.start_edge(worker)
        parent = f"00-{'a' * 32}-{'b' * 16}-01"
        sent = {"X-Request-Id": "mine-1", "traceparent": parent, "tracestate": "k=v"}
        self.assertEqual(self.http.get("/x", headers=sent).headers["x-request-id"], "mine-1")
        self.assertEqual({name: worker.calls[-1].headers[name] for name in sent}, sent)
        self.assertEqual(self.gateway.line("mine-1")["trace_id"], "a" * 32)
        sent |= {"X-Request-Id": 'a "b', "traceparent": parent.replace("a", "0")}
        given = self.http.get("/x", headers=sent).headers["x-request-id"]
        got = worker.calls[-1].headers
        self.assertRegex(given, r"^[0-9a-f-]{36}$")
        self.assertEqual((got["x-request-id"], got["tracestate"]), (given, None))
        self.assertRegex(got["traceparent"], r"^00-(?!0{32})[0-9a-f]{32}-[0-9a-f]{16}-01$")

    def test_spans_are_exported(self):
        collector = self.worker(lambda call: call.reply(b"", kind="application/x-protobuf"))
        bad = self.worker(lambda call: call.reply(status=500))
        good = self.worker(lambda call: (time.sleep(0.05), call.reply()))
        self.start_pool(bad, good, tracing={"otlp_endpoint": collector.url, "sample_ratio": 0})
        self.until_health(workers_online=2)
        self.post(headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
        self.gateway.stop()
        self.assertEqual({call.target for call in collector.calls}, {"/v1/traces"})
        batches = [ExportTraceServiceRequest.FromString(call.body) for call in collector.calls]
        spans = [span for one in batches for span in one.resource_spans[0].scope_spans[0].spans]
        self.assertEqual([span.name for span in spans], ["queue wait", "attempt"] * 2 + ["request"])
        *children, request = spans
        self.assertEqual({span.trace_id.hex() for span in spans}, {"a" * 32})
        self.assertEqual({span.parent_span_id for span in children}, {request.span_id})
        self.assertEqual(request.parent_span_id.hex(), "b" * 16)
        self.assertIn(children[-1].span_id.hex(), good.calls[0].headers["traceparent"])
        self.assertApproximates(request.end_time_unix_nano / 1e9, time.time(), 60)
