"""Reads a file into a Config. Nothing past this module knows of the shorthand."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import fields, replace

from hairproxy.config import checks
from hairproxy.config.jsonfile import read_object
from hairproxy.config.schema import (
    MIB,
    Admin,
    Config,
    ConfigFile,
    HealthCheck,
    Jobs,
    Route,
    Section,
    Settings,
    Upstream,
    as_list,
)
from hairproxy.config.values import ConfigError, Secret, parse_value, value_schema

T = TypeVar("T")

WORKER_PATHS = (
    "/api/v1/face/measure",
    "/api/v1/hair/grow",
    "/api/v1/hair/grow-b",
    "/api/v1/face/features",
    "/api/v1/hairline/generate",
)
WORKER_BODY_BYTES = 64 * MIB
SHORTHAND_KEYS = ("shared_password", "headers", "health_check", "dispatch", "tls")
UNCAPPED_DEFAULTS = {
    "retry_on_failure": False,
    "request_timeout_seconds": 60,
    "on_disconnect": "cancel",
}
COMFYUI_DEFAULTS = {
    "per_worker_concurrency": 1,
    "request_timeout_seconds": 1800,
    "on_disconnect": "cancel",
}
# The official client waits as long. These servers stop a generation when its connection closes.
OPENAI_DEFAULTS = {"request_timeout_seconds": 600, "on_disconnect": "cancel"}
KIND_DEFAULTS = {"http": {}, "comfyui": COMFYUI_DEFAULTS, "openai": OPENAI_DEFAULTS}
HEALTH_PATHS = {"comfyui": "/system_stats", "openai": "/v1/models"}


def load(path: Path) -> Config:
    return parse(read_object(path, _number))


def load_admin(path: Path) -> Admin:
    """Only what is needed to call the admin API, which needs none of the file's other secrets."""
    written = read_object(path, _number)
    if "admin" not in written:
        raise ConfigError(f"{path} has no `admin` listener")
    return _convert(written["admin"], Admin, "admin")


def parse(written: dict[str, Any]) -> Config:
    # Upstreams are converted one by one, because their defaults depend on what is written.
    named = written.get("upstreams", {})
    if not isinstance(named, dict):
        raise ConfigError("upstreams: expected an object")
    file = _convert({**_with_worker_objects(written), "upstreams": {}}, ConfigFile, "")
    upstreams = {name: _upstream(one, f"upstreams.{name}") for name, one in named.items()}
    settings = {one.name: getattr(file, one.name) for one in fields(Settings)}
    shorthand = file.workers is not None
    if file.workers is not None:
        if "default" in upstreams:
            raise ConfigError("upstreams.default: `workers` already makes an upstream of this name")
        upstreams["default"] = Upstream(
            workers=file.workers,
            shared_password=file.shared_password,
            headers=file.headers,
            health_check=file.health_check,
            dispatch=replace(
                file.dispatch, per_worker_concurrency=file.dispatch.per_worker_concurrency or 1
            ),
            tls=file.tls,
            required=True,
        )
        settings["routes"] = [*file.routes, *_worker_routes(file, written)]
        settings["metrics"] = written.get("metrics", False)
    elif stray := [key for key in SHORTHAND_KEYS if key in written]:
        raise ConfigError(f"{stray[0]}: needs `workers`; for a named upstream, set it there")
    limit = written.get("max_body_bytes", min(WORKER_BODY_BYTES, file.limits.upload_total_bytes))
    kinds = {name: upstream.kind for name, upstream in upstreams.items()}
    routes = [_route(one, kinds.get(one.upstream, "http"), limit) for one in settings["routes"]]
    settings["routes"] = routes
    if any(kinds.get(one.upstream) == "comfyui" and one.workflow is None for one in routes):
        settings["jobs"] = file.jobs or Jobs()  # Its prompts are jobs.
    config = Config(**settings, upstreams=upstreams, unrouted_numeric=shorthand)
    if faults := list(checks.faults(config, shorthand)):
        raise ConfigError("\n".join(faults))
    return config


def json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(ConfigFile, schema_hook=value_schema)
    types = schema["$defs"]
    types["WorkerEntry"] = {"anyOf": [{"type": "string"}, types["WorkerEntry"]]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _route(route: Route, kind: str, limit: int) -> Route:
    """With what its upstream's kind implies."""
    if kind != "http" and route.max_body_bytes is None:
        route = replace(route, max_body_bytes=limit)  # A phone's photo may be over the usual limit.
    if kind == "comfyui" and route.prefix and not route.workflow:
        route = replace(route, strip_prefix=True)  # ComfyUI's own paths have no prefix.
    if kind == "openai":
        route = replace(route, model_from=route.model_from or "model")
    return route


def _worker_routes(file: ConfigFile, written: dict[str, Any]) -> Iterator[Route]:
    replaced = {path for route in file.routes for path in as_list(route.path)}
    limit = written.get("max_body_bytes", WORKER_BODY_BYTES)
    for path in WORKER_PATHS:
        if path not in replaced:
            yield Route(path=path, offload="suffix", errors="numeric", max_body_bytes=limit)


def _with_worker_objects(written: Any) -> Any:
    if not isinstance(written, dict) or not isinstance(written.get("workers"), list):
        return written
    workers = [one if isinstance(one, dict) else {"url": one} for one in written["workers"]]
    return {**written, "workers": workers}


def _upstream(written: Any, where: str) -> Upstream:
    if isinstance(written, str):
        written = {"workers": [written]}
    upstream = _convert(_with_worker_objects(written), Upstream, where)
    defaults: dict[str, Any] = dict(KIND_DEFAULTS[upstream.kind])
    if upstream.join or any(worker.slots for worker in upstream.workers):
        defaults["per_worker_concurrency"] = 1
    if not upstream.capped and "per_worker_concurrency" not in defaults:
        defaults = UNCAPPED_DEFAULTS | defaults
    given = written.get("dispatch", {})
    dispatch = replace(upstream.dispatch, **{k: v for k, v in defaults.items() if k not in given})
    check, written_check = upstream.health_check, written.get("health_check", {})
    if upstream.kind in HEALTH_PATHS and written_check is not None and "path" not in written_check:
        check = replace(check or HealthCheck(), path=HEALTH_PATHS[upstream.kind])
    return replace(upstream, dispatch=dispatch, health_check=check)


def _convert(written: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(written, kind, dec_hook=parse_value)
    except msgspec.ValidationError as error:
        message, _, at = str(error).partition(" - at `$")
        if "[...]" in at and not at.partition("[...]")[0].count("["):
            _convert_entries(written, kind, where, at.partition("[...]")[0].split(".")[1:])
        where = (where + at.rstrip("`")).lstrip(".")
        if field := re.fullmatch(
            r"Object (contains unknown|missing required) field `(.*)`", message
        ):
            unknown = field[1] == "contains unknown"
            message = f"unknown key{_suggestion(field[2], kind, at)}" if unknown else "is required"
            where = f"{where}.{field[2]}".lstrip(".")
        if not field:
            where = re.sub(r"(workers\[\d+\])\.url$", r"\1", where)  # It may be a plain string.
        message = message.replace("`array` of length >= 1", "a list that is not empty")
        raise ConfigError(f"{where}: {message[0].lower()}{message[1:]}") from None


def _convert_entries(written: Any, kind: Any, where: str, path: list[str]) -> None:
    """msgspec leaves an object's keys out of its paths, so this finds the one that is at fault."""
    for step in path:
        written, annotation = (
            written[step],
            next(one.type for one in fields(kind) if one.name == step),
        )
        kind = _section_in(annotation) or Secret
    for name, entry in written.items():
        _convert(entry, kind, ".".join([where, *path, name]))


def _suggestion(key: str, kind: Any, at: str) -> str:
    for step in re.findall(r"\.(\w+)", at):
        kind = _section_in(next(one.type for one in fields(kind) if one.name == step))
    close = difflib.get_close_matches(key.strip().lower(), [one.name for one in fields(kind)], 1)
    return f"; did you mean {close[0]}?" if close else ""


def _section_in(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, getattr(annotation, "__args__", ()))), None)


def _number(text: str) -> float:
    """2.0 and 1e7 are whole numbers too."""
    number = float(text)
    return int(number) if number.is_integer() else number
