"""Small messages wait for the end of the reactor's turn, and for nothing else."""

import socket
from unittest.mock import Mock

from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.http.outbox import MAX_MESSAGE_BYTES, Outbox
from hairproxy.http.wire import Wire


class Sending(SynchronousTestCase):
    def setUp(self):
        self.clock = Clock()
        self.outbox = Outbox(self.clock)

    def pair(self):
        """A wire, and a function that gives what has arrived at its other end."""
        near, far = socket.socketpair()
        for end in (near, far):
            self.addCleanup(end.close)
            end.setblocking(False)

        def arrived():
            try:
                return far.recv(1 << 20)
            except BlockingIOError:
                return b""

        return Wire(Mock(getHandle=lambda: near), self.clock, 10), arrived

    def test_the_messages_of_each_turn_leave_at_its_end(self):
        pairs = [self.pair() for _ in range(3)]
        for message in (b"one", b"two"):
            for wire, _ in pairs:
                self.outbox.send(wire, message)
            self.assertEqual([arrived() for _, arrived in pairs], [b""] * 3)
            self.clock.advance(0)
            self.assertEqual([arrived() for _, arrived in pairs], [message] * 3)

    def test_a_large_message_leaves_at_once(self):
        wire, arrived = self.pair()
        self.outbox.send(wire, message := bytes(MAX_MESSAGE_BYTES + 1))
        self.assertEqual(arrived(), message)

    def test_nothing_overtakes_a_message(self):
        wire, arrived = self.pair()
        self.outbox.send(wire, b"1")
        self.outbox.send(wire, b"2")
        wire.write(b"3")
        self.clock.advance(0)
        self.assertEqual(arrived(), b"123")

    def test_a_message_leaves_before_its_connection_is_closed_or_waited_for(self):
        for step in (Wire.close, Wire.abort, Wire.drained):
            wire, arrived = self.pair()
            self.outbox.send(wire, b"last")
            step(wire)
            self.assertEqual(arrived(), b"last", step)
