from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.runtime import Deadline, Timer


class Timers(SynchronousTestCase):
    def test_a_deadline_fires_once_at_its_latest_setting(self):
        clock, fired = Clock(), []
        deadline = Deadline(clock, lambda: fired.append(clock.seconds()))
        for settings in ((2, 5), (5, 2)):
            for seconds in settings:
                deadline.after(seconds)
            clock.pump([1] * 10)
        deadline.after(1)
        deadline.clear()
        clock.pump([1] * 10)
        self.assertEqual(fired, [5, 12])

    def test_a_timer_survives_its_works_errors(self):
        clock = Clock()
        Timer(clock, lambda: 1 / 0).start(1)
        clock.pump([1, 1])
        self.assertEqual(len(self.flushLoggedErrors(ZeroDivisionError)), 3)
