from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.values import BaseUrl
from hairproxy.exchange import Exchange
from hairproxy.http.connection import Origin
from hairproxy.scheduling.headers import relocate
from hairproxy.scheduling.worker import Slots, Worker

W = "http://127.0.0.1:1"


def moved(location, target="/app/x", method=b"GET", base="", name=b"Location"):
    url = BaseUrl.parse(W + base)
    worker = Worker(url, Origin(Clock(), url, None), Slots(str(url)), probed=False)
    exchange = Exchange(method, target.encode(), [], {}, 0)
    exchange.host = b"gateway.test"
    headers = [(name, location.encode())]
    return relocate(headers, [worker], b"https://gateway.test", b"/app", exchange)[0][1].decode()


class Relocate(SynchronousTestCase):
    def test_a_prefix_that_is_there_is_not_added(self):
        for location in ("/app", "/app/y", "/app?y", "/app#y"):
            self.assertEqual(moved(location), location)
            self.assertEqual(moved(W + location), "https://gateway.test" + location)

    def test_only_a_whole_segment_counts(self):
        self.assertEqual(moved("/apple"), "/app/apple")

    def test_a_worker_with_a_path_of_the_same_name(self):
        self.assertEqual(moved("/app/y", "/app/app/x"), "/app/app/y")

    def test_a_redirect_is_not_turned_into_a_loop(self):
        self.assertEqual(moved("/app/", "/app/"), "/app/app/")

    def test_a_post_or_a_content_location_may_name_its_own_url(self):
        self.assertEqual(moved("/app/x", method=b"POST"), "/app/x")
        self.assertEqual(moved("/app/x", name=b"Content-Location"), "/app/x")

    def test_the_base_path_is_taken_off(self):
        for location, expected in (("/b/y", "/app/y"), ("/b?y", "/app/?y"), ("/by", "/app/by")):
            self.assertEqual(moved(location, base="/b"), expected)

    def test_what_follows_the_base_path_is_the_workers_own(self):
        self.assertEqual(moved("/b/app/y", base="/b"), "/app/app/y")

    def test_a_slash_redirect_under_preserve_host(self):
        self.assertEqual(moved("http://gateway.test/x/?q"), "https://gateway.test/app/x/?q")

    def test_any_other_public_url_is_meant_as_it_is(self):
        self.assertEqual(moved("https://gateway.test/login"), "https://gateway.test/login")
