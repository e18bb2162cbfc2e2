from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.runtime import Deadline, Signal, Timer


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


class Signals(SynchronousTestCase):
    def waiting(self, condition):
        self.clock = Clock()
        self.signal = Signal(self.clock)
        return Deferred.fromCoroutine(self.signal.wait_until(condition, 5))

    def test_a_wait_ends_at_the_signal_that_finds_its_condition_true(self):
        waiting = self.waiting(iter([False, False, True]).__next__)
        self.signal.fire()
        self.assertNoResult(waiting)
        self.signal.fire()
        self.assertIs(self.successResultOf(waiting), True)

    def test_signals_do_not_lengthen_a_wait(self):
        waiting = self.waiting(lambda: False)
        self.clock.advance(4)
        self.signal.fire()
        self.clock.advance(1)
        self.assertIs(self.successResultOf(waiting), False)
