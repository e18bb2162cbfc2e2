"""The clients of the config, found by their keys. Only each key's hash is ever kept."""

import secrets

from hairproxy.auth.identity import Identity, client_identity
from hairproxy.config.schema import Client

# What OpenAI's clients and scanners for leaked secrets expect a key to start with.
KEY_PREFIX = "sk-hp-"


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def identities(clients: dict[str, Client]) -> dict[bytes, Identity]:
    """By the hash of each key. With many clients this takes too long for the reactor."""
    found = {}
    for name, client in clients.items():
        found.update(dict.fromkeys(client.key.digests, client_identity(name, client.roles)))
    return found
