from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.scheduling.journal import LocalPermits
from hairproxy.scheduling.slots import Lease, Slots
from hairproxy.scheduling.times import Estimate, JobTimes


class Notes(SynchronousTestCase):
    def noted_after(self, *plausible_seconds):
        """The jobs follow each other at once."""
        notes = []
        slots = Slots(
            Clock(), "http://127.0.0.1:1", LocalPermits(Clock(), JobTimes(), notes.append)
        )
        for seconds in plausible_seconds:
            slots.take(lease := Lease("id", "/", 0, Estimate(seconds, 600)))
            lease.release()
        return [[job.seconds_left for job in note.running] for note in notes]

    def test_a_note_that_fits_the_next_job_is_not_written_again(self):
        self.assertEqual(self.noted_after(2, 2), [[2]])

    def test_a_job_that_is_shorter_or_longer_is_noted_at_once(self):
        self.assertEqual(self.noted_after(4, 2, 3), [[4], [2], [3]])

    def test_the_end_of_a_job_that_might_have_run_for_long_is_noted_at_once(self):
        self.assertEqual(self.noted_after(120), [[120], []])
