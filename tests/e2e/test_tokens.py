"""Tokens, the keys that check them, and the identity that a worker is given."""

from urllib.parse import parse_qs, urlsplit

import httpx

from tests.support.case import GatewayCase
from tests.support.keys import Authority, bearer, jwk, jwt_settings, token
from tests.support.processes import BIN, Gateway, Process, free_port, until
from tests.support.workers import Gate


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
