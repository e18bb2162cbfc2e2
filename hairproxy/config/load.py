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
from hairproxy.config.values import ConfigError, parse_value, value_schema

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


def load(path: Path) -> Config:
    return parse(read_object(path, _number))


def load_admin(path: Path) -> Admin:
    """Only what is needed to call the admin API, which needs none of the file's other secrets."""
    written = read_object(path, _number)
    if "admin" not in written:
        raise ConfigError(f"{path} has no `admin` listener")
    return _convert(written["admin"], Admin, "admin")


def parse(written: dict[str, Any]) -> Config:
    # Upstreams are converted one by one, because msgspec leaves dict keys out of its paths.
    named = written.get("upstreams", {})
    if not isinstance(named, dict):
        raise ConfigError("upstreams: expected an object")
    file = _convert({**written, "upstreams": {}}, ConfigFile, "")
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
    comfyui = {name for name, upstream in upstreams.items() if upstream.kind == "comfyui"}
    limit = written.get("max_body_bytes", min(WORKER_BODY_BYTES, file.limits.upload_total_bytes))
    settings["routes"] = [
        _comfyui_route(route, limit) if route.upstream in comfyui else route
        for route in settings["routes"]
    ]
    if any(route.upstream in comfyui and route.workflow is None for route in settings["routes"]):
        settings["jobs"] = file.jobs or Jobs()  # Its prompts are jobs.
    config = Config(**settings, upstreams=upstreams, unrouted_numeric=shorthand)
    if faults := list(checks.faults(config, shorthand)):
        raise ConfigError("\n".join(faults))
    return config


def json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(ConfigFile, schema_hook=value_schema)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _comfyui_route(route: Route, limit: int) -> Route:
    """A phone's photo may be over the usual limit, and ComfyUI's own paths have no prefix."""
    if route.max_body_bytes is None:
        route = replace(route, max_body_bytes=limit)
    return replace(route, strip_prefix=True) if route.prefix and not route.workflow else route


def _worker_routes(file: ConfigFile, written: dict[str, Any]) -> Iterator[Route]:
    replaced = {path for route in file.routes for path in as_list(route.path)}
    limit = written.get("max_body_bytes", WORKER_BODY_BYTES)
    for path in WORKER_PATHS:
        if path not in replaced:
            yield Route(path=path, offload="suffix", errors="numeric", max_body_bytes=limit)


def _upstream(written: Any, where: str) -> Upstream:
    if isinstance(written, str):
        written = {"workers": [written]}
    upstream = _convert(written, Upstream, where)
    given = written.get("dispatch", {})
    if upstream.kind == "comfyui":
        return _with_comfyui_defaults(upstream, given, written.get("health_check", {}))
    if upstream.capped:
        return upstream
    defaults = {key: value for key, value in UNCAPPED_DEFAULTS.items() if key not in given}
    return replace(upstream, dispatch=replace(upstream.dispatch, **defaults))


def _with_comfyui_defaults(
    upstream: Upstream, dispatch: dict[str, Any], check: dict[str, Any] | None
) -> Upstream:
    defaults = {key: value for key, value in COMFYUI_DEFAULTS.items() if key not in dispatch}
    health_check = upstream.health_check or HealthCheck()
    if check is not None and "path" not in check:
        health_check = replace(health_check, path="/system_stats")
    return replace(
        upstream,
        dispatch=replace(upstream.dispatch, **defaults),
        health_check=None if check is None else health_check,
    )


def _convert(written: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(written, kind, dec_hook=parse_value)
    except msgspec.ValidationError as error:
        message, _, at = str(error).partition(" - at `$")
        where = (where + at.rstrip("`")).lstrip(".")
        if field := re.fullmatch(
            r"Object (contains unknown|missing required) field `(.*)`", message
        ):
            unknown = field[1] == "contains unknown"
            message = f"unknown key{_suggestion(field[2], kind, at)}" if unknown else "is required"
            where = f"{where}.{field[2]}".lstrip(".")
        message = message.replace("`array` of length >= 1", "a list that is not empty")
        raise ConfigError(f"{where}: {message[0].lower()}{message[1:]}") from None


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
