"""Makes a job of a request that asks for one, or that has an idempotency key."""

import hashlib
import json

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.jobs import prefer
from hairproxy.jobs.desk import Desk
from hairproxy.jobs.fingerprint import fingerprint
from hairproxy.jobs.runner import Lane

MAX_KEY_BYTES = 1024


def take_jobs(desk: Desk, lane: Lane) -> Handler:
    async def stage(exchange: Exchange) -> Reply:
        preference = prefer.parse(exchange)
        key = _scoped_key(exchange)
        if exchange.websocket or not (preference.respond_async or key):
            return await lane.forward(exchange)
        content = await fingerprint(exchange, desk.runner.threads) if key else None
        job = await desk.runner.ledger.find(key) if key else None
        known = job is not None
        if job is None:
            job, known = await desk.runner.accept(
                exchange, lane, key, content, patient=preference.respond_async
            )
        if job.fingerprint != content:
            raise GatewayError(Cause.KEY_REUSED, "the Idempotency-Key was used for another request")
        if preference.respond_async:
            reply = await desk.accepted(exchange, job, preference.wait_seconds)
        else:
            reply = await desk.outcome(exchange, job)
        if known:
            reply.headers.append((b"Idempotent-Replayed", b"true"))
        return reply

    return stage


def _scoped_key(exchange: Exchange) -> str | None:
    """The address is no part of it: a phone that retries may have moved to another network."""
    given = exchange.fields.get(b"idempotency-key")
    if given is None:
        return None
    key = given.strip(b'"')
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise GatewayError(Cause.BAD_REQUEST, f"Idempotency-Key needs 1 to {MAX_KEY_BYTES} bytes")
    scope = json.dumps([exchange.user, exchange.route]).encode()
    return hashlib.sha256(scope + key).hexdigest()
