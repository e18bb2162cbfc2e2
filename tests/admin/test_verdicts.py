from twisted.trial.unittest import SynchronousTestCase

from hairproxy.admin.gains import gpu_use
from hairproxy.admin.verdicts import (
    Demand,
    UpstreamFacts,
    WorkerFacts,
    condition,
    judge,
    judge_gateway,
)
from hairproxy.observe.tally import Tally
from hairproxy.scheduling.view import RunningJob


def worker(state="idle", down=False, failing=False, url="w", **more):
    words, level = condition(state, down or state == "down", failing)
    more = {"takes_work": state in ("idle", "busy"), "drained": state == "drained", **more}
    return WorkerFacts(url, state, condition=words, level=level, slots=1, **more)


def pool(*workers, **more):
    return UpstreamFacts("gpu", list(workers or [worker(), worker()]), **more)


class VerdictCase(SynchronousTestCase):
    def assertVerdict(self, upstream, level, text):
        verdict = judge(upstream)[0]
        self.assertEqual(verdict.level, level, verdict)
        self.assertIn(text, verdict.text)


class Workers(VerdictCase):
    def test_a_pool_that_is_all_drained_is_a_fault(self):
        drained = pool(worker("drained"), worker("drained"))
        self.assertVerdict(drained, "bad", "No worker takes work: 2 drained.")

    def test_draining_a_dead_worker_does_not_make_it_well(self):
        dead = worker("drained", down=True, reason="drained by an operator, and down: refused")
        self.assertVerdict(pool(worker(), dead), "warn", "w is drained and down: refused.")

    def test_a_pool_that_is_scaled_to_zero_is_well_until_work_comes(self):
        def empty(**more):
            return UpstreamFacts("gpu", [], joinable=True, **more)

        self.assertVerdict(empty(), "good", "Scaled to zero")
        self.assertVerdict(empty(demand=Demand(held=3)), "good", "3 held back")
        self.assertVerdict(empty(demand=Demand(2, 0, 5)), "warn", "no worker has joined")
        self.assertVerdict(empty(demand=Demand(2, 0, 31)), "bad", "no worker has joined")
        self.assertVerdict(empty(minute=Tally(1, failures={"no_worker": 1})), "bad", "has joined")

    def test_a_worker_that_leaves_is_no_problem(self):
        leaving = worker("draining", models=frozenset("b"))
        self.assertVerdict(pool(worker(models=frozenset("a")), leaving), "good", "Keeping up")

    def test_workers_that_are_not_probed_yet_are_no_fault(self):
        self.assertVerdict(pool(worker("checking")), "warn", "until a probe passes")

    def test_a_model_whose_only_worker_is_out_is_a_fault(self):
        flux = worker("drained", models=frozenset(["flux", "sdxl"]))
        self.assertVerdict(pool(worker(models=frozenset(["sdxl"])), flux), "bad", "work for flux.")
        self.assertVerdict(pool(worker(), flux), "warn", "is drained")

    def test_so_is_a_model_that_jobs_wait_for_and_nobody_has(self):
        wanted = pool(worker(models=frozenset("a")), demand=Demand(1, models={("a", "b")}))
        self.assertVerdict(wanted, "bad", "No worker takes work for a with b.")

    def test_without_redis_no_gpu_takes_work(self):
        self.assertVerdict(pool(redis_down=True), "bad", "without Redis")

    def test_many_workers_that_are_out_are_summed_up(self):
        findings = judge(pool(worker(), *[worker("down")] * 1000))
        self.assertEqual([len(findings), findings[-1].text], [4, "997 more are down."])


class Requests(VerdictCase):
    def test_with_no_probe_and_no_request_nothing_is_known(self):
        self.assertVerdict(pool(capped=False, probed=False), "unknown", "No health check")

    def test_a_breaker_that_is_not_closed(self):
        self.assertVerdict(pool(breaker="open"), "bad", "breaker is open")
        self.assertVerdict(pool(breaker="half_open"), "warn", "no request has succeeded")

    def test_failures_count_though_probes_pass(self):
        failing = Tally(4, failures={"upstream_error": 3}, latest_failure="w answered 500")
        self.assertVerdict(pool(minute=failing), "bad", "3 of 4 requests failed")
        failing.latest_failure = None
        self.assertVerdict(pool(minute=failing), "warn", "3 of 4 requests failed")
        failing.ended = 1000
        self.assertVerdict(pool(minute=failing), "good", "Keeping up")

    def test_the_gateways_own_troubles_are_each_said_once(self):
        findings = judge_gateway(["Disk.", "Disk."], 1, 2, {"overloaded": 3, "not_found": 9})
        texts = [one.text for one in findings]
        self.assertEqual(len(texts), 4)
        self.assertIn("last minute: overloaded 3.", texts[1])


class Capacity(VerdictCase):
    def test_the_present_queue_counts(self):
        for ready, level, text in (
            (
                38,
                "warn",
                "Too few GPUs for the queue: 38 waiting",
            ),
            (12, "warn", "Work is queueing: 12 waiting"),
            (1, "good", "1 waiting"),
        ):
            self.assertVerdict(pool(demand=Demand(ready, 0, 1), job_seconds=5), level, text)

    def test_it_counts_before_any_job_has_been_measured(self):
        self.assertVerdict(pool(demand=Demand(38, 0, 1)), "warn", "Work is queueing")

    def test_a_long_wait_counts_however_few_wait(self):
        self.assertVerdict(pool(demand=Demand(1, 0, 20), job_seconds=5), "warn", "20.0 s")

    def test_work_that_a_quota_holds_back_calls_for_no_gpu(self):
        self.assertVerdict(pool(demand=Demand(held=500), job_seconds=5), "good", "500 held back")

    def test_a_past_burst_is_judged_alike_at_any_uptime(self):
        for idle in (0, 530):
            burst = Tally(14, 14, 210, gpu_seconds={"computing": 70, "idle": idle})
            self.assertVerdict(pool(window=burst, job_seconds=5), "good", "Keeping up")

    def test_five_full_minutes_call_for_another_gpu(self):
        full = Tally(110, 110, 440, gpu_seconds={"computing": 550, "idle": 50})
        self.assertVerdict(pool(window=full, job_seconds=5), "warn", "Another GPU is needed: 92%")


class Gains(SynchronousTestCase):
    def advice(self, overlaps=False, demand=None, **seconds):
        window = Tally(waits=1, wait_seconds=2, gpu_seconds=seconds)
        upstream = pool(window=window, job_seconds=6, demand=demand or Demand())
        return " ".join(gpu_use(upstream, overlaps, 4).advice)

    def test_overlap_could_win_back_the_transfers(self):
        self.assertIn("up to 25% more", self.advice(computing=80, transfer=20))
        self.assertIn("would gain nothing", self.advice(computing=80, transfer=0.1))
        self.assertNotIn("overlap", self.advice(True, computing=80, transfer=20))

    def test_loads(self):
        self.assertIn("costs 4.0 s. With no changes", self.advice(computing=80, loading=40))

    def test_one_more_gpu(self):
        self.assertIn("add 50% to capacity, and save at most the mean wait of 2.0", self.advice())
        self.assertIn("in about 20.0 s, not 30.0 s", self.advice(demand=Demand(10)))

    def test_a_long_job_is_not_taken_for_idleness(self):
        busy = pool(worker("busy", jobs=[RunningJob("r", "/", 900)]))
        self.assertEqual(gpu_use(busy, False, 0).seconds["running"], 300)
