"""The rules hold; and each fault that they are meant to catch breaks one when it is put in."""

from msgspec.structs import replace
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.forwarding import attempt, forwarder, retries
from hairproxy.jobs import files, lifecycle, openjob, runner
from hairproxy.scheduling import (
    bookings,
    grouping,
    health,
    journal,
    roster,
    slots,
    ticket,
    waiting,
    worker,
)
from tests.simulation.rules import Broken
from tests.simulation.world import World


def nothing(*_):
    pass


class Simulation(SynchronousTestCase):
    def test_the_rules_hold(self):
        counts = World(seed=1).run(4000).counts
        for seen in (
            "job done",
            "job failed",
            "job cancelled",
            "plain: 200",
            "crash",
            "sent ahead",
        ):
            self.assertGreater(counts[seen], 10, seen)


class FaultsPutIn(SynchronousTestCase):
    def assertBreaks(self, rule):
        with self.assertRaises(Broken) as caught:
            for seed in range(10):
                World(seed).run(1000)
        self.assertRegex(str(caught.exception), rule)

    def judging(self, when, fault):
        judge = retries.Retries.judge

        def wrongly(this, failure, *rest):
            verdict = judge(this, failure, *rest)
            return fault if when(this._ticket, failure, verdict) else verdict

        self.patch(retries.Retries, "judge", wrongly)

    def test_a_full_disk_fails_jobs(self):
        self.judging(lambda _, __, verdict: verdict is retries.Fault.OURS, retries.Fault.REQUEST)
        self.assertBreaks("a job failed without cause")

    def test_a_job_has_no_more_runs_than_a_request(self):
        self.patch(retries, "EXTRA_JOB_RUNS", 0)
        self.assertBreaks("a job failed without cause")

    def test_a_bad_upload_runs_for_ever(self):
        self.patch(retries, "EXTRA_JOB_RUNS", 1000)
        self.assertBreaks("a bad upload ran too often")

    def test_a_failing_worker_is_not_backed_off(self):
        self.patch(health.Health, "back_off", nothing)
        self.assertBreaks("a failing worker is not backed off")

    def test_queued_work_stays_behind_at_a_reload(self):
        self.patch(forwarder.Forwarder, "reroute", nothing)
        self.assertBreaks("a worker is idle beside work|work left its route")

    def test_a_restart_forgets_the_slots(self):
        self.patch(journal.LocalPermits, "inherit", nothing)
        self.assertBreaks("a cap is exceeded")

    def test_a_stuck_slot_is_freed_after_one_more_timeout(self):
        def stuck(this, why, abort):
            this._lease.become_stuck(why, this._pool.clock, 8, abort)

        self.patch(attempt.Attempt, "stuck", stuck)
        self.assertBreaks("a cap is exceeded")

    def test_a_restart_loses_credentials(self):
        load = files.JobFiles.load_request
        self.patch(
            files.JobFiles,
            "load_request",
            lambda this, job: load(this, replace(job, has_credentials=False)),
        )
        self.assertBreaks("credentials are lost")

    def test_a_job_runs_from_the_moment_it_has_a_slot(self):
        steps = {**lifecycle.TABLE[lifecycle.Step.QUEUED]}
        steps[lifecycle.Change.OFFER] = lifecycle.Step.RUNNING
        self.patch(lifecycle, "TABLE", {**lifecycle.TABLE, lifecycle.Step.QUEUED: steps})
        self.assertBreaks("a job that never ran shows running")

    def test_a_slot_waits_for_the_ledger(self):
        offered = openjob.OpenJob.offered

        async def after_a_read(this):
            await this._holder.ledger.get(this.id)
            await offered(this)

        self.patch(openjob.OpenJob, "offered", after_a_read)
        self.assertBreaks("a slot is held for nothing")

    def test_jobs_leave_no_place_for_a_newcomer(self):
        self.patch(waiting, "NEWCOMER_PLACES", 0)
        self.assertBreaks("newcomer . got no place")

    def test_a_write_that_failed_is_taken_not_to_have_been_made(self):
        async def forget(this, job):
            this._admit(job, stored=False)

        self.patch(runner.Runner, "_find_out", forget)
        self.assertBreaks("a job failed without cause|an accepted job never ended")

    def test_a_websocket_does_not_fail_over(self):
        self.judging(lambda ticket, _, __: not ticket.is_job, retries.Fault.REQUEST)
        self.assertBreaks("a WebSocket did not fail over")

    def test_a_slot_is_not_given_back(self):
        self.patch(slots.Slots, "wake", nothing)
        self.assertBreaks("a worker is idle beside work")

    def test_models_are_not_heeded(self):
        self.patch(roster.Roster, "having", lambda *_: ticket.EVERY_WORKER)
        self.assertBreaks("a worker lacks the model")

    def test_a_client_does_not_stick(self):
        self.patch(roster.Roster, "_home", nothing)
        self.assertBreaks("a client left its worker|a worker is idle beside work")

    def test_a_request_waits_for_a_warm_worker_however_long(self):
        self.patch(grouping.Grouping, "_best_to_load", nothing)
        self.assertBreaks("a worker is idle beside work")

    def test_what_was_sent_ahead_is_not_aborted(self):
        self.patch(forwarder.Delivery, "abort_ahead", nothing)
        # It may also be finished on a worker other than the one that has the slot.
        self.assertBreaks("an upload is left open|an upload is held too long|a cap is exceeded")

    def test_a_booking_never_lapses(self):
        self.patch(bookings.BookingScheduler, "_lapse", nothing)
        self.assertBreaks("an upload is held too long")

    def test_a_slot_is_vacated_before_the_work_is_done(self):
        uploaded = attempt.Attempt.uploaded
        self.patch(
            attempt.Attempt, "uploaded", lambda *given: (uploaded(*given), given[0].vacate())
        )
        self.assertBreaks("a cap is exceeded")

    def test_a_slot_waits_for_its_reply_to_be_read(self):
        self.patch(worker.Worker, "_vacate", nothing)
        self.assertBreaks("a slot is held for nothing")
