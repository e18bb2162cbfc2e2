"""The history of the real scheduler's work, on a fake clock."""

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.admin.inquiry import Inquiry
from hairproxy.config.load import parse
from hairproxy.feed import Feed
from hairproxy.observe.history import SAMPLE_SECONDS, History
from hairproxy.observe.recorder import Recorder
from hairproxy.runtime import Timer
from hairproxy.scheduling.view import FleetView
from tests.scheduling.rig import Rig, url
from tests.support.exchanges import exchange_for


def linked_feeds():
    first = Feed(lambda *message: second.deliver(*message))
    second = Feed(first.deliver)
    return first, second


class Sampling(SynchronousTestCase):
    def begin(self, workers, feed=None, **dispatch):
        self.rig = rig = Rig(workers, **dispatch)
        config = parse({"workers": [url(0)], "admin": {"listen": "tcp:1", "token": "t"}})
        rig.forwarder.observer = Recorder(rig.clock, feed or Feed(), config)
        self.history = history = rig.forwarder.observer.history
        Timer(rig.clock, lambda: history.sample(rig.registry.pools, FleetView())).start(
            SAMPLE_SECONDS
        )

    def send(self, seconds):
        sent = self.rig.send(seconds=seconds, then=lambda: self.history.note(sent.exchange, 200))
        return sent

    def test_the_mean_wait_is_that_of_requests_and_not_of_samples(self):
        self.begin(2)
        sent = []
        for _ in range(6):
            sent.append(self.send(1))
            self.rig.advance(5)
        sent += [self.send(1) for _ in range(20)]
        self.rig.advance(12)
        mean = self.history.recent(self.rig.pool)[1].mean_wait
        self.assertAlmostEqual(mean, sum(one.waited for one in sent) / 26, 2)
        self.assertAlmostEqual(mean, 3.5, 1)

    def test_gpu_time_is_that_of_the_last_five_minutes(self):
        self.begin(1)
        self.send(20)
        self.rig.advance(32)
        seconds = self.history.recent(self.rig.pool)[1].gpu_seconds
        self.assertEqual((round(seconds["computing"]), round(seconds["idle"])), (20, 12))
        self.rig.advance(300)
        self.assertEqual(self.history.recent(self.rig.pool)[1].gpu_seconds["computing"], 0)

    def test_a_timeline_goes_by_the_workers_own_slots(self):
        self.begin([{"slots": 3}])
        self.send(20)
        self.rig.advance(11)
        self.assertEqual(self.history.as_json(2)["upstreams"]["default"]["workers"], {url(0): "33"})

    def test_another_instances_work_counts(self):
        own, other = linked_feeds()
        self.begin(1, own)
        elsewhere = History(other)
        elsewhere.sample(self.rig.registry.pools, FleetView())
        self.send(1)
        self.rig.advance(6)
        self.assertEqual(elsewhere.recent(self.rig.pool)[1].ended, 1)

    def test_a_probe_that_says_not_ready_is_no_failure(self):
        history, probe = History(Feed()), exchange_for(route="/readyz")
        probe.record.outcome = "upstream_error"
        history.note(probe, 503)
        self.assertEqual((history.failures(), history.recent_errors()), ([], {}))


class Inquiries(SynchronousTestCase):
    def setUp(self):
        self.clock = Clock()
        self.inquiry, _ = map(self.instance, linked_feeds(), "ab")

    def instance(self, feed, name):
        async def answer(question):
            return name + question

        return Inquiry(self.clock, feed, "topic", str, answer)

    def test_every_instance_answers_once(self):
        asked = Deferred.fromCoroutine(self.inquiry.ask("?", 1, 1))
        self.assertEqual(self.successResultOf(asked), (["a?", "b?"], 0))

    def test_one_that_is_silent_is_counted_and_not_waited_for(self):
        asked = Deferred.fromCoroutine(self.inquiry.ask("?", 2, 1))
        self.assertNoResult(asked)
        self.clock.advance(1)
        self.assertEqual(self.successResultOf(asked), (["a?", "b?"], 1))
