from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.schema import Breaker
from hairproxy.errors import GatewayError
from hairproxy.stages import ratelimit
from hairproxy.stages.breaker import Circuit
from tests.support.properties import SEEDED


class Buckets(SynchronousTestCase):
    @SEEDED
    @given(st.lists(st.integers(0, 12), max_size=50), st.integers(1, 5))
    def test_they_behave_as_a_counted_bucket(self, gaps, burst):
        buckets, tokens, now = ratelimit.Buckets(), burst, 0
        for gap in gaps:
            now += gap / 8
            tokens = min(burst, tokens + gap / 8 * 2)
            self.assertEqual(buckets.take("k", 2, burst, now), max(1 - tokens, 0) / 2)
            tokens -= tokens >= 1

    def test_memory_is_bounded_and_a_flood_frees_no_active_client(self):
        self.patch(ratelimit, "MAX_BUCKETS", 100)
        buckets = ratelimit.Buckets()
        buckets.take("greedy", 0.01, 1, 0)
        for number in range(1000):
            buckets.take(str(number), 0.01, 1, 0)
            self.assertEqual(buckets.take("greedy", 0.01, 1, 0), 100)
        self.assertEqual(len(buckets), 100)


class Circuits(SynchronousTestCase):
    def setUp(self):
        self.circuit = Circuit("c", Breaker(min_requests=4))

    def run_all(self, now, *results):
        for failed in results:
            self.circuit.report(self.circuit.admit(now), failed, now)
        return self.circuit.state(now)

    def test_it_opens_on_the_ratio_within_the_window(self):
        self.assertEqual(self.run_all(0, True, True, True, None, None), "closed")
        self.assertEqual(self.run_all(11, False, False, False, True, True), "closed")
        self.assertEqual(self.run_all(12, True), "open")
        self.assertEqual(self.assertRaises(GatewayError, self.circuit.admit, 22.5).retry_after, 20)

    def test_half_open_allows_one_trial(self):
        straggler = self.circuit.admit(0)
        self.run_all(0, *[True] * 4)
        trial = self.circuit.admit(30)
        self.circuit.report(straggler, False, 30)
        self.assertRaises(GatewayError, self.circuit.admit, 30)
        self.circuit.report(trial, None, 30)
        self.assertEqual(self.run_all(31, True), "open")
        self.assertEqual(self.run_all(61, False), "closed")
