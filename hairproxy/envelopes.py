"""The three shapes of the gateway's own errors, and what the numeric shape's codes mean."""

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply

UNAVAILABLE_CODE = 1007
UNAVAILABLE_MESSAGE = "后端服务暂不可用，请稍后重试"
_REFUSAL_CODES = frozenset(range(1001, 1009)) - {UNAVAILABLE_CODE}

# Clients of the numeric shape see all of these as one fixed 503 answer.
_POOL_UNAVAILABLE = frozenset(
    {
        Cause.NO_WORKER,
        Cause.QUEUE_FULL,
        Cause.QUEUE_TIMEOUT,
        Cause.WORKERS_BUSY,
        Cause.RETRIES_SPENT,
        Cause.UPSTREAM_TIMEOUT,
        Cause.REDIS_DOWN,
        Cause.STOPPING,
    }
)

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The codes that OpenAI's clients look for. Any other cause goes by its own label.
_OPENAI_CODES = {
    Cause.UNKNOWN_MODEL: "model_not_found",
    Cause.INVALID_TOKEN: "invalid_api_key",
    Cause.RATE_LIMITED: "rate_limit_exceeded",
    Cause.QUOTA_EXCEEDED: "insufficient_quota",
}


def is_refusal(code: int | None) -> bool:
    """The worker has looked at the request and turned it down, as any other worker would."""
    return code in _REFUSAL_CODES


def is_unavailable(code: int | None) -> bool:
    return code == UNAVAILABLE_CODE


def error_reply(exchange: Exchange, error: GatewayError, numeric_as_200: bool = False) -> Reply:
    """Record the error as the request's outcome, and return its answer."""
    record, request_id = exchange.record, exchange.request.id
    record.outcome = error.cause.label
    record.detail = record.detail or error.message
    status, message, retry_after = error.cause.status, error.message, error.retry_after
    body: dict[str, object]
    if exchange.numeric_errors:
        if error.cause in _POOL_UNAVAILABLE:
            status, message, retry_after = 503, UNAVAILABLE_MESSAGE, retry_after or 5
        status = 200 if numeric_as_200 else status
        body = {"code": UNAVAILABLE_CODE, "message": message, "request_id": request_id}
        body["data"] = error.details
    elif exchange.errors == "openai":
        kind = _OPENAI_TYPES.get(
            status, "server_error" if status >= 500 else "invalid_request_error"
        )
        code = _OPENAI_CODES.get(error.cause, error.cause.label)
        param = "model" if error.cause is Cause.UNKNOWN_MODEL else None
        body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    else:
        about = {"code": error.cause.code, "message": message, "request_id": request_id}
        more = {"retry_after": retry_after, "details": error.details}
        body = {"success": False, "error": about | {k: v for k, v in more.items() if v is not None}}
    reply = Reply.json(body, status)
    if retry_after:
        reply.headers.append((b"Retry-After", b"%d" % retry_after))
    reply.headers += error.headers
    return reply
