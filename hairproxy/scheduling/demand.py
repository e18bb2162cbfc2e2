"""How many workers an upstream's work calls for, for whatever starts and stops them."""

import math

from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.scheduler import UNMEASURED_JOB_SECONDS
from hairproxy.scheduling.view import FleetView


def workers_wanted(pool: Pool, view: FleetView) -> int:
    """Enough for what is running, and to get through what waits in `queue_wait_seconds`."""
    dispatch, workers = pool.settings.dispatch, pool.all_workers
    job_seconds = pool.scheduler.job_seconds or UNMEASURED_JOB_SECONDS
    jobs_a_slot = max(dispatch.queue_wait_seconds / job_seconds, 1)
    slots = sum(view.running(pool, one) for one in workers) + view.ready(pool) / jobs_a_slot
    limits = [one.slots.limit for one in workers] or [dispatch.per_worker_concurrency or 1]
    # Requests do not wait for an empty pool, but they must be able to wake it.
    turned_away = (
        pool.clock.seconds() - pool.scheduler.turned_away_at <= dispatch.queue_wait_seconds
    )
    return max(math.ceil(slots * len(limits) / sum(limits)), int(turned_away))
