"""The server's end of a WebSocket, read by wsproto's client."""

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase
from wsproto import events
from wsproto.connection import Connection, ConnectionType
from wsproto.frame_protocol import Opcode

from hairproxy.comfyui.pooled import socket as sockets

IDLE_SECONDS = 100


class Sockets(SynchronousTestCase):
    def setUp(self):
        self.clock, self.backlogs = Clock(), sockets.Backlogs()
        self.socket, self.client = self.connect(), Connection(ConnectionType.CLIENT)
        self.received = []

    def connect(self):
        return sockets.Socket(self.clock, self.backlogs, IDLE_SECONDS)

    def listen(self):
        async def read():
            while piece := await self.socket.read():
                self.client.receive_data(piece)
                self.received += self.client.events()

        return Deferred.fromCoroutine(read())

    def say(self, event):
        self.socket.write(self.client.send(event))

    def test_messages_of_every_size_arrive_whole_and_then_cost_nothing(self):
        self.listen()
        for size in (0, 125, 126, 65535, 65536, 300_000):
            self.received.clear()
            self.socket.send_frame(Opcode.BINARY, b"x" * size)
            self.assertEqual(b"".join(one.data for one in self.received), b"x" * size)
            self.assertTrue(self.received[-1].message_finished)
        self.assertEqual(self.backlogs.total, 0)

    def test_a_ping_is_answered(self):
        self.listen()
        self.say(events.Ping(b"hello"))
        self.assertEqual(self.received, [events.Pong(b"hello")])

    def test_a_goodbye_is_answered_and_ends_the_stream(self):
        reading = self.listen()
        self.say(events.CloseConnection(1000))
        self.successResultOf(reading)
        self.assertEqual([one.code for one in self.received], [1000])

    def test_feature_flags_are_answered(self):
        self.listen()
        self.say(events.TextMessage('{"type": "feature_flags", "data": {}}'))
        self.assertIn("supports_preview_metadata", self.received[0].data)

    def test_a_bad_frame_closes_it(self):
        self.listen()
        self.socket.write(b"\x81\x01a")
        self.assertEqual([one.code for one in self.received], [1002])

    def test_a_flood_closes_it(self):
        self.listen()
        self.say(events.BytesMessage(b"x" * sockets.INPUT_BYTES_PER_SECOND))
        self.assertEqual([one.code for one in self.received], [1008])

    def test_a_silent_client_is_pinged_and_in_the_end_dropped(self):
        reading = self.listen()
        self.clock.pump([1] * IDLE_SECONDS)
        self.successResultOf(reading)
        self.assertEqual((self.received[0], self.received[-1].code), (events.Ping(), 1001))

    def test_a_client_that_answers_pings_stays(self):
        self.listen()
        for _ in range(IDLE_SECONDS):
            self.clock.advance(sockets.PING_SECONDS)
            self.say(self.received.pop().response())
        self.assertTrue(self.socket.open)

    def test_a_hold_keeps_back_only_what_comes_after_it(self):
        self.socket.send_frame(Opcode.TEXT, b"before")
        self.socket.hold("h")
        self.socket.send_frame(Opcode.TEXT, b"after")
        self.listen()
        self.assertEqual([one.data for one in self.received], ["before"])
        self.socket.release("h")
        self.assertEqual([one.data for one in self.received], ["before", "after"])

    def test_a_hold_that_is_never_released_runs_out(self):
        self.listen()
        self.socket.hold("h")
        self.socket.send_frame(Opcode.TEXT, b"after")
        self.clock.advance(sockets.HOLD_SECONDS)
        self.assertEqual([one.data for one in self.received], ["after"])

    def test_one_that_falls_behind_is_cut_off_and_its_backlog_freed(self):
        self.patch(sockets, "BACKLOG_BYTES", 10_000)
        for _ in range(100):
            self.socket.send_frame(Opcode.TEXT, b"x")
        self.assertEqual((self.socket.open, self.backlogs.total), (False, 0))

    def test_when_all_together_hold_too_much_the_slowest_goes(self):
        self.patch(sockets, "ALL_BACKLOGS_BYTES", 10_000)
        slowest = self.connect()
        slowest.send_frame(Opcode.BINARY, b"x" * 8000)
        self.socket.send_frame(Opcode.BINARY, b"x" * 3000)
        self.assertEqual((slowest.open, self.socket.open), (False, True))
