from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.schema import HealthCheck
from hairproxy.scheduling.health import Health

CHECK = HealthCheck(unhealthy_threshold=2, healthy_threshold=3)


def states(events):
    """+ is a passed probe, - a failed one, and ! a failed attempt."""
    health, seen = Health(probed=True), ""
    for event in events:
        if event == "+":
            health.probe_passed(CHECK)
        elif event == "-":
            health.probe_failed(CHECK, "why")
        else:
            health.attempt_failed("why", request=1)
        seen += health.state.value[0]
    return seen


class Decisions(SynchronousTestCase):
    def test_the_first_probe_decides_alone(self):
        self.assertEqual((states("+"), states("-")), ("u", "d"))

    def test_thresholds_count_runs(self):
        self.assertEqual(states("+-+--++-+++"), "uuuuddddddu")

    def test_one_probe_decides_after_a_failed_attempt(self):
        self.assertEqual(states("+!+!-!"), "ususdd")

    def test_blame_grows_to_a_limit_and_shrinks_with_success(self):
        health = Health(probed=True)
        self.assertEqual(
            [health.blame(n * 1000) for n in range(8)], [5, 10, 20, 40, 80, 160, 300, 300]
        )
        self.assertEqual(health.blame(7001), 299)
        for _ in range(8):
            health.attempt_answered(success=True)
        self.assertEqual(health.blame(9000), 5)

    def rests_after_failing(self, *requests):
        health, rests = Health(probed=False), []
        for now, request in enumerate(requests):
            health.attempt_failed("why", request)
            health.back_off(now * 100)
            rests.append(max(health.resting_until - now * 100, 0))
        return rests

    def test_failing_different_requests_backs_off_up_to_a_limit(self):
        self.assertEqual(self.rests_after_failing(*range(9)), [0, 0.25, 0.5, 1, 2, 4, 5, 5, 5])

    def test_failing_one_request_again_and_again_does_not(self):
        self.assertEqual(self.rests_after_failing(1, 1, 1), [0, 0, 0])

    def test_a_busy_worker_rests_as_long_as_it_asks_within_reason(self):
        for asked, seconds in ((None, 0.2), (0, 0.2), (30, 30), (1e9, 3600)):
            health = Health(probed=False)
            health.rest(0, asked)
            self.assertEqual(health.resting_until, seconds)
