"""What an open dashboard costs the gateway."""

import contextlib
import gc
import itertools
import time
from functools import partial

from bench.rig import report
from bench.scale import POST_NOTHING, in_background, timed
from tests.support.case import ADMIN, GROW
from tests.support.processes import free_port

# The page's calls, and every how many seconds it makes each.
CALLS = {"state": 1, "history": 5, "usage/today": 10}
REFRESHES = 100


class Page:
    def __init__(self, rig):
        port = free_port()
        self.admin = {"listen": f"tcp:{port}:interface=127.0.0.1", "token": "test-admin-token"}
        self._http, self._api = rig.http, f"http://127.0.0.1:{port}/api"
        self._seconds = itertools.count()

    def call(self, method, path, **options):
        reply = self._http.request(method, f"{self._api}/{path}", headers=ADMIN, **options)
        return reply.raise_for_status()

    def refresh(self):
        second = next(self._seconds)
        for path in (path for path, every in CALLS.items() if second % every == 0):
            self.call("GET", path)


def dashboard(rig):
    page = Page(rig)

    def rate(watched, **config):
        beside = in_background(page.refresh, 1) if watched else contextlib.nullcontext()
        with rig.hairproxy({**rig.edge_config(), **config}) as gateway, beside:
            return rig.small(gateway.url).rate

    measures = {
        "no admin": partial(rate, False),
        "admin": partial(rate, False, admin=page.admin),
        "dashboard open": partial(rate, True, admin=page.admin),
    }
    report("small", rig.interleave(measures), "req/s")


def dashboard_refresh(rig):
    """The CPU of a second's calls, and the slowest request beside them."""
    page, cpu, slowest = Page(rig), {}, {}
    gc.freeze()  # Or this process's own collections would pass for the gateway's stalls.
    for name, workers, jobs in (
        ("12 workers:", 12, 0),
        ("1,000 workers:", 1000, 0),
        ("10,000 jobs:", 1, 10_000),
    ):
        urls = [f"{rig.worker.url}/{n}" for n in range(workers)]
        config = {**rig.pool_config(slots=1), "workers": urls, "health_check": None, "jobs": {}}
        config["dispatch"]["max_queue"] = 100_000
        with rig.hairproxy({**config, "admin": page.admin}) as gateway:
            page.call("POST", "drain", json={"worker": urls[0]})
            while page.call("GET", "state").json()["queue"]["length"] < jobs:
                rig.wrk(gateway.url + GROW, 16, POST_NOTHING, {"Prefer": "respond-async"}, 1)
            before = sum(gateway.info.cpu_times())
            for _ in range(REFRESHES):
                page.refresh()
            cpu[name] = [(sum(gateway.info.cpu_times()) - before) / REFRESHES * 1000]
            with in_background(page.refresh, 0.2):
                probe, ends, times = f"{gateway.url}/healthz", time.monotonic() + rig.seconds, []
                while time.monotonic() < ends:
                    times.append(timed(rig.http.get, probe))
            slowest[name] = [max(times)]
    report("a refresh", cpu, "ms of CPU")
    report("slowest request beside it", slowest, "ms")


WORKLOADS = [dashboard, dashboard_refresh]
