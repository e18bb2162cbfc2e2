"""The failures that the gateway answers itself."""

import math
from collections.abc import Iterable
from enum import Enum


class Cause(Enum):
    """Why a request failed. The label is its `outcome` in the log and in metrics."""

    BAD_REQUEST = "bad_request", 400, "GW_BAD_REQUEST"
    NO_TOKEN = "no_token", 401, "GW_UNAUTHORIZED"
    INVALID_TOKEN = "invalid_token", 401, "GW_INVALID_TOKEN"
    INVALID_CLAIMS = "invalid_claims", 401, "GW_INVALID_CLAIMS"
    FORBIDDEN = "forbidden", 403, "GW_FORBIDDEN"
    NOT_FOUND = "not_found", 404, "GW_NOT_FOUND"
    UNKNOWN_MODEL = "unknown_model", 404, "GW_MODEL_NOT_FOUND"
    WRONG_METHOD = "wrong_method", 405, "GW_BAD_REQUEST"
    CLIENT_TIMEOUT = "client_timeout", 408, "GW_BAD_REQUEST"
    CONFLICT = "conflict", 409, "GW_CONFLICT"
    TOO_LARGE = "too_large", 413, "GW_REQUEST_TOO_LARGE"
    BAD_RANGE = "bad_range", 416, "GW_BAD_REQUEST"
    KEY_REUSED = "key_reused", 422, "GW_IDEMPOTENCY_KEY_REUSED"
    PROMPT_REFUSED = "prompt_refused", 400, "GW_PROMPT_REFUSED"
    PROMPT_FAILED = "prompt_failed", 422, "GW_PROMPT_FAILED"
    RATE_LIMITED = "rate_limited", 429, "GW_RATE_LIMITED"
    QUOTA_EXCEEDED = "quota_exceeded", 429, "GW_QUOTA_EXCEEDED"
    HEADERS_TOO_LARGE = "headers_too_large", 431, "GW_REQUEST_TOO_LARGE"
    CLIENT_GONE = "client_gone", 499, "GW_BAD_REQUEST"
    INTERNAL = "internal_error", 500, "GW_INTERNAL_ERROR"
    NO_WORKER = "no_worker", 503, "GW_UPSTREAM_UNAVAILABLE"
    QUEUE_FULL = "queue_full", 503, "GW_UPSTREAM_UNAVAILABLE"
    QUEUE_TIMEOUT = "queue_timeout", 503, "GW_UPSTREAM_UNAVAILABLE"
    WORKERS_BUSY = "workers_busy", 503, "GW_UPSTREAM_UNAVAILABLE"
    RETRIES_SPENT = "retries_spent", 503, "GW_UPSTREAM_UNAVAILABLE"
    REDIS_DOWN = "redis_down", 503, "GW_UPSTREAM_UNAVAILABLE"
    STORAGE = "storage_failed", 503, "GW_UPSTREAM_UNAVAILABLE"
    OVERLOADED = "overloaded", 503, "GW_UPSTREAM_UNAVAILABLE"
    STOPPING = "stopping", 503, "GW_UPSTREAM_UNAVAILABLE"
    CIRCUIT_OPEN = "circuit_open", 503, "GW_CIRCUIT_OPEN"
    KEYS_UNAVAILABLE = "keys_unavailable", 503, "GW_AUTH_UNAVAILABLE"
    UPSTREAM_TIMEOUT = "upstream_timeout", 504, "GW_UPSTREAM_TIMEOUT"

    def __init__(self, label: str, status: int, code: str) -> None:
        self.label = label
        self.status = status
        self.code = code


class GatewayError(Exception):
    """The message is shown to the client, so it holds no secret and no worker's address."""

    def __init__(
        self,
        cause: Cause,
        message: str,
        retry_after: float | None = None,
        headers: tuple[tuple[bytes, bytes], ...] = (),
        details: object = None,
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.message = message
        self.headers = headers
        self.details = details
        if retry_after is None and cause.status == 503:
            retry_after = 5
        self.retry_after = None if retry_after is None else max(1, math.ceil(retry_after))


def wrong_method(allowed: Iterable[bytes]) -> GatewayError:
    allow = ((b"Allow", b", ".join(allowed)),)
    return GatewayError(Cause.WRONG_METHOD, "this path does not take that method", None, allow)


def unknown_model(name: str) -> GatewayError:
    return GatewayError(Cause.UNKNOWN_MODEL, f"no worker has the model {name}")


def internal_error() -> GatewayError:
    return GatewayError(Cause.INTERNAL, "the gateway failed; its log has the details")
