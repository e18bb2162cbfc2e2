"""Two clients with keys, for tests of keys, quotas and usage."""

KEYS = {"acme": "sk-the-key-of-acme-0123", "bolt": "sk-the-key-of-bolt-4567"}
ACME, BOLT = ({"Authorization": f"Bearer {key}"} for key in KEYS.values())
ASYNC = {"Prefer": "respond-async"}


def clients(**settings):
    return {name: {"key": key, **settings.get(name, {})} for name, key in KEYS.items()}
