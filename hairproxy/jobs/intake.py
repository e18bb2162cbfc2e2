"""Makes a job's record of a request. No I/O."""

from msgspec.structs import replace

from hairproxy.exchange import Exchange, Request
from hairproxy.headers import is_credential
from hairproxy.jobs import prefer
from hairproxy.jobs.record import Job, new_id
from hairproxy.jobs.webhooks import address


def for_worker(request: Request) -> Request:
    """Without the headers that we act on ourselves."""
    headers = [one for one in request.headers if one[0].lower() != address.HEADER]
    return replace(request, headers=prefer.without_ours(headers))


def new_job(
    exchange: Exchange,
    upstream: str,
    key: str | None,
    fingerprint: str | None,
    webhook_url: str | None,
    now: float,
) -> Job:
    request = for_worker(exchange.request)
    stored = [one for one in request.headers if not is_credential(one[0])]
    guarded = not request.anonymous
    return Job(
        new_id(),
        replace(request, headers=stored),
        upstream,
        request.user,
        exchange.numeric_errors,
        key,
        fingerprint,
        now,
        has_credentials=len(stored) < len(request.headers),
        upload_bytes=exchange.upload.length if exchange.upload else None,
        events_key=new_id() if guarded else None,
        webhook_url=webhook_url,
        webhook_digest=webhook_url and address.digest(webhook_url),
        result_key=new_id() if guarded and webhook_url else None,
        openai_errors=exchange.errors == "openai",
    )
