from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.exchange import Reply
from hairproxy.jobs.idempotency import MaskedHash, is_final, scoped_key
from tests.support.exchanges import exchange_for
from tests.support.properties import SEEDED

bodies = st.lists(st.text("ab-", max_size=4).map(str.encode), min_size=1, max_size=3)


def digest(parts, boundary, step):
    body, masked = (b"--" + boundary).join(parts), MaskedHash(boundary)
    for start in range(0, len(body), step):
        masked.update(body[start : start + step])
    return masked.digest()


class Masking(SynchronousTestCase):
    @SEEDED
    @given(bodies, bodies, st.integers(1, 9))
    def test_only_the_parts_matter(self, parts, other, step):
        self.assertEqual(digest(parts, b"X", 100), digest(parts, b"Longer", step))
        self.assertEqual(digest(parts, b"X", step) == digest(other, b"X", step), parts == other)


def key(*headers, **about):
    return scoped_key(exchange_for(headers=[(b"Idempotency-Key", b"k"), *headers], **about))


class Scope(SynchronousTestCase):
    def test_each_kind_of_credential_has_keys_of_its_own(self):
        names = b"Authorization Cookie X-Api-Key api-key x-goog-api-key X-Auth-Token".split()
        keys = [key(), *(key((name, value)) for name in names for value in (b"a", b"b"))]
        self.assertEqual(len(set(keys)), len(keys))

    def test_other_headers_and_the_address_do_not_matter(self):
        self.assertEqual(key((b"User-Agent", b"new"), client="192.0.2.1"), key())

    def test_a_user_keeps_its_keys_with_a_new_token(self):
        old, new = (key((b"Authorization", token), user="u") for token in (b"old", b"new"))
        self.assertEqual((old == new, old == key(user="other")), (True, False))


class Finality(SynchronousTestCase):
    def final(self, status, code=None, headers=()):
        reply = Reply(status, list(headers))
        reply.code = code
        return is_final(reply)

    def test_answers_that_would_come_again(self):
        for answer in ((200,), (200, 0), (400,), (404,), (422,), (200, 1003), (500, 1006)):
            self.assertTrue(self.final(*answer), answer)

    def test_answers_that_may_not(self):
        later = (400, None, [(b"Retry-After", b"1")])
        for answer in ((429,), (408,), (409,), (401,), (503,), (200, 1007), (429, 1008), later):
            self.assertFalse(self.final(*answer), answer)
