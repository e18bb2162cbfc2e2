from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.scheduling.journal import LocalPermits
from hairproxy.scheduling.slots import Lease, Slots
from hairproxy.scheduling.times import JobTimes

TIMEOUT, STUCK = 120, 900


class SlotsCase(SynchronousTestCase):
    def setUp(self):
        self.clock, self.times, self.notes = Clock(), JobTimes(), []
        self.permits = LocalPermits(self.clock, self.times, self.notes.append)
        self.slots = Slots(self.clock, "url", self.permits)

    def take(self):
        lease = Lease("r", "/", self.clock.seconds(), self.times.estimate("/", TIMEOUT, STUCK))
        self.slots.take(lease)
        return lease


class Cap(SlotsCase):
    def test_a_lowered_cap_frees_no_slot_until_the_excess_has_ended(self):
        self.slots.resize(3)
        leases, free = [self.take() for _ in range(3)], []
        self.slots.resize(1)
        for lease in leases:
            lease.release()
            free.append(self.slots.free)
        self.assertEqual(free, [0, 0, 1])

    def test_a_lease_ends_once(self):
        lease = self.take()
        lease.become_stuck("why", self.clock, 5, lease.release)
        self.clock.advance(5)
        self.take()
        lease.release()
        self.assertEqual(self.slots.free, 0)


class NoteForTheNextProcess(SlotsCase):
    def seconds_left(self):
        return [job.seconds_left for job in self.notes[-1].running]

    def test_with_nothing_measured_a_job_may_take_its_timeout(self):
        self.take()
        self.assertEqual(self.seconds_left(), [TIMEOUT])

    def test_otherwise_twice_the_longest_recent_one_and_a_little(self):
        for seconds in (4, 10, 3):
            self.times.add("/", seconds)
        self.take()
        self.assertEqual(self.seconds_left(), [22])

    def test_a_job_that_outlasts_that_may_take_as_long_again(self):
        self.times.add("/", 1)
        self.take()
        self.clock.advance(50)
        self.assertEqual(self.seconds_left(), [52])

    def test_quick_jobs_are_not_each_written_down(self):
        self.times.add("/", 0.001)
        for _ in range(1000):
            lease = self.take()
            self.clock.advance(0.001)
            lease.release()
        self.assertLess(len(self.notes), 10)

    def test_the_next_process_keeps_the_slot_and_the_times(self):
        self.times.add("/", 10)
        self.take()
        note = self.notes[-1]
        self.setUp()
        self.permits.inherit(note, lambda url: self.slots)
        self.clock.advance(21)
        self.assertEqual((self.slots.free, self.times.longest), (0, {"/": 10}))
        self.clock.advance(1)
        self.assertEqual(self.slots.free, 1)
