"""A certificate from a trusted CA is not enough: it must name the host that we called."""

import json
import ssl
from ipaddress import ip_address

from cryptography.x509 import DNSName, IPAddress, UniformResourceIdentifier

from tests.support.case import GatewayCase
from tests.support.keys import Authority, jwk
from tests.support.processes import free_port, until
from tests.support.servers import Redis

OTHER_HOST, UNUSABLE = "TLS: the certificate is for another host", "TLS: the certificate's names"
# The host that is called, the certificate's names, and the reason for refusing it.
WRONG = [
    ("127.0.0.1", [], UNUSABLE),
    ("localhost", [], UNUSABLE),
    ("127.0.0.1", [DNSName("127.0.0.2")], UNUSABLE),
    ("127.0.0.1", [DNSName("127.0.0.1")], UNUSABLE),
    ("localhost", [DNSName("*.localhost")], UNUSABLE),
    ("localhost", [DNSName("*")], UNUSABLE),
    ("localhost", [DNSName("localhost\0.other.localhost")], UNUSABLE),
    ("localhost", [UniformResourceIdentifier("localhost")], UNUSABLE),
    ("localhost", [DNSName("other.localhost")], OTHER_HOST),
    ("localhost", [IPAddress(ip_address("127.0.0.1"))], OTHER_HOST),
    ("127.0.0.1", [IPAddress(ip_address("127.0.0.2"))], OTHER_HOST),
    ("127.0.0.1", [DNSName("localhost")], OTHER_HOST),
]


class Names(GatewayCase):
    def setUp(self):
        super().setUp()
        self.authority = Authority(self.folder)
        self.trust = {"ca_file": self.authority.file}
        self.server_names = []

    def server(self, host, names):
        key, chain = self.authority.issue_as_written("server", *names)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain, key)
        context.sni_callback = lambda _, name, __: self.server_names.append(name)
        server = self.worker(tls=context)
        server.url = f"https://{host}:{server.port}"
        return server

    def probe(self, **config):
        (self.folder / "probed.json").write_text(json.dumps(config))
        return self.cli("check", "--config", "probed.json", "--probe").stdout

    def test_each_wrong_name_is_refused_with_its_reason(self):
        workers = [self.server(host, names) for host, names, _ in WRONG]
        report = self.probe(workers=[one.url for one in workers], tls=self.trust)
        for number, (worker, (*_, reason)) in enumerate(zip(workers, WRONG, strict=True), 1):
            self.assertRegex(report, f"FAULT worker {number} .*{reason}")
            self.assertEqual(worker.probes, [])

    def test_a_worker_with_a_wrong_name_never_gets_the_password(self):
        worker = self.server("127.0.0.1", [])
        dispatch = {"queue_wait_seconds": 0.2}
        self.start_pool(worker, tls=self.trust, shared_password="pw", dispatch=dispatch)
        self.assertEqual(self.post().status_code, 503)
        self.assertEqual(worker.calls + worker.probes, [])

    def test_the_right_name_passes_and_only_a_host_name_is_announced(self):
        names = [DNSName("other.localhost"), DNSName("LocalHost")]
        names.append(IPAddress(ip_address("127.0.0.1")))
        urls = [self.server(host, names).url for host in ("localhost", "127.0.0.1")]
        report = self.probe(workers=urls, tls=self.trust)
        self.assertRegex(report, "ok +worker 1 .*\nok +worker 2 ")
        self.assertEqual(set(self.server_names), {"localhost", None})

    def test_a_key_set(self):
        issuer = self.server("127.0.0.1", [DNSName("127.0.0.2")])
        issuer.handler = lambda call: call.reply({"keys": [jwk()]})
        jwt = {"jwks_url": f"{issuer.url}/keys", "issuer": False, "audience": False, **self.trust}
        self.assertRegex(self.probe(workers=[self.worker().url], jwt=jwt), f"FAULT jwt.*{UNUSABLE}")
        self.assertEqual(issuer.calls, [])

    def test_redis_never_gets_the_password(self):
        key, chain = self.authority.issue_as_written("redis", DNSName("*.localhost"))
        port = free_port()
        options = ["--tls-port", port, "--tls-cert-file", chain, "--tls-key-file", key]
        redis = self.run_process(Redis(self.folder, *options, "--tls-auth-clients", "no"))
        self.start_pool(self.worker(), redis=f"rediss://:pw@127.0.0.1:{port}", redis_tls=self.trust)
        until(lambda: "cannot use Redis" in self.gateway.log)
        self.assertLogged(UNUSABLE)
        self.assertNotIn("cmdstat_auth", redis.ask("INFO", "commandstats"))
