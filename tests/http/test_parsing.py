from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.http.parsing import Head
from tests.support.properties import SEEDED

pieces = st.lists(st.text("0\r\n", min_size=1, max_size=8).map(str.encode), max_size=4)


class Chunked(SynchronousTestCase):
    @SEEDED
    @given(pieces, st.sampled_from([b"", b"A: b\r\n"]), st.integers(1, 40))
    def test_it_stops_exactly_at_the_bodys_end(self, pieces, trailer, step):
        head = Head()
        head.parse(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        following = b"\r\nGET / HTTP/1.1\r\n\r\n"
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
        unread, body = chunks + b"0\r\n" + trailer + b"\r\n" + following, b""
        while unread and not head.framing.done:
            piece, rest = head.framing.feed(unread[:step])
            body, unread = body + piece, rest + unread[step:]
        self.assertEqual((body, unread), (b"".join(pieces), following))
