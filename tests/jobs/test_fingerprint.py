from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.jobs.fingerprint import MaskedHash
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
