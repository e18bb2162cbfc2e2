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
            health.attempt_failed("why")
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
            health.attempt_succeeded()
        self.assertEqual(health.blame(9000), 5)
