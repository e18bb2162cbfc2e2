"""Faults that no single value shows: keys that contradict, repeat or need each other."""

import binascii
import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from urllib.parse import urlsplit

from hairproxy.config import clientchecks, rulepaths
from hairproxy.config.schema import (
    Breaker,
    Config,
    Jwt,
    Route,
    Rule,
    Tls,
    Upstream,
    Webhooks,
    as_list,
)
from hairproxy.config.values import BaseUrl
from hairproxy.config.variants import variant_faults

PLACEHOLDER_PASSWORD = b"REPLACE_ME_ROTATE_PERIODICALLY"
_PATH = re.compile(r"(?!.*(?://|/\.\.?(?:/|$)))/[^?#*\\\x00-\x1f]*")
_HEADER_NAME = re.compile(r"[\w.-]+", re.ASCII)
_FRAMING_HEADERS = ("connection", "content-length", "transfer-encoding", "upgrade", "expect", "te")
_KEY = re.compile(r"[\w$@:*-]+", re.ASCII)


def faults(config: Config, shorthand: bool) -> Iterator[str]:
    if not config.routes:
        yield "routes: there is nothing to serve; set `workers`, or `upstreams` and `routes`"
    yield from _upstream_faults(config, shorthand)
    seen: dict[tuple[str, str], int] = {}
    for index, route in enumerate(config.routes):
        yield from (f"routes[{index}].{fault}" for fault in _route_faults(route, config))
        named = [("path", path) for path in as_list(route.path)]
        named += [("prefix", prefix.rstrip("/")) for prefix in as_list(route.prefix)]
        for kind, path in named:
            if (kind, path) in seen:
                yield f"routes[{index}].{kind}: routes[{seen[kind, path]}] already has {path}"
            seen[kind, path] = index
    if config.jwt:
        yield from _jwt_faults(config.jwt)
    if config.rate_limit and config.rate_limit.by == "user" and not config.guarded:
        yield "rate_limit.by: counting by user needs `jwt` or `clients`"
    yield from clientchecks.faults(config)
    if config.cors:
        yield from _cors_faults(config.cors.origins, config.cors.credentials)
    if config.jobs and config.jobs.webhooks:
        yield from (f"jobs.webhooks.{fault}" for fault in _webhook_faults(config.jobs.webhooks))
    yield from _fleet_faults(config)
    yield from variant_faults(config.images.variants)


def warnings(config: Config) -> Iterator[str]:
    for name, upstream in config.upstreams.items():
        if upstream.shared_password and PLACEHOLDER_PASSWORD in upstream.shared_password.values:
            yield f"upstream {name} still has the placeholder shared_password; replace it"
    if config.jwt and config.jwt.audience_claim != "aud" and not config.jwt.audience:
        yield "jwt.audience_claim is not checked, because jwt.audience is not set"
    yield from clientchecks.warnings(config)


def _upstream_faults(config: Config, shorthand: bool) -> Iterator[str]:
    groups: dict[str, Breaker] = {}
    for name, upstream in config.upstreams.items():
        where = "" if shorthand and name == "default" else f"upstreams.{name}."
        yield from (where + fault for fault in _worker_faults(upstream))
        yield from (f"{where}headers.{one}" for one in _header_faults(upstream.headers, upstream))
        yield from _tls_faults(f"{where}tls", upstream.tls)
        yield from (f"{where}dispatch.{fault}" for fault in _dispatch_faults(upstream))
        if upstream.join and config.admin is None:
            yield f"{where}join: needs `admin`, whose listener workers announce themselves on"
        breaker = upstream.breaker_settings
        if breaker and breaker.group and groups.setdefault(breaker.group, breaker) != breaker:
            yield f"{where}breaker: differs from another breaker in group {breaker.group}"


def _worker_faults(upstream: Upstream) -> Iterator[str]:
    if not upstream.workers and upstream.join is None:
        yield "workers: needs at least one, unless `join` is set"
    seen: set[BaseUrl] = set()
    for index, worker in enumerate(upstream.workers):
        where = f"workers[{index}]"
        if worker.url in seen:
            yield f"{where}: {worker.url} is listed twice"
        seen.add(worker.url)
        yield from (f"{where}.headers.{one}" for one in _header_faults(worker.headers, upstream))
        if upstream.comfyui and worker.slots not in (None, 1):
            yield f"{where}.slots: ComfyUI runs 1 prompt at a time"


def _dispatch_faults(upstream: Upstream) -> Iterator[str]:
    dispatch = upstream.dispatch
    if upstream.comfyui and dispatch.per_worker_concurrency != 1:
        yield "per_worker_concurrency: ComfyUI runs 1 prompt at a time"
    elif not upstream.capped and (upstream.join or any(one.slots for one in upstream.workers)):
        yield "per_worker_concurrency: cannot be null beside `join` or a worker's `slots`"
    if dispatch.overlap_transfers and not upstream.capped:
        yield "overlap_transfers: needs `per_worker_concurrency`; without it nothing waits"


def _header_faults(names: Iterable[str], upstream: Upstream) -> Iterator[str]:
    seen = set()
    for name in names:
        lower = name.lower()
        if not _HEADER_NAME.fullmatch(name):
            # What was written here by mistake may be a whole header, secret and all.
            start = re.split(r"[^\w.-]", name)[0]
            yield f"{start}: a name has only letters, digits, - and _"
        elif lower in _FRAMING_HEADERS:
            yield f"{name}: the gateway sets this itself"
        elif lower == "x-internal-token" and upstream.shared_password:
            yield f"{name}: shared_password already sets this"
        elif lower in seen:
            yield f"{name}: the name is repeated"
        seen.add(lower)


def _tls_faults(where: str, tls: Tls) -> Iterator[str]:
    if tls.key_file and not tls.certificate_file:
        yield f"{where}.key_file: needs certificate_file"


def _route_faults(route: Route, config: Config) -> Iterator[str]:
    if (route.path is None) == (route.prefix is None):
        yield "path: a route needs either `path` or `prefix`"
    public = route.public if isinstance(route.public, list) else []
    for key, paths in (("path", route.path), ("prefix", route.prefix), ("public", public)):
        for path in as_list(paths):
            if not _PATH.fullmatch(path):
                yield f"{key}: {path!r} must start with / and have no query, *, // or dot segment"
    if route.upstream not in config.upstreams:
        known = ", ".join(config.upstreams) or "none"
        yield f"upstream: there is no upstream named {route.upstream} (there are: {known})"
    elif config.upstreams[route.upstream].comfyui:
        yield from _comfyui_route_faults(route)
    elif route.workflow:
        yield f'workflow: needs "kind": "comfyui" on the upstream {route.upstream}'
    if route.model_from and not all(route.model_from.strip().split(".")):
        yield "model_from: expected a key, or keys with dots between them"
    if route.prefix is None and public:
        yield "public: a list of sub-paths needs `prefix`"
    if route.prefix is None and route.strip_prefix:
        yield "strip_prefix: needs `prefix`"
    if route.roles and not config.guarded:
        yield "roles: needs `jwt` or `clients`"
    if route.token_in_query and not config.guarded:
        yield "token_in_query: needs `jwt` or `clients`"
    if route.roles and route.public is True:
        yield "roles: a public route cannot ask for a role"
    by_user = not isinstance(route.rate_limit, bool) and route.rate_limit.by == "user"
    if by_user and not config.guarded:
        yield "rate_limit.by: counting by user needs `jwt` or `clients`"
    if (route.max_body_bytes or config.max_body_bytes) > config.limits.upload_total_bytes:
        yield "max_body_bytes: is more than limits.upload_total_bytes"
    if isinstance(route.offload, list):
        for index, rule in enumerate(route.offload):
            yield from (f"offload[{index}].{fault}" for fault in _rule_faults(rule))


def _comfyui_route_faults(route: Route) -> Iterator[str]:
    if route.workflow and route.prefix:
        yield "prefix: a workflow is one endpoint, so it needs `path`"
    if route.path and not route.workflow:
        yield "path: needs `workflow`; to serve ComfyUI's own API, use `prefix`"
    if route.model_from:
        yield "model_from: a prompt's model is the model files that it loads; remove it"
    if not route.slot:
        yield "slot: ComfyUI's prompts always take a slot, and its other calls never do; remove it"
    if route.offload:
        yield "offload: ComfyUI's outputs are always stored; remove it"
    if route.websocket not in (None, route.workflow is None):
        yield "websocket: a workflow takes none, and ComfyUI's own API always does; remove it"


def _webhook_faults(webhooks: Webhooks) -> Iterator[str]:
    for index, origin in enumerate(webhooks.origins):
        if origin.path:
            yield f"origins[{index}]: expected an origin with no path, such as {origin.origin}"
    try:
        keys = webhooks.keys
    except binascii.Error:
        keys = []
    if not keys or not all(keys):
        yield "secret: expected whsec_ and base64, such as `openssl rand -base64 32` prints"
    yield from _tls_faults("tls", webhooks.tls)


def _rule_faults(rule: Rule) -> Iterator[str]:
    try:
        steps = rulepaths.steps(rule.path)
    except ValueError as error:
        yield f"path: {error}"
        return
    keys = [rule.rename, rule.rename_parent, *rule.when, *rule.set]
    if any(keys) and not rulepaths.is_key(steps[-1]):
        yield "path: must end in a key for `rename`, `rename_parent`, `when` or `set`"
    if rule.rename_parent and not (len(steps) > 1 and rulepaths.is_key(steps[-2])):
        yield "rename_parent: the path must end in two keys"
    if "*" in (rule.rename or "")[1:] or any("*" in key for key in keys[1:] if key):
        yield "rename: only `rename` may hold a *, and only at its start"
    elif rule.rename and rule.rename.startswith("*") != steps[-1].startswith("*"):
        yield "rename: must start with * exactly when the path's last key does"
    for key in keys:
        if key and not _KEY.fullmatch(key):
            yield f"path: the key {key!r} may hold only letters, digits and _ - $ @ :"


def _jwt_faults(jwt: Jwt) -> Iterator[str]:
    if (jwt.jwks_url is None) == (jwt.public_key_file is None):
        yield "jwt: needs either `jwks_url` or `public_key_file`"
    for key, value in (("issuer", jwt.issuer), ("audience", jwt.audience)):
        if value is True:
            yield f"jwt.{key}: expected a string, a list or false"
        elif value is None and jwt.jwks_url and jwt.jwks_url.scheme == "https":
            yield (
                f"jwt.{key}: give it, or set it to false; a hosted key set may also sign "
                "other customers' tokens"
            )


def _cors_faults(origins: Iterable[str], credentials: bool) -> Iterator[str]:
    for index, origin in enumerate(origins):
        parts = urlsplit(origin.strip())
        if origin.strip() == "*":
            if credentials:
                yield "cors.origins: the wildcard * cannot be used with credentials"
        elif not parts.scheme or not parts.netloc or parts.path.strip("/") or "*" in origin:
            yield f"cors.origins[{index}]: expected * or an origin such as https://app.example"


def _fleet_faults(config: Config) -> Iterator[str]:
    extras = (
        ("redis", config.redis, "txredisapi", "redis"),
        ("images.s3", config.images.s3, "obstore", "s3"),
        ("images.variants", config.images.variants, "pyvips", "variants"),
        ("tracing", config.tracing, "opentelemetry.exporter.otlp", "tracing"),
    )
    for key, setting, module, extra in extras:
        if setting and not _installed(module):
            yield f"{key}: needs the `{extra}` extra: pip install 'hairproxy[{extra}]'"
    if config.redis:
        yield from _tls_faults("redis_tls", config.redis_tls)
        if not re.fullmatch(
            r"rediss?://(.*@)?([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/\d*/?)?", config.redis.value
        ):
            yield "redis: expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss://"
    elif config.reuse_port and any(upstream.capped for upstream in config.upstreams.values()):
        yield "reuse_port: needs `redis`, or each instance would fill every capped worker"
    if (s3 := config.images.s3) and (s3.access_key is None) != (s3.secret_key is None):
        yield "images.s3: access_key and secret_key go together"


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
