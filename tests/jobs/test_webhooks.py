"""Which URLs are taken, and when deliveries are made."""

from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.schema import Webhooks
from hairproxy.config.values import BaseUrl, Secrets
from hairproxy.errors import GatewayError
from hairproxy.exchange import Exchange
from hairproxy.jobs.record import WEBHOOK_SECONDS, Duty
from hairproxy.jobs.webhooks import pacing
from hairproxy.jobs.webhooks.address import asked_for
from hairproxy.jobs.webhooks.pacing import Pacing, retry_in

ORIGINS = [BaseUrl.parse(one) for one in ("https://app.example", "http://[::1]:8000")]
DUTY = Duty("job", "origin", "lane")


def read(url):
    exchange = Exchange(None, {b"webhook-url": url.encode()}, 0)
    return asked_for(exchange, Webhooks(ORIGINS, Secrets((b"whsec_",))))


class Addresses(SynchronousTestCase):
    def test_an_origin_has_one_spelling_and_the_rest_is_kept(self):
        for written, expected in (
            ("HTTPS://App.Example:443/A?b[]=%2f@x", "https://app.example/A?b[]=%2f@x"),
            ("https://app.example?to=/a", "https://app.example/?to=/a"),
            ("https://app.example//a", "https://app.example//a"),
            ("http://[::1]:8000", "http://[::1]:8000/"),
        ):
            self.assertEqual(read(written), expected)

    def test_anything_else_is_refused(self):
        for url in (
            "",
            "//app.example/",
            "http://app.example/",
            "https://app.example:8443/",
            "https://app.example:99999/",
            "https://app.example./",
            "https://app.example.other.example/",
            "https://sub.app.example/",
            "https://user@app.example/",
            "https://app.example@other.example/",
            "https://app.example\\@other.example/",
            "https://app.example#@other.example/",
            "https://app%2eexample/",
            "https://app\u3002example/",
            "https://app..example/",
            "http://[:::]:8000/",
            "https://app.example/a b",
            "https://app.example/\u00e9",
            "https://app.example/, https://app.example/",
            "https://app.example/" + "a" * 2048,
        ):
            self.assertEqual(self.assertRaises(GatewayError, read, url).cause.status, 400)


class Retries(SynchronousTestCase):
    def test_waits_double_up_to_an_hour_and_the_last_try_is_after_a_day(self):
        waits = []
        while (wait := retry_in(sum(waits), None, 0)) is not None:
            waits.append(wait)
        self.assertEqual((waits[:4], max(waits), sum(waits)), ([2, 2, 4, 8], 3600, 86400))

    def test_those_that_failed_together_are_spread_out(self):
        self.assertEqual([retry_in(100, None, chance) for chance in (0, 1)], [100, 75])

    def test_retry_after_can_only_put_it_off_and_not_past_the_day(self):
        waits = [retry_in(100, asked, 0) for asked in (0, 5000, 1e9)]
        self.assertEqual(waits, [100, 5000, WEBHOOK_SECONDS - 100])


class Paces(SynchronousTestCase):
    def test_a_delivery_takes_a_place_in_its_lane_and_its_origin(self):
        expected = {"origin": pacing.PER_ORIGIN - 1, "lane": pacing.PER_LANE - 1}
        self.assertEqual(Pacing().room([DUTY], 0).left, expected)

    def test_an_unreachable_origin_rests_and_then_gets_a_few_until_it_answers(self):
        pace = Pacing()
        pace.unreachable(DUTY, 0)
        self.assertEqual(
            [pace.room([], now).left for now in (0, 1)], [{"origin": 0}, {"origin": 2}]
        )
        pace.answered(DUTY, 500, 1)
        self.assertEqual(pace.room([], 1).left, {})

    def test_an_overloaded_path_slows_only_itself_and_not_for_good(self):
        pace = Pacing()
        pace.answered(DUTY, 429, 0)
        self.assertEqual([pace.room([], now).left for now in (0, 60)], [{"lane": 0}, {}])

    def test_only_so_many_troubles_are_remembered(self):
        pace = Pacing()
        for number in range(pacing.TROUBLES_KEPT + 1):
            pace.answered(DUTY._replace(lane=str(number)), 429, 0)
        self.assertEqual(len(pace.room([], 0).left), pacing.TROUBLES_KEPT)
