import hashlib

from twisted.trial.unittest import SynchronousTestCase

from hairproxy.config.checks import warnings
from hairproxy.config.load import parse
from hairproxy.config.values import ConfigError
from hairproxy.gateway.bypasses import bypasses

KEY = "sk-long-enough-to-be-safe"


def config(clients, **more):
    return parse({"workers": ["http://127.0.0.1:1"], "clients": clients, **more})


def hashed(key):
    return {"sha256": hashlib.sha256(key.encode()).hexdigest()}


class Clients(SynchronousTestCase):
    def fault(self, clients, **more):
        text = str(self.assertRaises(ConfigError, config, clients, **more))
        self.assertNotIn(KEY, text)
        return text

    def test_a_fault_names_its_client(self):
        self.assertIn(
            "clients.b.key: the secret is empty", self.fault({"a": {"key": "k"}, "b": {"key": " "}})
        )

    def test_two_clients_cannot_share_a_key(self):
        text = self.fault({"a": {"key": KEY}, "b": {"key": ["other", hashed(KEY)]}})
        self.assertIn("clients.b.key: is the same as clients.a.key", text)

    def test_a_key_cannot_be_the_admin_token(self):
        admin = {"listen": "tcp:1", "token": KEY}
        self.assertIn("admin.token", self.fault({"a": {"key": KEY}}, admin=admin))

    def test_a_key_cannot_be_empty(self):
        for key in (" ", [], hashed("")):
            self.assertIn("empty", self.fault({"a": {"key": key}}))

    def test_a_name_cannot_be_mistaken_for_another(self):
        for name in ("", " a", "a\nb", "a" * 129, "anonymous", "user:a", "other users"):
            self.assertIn("name", self.fault({name: {"key": KEY}}))

    def test_a_short_key_is_warned_of(self):
        (warning,) = warnings(config({"a": {"key": KEY}, "b": {"key": "short"}}))
        self.assertIn("clients b: ", warning)

    def test_no_clients_is_still_a_guard(self):
        self.assertTrue(config({}).guarded)
        self.assertIn("clients is empty", next(warnings(config({}))))

    def test_a_way_round_a_key_is_found(self):
        routes = [{"prefix": "/"}, {"prefix": "/open", "public": True, "strip_prefix": True}]
        self.assertTrue(bypasses(config({}, routes=routes)))
