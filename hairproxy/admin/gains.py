"""Where an upstream's GPU time has gone lately, and what would win some back."""

from collections.abc import Iterator

import msgspec

from hairproxy.admin.verdicts import UpstreamFacts, duration
from hairproxy.observe.history import WINDOW_SECONDS
from hairproxy.scheduling.gputime import CAUSES

# A smaller share of the time is not worth a change.
WORTH_SAYING = 0.02
NO_WAIT_SECONDS = 0.05


class GpuUse(msgspec.Struct):
    # By cause. That of jobs that are still `running` cannot be divided up yet.
    seconds: dict[str, float]
    advice: list[str]


def gpu_use(upstream: UpstreamFacts, overlaps: bool, switch_seconds: float) -> GpuUse:
    seconds = {cause: round(upstream.window.gpu_seconds.get(cause, 0), 2) for cause in CAUSES}
    jobs = (job for worker in upstream.workers for job in worker.jobs)
    seconds["running"] = round(sum(min(job.age_seconds, WINDOW_SECONDS) for job in jobs), 2)
    advice = [*_savings(seconds, overlaps, switch_seconds), *_one_more(upstream)]
    return GpuUse(seconds, advice)


def _savings(seconds: dict[str, float], overlaps: bool, switch_seconds: float) -> Iterator[str]:
    computing, loading, transfer = (seconds[cause] for cause in CAUSES[:3])
    if not computing:
        return
    if not overlaps:
        gain = transfer / (computing + loading)
        if gain >= WORTH_SAYING:
            yield f"overlap_transfers could let these GPUs do up to {gain:.0%} more."
        else:
            yield "overlap_transfers would gain nothing: transfers take almost no time."
    if (gain := loading / (computing + transfer)) >= WORTH_SAYING:
        cost = f"A change of model costs {duration(switch_seconds)}. " if switch_seconds else ""
        yield f"{cost}With no changes of model, these GPUs could do {gain:.0%} more."


def _one_more(upstream: UpstreamFacts) -> Iterator[str]:
    """It is taken to be like the average of those that there are."""
    count, slots, wait = len(upstream.taking), upstream.slots, upstream.window.mean_wait
    if not slots:
        return
    more = f"One more GPU would add {1 / count:.0%} to capacity"
    if clear := upstream.seconds_to_clear(slots):
        sooner = duration(clear * count / (count + 1))
        yield f"{more}, and clear this queue in about {sooner}, not {duration(clear)}."
    elif upstream.demand.ready:
        yield f"{more}."
    elif wait is not None and wait < NO_WAIT_SECONDS:
        yield "One more GPU would gain nothing now: requests hardly wait."
    elif wait is not None:
        yield f"{more}, and save at most the mean wait of {duration(wait)}."
