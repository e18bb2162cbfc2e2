"""Who may join, and for how long. Nothing here opens a connection."""

import gc
import weakref

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.load import parse
from hairproxy.config.values import BaseUrl
from hairproxy.errors import GatewayError
from hairproxy.feed import Feed
from hairproxy.joining.joiner import Joiner
from hairproxy.scheduling.demand import workers_wanted
from hairproxy.scheduling.journal import LocalPermits
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.times import JobTimes
from hairproxy.scheduling.view import FleetView
from tests.scheduling.rig import Rig


class NoIndex:
    async def put(self, *_):
        pass

    tidy = put


class JoinerCase(SynchronousTestCase):
    def setUp(self):
        self.clock, times = Clock(), JobTimes()
        self.registry = Registry(self.clock, LocalPermits(self.clock, times, id), times, None)
        self.joiner = Joiner(self.clock, self.registry, NoIndex(), Feed(), self.clock.seconds)
        self.configure()

    def configure(self, **join):
        upstreams = {"gpu": {"join": {"token": "t", **join}}, "other": "http://localhost:3000"}
        routes = [{"prefix": "/", "upstream": "gpu"}]
        admin = {"listen": "tcp:8081:interface=127.0.0.1", "token": "a"}
        config = parse({"upstreams": upstreams, "routes": routes, "admin": admin})
        self.joiner.configure(config, [8081])
        self.registry.apply(config.upstreams)

    def join(self, address, slots=None):
        """Return the status of the answer."""
        announcing = self.joiner.announce("gpu", BaseUrl.parse(f"http://{address}"), slots, None)
        try:
            self.successResultOf(Deferred.fromCoroutine(announcing).addErrback(self._keep))
            return 200 if self._error is None else self._error.cause.status
        finally:
            self._error = None

    _error = None

    def _keep(self, failure):
        failure.trap(GatewayError)
        self._error = failure.value

    @property
    def workers(self):
        return self.registry.pools["gpu"].workers


class Admission(JoinerCase):
    def test_an_address_outside_the_networks_is_refused_however_it_is_written(self):
        self.configure(networks=["127.0.0.1"])
        outside = ["127.0.0.2", "[::ffff:127.0.0.2]", "2130706434", "0x7f.2", "[::1]"]
        self.assertEqual({self.join(one) for one in outside}, {403})
        self.assertEqual(self.join("127.0.0.1:9"), 200)

    def test_by_default_only_loopback_and_private_addresses_are_taken(self):
        statuses = [self.join(one) for one in ("10.1.2.3", "[fd12::1]", "192.0.2.1")]
        self.assertEqual(statuses, [200, 200, 403])

    def test_no_list_of_networks_lets_in_a_link_local_or_metadata_address(self):
        self.configure(networks=["0.0.0.0/0", "::/0"])
        never = ["169.254.0.1", "[::ffff:169.254.0.1]", "[fe80::1]", "[fd00:ec2::254]", "0.0.0.0"]
        self.assertEqual({self.join(one) for one in never}, {403})

    def test_neither_the_gateway_itself_nor_a_configured_worker_can_be_joined(self):
        self.assertEqual([self.join("127.0.0.1:8081"), self.join("[::1]:3000/admin")], [403, 409])

    def test_past_max_workers_only_heartbeats_are_taken(self):
        self.configure(max_workers=1)
        self.assertEqual([self.join(f"127.0.0.1:{port}") for port in (1, 2, 1)], [200, 409, 200])

    def test_a_reload_puts_out_those_that_its_networks_do_not_hold(self):
        self.join("127.0.0.1:1"), self.join("127.0.0.2:1")
        self.configure(networks=["127.0.0.1"])
        self.assertEqual([one.url for one in self.workers], ["http://127.0.0.1:1"])


class Staying(JoinerCase):
    def test_heartbeats_keep_a_worker_and_silence_ends_it(self):
        present = []
        for second in range(100):
            if second in (0, 25, 50):
                self.join("127.0.0.1:1")
            self.clock.advance(1)
            present.append(len(self.workers))
        self.assertEqual(present, [1] * 79 + [0] * 21)

    def test_a_heartbeat_can_change_the_slots(self):
        self.join("127.0.0.1:1"), self.join("127.0.0.1:1", slots=3)
        self.assertEqual([one.slots.limit for one in self.workers], [3])

    def test_nothing_is_kept_of_those_that_have_left(self):
        seen = weakref.WeakSet()
        for port in range(1, 1001):
            self.join(f"127.0.0.1:{port}")
            seen.update((self.workers[-1], self.workers[-1].slots))
            self.clock.advance(5)
        self.clock.advance(31)
        gc.collect()
        self.assertEqual((len(seen), self.joiner.pins), (0, {}))


class Wanted(SynchronousTestCase):
    def wanted(self, workers, requests):
        rig = Rig(workers)
        rig.send(seconds=5)
        rig.advance(6)
        for _ in range(requests):
            rig.send(seconds=5)
        return workers_wanted(rig.pool, FleetView())

    def test_it_is_what_runs_and_enough_to_clear_the_queue_in_time(self):
        self.assertEqual([self.wanted(2, count) for count in (0, 1, 3, 32)], [0, 1, 3, 7])

    def test_workers_with_more_slots_count_for_more(self):
        self.assertEqual(self.wanted([{"slots": 4}], 28), 2)

    def test_a_request_that_found_no_worker_asks_for_one_for_a_while(self):
        rig = Rig()
        rig.take_down(0)
        rig.send()
        before = workers_wanted(rig.pool, FleetView())
        rig.advance(31)
        self.assertEqual((before, workers_wanted(rig.pool, FleetView())), (1, 0))
