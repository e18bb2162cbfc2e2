from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.values import BaseUrl
from hairproxy.drivers.headers import relocate, retry_after
from tests.support.exchanges import exchange_for

W = "http://127.0.0.1:1"


def moved(location, target="/app/x", method=b"GET", base="", name=b"Location"):
    request, workers = exchange_for(target.encode(), method).request, [BaseUrl.parse(W + base)]
    headers = [(name, location.encode())]
    return relocate(headers, workers, b"https://gateway.test", b"/app", request)[0][1].decode()


class RetryAfter(SynchronousTestCase):
    def test_seconds_and_dates(self):
        for given, seconds in (
            (b" 30", 30),
            (b"1.5", 1.5),
            (b"Thu, 01 Jan 1970 00:01:00 GMT", 50),
            (b"Thu, 01 Jan 1970 00:00:01 GMT", 0),
            (b"-1", None),
            (b"soon", None),
        ):
            self.assertEqual(retry_after({b"retry-after": given}, now=10), seconds, given)

    def test_a_date_is_read_by_the_workers_own_clock(self):
        fields = {b"retry-after": b"Fri, 01 Jan 2100 00:00:30 GMT"}
        self.assertEqual(retry_after({**fields, b"date": b"Fri, 01 Jan 2100 00:00:00 GMT"}, 0), 30)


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
