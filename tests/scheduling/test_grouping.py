"""Avoiding reloads. A job takes 1 s, and a load 4 s unless the test says otherwise."""

import random
from collections import Counter

from twisted.trial.unittest import SynchronousTestCase

from hairproxy.scheduling.switching import SwitchCost
from tests.scheduling.rig import Rig


def measured(workers=1, load_seconds=4, **options):
    """A rig that has seen a switch, and whose workers are idle, with the model a loaded."""
    rig = Rig(workers, load_seconds, **{"queue_wait_seconds": 100_000, **options})
    for model in "bbaa":
        for _ in range(workers):
            rig.pool.scheduler.costs.seconds = 0
            rig.send(model=model)
        rig.advance(load_seconds + 5)
    rig.loads, rig.runs = 0, []
    return rig


class Learning(SynchronousTestCase):
    def test_a_switch_costs_what_it_adds_to_that_models_own_time(self):
        costs = SwitchCost()
        for model, switched, seconds in ("a", 0, 1), ("b", 1, 24), ("b", 0, 20), ("a", 1, 5):
            costs.add("/", (model,), switched, seconds)
        self.assertEqual(costs.seconds, 4)

    def test_jobs_of_uneven_length_do_not_pass_for_a_cost(self):
        costs, dice, guesses = SwitchCost(), random.Random(1), []
        for _ in range(1000):
            costs.add("/", (dice.choice("abc"),), dice.random() < 0.5, dice.uniform(1, 20))
            guesses.append(costs.seconds)
        self.assertGreater(guesses.count(0), 900)

    def test_it_is_learnt_though_requests_never_ask_for_one_model_twice_in_a_row(self):
        rig = Rig(1, 4, queue_wait_seconds=1000)
        for model in "ab" * 20:
            rig.send(model=model)
        rig.advance(100)
        self.assertAlmostEqual(rig.pool.scheduler.costs.seconds, 4)

    def test_a_load_is_counted_apart_from_the_job(self):
        rig = measured()
        before = rig.pool.workers[0].slots.time.seconds(rig.timeline.now)
        rig.send(model="b")
        rig.advance(7)
        after = rig.pool.workers[0].slots.time.seconds(rig.timeline.now)
        spent = {cause: round(after[cause] - before[cause], 6) for cause in after}
        self.assertEqual(spent, {"computing": 1, "loading": 4, "transfer": 0, "idle": 2})


class Choices(SynchronousTestCase):
    def test_of_two_idle_workers_the_warm_one_is_picked(self):
        rig = Rig(2, 4)
        for model in "abbabaab":
            rig.send(model=model)
            rig.advance(10)
        self.assertEqual(rig.loads, 0)

    def warm_worker_is_busy(self, seconds):
        rig = measured(2)
        rig.send(model="b")
        rig.advance(10)
        rig.loads = 0
        rig.send(model="b", seconds=seconds)
        return rig

    def test_a_request_waits_for_a_warm_worker_that_will_be_free_before_a_load_would_end(self):
        rig = self.warm_worker_is_busy(1)
        sent = rig.send(model="b")
        rig.advance(10)
        self.assertEqual((rig.loads, sent.waited), (0, 1))

    def test_but_for_no_longer_than_a_load_takes(self):
        rig = self.warm_worker_is_busy(600)
        sent = rig.send(model="b")
        rig.advance(10)
        self.assertLess(sent.waited, 5)

    def test_a_long_queue_for_one_model_gets_a_second_worker_at_once(self):
        rig = self.warm_worker_is_busy(1)
        sent = [rig.send(model="b") for _ in range(10)]
        self.assertEqual(sent[0].waited, 0)

    def test_waiting_work_is_grouped(self):
        rig = measured()
        for model in "abc" * 10:
            rig.send(model=model)
        rig.advance(200)
        self.assertEqual(len(rig.runs), 30)
        self.assertLessEqual(rig.loads, 5)

    def test_where_a_switch_costs_nothing_the_order_is_kept(self):
        rig = measured(load_seconds=0)
        sent = [rig.send(model=model) for model in "abc" * 5]
        rig.advance(20)
        self.assertEqual(rig.runs, sent)


class Bounds(SynchronousTestCase):
    def test_a_rare_model_is_not_starved_by_an_endless_stream_for_a_warm_one(self):
        rig = measured()
        for number in range(6):
            rig.keep_sending(str(number), lambda: "a")
        rig.advance(50)
        rare = rig.send("rare", "b")
        rig.advance(100)
        self.assertLess(rare.waited, 6 * 5 + 4)

    def test_rare_models_never_time_out_for_being_passed_over(self):
        for load_seconds, rare in ((4, "bcde"), (12, "bc"), (60, "b")):
            rig = measured(load_seconds=load_seconds, queue_wait_seconds=30)
            for number in range(6):
                rig.keep_sending(str(number), lambda: "a")
            rig.advance(3)
            sent = [rig.send(model, model) for model in rare]
            rig.advance(100)
            self.assertEqual([one.error for one in sent], [None] * len(rare), load_seconds)

    def test_clients_of_different_models_get_equal_time(self):
        rig = measured(3)
        for _ in range(1500):
            rig.send("warm", "a")
            rig.send("cold", "b")
        rig.advance(600)
        runs = Counter(one.client for one in rig.runs)
        self.assertApproximates(runs["warm"] / runs["cold"], 1, 0.1)
        self.assertGreater(runs.total(), 0.85 * 1800)

    def test_the_gain_holds_on_other_pools(self):
        for workers, models, least in ((1, 3, 0.55), (2, 8, 0.5), (4, 8, 0.67), (8, 16, 0.65)):
            rig, dice = Rig(workers, 4, queue_wait_seconds=300), random.Random(workers)
            odds = [1 / (number + 1) for number in range(models)]

            def pick(dice=dice, odds=odds):
                return str(dice.choices(range(len(odds)), odds))

            for client in range(8 * workers):
                rig.keep_sending(str(client), pick)
            rig.advance(150)
            self.assertGreater(len(rig.runs) / 150 / workers, least, workers)
