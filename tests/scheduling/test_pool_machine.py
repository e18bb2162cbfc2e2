"""Drives the dispatcher on a fake clock through any order of events."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from twisted.internet.task import Clock

from hairproxy.config.load import parse
from hairproxy.config.schema import HealthCheck
from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange
from hairproxy.scheduling.health import State
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.worker import Alone
from tests.support.properties import SEEDED

MAX_QUEUE, WAIT = 4, 30
picks = st.integers(0, 99)


class Dispatcher(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.registry = Registry(self.clock, Alone())
        self.running, self.waiting, self.broken = [], {}, []
        self.reload({1, 2}, 1)
        for worker in self.pool.workers:
            worker.health.probe_passed(HealthCheck())
        self.pool.review()

    @rule(ports=st.sets(st.integers(1, 3), min_size=1), cap=st.integers(1, 2))
    def reload(self, ports, cap):
        self.cap = cap
        dispatch = {"per_worker_concurrency": cap, "max_queue": MAX_QUEUE}
        workers = [f"http://127.0.0.1:{port}" for port in sorted(ports)]
        self.registry.apply(parse({"workers": workers, "dispatch": dispatch}).upstreams, {})
        self.pool = self.registry.pools["default"]

    def wait(self, exchange, priority=0, tried=()):
        def granted(lease):
            worker = lease.worker
            load = 1 + sum(one.worker.url == worker.url for _, one in self.running)
            fit = worker.health.state is State.UP and not worker.drained and worker not in tried
            if load > self.cap or not fit or exchange.gone:
                self.broken.append((worker.url, load, worker.health.state, exchange.gone))
            self.running.append((exchange, lease))

        if not tried and (lease := self.pool.try_lease(exchange)):
            return granted(lease)
        until = self.clock.seconds() + WAIT
        try:
            ticket = self.pool.wait(exchange, priority, until, tried, ahead=bool(tried))
        except GatewayError:
            return None
        self.waiting[exchange] = until, tried
        ticket.addCallbacks(granted, lambda failure: failure.trap(GatewayError))
        return ticket.addCallback(lambda _: self.waiting.pop(exchange))

    @rule(
        clients=st.text("abc", min_size=1, max_size=4),
        priority=st.integers(0, 1),
        job=st.booleans(),
    )
    def arrive(self, clients, priority, job):
        for client in clients:
            exchange = Exchange(b"POST", b"/", [], {}, 0)
            exchange.client = client
            if job:
                exchange.patient_until = self.clock.seconds() + WAIT
                try:
                    self.pool.make_room(client)
                except GatewayError:
                    continue
            self.wait(exchange, priority)

    @precondition(lambda self: self.running)
    @rule(pick=picks, outcome=st.sampled_from(["served", "failed", "busy"]))
    def end_job(self, pick, outcome):
        exchange, lease = self.running.pop(pick % len(self.running))
        if outcome == "failed":
            self.pool.failed(lease.worker, "why")
        elif outcome == "busy":
            self.pool.rest(lease.worker)
        lease.release()
        if outcome == "failed":
            self.wait(exchange, tried=[lease.worker])

    @precondition(lambda self: self.waiting)
    @rule(pick=picks)
    def hang_up(self, pick):
        list(self.waiting)[pick % len(self.waiting)].hang_up()

    @rule(pick=picks, event=st.sampled_from(["pass", "pass", "fail", "blame", "drain"]))
    def change_worker(self, pick, event):
        worker = self.pool.workers[pick % len(self.pool.workers)]
        if event == "pass":
            worker.health.probe_passed(HealthCheck())
        elif event == "fail":
            worker.health.probe_failed(HealthCheck(), "why")
        elif event == "blame":
            self.pool.blame(worker)
        else:
            self.registry.set_drained(self.registry.drained ^ {worker.url})
        self.pool.review()

    @rule(seconds=st.sampled_from([0.3, 6, 31]))
    def pass_time(self, seconds):
        self.clock.advance(seconds)

    @invariant()
    def only_fit_workers_get_jobs_and_no_slot_leaks(self):
        assert not self.broken
        loads = Counter(lease.worker.url for _, lease in self.running)
        assert all(slots.running == loads[url] for url, slots in self.registry.slots.items())

    @invariant()
    def nobody_waits_too_long_or_beside_a_free_worker(self):
        now = self.clock.seconds()
        assert self.pool.waiting == len(self.waiting)
        up = [one for one in self.pool.workers if one.health.state is State.UP and not one.drained]
        usable = [one for one in up if one.health.blamed_until <= now]
        assert usable or not up
        free = [one for one in usable if one.slots.running < self.cap and one.resting_until <= now]
        all_down = all(one.health.state is State.DOWN for one in self.pool.workers)
        for exchange, (until, tried) in self.waiting.items():
            assert now < until
            assert not [one for one in free if one not in tried]
            assert exchange.patient_until or not all_down

    @invariant()
    def the_queue_is_bounded(self):
        fresh = sum(not tried for _, tried in self.waiting.values())
        assert fresh <= MAX_QUEUE + 3 * 2  # A free slot on a resting worker counts as a place.


TestDispatcher = Dispatcher.TestCase
TestDispatcher.settings = settings(SEEDED, max_examples=150, stateful_step_count=50)
