from twisted.trial.unittest import SynchronousTestCase

from hairproxy.api.clients import Clients
from hairproxy.config.values import Network
from hairproxy.http.parsing import Head


class ForwardedFor(SynchronousTestCase):
    def client(self, chain, peer="127.0.0.1"):
        head = Head()
        head.parse(f"GET / HTTP/1.1\r\nX-Forwarded-For: {chain}\r\n\r\n".encode())
        clients = Clients(map(Network.parse, ["127.0.0.1", "10.0.0.0/8"]))
        return clients.request(head, peer, False, bytes).client

    def test_the_rightmost_untrusted_hop_in_any_form(self):
        for chain, client in {
            "198.51.100.1, 192.0.2.1, 10.0.0.1": "192.0.2.1",
            "192.0.2.1:50123,10.0.0.1:80,": "192.0.2.1",
            "::ffff:192.0.2.1": "192.0.2.1",
            '"[2001:DB8::1]:443"': "2001:db8::/64",
            "fe80::1%eth0": "fe80::/64",
            "10.0.0.2, 10.0.0.1": "10.0.0.2",
            "192.0.2.1, unknown": "127.0.0.1",
        }.items():
            self.assertEqual(self.client(chain), client, chain)

    def test_only_a_trusted_peer_is_believed(self):
        self.assertEqual(self.client("192.0.2.1", "198.51.100.1"), "198.51.100.1")
        self.assertEqual(self.client("192.0.2.1", "::ffff:127.0.0.1"), "192.0.2.1")
