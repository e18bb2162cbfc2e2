"""A config and everything that it points to, read and checked before any of it is used."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from OpenSSL import SSL

from hairproxy.auth.clients import identities
from hairproxy.auth.identity import Identity
from hairproxy.auth.keys import Key, key_set_trust, read_key_file
from hairproxy.config.load import load
from hairproxy.config.schema import Config, Tls, as_list
from hairproxy.config.values import ConfigError
from hairproxy.gateway.bypasses import bypasses
from hairproxy.http.endpoints import Endpoint, parse_endpoint
from hairproxy.http.tls import ClientTls

if TYPE_CHECKING:
    from hairproxy.comfyui.parts import SavedWorkflow

FIXED_AT_START = (
    "reuse_port",
    "static_dir",
    "images.s3",
    "images.fsync",
    "jobs.dir",
    "redis",
    "redis_prefix",
    "redis_tls",
    "tracing.otlp_endpoint",
)


@dataclass
class Plan:
    config: Config
    public: list[tuple[Endpoint, SSL.Context | None]]
    admin: list[tuple[Endpoint, SSL.Context | None]]
    trusts: dict[Tls, ClientTls]
    # By the name of each route that has one.
    workflows: dict[str, "SavedWorkflow"]
    webhook_trust: ClientTls | None
    key_set_trust: ClientTls | None
    # For a key set, None until it has been fetched.
    keys: list[Key] | None

    @property
    def ports(self) -> list[int]:
        options = [endpoint.options for endpoint, _ in self.public + self.admin]
        return [int(one["port"]) for one in options if one.get("port", "").isdigit()]

    # By the hash of each of their keys.
    clients: dict[bytes, Identity] | None


def prepare(path: Path) -> Plan:
    """Blocks on files."""
    config = load(path)
    if faults := bypasses(config):
        raise ConfigError("\n".join(faults))
    trusts: dict[Tls, ClientTls] = {}
    for name, upstream in config.upstreams.items():
        secure = upstream.join or any(url.scheme == "https" for url in upstream.urls)
        if secure and upstream.tls not in trusts:
            try:
                trusts[upstream.tls] = ClientTls(upstream.tls)
            except ConfigError as error:
                raise ConfigError(f"tls of upstream {name}: {error}") from None
    public = list(_listeners("listen", as_list(config.listen)))
    admin = list(_listeners("admin.listen", [config.admin.listen.value] if config.admin else []))
    if any(one.address == other.address for one, _ in admin for other, _ in public):
        raise ConfigError("admin.listen: must not be the address of a public listener")
    jwt = config.jwt
    return Plan(
        config,
        public,
        admin,
        trusts,
        _workflows(config),
        _webhook_trust(config),
        key_set_trust(jwt) if jwt else None,
        read_key_file(jwt.public_key_file, jwt.algorithms) if jwt and jwt.public_key_file else None,
        None if config.clients is None else identities(config.clients),
    )


def _workflows(config: Config) -> dict[str, "SavedWorkflow"]:
    if not config.uses_comfyui:
        return {}
    # This loads all of ComfyUI's parts, so that a reload does not do it on the reactor.
    from hairproxy.comfyui.parts import load_workflows

    return load_workflows(config)


def _webhook_trust(config: Config) -> ClientTls | None:
    webhooks = config.jobs.webhooks if config.jobs else None
    if webhooks is None or all(origin.scheme == "http" for origin in webhooks.origins):
        return None
    try:
        return ClientTls(webhooks.tls)
    except ConfigError as error:
        raise ConfigError(f"jobs.webhooks.tls: {error}") from None


def _listeners(key: str, descriptions: list[str]) -> Iterator[tuple[Endpoint, SSL.Context | None]]:
    for description in descriptions:
        try:
            endpoint = parse_endpoint(description)
            yield endpoint, endpoint.load_context()
        except ConfigError as error:
            raise ConfigError(f"{key}: {description}: {error}") from None


def needing_restart(running: Plan, new: Plan) -> Iterator[str]:
    for key, before, after in (
        ("listen", running.public, new.public),
        ("admin.listen", running.admin, new.admin),
    ):
        if [one.identity for one, _ in before] != [one.identity for one, _ in after]:
            yield key
    yield from (key for key in FIXED_AT_START if _at(running.config, key) != _at(new.config, key))


def _at(config: Config, key: str) -> object:
    section = getattr(config, key.partition(".")[0])
    return None if section is None else attrgetter(key)(config)
