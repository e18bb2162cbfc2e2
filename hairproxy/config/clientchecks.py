"""Faults in `clients`: names that could be mistaken for another caller's, and shared keys."""

from collections.abc import Iterator

from hairproxy.config.schema import Config
from hairproxy.config.values import MIN_KEY_LENGTH, key_digest

# How the log and the usage name callers that are not clients.
ANONYMOUS, OTHERS, USER_PREFIX = "anonymous", "other users", "user:"
MAX_NAME_LENGTH = 128
NAMES_SHOWN = 5


def name_fault(name: str) -> str | None:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or name != name.strip():
        return f"a name has 1 to {MAX_NAME_LENGTH} printable characters, and no space at its ends"
    if name in (ANONYMOUS, OTHERS) or name.startswith(USER_PREFIX):
        return "the log and the usage give this name to callers without a key; choose another"
    return None


def faults(config: Config) -> Iterator[str]:
    holders = {key_digest(one): where for one, where in _other_secrets(config)}
    for name, client in (config.clients or {}).items():
        if fault := name_fault(name):
            yield f"clients: {name[:MAX_NAME_LENGTH]!r}: {fault}"
        for digest in client.key.digests:
            where = f"clients.{name}.key"
            if holders.setdefault(digest, where) != where:
                yield f"{where}: is the same as {holders[digest]}; each needs its own"


def _other_secrets(config: Config) -> Iterator[tuple[bytes, str]]:
    """Those that would give a client more than its routes."""
    if config.admin:
        yield config.admin.token.value.encode(), "admin.token"
    for name, upstream in config.upstreams.items():
        for token in upstream.join.token.values if upstream.join else ():
            yield token, f"upstreams.{name}.join.token"


def warnings(config: Config) -> Iterator[str]:
    if config.clients == {} and config.jwt is None:
        yield "clients is empty, so only public routes can be used; add one with `hairproxy key`"
    if weak := [name for name, client in (config.clients or {}).items() if client.key.weak]:
        names = ", ".join(weak[:NAMES_SHOWN]) + (" and more" if weak[NAMES_SHOWN:] else "")
        yield (
            f"clients {names}: a key of under {MIN_KEY_LENGTH} characters can be guessed; "
            "make one with `hairproxy key`"
        )
    if config.quota and not any(one.has_gpus for one in config.upstreams.values()):
        yield "quota limits nothing: it counts work on capped and `openai` upstreams alone"
