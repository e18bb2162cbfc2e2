"""Set-ups that cannot work, as `check --probe`, a start and a reload see them."""

import re
import signal

from tests.support.case import GatewayCase
from tests.support.keys import bearer, jwk
from tests.support.processes import ROOT, Gateway, free_port, until
from tests.support.servers import Redis

ACL = re.search(r"ACL SETUSER hairproxy ([^`]*?)\n\n", (ROOT / "docs/fleet.md").read_text())


class ProbeCase(GatewayCase):
    def probe(self, **config):
        path = Gateway({"workers": [self.worker().url], **config}, self.folder).path
        ran = self.cli("check", "--probe", "--config", path)
        self.assertEqual((ran.returncode, ran.stderr), (int("FAULT" in ran.stdout), ""))
        return ran.stdout


class RedisUser(ProbeCase):
    def redis_url(self, *changes, options=()):
        """A user with the documented rule, and then these changes."""
        self.redis = self.run_process(Redis(self.folder, *options))
        self.assertEqual(self.set_user(*changes), "OK")
        return f"redis://hairproxy:PASSWORD@127.0.0.1:{self.redis.port}/1"

    def set_user(self, *changes):
        return self.redis.ask("ACL", "SETUSER", "hairproxy", "reset", *ACL[1].split(), *changes)

    def test_the_documented_rule_is_enough(self):
        url = self.redis_url()
        self.assertIn("ok    Redis", self.probe(redis=url))
        self.start_pool(self.worker(), redis=url, jobs={}, rate_limit={"per_second": 100})
        self.assertEqual(self.post(headers={"Idempotency-Key": "k"}).status_code, 200)
        self.assertEqual(self.redis.ask("ACL", "LOG"), "")

    def test_what_the_user_may_not_do_is_named(self):
        url = self.redis_url()
        for change, named in (
            ("-@scripting", "script"),
            ("-evalsha", "evalsha"),
            ("-time", "can't run|time"),
            ("-zpopmin -srem -publish", "PUBLISH, SREM, ZPOPMIN"),
            ("resetchannels", "channel"),
        ):
            self.set_user(*change.split())
            self.assertRegex(self.probe(redis=url), f"(?i)FAULT Redis.*({named})")

    def test_a_command_that_the_server_lacks(self):
        url = self.redis_url(options=["--rename-command", "HMGET", ""])
        self.assertRegex(self.probe(redis=url), "FAULT Redis.*HMGET")

    def test_a_cluster(self):
        options = ["--cluster-enabled", "yes", "--cluster-port", free_port()]
        redis = self.run_process(Redis(self.folder, *options))
        redis.ask("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
        until(lambda: "cluster_state:ok" in redis.ask("CLUSTER", "INFO"))
        self.assertRegex(self.probe(redis=redis.url), "FAULT Redis.*it is a cluster")

    def test_the_probe_leaves_no_lasting_key(self):
        self.probe(redis=self.redis_url())
        self.assertIn(self.redis.ask("-n", "1", "KEYS", "*"), ("", "hairproxy:write-check"))

    def test_the_gateway_does_not_claim_to_be_connected(self):
        self.start_pool(self.worker(), redis=self.redis_url("-evalsha"))
        self.assertLogged("cannot use Redis.*evalsha")
        self.assertNotIn("connected to Redis", self.gateway.log)


class KeySet(ProbeCase):
    def setUp(self):
        super().setUp()
        issuer = self.worker(lambda call: call.reply({"keys": [jwk()]}))
        self.right = {"jwks_url": f"{issuer.url}/keys"}
        self.wrong = {**self.right, "algorithms": ["ES256"]}

    def test_the_probe(self):
        self.assertRegex(self.probe(jwt=self.wrong), "FAULT .*no key for jwt.algorithms")

    def test_a_start(self):
        gateway = Gateway({"workers": [self.worker().url], "jwt": self.wrong}, self.folder)
        self.addCleanup(gateway.start(wait=False).kill)
        self.assertEqual(gateway.child.wait(15), 1)
        self.assertIn("no key for jwt.algorithms", gateway.log)

    def test_a_reload(self):
        self.start_edge(self.worker(), jwt=self.right)
        self.gateway.save(jwt=self.wrong)
        self.gateway.signal(signal.SIGHUP)
        until(lambda: re.search("reload refused.*no key for jwt.algorithms", self.gateway.log))
        self.assertEqual(self.http.get("/x", headers=bearer()).status_code, 200)


class Others(ProbeCase):
    def test_a_collector_that_is_not_there(self):
        for url, verdict in (
            (self.worker().url, "ok   "),
            (f"http://127.0.0.1:{free_port()}", "FAULT"),
        ):
            self.assertIn(
                f"{verdict} the trace collector", self.probe(tracing={"otlp_endpoint": url})
            )

    def test_a_bucket_that_takes_files_and_gives_none_back(self):
        def store(call):
            status = {"PUT": 200, "DELETE": 204}.get(call.method, 403)
            call.reply(b"", status, [("ETag", '"e"')], None)

        s3 = {
            "endpoint": self.worker(store).url,
            "bucket": "b",
            "access_key": "a",
            "secret_key": "s",
        }
        self.assertRegex(self.probe(images={"s3": s3}), "FAULT the image store.*cannot be read")
