"""Starts everything, injects the faults, and checks what is left afterwards."""

import contextlib
import math
import random
import re
import signal
import sys
import threading
import time
from collections import Counter

import httpx

from tests.soak import metered
from tests.soak.clients import Client
from tests.soak.worker import METERED, OVER_CAP
from tests.support.case import GROW
from tests.support.processes import ROOT, Gateway, Process, free_port, until
from tests.support.servers import Redis

CLIENTS, WORKERS = 12, 3
# Write buffers and threads are made on first use, and stay.
# And the record of recent requests, which keeps 70,000 of about 220 bytes.
MEMORY_SLACK_MB = 30 + 15
IMAGES = {"retention_days": 120 / 86400, "cleanup_interval_seconds": 30}
# A job may fail only because workers failed it, or because instances were killed under it.
JOB_OUTCOMES = ("ok", "retries_spent", "upstream_timeout")


class Soak:
    def __init__(self, folder, seconds, seed, instances):
        self.folder, self.seconds, self.seed, self.instances = folder, seconds, seed, instances
        self.counts, self.problems, self.figures = Counter(), [], {}
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._back_at = {}

    def count(self, what):
        with self._lock:
            self.counts[what] += 1

    def was_killed(self, gateway, since):
        return self._back_at.get(gateway, 0) > since

    def run(self):
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._await_rest()
            before = [self._resources(one) for one in self.gateways]
            self.load_ends = math.inf
            clients = [Client(self, f"{self.seed}-{number}") for number in range(CLIENTS)]
            clients += [metered.PayingClient(self, name) for name in metered.CLIENTS]
            threads = [threading.Thread(target=one.run, daemon=True) for one in clients]
            for thread in threads:
                thread.start()
            self._inject_faults(until=time.monotonic() + self.seconds)
            self.load_ends = time.monotonic() + 2
            for thread, client in zip(threads, clients, strict=True):
                thread.join()
                client.http.close()
            self._check_leftovers(before)
            metered.compare(self, self.metered_worker, self.admin_port)
        return self

    def _start(self, stack):
        self.workers = []
        for number in range(WORKERS + 1):
            command = [
                sys.executable,
                "-m",
                "tests.soak.worker",
                port := free_port(),
                self.seed + number,
            ]
            worker = Process(command, self.folder, port, {"PYTHONPATH": str(ROOT)})
            self.workers.append(stack.enter_context(worker))
        self.metered_worker = self.workers.pop()
        config = {
            **self._upstreams("gpu-0"),
            "limits": {"upload_memory_bytes": 8_000_000},
            "images": IMAGES,
            "jobs": {"keep_seconds": 120},
            "metrics": True,
            "clients": metered.CLIENTS,
        }
        if self.instances > 1:
            durable = ("--appendonly", "yes", "--appendfsync", "always")
            self.redis = stack.enter_context(Redis(self.folder, *durable))
            config["redis"] = self.redis.url
        self.gateways = []
        for _ in range(self.instances):
            self.admin_port = free_port()
            listen = f"tcp:{self.admin_port}:interface=127.0.0.1"
            config["admin"] = {"listen": listen, "token": "test-admin-token"}
            self.gateways.append(stack.enter_context(Gateway(config, self.folder)))

    def _upstreams(self, name):
        urls, timeout = [worker.url for worker in self.workers], {"request_timeout_seconds": 2}
        gpus = {
            "workers": urls,
            "health_check": {"interval_seconds": 0.5, "timeout_seconds": 1},
            "dispatch": {"per_worker_concurrency": 1, "queue_wait_seconds": 10, **timeout},
        }
        plain = {"workers": urls, "dispatch": timeout, "breaker": False}
        routes = [{"path": GROW, "upstream": name, "offload": "suffix", "errors": "numeric"}]
        routes.append({"path": "/stream", "upstream": "plain"})
        routes = [{**route, "public": True} for route in routes]
        routes.append({"path": METERED, "upstream": "metered"})
        upstreams = {name: gpus, "plain": plain, "metered": metered.upstream(self.metered_worker)}
        return {"upstreams": upstreams, "routes": routes}

    def _inject_faults(self, until):
        """Whole rounds, so that even the shortest soak has each fault."""
        faults = [self._kill_worker, self._freeze_worker, self._rename_upstream, self._fill_disk]
        if self.instances > 1:
            faults += [self._kill_instance, self._restart_redis, self._pause_redis]
        while time.monotonic() < until:
            for fault in self._random.sample(faults, len(faults)):
                time.sleep(self._random.uniform(0.5, 1.5))
                fault()
                self.count(f"fault: {fault.__name__.replace('_', ' ').strip()}")

    def _restart(self, process):
        process.kill()
        time.sleep(self._random.uniform(0, 1))
        process.start()

    def _kill_worker(self):
        self._restart(self._random.choice(self.workers))

    def _freeze(self, process, seconds):
        process.signal(signal.SIGSTOP)
        time.sleep(seconds)
        process.signal(signal.SIGCONT)

    def _freeze_worker(self):
        self._freeze(self._random.choice(self.workers), self._random.uniform(0.5, 5))

    def _pause_redis(self):
        self._freeze(self.redis, 6)

    def _reload(self, **changes):
        for gateway in self.gateways:
            gateway.save(**changes)
            gateway.signal(signal.SIGHUP)

    def _rename_upstream(self):
        self._reload(**self._upstreams(f"gpu-{self._random.randrange(1000)}"))

    def _fill_disk(self):
        self._reload(images={**IMAGES, "min_free_bytes": 1 << 60})
        time.sleep(2.5)
        self._reload(images=IMAGES)

    def _kill_instance(self):
        gateway = self._random.choice(self.gateways[1:])  # The first shows any slow leak.
        self._back_at[gateway] = float("inf")
        self._restart(gateway)
        self._back_at[gateway] = time.monotonic()

    def _restart_redis(self):
        self._restart(self.redis)

    def _await_rest(self):
        def at_rest(gateway):
            health = httpx.get(f"{gateway.url}/gateway-health").json()
            idle = (health["workers_busy"], health["queue_length"]) == (0, 0)
            held = "hairproxy_upload_held_bytes 0.0" not in httpx.get(f"{gateway.url}/metrics").text
            return idle and health["workers_online"] and not held

        until(lambda: all(map(at_rest, self.gateways)), 60, "slots, queues and uploads to empty")

    def _resources(self, gateway):
        """The least of several looks, since a probe may be under way."""
        descriptors = min((time.sleep(0.13), gateway.info.num_fds())[1] for _ in range(5))
        return descriptors, round(gateway.info.memory_info().rss / 2**20)

    def _check_leftovers(self, before):
        self._await_rest()
        time.sleep(7)  # Idle connections to the workers close, and free memory is returned.
        # /dev/null, by the first download; and without Redis, the three files of the usage.
        opened_later = 1 if self.instances > 1 else 4
        for number, (gateway, (descriptors, memory)) in enumerate(
            zip(self.gateways, before, strict=True)
        ):
            after = self._resources(gateway)
            self.figures[f"instance {number}"] = (
                f"descriptors {descriptors} -> {after[0]}, MB {memory} -> {after[1]}"
            )
            if after[0] > descriptors + opened_later or after[1] > memory + MEMORY_SLACK_MB:
                self.problems.append(
                    f"instance {number} leaks: {self.figures[f'instance {number}']}"
                )
            self.problems += re.findall(r"Traceback.*(?:\n\t.*)*", gateway.log)[:3]
            self.problems += [
                f"a job failed without cause: {line}"
                for line in gateway.lines()
                if "job" in line and line["outcome"] not in JOB_OUTCOMES
                if line["request_id"].startswith("job-")
            ]
        self.problems += [
            f"{one.url} was over its cap" for one in self.workers if OVER_CAP in one.log
        ]
        # A killed instance cannot tidy up, and may have been writing; the periodic clean-up does.
        litter = [
            path.name
            for path in self.folder.rglob("*")
            if path.suffix in (".part", ".upload", ".credentials")
        ]
        self.figures["temporary files left"] = len(litter)
        if len(litter) > CLIENTS * (self.counts["fault: kill instance"]):
            self.problems.append(f"temporary files are left: {litter[:5]}")
        self.problems += [
            f"no {action} was served"
            for action in ("plain", "job", "retried", "stream")
            if not self.counts[f"{action}: served"]
        ]
