"""API keys, on a real gateway."""

import json

from tests.support.case import GatewayCase
from tests.support.customers import ACME, ASYNC, BOLT, KEYS, clients
from tests.support.processes import until
from tests.support.workers import Gate


class Keys(GatewayCase):
    def test_the_printed_key_opens_routes_by_the_printed_entry(self):
        key, entry = self.cli("key", "Café = 1").stdout.splitlines()
        self.assertNotIn(key, entry)
        worker = self.worker()
        self.start_gpu(worker, **json.loads(entry))
        self.assertError(self.post(), 401, "GW_UNAUTHORIZED")
        self.assertError(self.post(headers=ACME), 401, "GW_INVALID_TOKEN")
        for headers in ({"Authorization": f"bearer {key}"}, {"X-Api-Key": key}):
            reply = self.post(headers=headers | {"X-User-Id": "other"})
            self.assertEqual(self.gateway.line(reply.headers["x-request-id"])["caller"], "Café = 1")
            told = worker.calls[-1].headers.get_all("x-user-id")
            self.assertEqual(told, ["client:Caf%C3%A9%20=%201"])

    def test_a_key_reaches_no_worker_log_or_store(self):
        key, gate = KEYS["acme"], Gate()
        worker = self.worker(gate)
        routes = [
            {"prefix": "/"},
            {"prefix": "/open", "public": True},
            {"prefix": "/query", "token_in_query": True},
        ]
        self.start_pool(worker, routes=routes, clients=clients(), jobs={})
        everywhere = [*ACME.items(), ("X-Api-Key", key), ("x-api-key", key), ("x_api_key", key)]
        for path in ("/a", "/open", "/query"):
            target = f"{path}?access_token={key}&x=1"
            reply = self.post(path=target, headers=[*everywhere, *ASYNC.items()])
            self.assertEqual(reply.status_code, 202)
        self.assertEqual(
            self.post(path=f"/query?access_token={key}", headers=ASYNC).status_code, 202
        )
        self.assertEqual(self.post(path=f"/a?access_token={key}").status_code, 401)
        kept = [path.read_bytes() for path in (self.folder / "state").iterdir()]
        gate.open()
        until(lambda: len(worker.calls) == 4)
        sent = [f"{call.target} {call.headers}" for call in worker.calls]
        self.assertNotIn(key, f"{kept} {sent} {self.gateway.log}")
        self.assertEqual(worker.calls[0].target, "/a?x=1")

    def test_a_client_is_not_the_user_of_its_name(self):
        def token(user):
            return {"Authorization": f"Bearer {self.cli('token', '--sub', user).stdout.strip()}"}

        user, lookalike, worker = token("acme"), token("client:acme"), self.worker()
        jwt = {"public_key_file": str(next((self.folder / "keys").glob("*pub*")))}
        self.start_gpu(worker, clients=clients(), jwt=jwt, jobs={})
        callers = [ACME, user, lookalike, BOLT]
        keyed = ASYNC | {"Idempotency-Key": "same"}
        jobs = [self.post(headers=one | keyed).headers["location"] for one in callers]
        for owner, job in zip(callers, jobs, strict=True):
            seen = [self.http.get(job, headers=one).status_code for one in callers]
            self.assertEqual(seen, [200 if one is owner else 404 for one in callers])
        self.assertEqual(self.http.get(jobs[0]).status_code, 401)
        until(lambda: len(worker.calls) == 4)
        told = {call.headers["x-user-id"] for call in worker.calls}
        self.assertEqual(told, {"client:acme", "acme", "user:client:acme", "client:bolt"})
        self.post(headers={"X-Api-Key": KEYS["bolt"], "Authorization": "Bearer un.checked.jwt"})
        self.assertNotIn("authorization", worker.calls[-1].headers)

    def test_roles_and_a_rate_limit_of_its_own(self):
        own = {"roles": ["studio"], "rate_limit": {"per_second": 0.001, "burst": 3}}
        common = {"per_second": 0.001, "burst": 1}
        route = {"roles": ["studio"]}
        self.start_edge(self.worker(), route=route, clients=clients(acme=own), rate_limit=common)
        for headers, statuses in ((BOLT, [403, 429]), (ACME, [200, 200, 200, 429])):
            self.assertEqual([self.post(headers=headers).status_code for _ in statuses], statuses)

    def test_a_reload_revokes_one_key_of_a_list_with_all_that_it_has_open(self):
        def stream(call):
            call.start(headers=[("Transfer-Encoding", "chunked")], kind="text/event-stream")
            call.chunk(b"data: 1\n\n")
            call.wait_for_close()

        new = "sk-a-newer-key-of-acme"
        both = clients(acme={"key": [new, KEYS["acme"]]})
        self.start_gpu(self.worker(stream), clients=both, jobs={}, route={"websocket": False})
        head = f"HTTP/1.1\r\nHost: h\r\nX-Api-Key: {KEYS['acme']}\r\n\r\n"
        streaming = self.connect(f"GET /stream {head}".encode())
        streaming.recv(1)
        job = self.post(headers=ACME | ASYNC).headers["location"]
        events = self.connect(f"GET {job}/events {head}".encode())
        events.recv(1)
        waiting = self.queue(b"", headers=ACME)
        self.reload(clients=clients(acme={"key": new}))
        self.assertError(waiting.result(), 401, "GW_INVALID_TOKEN")
        for connection in (streaming, events):
            with self.assertRaises(ConnectionResetError):
                while connection.recv(1 << 16):
                    pass
        self.assertEqual(self.http.get(job, headers=ACME).status_code, 401)
        self.assertEqual(self.http.get(job, headers={"X-Api-Key": new}).status_code, 200)
