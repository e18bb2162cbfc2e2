from hypothesis import given
from hypothesis import strategies as st
from twisted.internet.defer import maybeDeferred
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.spool import Spool, Spooled
from hairproxy.streams import Whole, read_all
from tests.support.properties import SEEDED


class AtOnce:
    run = staticmethod(maybeDeferred)


def spool_of(memory):
    spool = Spool("bodies", AtOnce())
    spool.set_limits(memory, 1 << 20)
    return spool


class Bodies(SynchronousTestCase):
    @SEEDED
    @given(st.lists(st.binary(min_size=1) | st.integers(1, 9)), st.integers(0, 30))
    def test_as_a_queue_it_gives_back_what_it_got_within_its_budget(self, steps, memory):
        spool, given, got = spool_of(memory), b"", b""
        body = Spooled(spool)
        for step in steps:
            if isinstance(step, bytes):
                body.append(step)
                given += step
            else:
                got += self.successResultOf(body.read(step))
            self.assertLessEqual(spool.memory_bytes, memory)
        got += self.successResultOf(read_all(body, 1 << 20))
        self.assertEqual((got, spool.total_bytes, spool.memory_bytes), (given, 0, 0))

    @SEEDED
    @given(st.lists(st.binary(min_size=1)), *[st.integers(0, 30)] * 3)
    def test_any_part_can_be_opened(self, pieces, memory, start, size):
        body, whole = Spooled(spool_of(memory)), b"".join(pieces)
        for piece in pieces:
            body.append(piece)
        part = whole[start : start + size]
        self.assertEqual(self.successResultOf(read_all(body.open(start, len(part)), 99)), part)
        body.release()

    def test_a_body_can_be_read_again(self):
        content = bytes(range(256)) * 3000
        body = self.successResultOf(spool_of(600_000).collect(Whole(content)))
        self.addCleanup(body.release)
        for _ in range(2):
            self.assertTrue(self.successResultOf(read_all(body.open(), 1 << 20)) == content)
