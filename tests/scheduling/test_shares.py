"""Who gets which worker, and how much of its time."""

from collections import Counter

from msgspec.structs import replace
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.cancellation import Reason
from hairproxy.errors import Cause
from tests.scheduling.rig import Rig, url

FOR_LONG = {"queue_wait_seconds": 100_000}
A_AND_B = [{"models": ["a"]}, {"models": ["b"]}]


def seconds_by_client(rig):
    used = Counter()
    for run in rig.runs:
        used[run.client] += run.seconds
    return used


class Shares(SynchronousTestCase):
    def flood(self, rig, **lengths):
        for client, seconds in lengths.items():
            for _ in range(int(2500 / seconds)):
                rig.send(client, seconds=seconds)
        rig.advance(2400 / len(rig.pool.workers))
        return seconds_by_client(rig)

    def test_long_jobs_get_no_more_time_than_short_ones(self):
        for workers in (1, 4):
            used = self.flood(Rig(workers, **FOR_LONG), long=18, short=1)
            self.assertApproximates(used["long"] / used["short"], 1, 0.15)

    def test_time_goes_by_weight(self):
        used = self.flood(Rig(weights={"big": 3}, **FOR_LONG), big=1, small=5)
        self.assertApproximates(used["big"] / used["small"], 3, 0.15)

    def test_a_client_that_sends_one_long_job_after_another_gets_only_its_share(self):
        rig = Rig(**FOR_LONG)
        rig.keep_sending("long", lambda: None, 18)
        used = self.flood(rig, short=1)
        self.assertApproximates(used["long"] / used["short"], 1, 0.15)

    def test_work_on_other_workers_does_not_disturb_the_shares(self):
        rig = Rig(A_AND_B, **FOR_LONG)
        for _ in range(1300):
            for client, model, seconds in (("long", "a", 18), ("short", "a", 1), ("other", "b", 1)):
                rig.send(client, model, seconds)
        rig.advance(1200)
        used = seconds_by_client(rig)
        self.assertApproximates(used["long"] / used["short"], 1, 0.15)


class ByModel(SynchronousTestCase):
    def test_a_request_goes_only_to_a_worker_that_has_its_model(self):
        rig = Rig(A_AND_B)
        sent = [rig.send(model="b") for _ in range(8)]
        rig.advance(10)
        self.assertEqual({one.worker for one in sent}, {url(1)})

    def test_one_that_names_none_goes_to_any(self):
        rig = Rig(A_AND_B)
        self.assertEqual({rig.send().worker, rig.send().worker}, {url(0), url(1)})

    def test_a_busy_model_blocks_no_other_even_when_it_fills_the_queue(self):
        rig = Rig(A_AND_B, max_queue=5)
        for _ in range(20):
            rig.send(model="a")
        self.assertEqual(rig.send(model="b").worker, url(1))

    def test_a_model_that_no_worker_has_is_refused(self):
        self.assertEqual(Rig(A_AND_B).send(model="c").error, Cause.UNKNOWN_MODEL)

    def test_those_who_wait_for_a_model_are_told_when_its_last_worker_goes_down(self):
        rig = Rig(A_AND_B)
        waiting = [[rig.send(model=model) for _ in range(2)][1] for model in "ab"]
        rig.take_down(0)
        self.assertEqual([one.error for one in waiting], [Cause.NO_WORKER, None])

    def test_waiting_work_heeds_a_change_of_models_before_the_queue_is_reviewed(self):
        rig = Rig(2)
        waiting = [rig.send(model="b") for _ in range(3)][-1]
        for worker, models in zip(rig.pool.workers, "ab", strict=True):
            worker.configure(replace(worker.entry, models=[models]))
        rig.pool.configure(rig.pool.settings, rig.pool.workers)
        rig.advance(5)
        self.assertEqual(waiting.worker, url(1))

    def test_blame_does_not_keep_out_the_only_worker_with_a_model(self):
        rig = Rig(A_AND_B)
        rig.pool.blame(rig.pool.workers[0])
        self.assertEqual(rig.send(model="a").worker, url(0))

    def test_a_worker_has_its_own_slots(self):
        rig = Rig([{"slots": 3}, {}])
        workers = Counter(rig.send().worker for _ in range(6))
        self.assertEqual(workers, {url(0): 3, url(1): 1, None: 2})


class Sticky(SynchronousTestCase):
    def workers_of(self, rig, clients):
        sent = [rig.send(client, seconds=0.01) for client in clients for _ in range(3)]
        rig.advance(5)
        return {name: {one.worker for one in sent if one.client == name} for name in clients}

    def test_each_client_keeps_to_one_worker_and_all_are_used(self):
        homes = self.workers_of(Rig(3, sticky=True), list(map(str, range(30))))
        self.assertEqual({len(one) for one in homes.values()}, {1})
        self.assertEqual(len(set().union(*homes.values())), 3)

    def test_another_instance_picks_the_same_workers(self):
        self.assertEqual(
            *(self.workers_of(Rig(3, sticky=True), order) for order in ("abcd", "dcba"))
        )

    def test_waiting_work_moves_when_its_worker_is_drained_and_the_client_does_not_move_back(self):
        rig = Rig(2, sticky=True)
        home, waiting = rig.send().worker, rig.send()
        rig.registry.set_drained({home})
        rig.registry.set_drained(set())
        rig.advance(5)
        self.assertEqual({waiting.worker, rig.send().worker}, {url(0), url(1)} - {home})

    def test_a_client_whose_worker_lacks_a_model_gets_another_for_that_alone(self):
        rig = Rig(A_AND_B, sticky=True)
        sent = [rig.send(model=model) for model in ("a", "b", None)]
        rig.advance(5)
        self.assertEqual([one.worker for one in sent], [url(0), url(1), url(0)])

    def test_a_client_that_waits_for_its_worker_blocks_no_other(self):
        rig = Rig(2, sticky=True)
        home = rig.send().worker
        rig.send()
        others = [rig.send(str(number)) for number in range(10)]
        self.assertEqual({one.worker for one in others} - {None}, {url(0), url(1)} - {home})


class SendingAhead(SynchronousTestCase):
    def rig(self, workers=1, seconds=4):
        """Each worker has been measured at 4 s a job and 1 s a megabyte, and is busy."""
        rig = Rig(workers, overlap_transfers=True)
        for length in (4, seconds):
            rig.advance(10)
            for worker in rig.pool.workers:
                worker.line_speed.carried(1_000_000, 1, upwards=True)
                rig.send(seconds=length)
        self.began = rig.timeline.now
        return rig

    def test_it_starts_just_in_time_and_ends_the_moment_the_slot_is_free(self):
        rig = self.rig()
        sent = rig.send(size=1_000_000)
        rig.advance(10)
        (ahead,) = sent.ahead
        self.assertEqual((ahead.at - self.began, sent.began - self.began), (2.25, 4))
        self.assertFalse(ahead.aborted)

    def test_a_small_request_is_not_sent_ahead(self):
        rig = self.rig()
        sent = rig.send(size=200)
        rig.advance(10)
        self.assertEqual((sent.ahead, sent.worker), ([], url(0)))

    def booked(self, rig):
        sent = rig.send(size=1_000_000)
        rig.advance(3)
        self.assertEqual(len(sent.ahead), 1)
        return sent

    def test_if_its_client_leaves_it_is_aborted_and_never_runs(self):
        sent = self.booked(rig := self.rig())
        sent.exchange.cancellation.cancel(Reason.CLIENT_LEFT)
        rig.advance(10)
        self.assertEqual((sent.ahead[0].aborted, sent.worker), (True, None))

    def test_if_its_worker_is_drained_it_is_aborted_and_runs_on_another(self):
        sent = self.booked(rig := self.rig(2))
        rig.registry.set_drained({sent.ahead[0].worker})
        rig.advance(10)
        self.assertTrue(sent.ahead[0].aborted)
        self.assertEqual({sent.worker, sent.ahead[0].worker}, {url(0), url(1)})

    def test_it_moves_to_an_idle_worker_when_the_job_before_it_overruns(self):
        rig = self.rig(2, seconds=0)
        rig.advance(1)
        slow = rig.send(seconds=60)
        rig.advance(0.1)
        rig.send(seconds=2)
        sent = rig.send(size=1_000_000)
        rig.advance(10)
        self.assertEqual((sent.ahead[0].worker, sent.ahead[0].aborted), (slow.worker, True))
        self.assertLess(sent.waited, 4)

    def test_it_is_not_held_open_through_a_job_that_overruns_by_much(self):
        sent = self.booked(rig := self.rig(seconds=25))
        rig.advance(6.5)
        self.assertEqual([one.aborted for one in sent.ahead], [True])
        rig.advance(20)
        self.assertEqual((len(sent.ahead), sent.worker), (1, url(0)))
