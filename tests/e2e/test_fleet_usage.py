"""Usage and quotas over several instances."""

import signal
import time

from tests.e2e.test_fleet import FleetCase
from tests.support.case import GROW
from tests.support.customers import ACME, ASYNC, BOLT, UsageHelpers, clients, works
from tests.support.processes import until
from tests.support.workers import Gate


class FleetUsage(UsageHelpers, FleetCase):
    def test_quotas_and_usage_add_up(self):
        worker = self.worker(gate := Gate(works(0.2)))
        quotas = {
            "acme": {"quota": {"max_open": 3}},
            "bolt": {"quota": {"gpu_seconds_per_day": 0.3}},
        }
        instances = self.fleet(worker, clients=clients(**quotas), jobs={})

        def flood(headers):
            posts = [one.http.post for one in instances * 5]
            replies = [self.threads.submit(post, GROW, headers=headers | ASYNC) for post in posts]
            return [one.result().status_code for one in replies]

        self.assertEqual(sorted(flood(ACME)), [202] * 3 + [429] * 7)
        gate.open()
        until(lambda: [one["requests"] for one in self.usage()] == [3])
        self.assertIn(202, flood(BOLT))
        for one in instances:
            until(lambda one=one: "used up" in one.http.post(GROW, headers=BOLT).text)
        self.assertLessEqual(len(worker.calls), 3 + 3)
        # A write that Redis holds until after its timeout is made once.
        instances[0].http.post(GROW, headers=ACME)
        self.redis.signal(signal.SIGSTOP)
        time.sleep(1.7)
        self.redis.signal(signal.SIGCONT)
        until(lambda: all(one.log.count("connected to Redis") == 2 for one in instances))
        time.sleep(0.6)
        (row,) = self.usage(caller="acme")
        self.assertEqual(row["requests"], 4)
        self.assertGreaterEqual(row["gpu_seconds"], 0.79)
