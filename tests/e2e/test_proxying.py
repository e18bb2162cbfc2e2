"""What passes unchanged, streams, tunnels and TLS."""

import json
import os
import socket
import ssl
import sys
import threading
import time

import httpx
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.support.case import GROW, GatewayCase, post_head, read_reply, read_to_close
from tests.support.keys import Authority, bearer, jwt_settings
from tests.support.processes import Process, free_port, until
from tests.support.sdks import openai_client
from tests.support.workers import Gate, b64, envelope, picture

CHUNKED = [("Transfer-Encoding", "chunked")]
# The documented differences.
ADDED_TO_REQUESTS = {
    "X-Forwarded-For",
    "X-Forwarded-Host",
    "X-Forwarded-Proto",
    "X-Request-Id",
    "Traceparent",
}
OF_THE_CONNECTION = {"connection", "transfer-encoding", "date", "x-request-id"}


class Transparency(GatewayCase):
    def test_httpbin_looks_the_same_through_the_gateway(self):
        port = free_port()
        command = [sys.executable, "-m", "flask", "--app", "httpbin:app", "run", "--port", port]
        httpbin = self.run_process(Process(command, self.folder, port))
        self.start_edge(httpbin, {"preserve_host": True, "breaker": False})

        def view(base, method, path, options):
            headers = {"Host": "same.test", **options.get("headers", {})}
            reply = self.http.request(method, base + path, **{**options, "headers": headers})
            self.http.cookies.clear()
            kept = [one for one in reply.headers.multi_items() if one[0] not in OF_THE_CONNECTION]
            kept.sort(key=lambda header: header[0])
            if (
                reply.content.startswith(b"{")
                and b'"headers"' in reply.content
                and "stream" not in path
            ):
                body = reply.json()
                for name in ADDED_TO_REQUESTS | {"Connection"}:
                    body["headers"].pop(name, None)
                return reply.status_code, [one for one in kept if one[0] != "content-length"], body
            return reply.status_code, kept, reply.content

        gets = (
            "/get?a=1&a=2&b=&c[]=%2F+x /anything/a;b=c/{d} /headers /gzip /deflate /brotli /xml"
            " /encoding/utf8 /image/png /bytes/100000?seed=1 /stream-bytes/100000?seed=1 /range/50"
            " /status/204 /status/304 /status/401 /status/418 /status/500 /status/503 /missing"
            " /cookies/set?a=1&b=2 /cookies /redirect/2 /absolute-redirect/1 /basic-auth/u/p"
            " /response-headers?x=1&x=2 /redirect-to?url=http://elsewhere.test/ /etag/e"
        )
        cases = [("GET", path, {}) for path in gets.split()]
        cases += [
            ("HEAD", "/bytes/100?seed=1", {}),
            ("GET", "/range/50", {"headers": {"Range": "bytes=3-9"}}),
            ("GET", "/etag/e", {"headers": {"If-None-Match": "e"}}),
            ("POST", "/post", {"data": {"a": "é"}}),
            ("POST", "/post", {}),
            ("PUT", "/put", {"content": os.urandom(300_000)}),
            ("PATCH", "/patch", {"json": {"a": [1.10]}}),
            ("DELETE", "/delete", {"headers": {"Cookie": "mine=1"}}),
        ]
        for case in cases:
            self.assertEqual(view(self.gateway.url, *case), view(httpbin.url, *case), case[:2])

    def test_targets_and_headers_keep_their_bytes(self):
        def job(call):
            headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "odd")]
            hops = [("Connection", "x-hop"), ("X-Hop", "1"), ("Keep-Alive", "timeout=9")]
            call.reply(b"\x1f\x8b", headers=headers + hops, kind=None)

        worker = self.worker(job)
        self.start_edge(worker, trusted_proxies=[])
        sent = (
            "X-Twice: 1\r\nX-Twice: 2\r\nX-Latin: \xe9\r\nConnection: x-hop, x-forwarded-for\r\n"
            "X-Hop: 1\r\nTE: trailers\r\nX-Forwarded-For: 192.0.2.1\r\nX-Forwarded-Host: forged\r\n"
            "Forwarded: for=x\r\n"
        )
        for target in ("/a%2Fb;c=d/+[]{}|?x=&y&z=%zz+[]", "//a//b/?", "/\xc3\xa9/%ff", "/a\\b"):
            reply = self.raw(target, "made-up", sent)
            self.assertEqual(
                (worker.calls[-1].method, worker.calls[-1].target), ("made-up", target)
            )
        got = [
            one
            for one in worker.calls[-1].headers.items()
            if one[0] not in ("X-Request-Id", "traceparent")
        ]
        expected = [("Host", f"127.0.0.1:{worker.port}"), ("X-Twice", "1"), ("X-Twice", "2")]
        expected += [
            ("X-Latin", "\xe9"),
            ("X-Forwarded-For", "127.0.0.1"),
            ("X-Forwarded-Proto", "http"),
        ]
        self.assertEqual(got, [*expected, ("X-Forwarded-Host", "gateway.test")])
        self.assertEqual(
            (reply.headers.get_list("set-cookie"), reply.content), (["a=1", "b=2"], b"\x1f\x8b")
        )
        names = {"set-cookie", "content-encoding", "content-length", "date", "x-request-id"}
        self.assertEqual(set(reply.headers), names)

    def test_a_trusted_proxys_headers_are_kept(self):
        worker = self.worker()
        self.start_edge(worker)
        self.raw("/", headers="X-Forwarded-For: 192.0.2.1\r\nX-Forwarded-Proto: https\r\n")
        got = worker.calls[0].headers
        self.assertEqual(
            (got["x-forwarded-for"], got["x-forwarded-proto"]), ("192.0.2.1, 127.0.0.1", "https")
        )

    def test_a_location_that_names_the_worker_is_rewritten(self):
        worker = self.worker(
            lambda call: call.reply(status=302, headers=[("Location", call.headers["to"])])
        )
        self.start_edge(worker, route={"prefix": "/app", "strip_prefix": True})
        for location, expected in (
            (f"{worker.url}/next?a=b", "http://gateway.test/app/next?a=b"),
            ("/next", "/app/next"),
            ("next", "next"),
            (f"{worker.url}0/next", f"{worker.url}0/next"),
        ):
            self.assertEqual(
                self.raw("/app?q", headers=f"To: {location}\r\n").headers["location"], expected
            )
        self.assertEqual([call.target for call in worker.calls], ["/?q"] * 4)

    def test_http_10_pipelining_chunks_and_continue(self):
        def echo(call):
            call.send(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
            call.start(headers=CHUNKED)
            call.chunk(b"<" + call.body)
            time.sleep(0.02)
            call.chunk(b">")
            call.chunk(b"")

        self.start_edge(self.worker(echo))
        old = read_to_close(self.connect(b"GET / HTTP/1.0\r\n\r\n"))
        self.assertTrue(old.endswith(b"\r\n\r\n<>") and b"chunked" not in old, old)
        chunked = b"POST / HTTP/1.1\r\nHost: h\r\nUpgrade: h2c\r\nConnection: Upgrade\r\n"
        chunked += b"Transfer-Encoding: chunked\r\n\r\n"
        last = post_head(1, more="Connection: close\r\n") + b"3"
        sent = post_head(1) + b"1" + chunked + b"5;x=y\r\n2\r\n\r\n\r\n0\r\nT: v\r\n\r\n" + last
        self.assertRegex(read_to_close(self.connect(sent)), rb"(?s)<1.*<2\r\n\r\n.*<3")
        asking = self.connect(post_head(2, more="Expect: 100-continue\r\n"))
        self.assertEqual(asking.recv(100), b"HTTP/1.1 100 Continue\r\n\r\n")
        asking.sendall(b"ok")
        self.assertEqual(read_reply(asking).content, b"<ok>")

    def test_an_early_refusal_by_the_worker_reaches_the_client(self):
        def refuse(call):
            call.reply(envelope(code=1002), 413)
            call.hang_up() if len(worker.calls) % 2 else time.sleep(1)
            call.hang_up()

        worker = self.worker(refuse, eager=True)
        self.start_pool(worker)
        for _ in range(6):
            self.assertEqual(self.post(b"x" * 30_000_000).json()["code"], 1002)


class Streams(GatewayCase):
    def test_events_with_the_openai_client_outlast_the_timeout(self):
        seen = threading.Semaphore(0)

        def events(call):
            call.start(headers=CHUNKED, kind="text/event-stream")
            for word in "abcdef":
                event = {"choices": [{"index": 0, "delta": {"content": word}}]}
                call.chunk(f"data: {json.dumps(event)}\n\n".encode())
                seen.acquire(timeout=10)  # The next goes only once this one has arrived.
                time.sleep(0.3)
            call.chunk(b"data: [DONE]\n\n")
            call.chunk(b"")

        dispatch = {"request_timeout_seconds": 1.5, "per_worker_concurrency": 1}
        self.start_edge(self.worker(events), {"dispatch": dispatch}, {"offload": "openai"})
        words = ""
        with openai_client(base_url=self.gateway.url, max_retries=0) as client:
            for event in client.chat.completions.create(model="m", messages=[], stream=True):
                words += event.choices[0].delta.content
                self.assertEqual(self.health()["workers_busy"], 1)
                seen.release()
        self.assertEqual(words, "abcdef")

    def test_a_cut_or_silent_reply_never_looks_whole(self):
        def cut(call):
            call.start(headers=CHUNKED if "chunked" in call.target else [("Content-Length", 99)])
            call.chunk(b"part")
            call.wait_for_close() if "silent" in call.target else time.sleep(0.1)
            call.hang_up()

        self.start_edge(self.worker(cut), {"dispatch": {"request_timeout_seconds": 0.5}})
        for path in ("/chunked", "/sized", "/chunked/silent"):
            with self.assertRaises(httpx.RemoteProtocolError):
                self.http.get(path, headers={"X-Request-Id": path})
            self.assertEqual(self.gateway.line(path)["outcome"], "reply_cut")
        with self.assertRaises(ConnectionResetError):
            read_to_close(self.connect(b"GET /chunked HTTP/1.0\r\n\r\n"))

    def test_a_reply_that_ends_with_its_connection(self):
        self.start_edge(self.worker(lambda call: (call.start(), call.send(b"all"), call.hang_up())))
        self.assertEqual(self.http.get("/").content, b"all")

    def test_a_stalled_reader_costs_little_and_is_dropped(self):
        ended = threading.Event()

        def flood(call):
            call.start(headers=[("Content-Length", 200 << 20)])
            try:
                for _ in range(200):
                    call.send(bytes(1 << 20))
            finally:
                ended.set()

        self.forked = False
        self.start_edge(self.worker(flood), limits={"write_idle_seconds": 1})
        before = self.gateway.peak_megabytes()
        self.connect(b"GET / HTTP/1.1\r\nHost: h\r\nX-Request-Id: stalled\r\n\r\n")
        self.assertTrue(ended.wait(20))
        self.assertEqual(self.gateway.line("stalled")["outcome"], "client_gone")
        with self.http.stream("GET", "/") as reply:
            self.assertEqual(sum(map(len, reply.iter_raw())), 200 << 20)
        self.assertLess(self.gateway.peak_megabytes() - before, 20)


def echo_server(case, tls=None):
    def echo(peer):
        peer.send(peer.request.headers.get("x-user-id", "nobody"))
        for message in peer:
            peer.send(message)

    def pick(_, offered):
        return offered[-1] if offered else None

    server = serve(
        echo, "127.0.0.1", port := free_port(), ssl=tls, select_subprotocol=pick, max_size=None
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    case.addCleanup(server.shutdown)
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    return server


class Tunnels(GatewayCase):
    def test_over_tls_after_auth_and_through_a_reload(self):
        ca, port = Authority(self.folder), free_port()
        upstream = {
            "workers": [echo_server(self, ca.server_context()).url],
            "tls": {"ca_file": ca.file},
        }
        config = {"listen": ca.endpoint(port), "jwt": jwt_settings(self.folder)}
        self.start({**config, "upstreams": {"default": upstream}, "routes": [{"prefix": "/"}]})
        options = {"ssl": ca.client_context(), "max_size": None, "compression": None, "proxy": None}
        with self.assertRaises(InvalidStatus):
            connect(f"wss://127.0.0.1:{port}/", **options)
        with connect(
            f"wss://127.0.0.1:{port}/",
            additional_headers=bearer(),
            subprotocols=["a", "b"],
            **options,
        ) as peer:
            self.assertEqual((peer.subprotocol, peer.recv(10)), ("b", "u1"))
            self.reload(rate_limit={"per_second": 100})
            for message in ("text", os.urandom(8_000_000)):
                peer.send(message)
                self.assertTrue(peer.recv(20) == message)
        self.assertEqual(peer.close_code, 1000)

    def test_a_capped_upstream_tunnels_only_if_told_and_takes_no_slot(self):
        dispatch = {"per_worker_concurrency": 1}
        self.start_edge(echo_server(self), {"dispatch": dispatch}, {"websocket": True})
        url = self.gateway.url.replace("http", "ws")
        with connect(url, proxy=None) as first, connect(url, proxy=None) as second:
            self.assertEqual((first.recv(10), second.recv(10)), ("nobody", "nobody"))
            self.assertEqual(self.health()["workers_busy"], 0)

    def test_a_tunnel_that_the_worker_ended_is_closed_even_if_the_client_stays(self):
        def switch(call):
            call.start(101, [("Connection", "Upgrade"), ("Upgrade", "websocket")], kind=None)
            call.send(call.stream.read(5))
            call.hang_up()

        self.forked = False
        self.start_edge(self.worker(switch))
        before = self.gateway.info.num_fds()
        upgrade = b"GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        self.assertTrue(read_to_close(self.connect(upgrade + b"early")).endswith(b"\r\n\r\nearly"))
        until(lambda: self.gateway.info.num_fds() <= before)

    def test_an_upgrade_header_is_no_way_round_the_queue(self):
        worker = self.worker(gate := Gate())
        self.start_pool(worker, routes=[{"path": "/ws", "websocket": True}])
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        requests = [
            ("GET", GROW, None),
            ("POST", "/ws", None),
            ("GET", "/ws", b"job"),
            ("GET", GROW, None),
        ]
        replies = [
            self.threads.submit(self.http.request, method, path, content=body, headers=upgrade)
            for method, path, body in requests
        ]
        self.until_health(queue_length=3)
        gate.open()
        self.assertEqual([one.result().status_code for one in replies], [200] * 4)
        self.assertEqual(
            (worker.peak, {call.headers["upgrade"] for call in worker.calls}), (1, {None})
        )
        self.assertError(self.http.get("/ws", headers=upgrade), 503, "GW_UPSTREAM_UNAVAILABLE")


class Tls(GatewayCase):
    def test_https_on_both_sides_with_a_client_certificate_and_renewal(self):
        ca, port, image = Authority(self.folder), free_port(), picture(3_000_000)
        context = ca.server_context(ask_client=True)
        worker = self.worker(
            lambda call: call.reply(envelope({"x_base64": b64(call.body)})), context
        )
        key, chain = ca.issue("client")
        tls = {"ca_file": ca.file, "certificate_file": chain, "key_file": key}
        config = {"listen": ca.endpoint(port), "workers": [worker.url], "tls": tls}
        self.start(config, ca.client_context(), port=port)
        url = self.post(image).json()["data"]["x_url"]
        self.assertTrue(url.startswith("https://") and self.http.get(url).content == image)

        def handshake(context):
            with context.wrap_socket(
                socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1"
            ) as one:
                return (
                    one.getpeercert()["serialNumber"],
                    one.selected_alpn_protocol(),
                    one.version(),
                )

        context = ca.client_context()
        context.set_alpn_protocols(["h2", "http/1.1"])
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        serial, *agreed = handshake(context)
        self.assertEqual(agreed, ["http/1.1", "TLSv1.2"])
        ca.issue("gateway")
        self.reload()
        self.assertNotEqual(handshake(context)[0], serial)
        old_hello = bytes.fromhex("160301002d010000290302" + "00" * 32 + "000002002f0100")
        self.assertEqual(self.connect(old_hello).recv(100)[:1], b"\x15")  # An alert for TLS 1.1.

    def test_workers_that_fail_verification_get_nothing(self):
        ca, other = Authority(self.folder), Authority(self.folder, "other")
        workers = [
            self.worker(tls=one) for one in (other.server_context(), ca.server_context("else.test"))
        ]
        self.start_pool(*workers, tls={"ca_file": ca.file}, shared_password="pw")
        self.assertUnavailable(self.post(), "no_worker")
        self.assertEqual([one.probes + one.calls for one in workers], [[], []])
        until(lambda: self.gateway.log.count("TLS: ") == 2, 1, self.gateway.log)
