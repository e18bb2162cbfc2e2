"""Two clients with keys, for tests of keys, quotas and usage."""

import time

KEYS = {"acme": "sk-the-key-of-acme-0123", "bolt": "sk-the-key-of-bolt-4567"}
ACME, BOLT = ({"Authorization": f"Bearer {key}"} for key in KEYS.values())
ASYNC = {"Prefer": "respond-async"}


def clients(**settings):
    return {name: {"key": key, **settings.get(name, {})} for name, key in KEYS.items()}


def works(seconds):
    return lambda call: (time.sleep(seconds), call.reply())


class UsageHelpers:
    def usage(self, **query):
        return self.admin("GET", "/api/usage", params=query).raise_for_status().json()["usage"]

    def assertQuota(self, reply, name):
        self.assertError(reply, 429, "GW_QUOTA_EXCEEDED")
        self.assertEqual(reply.json()["error"]["details"]["quota"], name)
        self.assertGreaterEqual(int(reply.headers["retry-after"]), 1)
