"""Makes a job of a request that asks for one, or that has an idempotency key."""

from collections.abc import Awaitable

from msgspec.structs import replace

from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.jobs import prefer
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.idempotency import fingerprint, scoped_key
from hairproxy.jobs.webhooks import address
from hairproxy.runtime import Threads


def take_jobs(jobs: JobApi, threads: Threads, following: Handler) -> Handler:
    async def take(exchange: Exchange, preference: prefer.Preference, key: str | None) -> Reply:
        settings = jobs.runner.settings.webhooks
        webhook = address.asked_for(exchange, settings) if preference.respond_async else None
        content = await fingerprint(exchange, threads) if key else None
        job = await jobs.runner.ledger.find(key) if key else None
        known = job is not None
        if job is None:
            waits = preference.respond_async
            job, known = await jobs.runner.accept(exchange, key, content, waits, webhook)
        else:
            jobs.runner.let_go.fire(exchange)
        if job.fingerprint != content:
            raise GatewayError(Cause.KEY_REUSED, "the Idempotency-Key was used for another request")
        if webhook is not None and job.webhook_digest != address.digest(webhook):
            # To join the job would be to wait for a webhook that never comes.
            raise GatewayError(
                Cause.KEY_REUSED, "the Idempotency-Key was first used without this Webhook-Url"
            )
        if preference.respond_async:
            reply = await jobs.accepted(exchange, job, preference.wait_seconds, first=not known)
        else:
            reply = await jobs.outcome(exchange, job, first=not known)
        if known:
            reply.headers.append((b"Idempotent-Replayed", b"true"))
        return reply

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        preference, key = prefer.parse(exchange), scoped_key(exchange)
        if exchange.websocket or not (preference.respond_async or key):
            return following(exchange)
        return take(exchange, preference, key)

    return stage


def without_jobs(following: Handler) -> Handler:
    """Nothing is answered early, or a worker would seem free while it computes."""

    def stage(exchange: Exchange) -> Awaitable[Reply]:
        if b"prefer" in exchange.fields and prefer.parse(exchange).respond_async:
            headers = prefer.without_ours(exchange.request.headers)
            exchange.request = replace(exchange.request, headers=headers)
        return following(exchange)

    return stage
