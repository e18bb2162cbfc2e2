from twisted.trial.unittest import SynchronousTestCase

from hairproxy.stages.auth import token_from_query
from tests.support.exchanges import exchange_for


def through(target, public=False, **fields):
    exchange = exchange_for(target, b"GET", [(k.encode(), v) for k, v in fields.items()])
    exchange.public = public
    token_from_query(lambda exchange: None)(exchange)
    return exchange.request.target, exchange.fields.get(b"authorization")


class TokenInQuery(SynchronousTestCase):
    def test_the_other_bytes_are_kept(self):
        for sent, forwarded in (
            (b"/a?access_token=t", b"/a"),
            (b"/a?b=%2f+&&access_token=t&c[]&", b"/a?b=%2f+&&c[]&"),
            (b"/a?access_token&access%5Ftoken=%74&x=1&access_token=u", b"/a?x=1"),
        ):
            self.assertEqual(through(sent), (forwarded, b"Bearer t"))

    def test_a_target_without_one_is_untouched(self):
        for target in (b"/a", b"/a?", b"/a?my_access_token=t&x=access_token=t"):
            self.assertEqual(through(target), (target, None))

    def test_a_bearer_header_wins(self):
        found = through(b"/a?access_token=t", authorization=b"bearer h")
        self.assertEqual(found, (b"/a", b"bearer h"))

    def test_a_browsers_basic_header_does_not(self):
        found = through(b"/a?access_token=t", authorization=b"Basic eDp5")
        self.assertEqual(found, (b"/a", b"Bearer t"))

    def test_a_public_path_drops_it(self):
        self.assertEqual(through(b"/a?access_token=t", public=True), (b"/a", None))
