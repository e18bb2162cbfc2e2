"""Jobs, models, customers and joining, each at its usual size and at ten times that."""

import contextlib
import hashlib
import json
import os
import random
import socket
import sqlite3
import time
from functools import partial

from bench.rig import SMALL, report
from bench.scale import in_background, timed
from bench.worker import CannedWorker
from hairproxy.usage import rows, sqlite
from tests.support.case import ADMIN, GROW, post_head, read_reply
from tests.support.processes import free_port, until

ASYNC = "Prefer: respond-async\r\n"


@contextlib.contextmanager
def pool(rig, workers=None, **config):
    """A gateway with jobs and an admin listener. Its `ask` calls that, and `submit` makes a job."""
    port = free_port()
    admin = {"listen": f"tcp:{port}:interface=127.0.0.1", "token": "test-admin-token"}
    usual = {**rig.pool_config(slots=1), "workers": workers or [rig.worker.url], "jobs": {}}
    usual["dispatch"]["max_queue"] = 100_000
    with (
        rig.hairproxy({**usual, "admin": admin, **config}) as gateway,
        socket.create_connection(("127.0.0.1", gateway.port)) as client,
    ):

        def ask(method, path, **options):
            url = f"http://127.0.0.1:{port}{path}"
            return rig.http.request(method, url, headers=ADMIN, **options).raise_for_status()

        def submit(body=b"x", headers=""):
            client.sendall(post_head(len(body), more=ASYNC + headers) + body)
            return read_reply(client).json()

        gateway.ask, gateway.submit = ask, submit
        yield gateway


def cpu_seconds(gateway):
    return sum(gateway.info.cpu_times()[:2])


@contextlib.contextmanager
def watched(rig, gateway):
    """Yield the times of the small requests that are made meanwhile, which show any stall."""
    times = []
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:

        def probe():
            client.sendall(b"GET /healthz HTTP/1.1\r\nHost: h\r\n\r\n")
            client.recv(4096)

        with in_background(lambda: times.append(timed(probe)), 0.005):
            yield times


def at_sizes(rig, title, unit, sizes, measure):
    """`measure` returns its figure, and the slowest small request beside it."""
    results = rig.interleave({f"{size:,}:": partial(measure, size) for size in sizes})
    for index, about in enumerate(((title, unit), (f"{title}: slowest request beside it", "ms"))):
        report(about[0], {k: [one[index] for one in v] for k, v in results.items()}, about[1])


def event_streams(rig):
    """Each queued job has a stream, and each job that ends moves all that are behind it."""

    def measure(count):
        rig.worker.load(b"{}", job_seconds=0.25)
        with pool(rig) as gateway, contextlib.ExitStack() as stack:
            gateway.ask("POST", "/api/drain", json={"worker": rig.worker.url})
            streams = []
            for _ in range(count):
                path = "/jobs/" + gateway.submit()["events_url"].partition("/jobs/")[2]
                streams.append(socket.create_connection(("127.0.0.1", gateway.port)))
                stack.enter_context(streams[-1])
                streams[-1].sendall(f"GET {path} HTTP/1.1\r\nHost: h\r\n\r\n".encode())
            assert all(b"200 OK" in one.recv(4096) for one in streams)
            before = cpu_seconds(gateway)
            with watched(rig, gateway) as times:
                gateway.ask("POST", "/api/resume", json={"worker": rig.worker.url})
                time.sleep(5)
            assert b'"done"' in streams[0].recv(1 << 16)
            return (cpu_seconds(gateway) - before) / 5 * 100, max(times)

    at_sizes(rig, "event streams, at 4 jobs a second", "% of a core", (500, 5000), measure)


class SwitchingWorker(CannedWorker):
    """A job takes 4 ms if its body differs from the one before it, and otherwise no time."""

    def finish_job(self, connection, body):
        address = connection.getsockname()[0]
        if self.loaded.get(address) != body:
            time.sleep(0.004)
        self.loaded[address] = body
        super().finish_job(connection, body)

    def load(self, *arguments, **options):
        super().load(*arguments, **options)
        self.loaded = {}


def waiting_jobs(rig):
    worker = SwitchingWorker(addresses=4)

    def measure(count):
        dice, routes = random.Random(count), [{"path": GROW, "model_from": "model"}]
        with pool(rig, worker.urls, routes=routes) as gateway:
            for url in worker.urls:
                gateway.ask("POST", "/api/drain", json={"worker": url})
            for _ in range(count):
                caller = f"X-Forwarded-For: 127.1.0.{dice.randrange(20)}\r\n"
                gateway.submit(b'{"model": "%d"}' % dice.randrange(100), caller)
            before, health = cpu_seconds(gateway), f"{gateway.url}/gateway-health"
            with watched(rig, gateway) as times:
                for url in worker.urls:
                    gateway.ask("POST", "/api/resume", json={"worker": url})
                until(lambda: not rig.http.get(health).json()["queue_length"], 300)
            return (cpu_seconds(gateway) - before) / count * 1000, max(times)

    at_sizes(rig, "waiting jobs over 100 models", "ms of CPU each", (1000, 10_000), measure)


def late_model(rig):
    """The time that `model_from` adds to a request whose model comes last."""
    rig.worker.load(b"{}")
    message = json.dumps({"role": "user", "content": 'A "short" line\nof text. ' * 10}).encode()
    form = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    kinds = {
        "one string": lambda size: b'{"photo": "%b", "model": "m"}' % (b"A" * size),
        "many messages": lambda size: (
            b'{"messages": [%b], "model": "m"}' % b",".join([message] * (size // len(message)))
        ),
        "a form": lambda size: (
            form % (b"photo", os.urandom(size)) + form % (b"model", b"m") + b"--b--"
        ),
    }
    routes = [{"path": "/plain"}, {"path": "/routed", "model_from": "model"}]
    workers = [{"url": rig.worker.url, "models": ["m"]}]
    with pool(rig, workers, routes=routes, max_body_bytes=1 << 26) as gateway:

        def measure(make, megabytes):
            body = make(megabytes * 1_000_000)
            kind = "multipart/form-data; boundary=b" if body[:2] == b"--" else "application/json"

            def post(path):
                with socket.create_connection(("127.0.0.1", gateway.port)) as client:
                    client.sendall(post_head(len(body), path, f"Content-Type: {kind}\r\n"))
                    client.sendall(body)
                    assert read_reply(client).status_code == 200

            post("/plain")  # The first of its size pays for fresh memory.
            plain = timed(post, "/plain")
            with watched(rig, gateway) as times:
                added = timed(post, "/routed") - plain
                time.sleep(0.02)
            return added, max(times)

        for name, make in kinds.items():
            at_sizes(
                rig, f"a model after MB of {name}", "ms added", (5, 50), partial(measure, make)
            )


def webhook_backlog(rig):
    """The jobs end while their receiver hangs, and a restart finds them all owed."""

    def measure(count):
        rig.worker.load(b"{}")
        receiver = CannedWorker()
        hooks = {"origins": [receiver.url], "secret": "A" * 32}
        with pool(rig, jobs={"webhooks": hooks}, metrics=True) as gateway:
            receiver.job_seconds = 600
            for number in range(count):
                gateway.submit(headers=f"Webhook-Url: {receiver.url}/hook?order={number}\r\n")
            until(lambda: f"webhooks_pending {count}.0" in gateway.ask("GET", "/metrics").text, 60)
            gateway.kill()
            receiver.job_seconds = 0
            gateway.start()
            with watched(rig, gateway) as times:
                took = timed(until, lambda: receiver.jobs_done >= count, 300)
            return count / took * 1000, max(times)

    at_sizes(rig, "a backlog of webhooks", "sent a second", (1000, 10_000), measure)


def year_of_usage(rig):
    def measure(callers):
        (folder := rig.folder / f"usage-{free_port()}").mkdir()
        today = rows.day_of(time.time())
        with contextlib.closing(sqlite3.connect(folder / "usage.sqlite3")) as db, db:
            db.executescript(sqlite.SETUP)
            days = range(today - 364, today + 1)
            used = [(day, f"c{n}", GROW, 200, 987.6, 800) for day in days for n in range(callers)]
            db.executemany(sqlite.ADD_ROW, used)
        start = time.strftime("%F", time.gmtime(time.time() - 364 * 86400))
        with pool(rig, jobs={"dir": str(folder)}) as gateway, watched(rig, gateway) as times:
            began = time.perf_counter()
            reply = gateway.ask("GET", f"/api/usage?from={start}")
            took = time.perf_counter() - began
        assert len(reply.json()["usage"]) == len(used)
        return took * 1000, max(times)

    at_sizes(rig, "a year of usage, by callers", "ms", (100, 1000), measure)


def many_clients(rig):
    script = """
    local n = 0
    function request()
      n = (n + 1) %% %d
      wrk.headers["X-Api-Key"] = "sk-benchmark-key-" .. n
      return wrk.format()
    end"""

    def rate(count):
        hashes = (hashlib.sha256(b"sk-benchmark-key-%d" % n).hexdigest() for n in range(count))
        clients = {f"c{n}": {"key": {"sha256": one}} for n, one in enumerate(hashes)}
        with rig.hairproxy({**rig.edge_config(), "clients": clients}) as gateway:
            return rig.wrk(gateway.url + SMALL, 16, script % count).rate

    measures = {f"{n:,}:": partial(rate, n) for n in (10, 10_000)}
    report("small requests, by clients with keys", rig.interleave(measures), "req/s")


def joins(rig):
    """Each joins, is probed and leaves, while 20 stay."""
    worker = CannedWorker(addresses=21)

    def measure(count):
        upstreams = {"gpu": {"join": {"token": "unused", "ttl_seconds": 600}, "health_check": {}}}
        with pool(rig, upstreams=upstreams) as gateway, watched(rig, gateway) as times:
            tell = partial(gateway.ask, path="/api/upstreams/gpu/workers")
            for url in worker.urls[1:]:
                tell("PUT", json={"url": url})
            before = cpu_seconds(gateway)
            for number in range(count):
                for method in ("PUT", "DELETE"):
                    tell(method, json={"url": f"{worker.url}/{number}"})
            megabytes[f"{count:,}:"] = [gateway.peak_megabytes()]
            return (cpu_seconds(gateway) - before) / count * 1000, max(times)

    megabytes = {}
    at_sizes(rig, "workers that join and leave", "ms of CPU each", (1000, 10_000), measure)
    report("workers that join and leave: peak memory", megabytes, "MB")


WORKLOADS = [
    event_streams,
    waiting_jobs,
    late_model,
    webhook_backlog,
    year_of_usage,
    many_clients,
    joins,
]
