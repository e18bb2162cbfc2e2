from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.load import parse
from hairproxy.drivers.run import RunFailed, Trouble
from hairproxy.errors import internal_error
from hairproxy.forwarding.retries import Retries
from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.worker import Worker

FAILURES = {trouble.name[0]: RunFailed(trouble, "why") for trouble in Trouble}
FAILURES["O"] = internal_error()


class Verdicts(SynchronousTestCase):
    def judge(self, events, workers=1, job=False, **dispatch):
        """Workers take turns to be Absent, Busy, to Time out or Fail; O is a fault of ours.

        Return each verdict's first letter: the Request's fault, the Worker's, or Ours.
        """
        urls = [f"http://127.0.0.1:{port + 1}" for port in range(workers)]
        roster = Roster(parse({"workers": urls, "dispatch": dispatch}).upstreams["default"])
        roster.workers = [Worker(Clock(), one, None, False) for one in roster.settings.workers]
        roster.update(0)
        ticket = Ticket("r", "/", "client", job, lambda: None)
        self.workers, self.retries, self.pauses, verdicts = roster.workers, Retries(ticket), [], ""
        for turn, event in enumerate(events):
            ticket.not_before = 0
            worker = roster.workers[turn % workers]
            verdicts += self.retries.judge(FAILURES[event], worker, roster, 0).name[0]
            self.pauses.append(ticket.not_before)
        return verdicts

    def test_a_request_has_max_retries_on_other_workers(self):
        self.assertEqual(self.judge("FF", workers=3), "WR")
        self.assertEqual(self.judge("FTF", workers=3, max_retries=2), "WWR")
        self.assertEqual(self.judge("F"), "R")

    def test_a_worker_that_never_saw_it_costs_no_retry(self):
        self.assertEqual(self.judge("AAF", workers=4, retry_on_failure=False), "WWR")

    def test_a_job_outlasts_busy_and_absent_workers_and_our_own_faults(self):
        self.assertEqual(self.judge("BAO" * 9, job=True), "WWO" * 9)

    def test_a_job_that_fails_everywhere_ends_after_a_few_runs_further_and_further_apart(self):
        self.assertEqual(self.judge("FFFF", job=True), "WWWR")
        self.assertEqual(self.pauses[:3], [1, 3, 9])

    def test_it_goes_to_a_worker_that_it_has_not_tried_at_once(self):
        self.judge("FF", workers=2, job=True)
        self.assertEqual(self.pauses, [0, 1])

    def test_a_job_that_times_out_is_not_run_more_often_than_a_request(self):
        self.assertEqual(self.judge("T", job=True) + self.judge("TT", 3, job=True), "RWR")

    def test_nor_is_any_if_retries_are_off(self):
        self.assertEqual(self.judge("F", workers=2, job=True, retry_on_failure=False), "R")

    def test_those_who_failed_what_another_served_are_blamed(self):
        self.judge("FB", workers=3)
        self.assertEqual(self.retries.to_blame(self.workers[2]), self.workers[:1])
