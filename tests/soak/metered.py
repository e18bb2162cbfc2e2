"""The soak's paying clients, whose usage is held against their worker's own clock."""

import random
import re
import time
import uuid
from collections import Counter

import httpx

from tests.soak.worker import METERED
from tests.support.case import ADMIN
from tests.support.customers import ASYNC, KEYS, clients

TOLERANCE = 0.02
CLIENTS = clients(acme={"quota": {"gpu_seconds_per_day": 1e6, "max_open": 50}})


def upstream(worker):
    """Its worker is spared the faults, which would stop its clock too."""
    dispatch = {"per_worker_concurrency": len(KEYS) + 1, "on_disconnect": "cancel"}
    return {"workers": [worker.url], "dispatch": dispatch}


class PayingClient:
    def __init__(self, soak, name):
        self.name = name
        self._soak = soak
        self._random = random.Random(f"{soak.seed}-{name}")
        # The first instance, which is never killed with a job in hand.
        self.http = httpx.Client(
            base_url=soak.gateways[0].url,
            headers={"X-Api-Key": KEYS[name]},
            timeout=60,
            trust_env=False,
        )

    def run(self):
        while time.monotonic() < self._soak.load_ends:
            action = self._random.choice([self.plain, self.plain, self.job, self.cancelled])
            try:
                status = action({"X-Request-Id": str(uuid.uuid4())})
            except httpx.HTTPError as error:
                self._soak.problems.append(f"paid {action.__name__}: {error!r}")
                return
            self._soak.count(f"paid {action.__name__}: {status}")
            time.sleep(0.2 * (status >= 500))

    def plain(self, headers):
        return self.http.post(METERED, headers=headers).status_code

    def job(self, headers):
        return self.http.post(
            METERED, headers=headers | {"Idempotency-Key": str(uuid.uuid4())}
        ).status_code

    def cancelled(self, headers):
        reply = self.http.post(METERED, headers=headers | ASYNC)
        if reply.status_code != 202:
            return reply.status_code
        time.sleep(self._random.uniform(0.5, 1.4))
        return self.http.delete(reply.headers["location"]).status_code


def compare(soak, worker, admin_port):
    """Each request's last run is to be paid for, unless the worker failed it."""
    last_runs = re.findall(r"^RAN (\S+) client:(\S+) (\S+)$", worker.log, re.MULTILINE)
    clocked, billed = Counter(), Counter()
    for name, seconds in {id_: rest for id_, *rest in last_runs}.values():
        clocked[name] += float(seconds)
    url = f"http://127.0.0.1:{admin_port}/api/usage"
    for row in httpx.get(url, headers=ADMIN, trust_env=False).json()["usage"]:
        billed[row["caller"]] += row["gpu_seconds"]
    shown = ", ".join(f"{one} {billed[one]:.2f} for {clocked[one]:.2f}" for one in KEYS)
    soak.figures["GPU seconds billed, and by the worker's clock"] = shown
    if any(abs(billed[one] - clocked[one]) > TOLERANCE * clocked[one] for one in KEYS):
        soak.problems.append(f"the usage is off: {shown}")
