"""Removes jobs that have been kept long enough, and files that belong to no job."""

from hairproxy.config.schema import Jobs
from hairproxy.errors import GatewayError
from hairproxy.jobs.files import JobFiles
from hairproxy.jobs.record import WEBHOOK_SECONDS, Job, Ledger

SWEEP_SECONDS = 3600


async def expire(ledger: Ledger, files: JobFiles, now: float) -> None:
    try:
        while jobs := await ledger.expire(now):
            for job in jobs:
                await files.remove_result(job.result)
    except GatewayError:
        pass  # The ledger has said why, and the next round tries again.


async def tidy(ledger: Ledger, files: JobFiles, lost: Job) -> None:
    """A job that we lost may be another instance's now, which then needs its files."""
    try:
        stored = await ledger.get(lost.id)
    except GatewayError:
        return
    if stored is not None and stored.finished:
        await files.remove_request(lost)
    if stored is None or stored.result != lost.result:
        await files.remove_result(lost.result)


def orphan_age(settings: Jobs) -> float:
    """No job needs a file that is older."""
    owed = WEBHOOK_SECONDS if settings.webhooks else 0
    return settings.wait_seconds + owed + settings.keep_seconds + SWEEP_SECONDS
