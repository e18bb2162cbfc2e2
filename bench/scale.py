"""The cost of many of anything: tokens, routes, workers, waiters, addresses, files, instances."""

import contextlib
import os
import signal
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.beside_peers import USUAL_BYTES
from bench.rig import SMALL, report
from bench.worker import CannedWorker, images_reply
from hairproxy.images.names import OURS, new_name
from hairproxy.storage.cleanup import sweep
from hairproxy.storage.folder import Folder
from tests.support.case import ADMIN, GROW, post_head, read_reply
from tests.support.keys import token
from tests.support.processes import free_port, until
from tests.support.servers import Redis
from tests.support.workers import picture

POST_NOTHING = 'wrk.method = "POST"; wrk.body = "x"'
NEW_ADDRESS = """
local n = 0
function request()
  n = n + 1
  wrk.headers["X-Forwarded-For"] = string.format("127.%d.%d.%d", n / 65536, n / 256 % 256, n % 256)
  return wrk.format()
end
"""
NEW_TOKEN = """
local all, n = {}, 0
for line in io.lines("%s") do table.insert(all, "Bearer " .. line) end
function request()
  n = n %% #all + 1
  wrk.headers["Authorization"] = all[n]
  return wrk.format()
end
"""


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - began) * 1000


def with_routes(rig, count):
    config = rig.edge_config()
    config["routes"] += [
        {"prefix": f"/api/v1/name-{n}/v1", "upstream": "small"} for n in range(count - 1)
    ]
    return config


@contextlib.contextmanager
def in_background(work, pause):
    stop = threading.Event()

    def repeat():
        while not stop.wait(pause):
            work()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


def small_variants(rig):
    # More than the cache holds, so that each is verified afresh.
    (tokens := rig.folder / "tokens").write_text(
        "\n".join(token(sub=str(n)) for n in range(15_000))
    )

    def rate(config=None, script="", beside=lambda gateway: contextlib.nullcontext()):
        with rig.hairproxy(config or rig.edge_config()) as gateway, beside(gateway):
            return rig.small(gateway.url, script=script).rate

    @contextlib.contextmanager
    def idle_connections(gateway):
        with contextlib.ExitStack() as stack:
            for _ in range(5000):
                client = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
                client.sendall(b"GET /healthz HTTP/1.1\r\nHost: h\r\n\r\n")
                assert client.recv(1000).startswith(b"HTTP/1.1 200")
            yield
            megabytes.append(gateway.peak_megabytes())

    megabytes = []
    measures = {
        "usual": rate,
        "1,000 routes": partial(rate, with_routes(rig, 1000)),
        "5,000 idle connections": partial(rate, beside=idle_connections),
        "new token each": partial(rate, script=NEW_TOKEN % tokens),
        "new address each": partial(rate, script=NEW_ADDRESS),
    }
    report("small", rig.interleave(measures), "req/s")
    report("memory", {"5,000 idle connections:": megabytes}, "MB")


def million_addresses(rig):
    """Every bucket stays in debt, so only the bound frees any."""
    config = {
        **rig.edge_config(),
        "rate_limit": {"per_second": 0.0001, "burst": 100},
        "trusted_proxies": ["127.0.0.1"],
    }
    with rig.hairproxy(config) as gateway:
        seconds = int(1.15e6 / rig.small(gateway.url, script=NEW_ADDRESS).rate)
        rate = rig.wrk(gateway.url + SMALL, 16, NEW_ADDRESS, rig.token, seconds).rate
        report(f"{rate * seconds:,.0f} addresses", {"rate": [rate]}, "req/s")
        report(f"{rate * seconds:,.0f} addresses", {"memory": [gateway.peak_megabytes()]}, "MB")


def latency_beside_images(rig):
    rig.worker.load(images_reply(picture(USUAL_BYTES)))
    config = {**rig.pool_config(), **rig.edge_config()}
    config["routes"].append({"path": GROW, "offload": "suffix", "public": True})

    def measure():
        with rig.hairproxy(config) as gateway, ThreadPoolExecutor(1) as thread:
            capacity = rig.uploads(gateway.url)
            alone = rig.uploads(gateway.url, 1)
            # Two clients, paced to half of what the gateway can do.
            pause = max(2000 / (capacity.rate / 2) - alone.median_ms * 1.3, 0)
            paced = f"{rig.post}\nfunction delay() return {pause:.0f} end"
            images = thread.submit(rig.wrk, gateway.url + GROW, 2, paced)
            small = rig.small(gateway.url, 1, "function delay() return 2 end")
            return small.p99_ms, images.result().rate / capacity.rate * 100

    p99, share = zip(*(measure() for _ in range(rig.rounds)), strict=True)
    report(
        f"small, beside images at {statistics.median(share):.0f}% of capacity", {"p99": p99}, "ms"
    )


def many_workers(rig):
    def rate(worker):
        with rig.hairproxy({**rig.pool_config(slots=1), "workers": worker.urls}) as gateway:
            time.sleep(0.5)
            return rig.wrk(gateway.url + GROW, 16, POST_NOTHING).rate

    workers = {f"{n}:": CannedWorker(addresses=n) for n in (20, 200)}
    report(
        "workers",
        rig.interleave({name: partial(rate, one) for name, one in workers.items()}),
        "req/s",
    )

    def stall():
        config = {**with_routes(rig, 1000), "workers": workers["200:"].urls}
        with (
            rig.hairproxy(config) as gateway,
            in_background(partial(gateway.signal, signal.SIGHUP), 1),
        ):
            get = partial(rig.http.get, gateway.url + SMALL, headers=rig.token)
            time.sleep(0.5)
            ends, worst = time.perf_counter() + 4, 0
            while time.perf_counter() < ends:
                worst = max(worst, timed(get))
            assert "reloaded" in gateway.log
            return worst

    report("reload, 1,000 routes and 200 workers", rig.interleave({"slowest request": stall}), "ms")


def many_waiting(rig):
    def microseconds_each(count):
        rig.worker.load(b"{}")
        admin = {
            "listen": f"tcp:{(port := free_port())}:interface=127.0.0.1",
            "token": "test-admin-token",
        }
        with (
            rig.hairproxy({**rig.pool_config(slots=1), "admin": admin}) as gateway,
            contextlib.ExitStack() as stack,
        ):
            call = partial(rig.http.post, headers=ADMIN, json={"worker": rig.worker.url})
            call(f"http://127.0.0.1:{port}/api/drain")
            before, clients = sum(gateway.info.cpu_times()), []
            for n in range(count):
                clients.append(
                    stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
                )
                clients[-1].sendall(post_head(0, more=f"X-Forwarded-For: 127.1.0.{n % 250}\r\n"))
            until(
                lambda: (
                    rig.http.get(f"{gateway.url}/gateway-health").json()["queue_length"] == count
                )
            )
            call(f"http://127.0.0.1:{port}/api/resume")
            assert all(read_reply(client).status_code == 200 for client in clients)
            return (sum(gateway.info.cpu_times()) - before) / count * 1e6

    measures = {f"{n:,}:": partial(microseconds_each, n) for n in (1000, 10_000)}
    report("waiting requests", rig.interleave(measures), "µs of CPU each")


def jobs(rig):
    def accepted(script, **config):
        rig.worker.load(b"{}", job_seconds=30)
        config = {**rig.pool_config(slots=1), "jobs": {}, **config}
        config["dispatch"]["max_queue"] = 100_000
        with rig.hairproxy(config) as gateway:
            return rig.wrk(gateway.url + GROW, 8, script, {"Prefer": "respond-async"}).rate

    def on_redis(script):
        (folder := rig.folder / f"redis-{free_port()}").mkdir()
        with Redis(folder, "--appendonly", "yes", "--appendfsync", "always") as redis:
            return accepted(script, redis=redis.url)

    for size in (200_000, 2_000_000):
        script = f"{rig.post}:sub(1, {size})"
        measures = {"SQLite": partial(accepted, script), "Redis": partial(on_redis, script)}
        report(f"jobs accepted, {size / 1e6:g} MB", rig.interleave(measures), "jobs/s")


def with_redis(rig):
    def latency(**config):
        with rig.hairproxy({**rig.edge_config(), **config}) as gateway:
            return rig.small(gateway.url, 1).median_ms

    def gap(**config):
        rig.worker.load(images_reply(picture(USUAL_BYTES)), job_seconds=0.05)
        with rig.hairproxy({**rig.pool_config(slots=1), **config}) as gateway:
            rig.uploads(gateway.url)
        redis.ask("DEL", f"hairproxy:leases:{rig.worker.url}")
        return statistics.median(rig.worker.gaps) * 1000

    def cost(name, config, send):
        with rig.hairproxy({**config, "redis": redis.url}) as gateway:
            send(gateway.url)
            redis.ask("CONFIG", "RESETSTAT")
            for _ in range(1000):
                send(gateway.url).raise_for_status()
            time.sleep(0.5)
            line = redis.ask("INFO", "commandstats").partition("cmdstat_evalsha:")[2].split()[0]
        stats = {
            key: float(value) / 1000 for key, value in (one.split("=") for one in line.split(","))
        }
        print(f"| Redis, each {name} | | {stats['calls']:.1f} commands | {stats['usec']:.0f} µs |")

    with Redis(rig.folder) as redis:
        for title, measure in (("median small request", latency), ("worker's idle gap", gap)):
            report(
                title,
                rig.interleave({"Redis": partial(measure, redis=redis.url), "alone": measure}),
                "ms",
            )
        rig.worker.load(b"{}")
        cost(
            "rate-limited request",
            rig.edge_config(),
            lambda url: rig.http.get(url + SMALL, headers=rig.token),
        )
        cost("GPU request", rig.pool_config(), lambda url: rig.http.post(url + GROW))
        wait = {"Prefer": "respond-async, wait=10"}
        cost(
            "job",
            {**rig.pool_config(), "jobs": {}},
            lambda url: rig.http.post(url + GROW, headers=wait),
        )


def start_and_scrape(rig):
    def measure(count):
        config = with_routes(rig, count)
        with rig.hairproxy(config) as gateway:
            gateway.kill()
            start = timed(gateway.start)
            for route in config["routes"]:
                rig.http.get(gateway.url + route["prefix"], headers=rig.token)
            return start, timed(rig.http.get, f"{gateway.url}/metrics")

    results = rig.interleave({f"{n:,} routes:": partial(measure, n) for n in (10, 100, 1000)})
    for index, title in enumerate(("start-up", "metrics scrape")):
        report(
            title, {name: [one[index] for one in values] for name, values in results.items()}, "ms"
        )


def clean_up(rig):
    """The sweep itself, as the gateway's thread calls it: once to keep all, once to remove all."""
    store = Folder(rig.folder / "old", fsync=False)
    store.prepare()
    for count in (100_000, 1_000_000):
        for _ in range(count):
            os.close(os.open(store.path / new_name(b""), os.O_CREAT))
        ages = {"keep": 1e9, "remove": 0}
        results = {
            name: [timed(sweep, store, OURS, time.time(), age) / 1000] for name, age in ages.items()
        }
        assert not os.listdir(store.path)
        report(f"clean-up, {count:,} files", results, "s")


WORKLOADS = [
    small_variants,
    latency_beside_images,
    many_workers,
    many_waiting,
    jobs,
    with_redis,
    start_and_scrape,
    million_addresses,
    clean_up,
]
