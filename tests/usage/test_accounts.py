from msgspec.structs import replace
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.cancellation import Reason
from hairproxy.usage import meter, tabs
from hairproxy.usage.report import Today, use_today
from tests.support.customers import clients
from tests.support.exchanges import exchange_for
from tests.usage.fakes import accounts_with, finished


class AccountsCase(SynchronousTestCase):
    def given(self, usual=None, **quota):
        self.accounts, self.pool = accounts_with(usual, clients=clients(), quota=quota)
        self.clock, self.store = self.accounts.clock, self.accounts.meter.store

    def admit(self, **about):
        """Returns the refusal, if any. The exchange is left in `self.last`."""
        self.last = exchange_for(**about)
        return finished(self.accounts.admit(self.last, self.pool))

    def start(self):
        return self.accounts.started(self.last.request, self.pool.usual_seconds(None))

    def serve(self, seconds, **about):
        self.assertIsNone(self.admit(**about))
        self.start()(seconds)
        self.last.record.attempts = 1
        self.accounts.closed(self.last)


class Quotas(AccountsCase):
    def test_open_work_counts_at_its_usual_time(self):
        self.given(usual=4, gpu_seconds_per_day=10)
        self.assertEqual([self.admit() is None for _ in range(4)], [True] * 3 + [False])

    def test_a_run_that_is_not_measured_holds_the_others_back_until_it_is_billed(self):
        self.given(gpu_seconds_per_day=100)
        self.admit()
        bill = self.start()
        self.assertIsNone(self.admit())
        self.assertEqual(self.accounts.obstacle(self.last.request).cause.status, 503)
        bill(1)
        self.assertIsNone(self.accounts.obstacle(self.last.request))

    def test_a_run_that_takes_longer_than_usual_counts_as_it_goes(self):
        self.given(usual=1, gpu_seconds_per_day=10)
        self.admit()
        self.start()
        self.clock.advance(11)
        self.assertIn("taken up", self.admit().message)

    def test_a_job_that_is_held_starts_at_midnight(self):
        self.given(gpu_seconds_per_day=10)
        self.accounts.job_opened(job := exchange_for())
        self.serve(10)
        self.clock.advance(86000)
        self.assertEqual(self.accounts.obstacle(job.request).retry_after, 400)
        self.clock.advance(400)
        self.assertIsNone(self.accounts.obstacle(job.request))

    def test_a_hang_up_frees_no_place_while_its_run_goes_on(self):
        self.given(max_open=1)
        self.admit()
        bill = self.start()
        self.last.cancellation.cancel(Reason.CLIENT_LEFT)
        self.accounts.closed(self.last)
        self.assertIn("max_open", self.admit().message)
        bill(1)
        self.assertIsNone(self.admit())

    def test_each_address_user_and_client_has_its_own(self):
        self.given(gpu_seconds_per_day=1)
        for about in ({}, {"client": "127.0.0.2"}, {"user": "acme"}, {"customer": "acme"}):
            self.serve(1, **about)
            self.assertIsNotNone(self.admit(**about))
        self.assertEqual(self.accounts.tabs.by_caller, {})

    def test_a_clients_own_quota_replaces_the_common_one_whole(self):
        own = clients(acme={"quota": {}, "weight": 3})
        self.accounts, self.pool = accounts_with(clients=own, quota={"gpu_seconds_per_day": 0})
        self.assertIsNotNone(self.admit(customer="bolt"))
        self.assertIsNone(self.admit(customer="acme"))
        self.assertEqual(self.accounts.weight(self.last.request), 3)

    def test_a_crowd_does_not_wipe_a_clients_slate(self):
        self.patch(tabs, "MAX_CALLERS", 20)
        self.given(gpu_seconds_per_day=1)
        self.serve(1, customer="acme")
        for number in range(100):
            self.serve(1, user=str(number))
        self.assertIsNone(self.admit(user="0"))
        self.assertIsNotNone(self.admit(customer="acme"))


class Metering(AccountsCase):
    def test_nothing_is_counted_where_nothing_could_use_it(self):
        self.accounts, self.pool = accounts_with()
        self.serve(1)
        self.assertEqual(self.accounts.clock.getDelayedCalls(), [])

    def test_a_get_to_an_openai_server_costs_no_gpu_time(self):
        self.given()
        self.pool.settings = replace(self.pool.settings, kind="openai")
        self.serve(1, method=b"GET")
        self.clock.advance(meter.FLUSH_SECONDS)
        self.assertEqual([(row.requests, row.gpu_seconds) for row in self.store.rows], [(1, 0)])

    def test_a_batch_is_sent_unchanged_until_it_is_taken(self):
        self.given()
        self.store.away = True
        for _ in range(3):
            self.serve(1)
            self.clock.advance(meter.FLUSH_SECONDS)
        self.store.away = False
        self.clock.advance(meter.FLUSH_SECONDS)
        self.assertEqual(self.store.sent[:4], self.store.sent[:1] * 4)
        self.assertEqual([row.requests for row in self.store.rows], [1, 2])

    def test_what_waits_for_the_store_is_bounded_and_its_total_is_kept(self):
        self.patch(meter, "MAX_DAY_ROWS", 10)
        self.given()
        for number in range(100):
            self.serve(1, user=f"{'long' * 1000}{number}")
        self.serve(1, customer="acme")
        self.clock.advance(meter.FLUSH_SECONDS)
        names = [row.caller for row in self.store.rows]
        self.assertEqual(names[-2:], ["other users", "acme"])
        self.assertLess(len("".join(names)), 10 * meter.MAX_NAME_LENGTH)
        self.assertEqual(sum(row.gpu_seconds for row in self.store.rows), 101)

    def test_todays_use_stands_beside_the_quota(self):
        self.given(gpu_seconds_per_day=60)
        self.serve(1)
        self.serve(0.5, user="least")
        for route in ("/a", "/b"):
            self.serve(2, customer="acme", route=route)
        self.clock.advance(meter.FLUSH_SECONDS)
        expected = [Today("acme", 2, 4, 0, 60), Today("anonymous", 1, 1)]
        self.assertEqual(finished(use_today(self.accounts, 2)), expected)
