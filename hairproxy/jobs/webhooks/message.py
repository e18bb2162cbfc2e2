"""What a webhook says, and its signatures. It is made anew for each attempt."""

import base64
import hmac
from datetime import UTC, datetime

import msgspec

from hairproxy.config.schema import KIB
from hairproxy.config.values import Secrets
from hairproxy.headers import Header, fields_of
from hairproxy.images.links import Links
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.files import JobFiles, Missing
from hairproxy.jobs.record import Job, Result
from hairproxy.jobs.webhooks.address import digest
from hairproxy.streams import TooLong, as_stream, read_all

MAX_RESULT_BYTES = 64 * KIB
_THIS_MACHINE = ("127.0.0.1", "::1")


async def body_of(job: Job, jobs: JobApi, links: Links) -> bytes:
    # A stranger's Host header must not decide where the links in a signed message point.
    origin = job.request.origin if job.request.client in _THIS_MACHINE else b""
    data: dict[str, object] = {"id": job.id, "status": job.status}
    if job.result is None:
        data["result"] = None
    elif (result := await _as_json(job.result, jobs.runner.files, links, origin)) is not None:
        data["result"] = result
    else:
        data["result_url"] = jobs.keyed_url(job, origin, "result", job.result_key)
    ended = datetime.fromtimestamp(job.ended, UTC)
    return msgspec.json.encode({"type": f"job.{job.status}", "timestamp": ended, "data": data})


async def _as_json(
    result: Result, files: JobFiles, links: Links, origin: bytes
) -> msgspec.Raw | None:
    """The reply as the worker wrote it, so that no number is rounded; if it is short, and JSON."""
    kind = fields_of(result.headers).get(b"content-type", b"").partition(b";")[0]
    if not kind.strip().lower().endswith((b"/json", b"+json")):
        return None
    try:
        reply = await files.open_result(result)
        links.insert(reply, origin)
        body = as_stream(reply.body)
        if (body.length or 0) > MAX_RESULT_BYTES:
            body.close()
            return None
        text = await read_all(body, MAX_RESULT_BYTES)
        return msgspec.json.decode(text.decode(), type=msgspec.Raw)
    except (Missing, TooLong, ValueError, RecursionError):
        return None


def headers_for(job_id: str, body: bytes, secrets: Secrets, now: float) -> list[Header]:
    # Receivers log this id, and a job's own id opens its result.
    message_id, timestamp = f"msg_{digest(job_id)}".encode(), b"%d" % now
    signed = b".".join((message_id, timestamp, body))
    keys = (base64.b64decode(one.removeprefix(b"whsec_") + b"==") for one in secrets.values)
    signatures = (b"v1," + base64.b64encode(hmac.digest(key, signed, "sha256")) for key in keys)
    return [
        (b"Content-Type", b"application/json"),
        (b"User-Agent", b"hairproxy"),
        (b"webhook-id", message_id),
        (b"webhook-timestamp", timestamp),
        (b"webhook-signature", b" ".join(signatures)),
    ]
