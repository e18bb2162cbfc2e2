"""The configuration's types. etc/config.schema.json is generated from them."""

import base64
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from hairproxy.config.values import BaseUrl, KeyHashes, Network, Secret, Secrets, Url

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

LOOPBACK_NETWORKS = ("127.0.0.0/8", "::1")
PRIVATE_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")

Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(min_length=1)]
Texts = Annotated[list[Text], Meta(min_length=1)]
Preset = Literal["suffix", "openai", "a1111", "cog", "runpod", "gemini"]
Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]


def as_list(value: str | list[str] | None) -> list[str]:
    """One string or several, without stray space."""
    return [one.strip() for one in ([value] if isinstance(value, str) else value or [])]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class HealthCheck(Section, frozen=True):
    path: Annotated[str, Meta(pattern="^/[!-~]*$")] = "/health"
    interval_seconds: Seconds = 8
    timeout_seconds: Seconds = 3
    unhealthy_threshold: Count = 2
    healthy_threshold: Count = 1
    expect_json: dict[str, Any] | None = None


class Dispatch(Section, frozen=True):
    """These are the defaults of a capped upstream; the loader knows the others."""

    per_worker_concurrency: Count | None = None
    queue_wait_seconds: Annotated[float, Meta(ge=0, le=366 * 86400)] = 30
    request_timeout_seconds: Seconds = 120
    retry_on_failure: bool = True
    max_retries: Amount = 1
    max_queue: Amount = 10000
    busy_statuses: list[Annotated[int, Meta(ge=400, le=599)]] = field(default_factory=list)
    on_disconnect: Literal["finish", "cancel"] = "finish"
    stuck_seconds: Annotated[float, Meta(ge=0, le=366 * 86400)] = 900
    overlap_transfers: bool = False
    sticky: bool = False


class Breaker(Section, frozen=True):
    min_requests: Count = 10
    failure_ratio: Annotated[float, Meta(gt=0, le=1)] = 0.5
    window_seconds: Seconds = 10
    open_seconds: Seconds = 30
    group: Text | None = None


class Tls(Section, frozen=True):
    ca_file: Path | None = None
    certificate_file: Path | None = None
    key_file: Path | None = None


class WorkerEntry(Section, frozen=True):
    """In a file, its URL alone will do."""

    url: BaseUrl
    slots: Count | None = None
    models: Texts | None = None
    headers: dict[str, Secret] = field(default_factory=dict)


class Join(Section, frozen=True):
    token: Secrets
    ttl_seconds: Seconds = 30
    networks: Annotated[list[Network], Meta(min_length=1)] = field(
        default_factory=lambda: list(map(Network.parse, LOOPBACK_NETWORKS + PRIVATE_NETWORKS))
    )
    max_workers: Count = 1000


class Upstream(Section, frozen=True):
    workers: list[WorkerEntry] = field(default_factory=list)
    kind: Literal["http", "comfyui", "openai"] = "http"
    join: Join | None = None
    shared_password: Secrets | None = None
    headers: dict[str, Secret] = field(default_factory=dict)
    health_check: HealthCheck | None = None
    dispatch: Dispatch = field(default_factory=Dispatch)
    breaker: Breaker | bool | None = None
    required: bool = False
    tls: Tls = Tls()
    preserve_host: bool = False

    @property
    def urls(self) -> list[BaseUrl]:
        return [one.url for one in self.workers]

    @property
    def comfyui(self) -> bool:
        return self.kind == "comfyui"

    @property
    def capped(self) -> bool:
        return self.dispatch.per_worker_concurrency is not None

    @property
    def has_gpus(self) -> bool:
        """Whether its workers' time is GPU time, and not that of a plain service."""
        return self.capped or self.kind == "openai"

    @property
    def breaker_settings(self) -> Breaker | None:
        if isinstance(self.breaker, Breaker):
            return self.breaker
        wanted = not self.has_gpus if self.breaker is None else self.breaker
        return Breaker() if wanted else None


class RateLimit(Section, frozen=True):
    per_second: Annotated[float, Meta(gt=0)]
    burst: Count | None = None
    by: Literal["address", "user"] = "address"


class Quota(Section, frozen=True):
    gpu_seconds_per_day: Annotated[float, Meta(ge=0)] | None = None
    max_open: Count | None = None


class Client(Section, frozen=True):
    key: KeyHashes
    roles: list[Text] = field(default_factory=list)
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1
    rate_limit: RateLimit | None = None
    quota: Quota | None = None


class Rule(Section, frozen=True):
    path: Text
    rename: Text | None = None
    rename_parent: Text | None = None
    when: dict[str, str] = field(default_factory=dict)
    set: dict[str, str] = field(default_factory=dict)
    data_uri_only: bool = False


class Workflow(Section, frozen=True):
    file: Path
    inputs: dict[str, Text | Texts] = field(default_factory=dict)


class Route(Section, frozen=True):
    path: Text | Texts | None = None
    prefix: Text | Texts | None = None
    upstream: Text = "default"
    public: bool | list[Text] = False
    roles: Texts | None = None
    token_in_query: bool = False
    strip_prefix: bool = False
    offload: Preset | Annotated[list[Rule], Meta(min_length=1)] | None = None
    errors: Literal["action_state", "numeric", "openai"] | None = None
    websocket: bool | None = None
    workflow: Workflow | None = None
    model_from: Text | None = None
    slot: bool = True
    priority: int = 0
    max_body_bytes: Amount | None = None
    rate_limit: RateLimit | bool = True


class S3(Section, frozen=True):
    bucket: Text
    endpoint: BaseUrl | None = None
    region: Text | None = None
    addressing: Literal["path", "virtual"] | None = None
    access_key: Secret | None = None
    secret_key: Secret | None = None


class Variant(Section, frozen=True):
    width: Annotated[int, Meta(ge=1, le=16383)] | None = None
    height: Annotated[int, Meta(ge=1, le=16383)] | None = None
    format: Literal["webp", "jpeg", "png"] = "webp"
    quality: Annotated[int, Meta(ge=1, le=100)] = 80


class Images(Section, frozen=True):
    retention_days: Annotated[float, Meta(gt=0)] = 7
    max_bytes: Count | None = None
    min_free_bytes: Amount = 128 * MIB
    cleanup_interval_seconds: Seconds = 600
    fsync: bool = True
    signing_key: Secrets | None = None
    url_ttl_seconds: Seconds = 86400
    s3: S3 | None = None
    variants: dict[str, Variant] = field(default_factory=dict)


class Jwt(Section, frozen=True):
    jwks_url: Url | None = None
    public_key_file: Path | None = None
    ca_file: Path | None = None
    issuer: Text | Texts | bool | None = None
    audience: Text | Texts | bool | None = None
    algorithms: Annotated[list[Algorithm], Meta(min_length=1)] = field(
        default_factory=lambda: ["RS256"]
    )
    audience_claim: Text = "aud"
    user_claim: Text | Texts = "sub"
    roles_claim: Text | Texts = "roles"
    roles_separator: str | None = None
    cache_seconds: Seconds = 300
    leeway_seconds: Annotated[float, Meta(ge=0, le=86400)] = 30


class Cors(Section, frozen=True):
    origins: Texts
    credentials: bool = False


class Limits(Section, frozen=True):
    header_seconds: Seconds = 10
    body_idle_seconds: Seconds = 30
    write_idle_seconds: Seconds = 60
    keepalive_seconds: Seconds = 75
    tunnel_idle_seconds: Seconds = 3600
    stop_seconds: Seconds = 120
    max_connections: Count = 20000
    upload_memory_bytes: Amount = 64 * MIB
    upload_total_bytes: Count = 16 * GIB
    reply_memory_bytes: Amount = 16 * MIB
    reply_total_bytes: Count = 16 * GIB
    reply_text_bytes: Count = 64 * MIB
    reply_inflated_bytes: Count = GIB


class Admin(Section, frozen=True):
    # Not secret, but {"env": NAME} gives each instance of one config its own address.
    listen: Secret
    token: Secret


class Webhooks(Section, frozen=True):
    origins: Annotated[list[BaseUrl], Meta(min_length=1)]
    secret: Secrets
    tls: Tls = Tls()

    @property
    def keys(self) -> list[bytes]:
        """The bytes that each secret stands for. Its padding may be left out."""
        texts = [one.removeprefix(b"whsec_").rstrip(b"=") for one in self.secret.values]
        return [base64.b64decode(one + b"=" * (-len(one) % 4), validate=True) for one in texts]


class Jobs(Section, frozen=True):
    dir: Path = field(default_factory=lambda: Path("state").absolute())
    keep_seconds: Seconds = 86400
    wait_seconds: Seconds = 86400
    max_runs: Count = 3
    webhooks: Webhooks | None = None


class Tracing(Section, frozen=True):
    otlp_endpoint: BaseUrl
    sample_ratio: Annotated[float, Meta(ge=0, le=1)] = 1


class Settings(Section, frozen=True, kw_only=True):
    """What the file and the expanded configuration have in common."""

    listen: Text | Texts = field(default_factory=lambda: ["tcp:8080:interface=127.0.0.1"])
    reuse_port: bool = False
    public_base_url: BaseUrl | None = None
    static_dir: Path = field(default_factory=lambda: Path("static/annotations").absolute())
    images: Images = Images()
    routes: list[Route] = field(default_factory=list)
    jwt: Jwt | None = None
    clients: dict[str, Client] | None = None
    quota: Quota | None = None
    cors: Cors | None = None
    rate_limit: RateLimit | None = None
    trusted_proxies: list[Network] = field(
        default_factory=lambda: list(map(Network.parse, LOOPBACK_NETWORKS))
    )
    max_body_bytes: Amount = 10 * MIB
    limits: Limits = Limits()
    metrics: bool = True
    numeric_errors_as_200: bool = False
    admin: Admin | None = None
    jobs: Jobs | None = None
    redis: Secret | None = None
    redis_prefix: Text = "hairproxy:"
    redis_tls: Tls = Tls()
    tracing: Tracing | None = None


class ConfigFile(Settings, frozen=True, kw_only=True):
    """A hairproxy configuration file."""

    schema: str | None = field(name="$schema", default=None)
    upstreams: dict[str, Text | Upstream] = field(default_factory=dict)
    workers: Annotated[list[WorkerEntry], Meta(min_length=1)] | None = None
    shared_password: Secrets | None = None
    headers: dict[str, Secret] = field(default_factory=dict)
    health_check: HealthCheck | None = field(default_factory=HealthCheck)
    dispatch: Dispatch = field(default_factory=Dispatch)
    tls: Tls = Tls()


class Config(Settings, frozen=True, kw_only=True):
    """The file with its shorthand expanded: all that the rest of the gateway sees."""

    upstreams: dict[str, Upstream]
    unrouted_numeric: bool

    @property
    def guarded(self) -> bool:
        """Whether a route that is not public needs a key or a token."""
        return self.jwt is not None or self.clients is not None

    @property
    def uses_comfyui(self) -> bool:
        return any(upstream.comfyui for upstream in self.upstreams.values())

    def errors_of(self, route: Route) -> str:
        openai = self.upstreams[route.upstream].kind == "openai"
        return route.errors or ("openai" if openai else "action_state")

    def stores_images_of(self, route: Route) -> bool:
        return bool(route.offload) or self.upstreams[route.upstream].comfyui

    @property
    def stores_images(self) -> bool:
        return any(map(self.stores_images_of, self.routes))
