"""Event streams on a fake clock, of jobs that another instance holds."""

import json
from types import SimpleNamespace

from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.errors import Cause, GatewayError
from hairproxy.feed import Feed
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.events import KEEP_ALIVE_SECONDS, events_reply
from hairproxy.jobs.progress import MAX_PREVIEW_BYTES, Progress, preview_topic
from hairproxy.jobs.record import Job
from hairproxy.jobs.watch import BATCH, FULL_ROUND, ROUND_SECONDS, Watches
from hairproxy.runtime import Event

EXCHANGE = SimpleNamespace(fields={}, request=SimpleNamespace(origin=b"http://gateway"))


class Ledger:
    away = False

    def __init__(self):
        self.changed, self.jobs, self.calls, self.ahead = Event(), {}, 0, 100

    async def get(self, job_id):
        self.calls += 1
        return self.jobs.get(job_id)

    async def positions(self, jobs):
        self.calls += 1
        if self.away:
            raise GatewayError(Cause.REDIS_DOWN, "away")
        stored = [self.jobs.get(job.id) for job in jobs]
        return [self.ahead + 1 if one and one.status == "queued" else None for one in stored]


class Streams(SynchronousTestCase):
    def setUp(self):
        self.clock, self.feed, self.ledger = Clock(), Feed(), Ledger()
        self.progress = Progress(self.feed)
        runner = SimpleNamespace(
            clock=self.clock,
            ledger=self.ledger,
            progress=self.progress,
            forwarder=SimpleNamespace(find=lambda _: None),
            open={},
            stopping=False,
        )
        jobs = JobApi(runner, lambda: SimpleNamespace(public_base_url=None))
        self.watches = Watches(jobs, self.feed)

    def follow(self, status, job_id="a"):
        """A stream whose first status has been read."""
        job = self.ledger.jobs[job_id] = Job(
            job_id, None, "gpu", None, False, None, None, 0, status
        )
        opening = Deferred.fromCoroutine(events_reply(self.watches, EXCHANGE, job))
        stream = self.successResultOf(opening).body
        self.assertEqual(self.status(self.read(stream))["status"], status)
        return stream

    def read(self, stream, size=1000):
        return Deferred.fromCoroutine(stream.read(size))

    def status(self, reading):
        return json.loads(self.successResultOf(reading).partition(b"data: ")[2])

    def change(self, status):
        self.ledger.jobs["a"] = replace(self.ledger.jobs["a"], status=status)

    def full_round(self):
        self.clock.pump([ROUND_SECONDS] * FULL_ROUND)

    def test_a_slow_reader_gets_only_the_latest_status_and_preview(self):
        stream = self.follow("running")
        for step in (1, 2, 3):
            self.progress.report("a", step / 10)
            self.progress.show("a", b"image/png", b"%03d" % step)
        self.assertEqual(self.status(self.read(stream))["progress"], 0.3)
        preview = self.successResultOf(self.read(stream))
        self.assertEqual(preview, b"event: preview\ndata: data:image/png;base64,MDAz\n\n")
        self.assertNoResult(self.read(stream))

    def test_a_preview_that_is_too_large_or_no_picture_is_left_out(self):
        reading = self.read(self.follow("running"))
        self.progress.show("a", b"image/png", bytes(MAX_PREVIEW_BYTES + 1))
        self.progress.show("a", b"image/png\n\nevent: status", b"x")
        self.assertNoResult(reading)

    def test_progress_does_not_fall_back_to_null_before_the_end(self):
        self.progress.report("a", 0.9)
        reading = self.read(self.follow("running"))
        self.change("done")
        self.progress.report("a", None)
        self.assertEqual(self.status(reading)["status"], "done")

    def test_a_change_that_was_not_announced_is_found(self):
        stream = self.follow("queued")
        for status in ("running", "queued", "cancelled"):
            self.change(status)
            self.full_round()
            self.assertEqual(self.status(self.read(stream))["status"], status)
        self.assertEqual(self.successResultOf(self.read(stream)), b"")

    def test_it_ends_when_its_job_is_lost(self):
        reading = self.read(self.follow("queued"))
        self.ledger.jobs.clear()
        self.full_round()
        self.assertEqual(self.successResultOf(reading), b"")

    def test_it_is_kept_alive_while_the_ledger_is_away_and_then_goes_on(self):
        reading = self.read(stream := self.follow("queued"))
        self.ledger.away = True
        self.clock.pump([ROUND_SECONDS] * int(KEEP_ALIVE_SECONDS / ROUND_SECONDS))
        self.assertEqual(self.successResultOf(reading), b":\n\n")
        self.ledger.away, self.ledger.ahead = False, 0
        self.full_round()
        self.assertEqual(self.status(self.read(stream))["position"], 1)

    def test_many_streams_cost_the_ledger_one_call_a_batch(self):
        for number in range(4 * BATCH):
            self.follow("queued", str(number // 2))
        self.ledger.calls = 0
        self.full_round()
        self.assertEqual(self.ledger.calls, 2)

    def test_streams_that_are_closed_leave_no_timer_and_no_listener(self):
        streams = [self.follow("queued"), self.follow("queued")]
        readings = [self.read(stream) for stream in streams]
        for stream in streams * 2:
            stream.close()
        self.clock.advance(ROUND_SECONDS)
        self.assertEqual([*map(self.successResultOf, readings)], [b"", b""])
        self.assertEqual(self.clock.getDelayedCalls(), [])
        self.assertNotIn(preview_topic("a"), self.feed._listeners)
