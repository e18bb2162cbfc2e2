"""Whether anything is wrong, in the words that the dashboard and `hairproxy status` both show.

Nothing here reads a clock or live state, and nothing depends on how long the gateway has run.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import msgspec
from msgspec import field

from hairproxy.exchange import Models
from hairproxy.observe.history import WINDOW_SECONDS
from hairproxy.observe.tally import Tally
from hairproxy.scheduling.view import RunningJob
from hairproxy.stages.breaker import CLOSED, OPEN

Level = Literal["bad", "warn", "unknown", "good"]
LEVELS: tuple[Level, ...] = ("bad", "warn", "unknown", "good")
# How many workers or models get a mention of their own.
NAMED = 3
# The shares of a minute's requests that may fail before that is a warning, and a fault.
SOME_FAIL, MOST_FAIL = 0.05, 0.5
FULL_LOAD = 0.8
# A queue that is gone in less than this is not worth a word.
BRIEF_SECONDS = 1
# Failures that belong to no upstream.
_OWN_FAULTS = ("internal_error", "overloaded", "keys_unavailable", "storage_failed")


class Finding(msgspec.Struct):
    level: Level
    text: str
    upstream: str | None = None
    worker: str | None = None


class Demand(msgspec.Struct):
    """What waits for one upstream. Work that is `held`, as by a quota, waits for no worker."""

    ready: int = 0
    held: int = 0
    oldest_seconds: float = 0
    models: set[Models] = set()


class WorkerFacts(msgspec.Struct):
    url: str
    state: str = "idle"
    reason: str | None = None
    drained: bool = False
    running: int = 0
    jobs: list[RunningJob] = []
    # `state` with what it hides, such as "drained and down".
    condition: str = "idle"
    level: Level = "good"
    takes_work: bool = True
    slots: int | None = None
    loaded: Models = ()
    models: frozenset[str] | None = None


class UpstreamFacts(msgspec.Struct):
    name: str
    workers: list[WorkerFacts]
    capped: bool = True
    probed: bool = True
    joinable: bool = False
    breaker: str = CLOSED
    demand: Demand = field(default_factory=Demand)
    job_seconds: float | None = None
    queue_wait_seconds: float = 30
    minute: Tally = field(default_factory=Tally)
    window: Tally = field(default_factory=Tally)
    redis_down: bool = False

    @property
    def taking(self) -> list[WorkerFacts]:
        return [one for one in self.workers if one.takes_work]

    @property
    def slots(self) -> int:
        return sum(one.slots or 0 for one in self.taking)

    def seconds_to_clear(self, slots: float) -> float | None:
        return self.job_seconds and self.demand.ready * self.job_seconds / slots


def condition(state: str, down: bool, failing: bool) -> tuple[str, Level]:
    if down and state != "down":
        return f"{state} and down", "bad" if state == "stuck" else "warn"
    if state in ("down", "blamed", "stuck"):
        return state, "bad"
    if state in ("idle", "busy"):
        return ("failing", "bad") if failing else (state, "good")
    return state, "warn"


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda one: LEVELS.index(one.level))


def judge(upstream: UpstreamFacts) -> list[Finding]:
    """What is wrong with it, the worst first; or else the one finding that nothing is."""
    checks = (_nobody_works, _breaker, _models, _workers, _failures, _capacity)
    findings = worst_first(one for check in checks for one in check(upstream)) or [_well(upstream)]
    for one in findings:
        one.upstream = upstream.name
    return findings


def judge_gateway(
    troubles: Iterable[str], silent: int, without_route: int, errors: Mapping[str, int]
) -> Iterator[Finding]:
    yield from (Finding("bad", text) for text in dict.fromkeys(troubles))
    if faults := {name: errors[name] for name in _OWN_FAULTS if name in errors}:
        yield Finding("warn", f"The gateway failed requests in the last minute: {_list(faults)}.")
    if silent:
        text = f"{counted(silent, 'instance')} did not answer, so some waiting work may be missing."
        yield Finding("warn", text)
    if without_route:
        yield Finding("warn", f"No route in the config takes {counted(without_route, 'job')}.")


def _nobody_works(upstream: UpstreamFacts) -> Iterator[Finding]:
    ready, workers = upstream.demand.ready, upstream.workers
    waiting = f" {ready:,} waiting." if ready else ""
    if upstream.capped and upstream.redis_down:
        yield Finding("bad", f"No worker can be reserved without Redis.{waiting}")
    if upstream.taking:
        return
    if upstream.joinable and all(one.state == "draining" and not one.drained for one in workers):
        if ready or "no_worker" in upstream.minute.failures:
            late = not ready or upstream.demand.oldest_seconds > upstream.queue_wait_seconds
            yield Finding(
                "bad" if late else "warn", f"Work has come, but no worker has joined.{waiting}"
            )
    elif any(one.condition == "checking" for one in workers):
        yield Finding("warn", f"No worker takes work until a probe passes.{waiting}")
    else:
        conditions: dict[str, int] = {}
        for one in workers:
            conditions[one.condition] = conditions.get(one.condition, 0) + 1
        why = ", ".join(f"{count} {name}" for name, count in conditions.items())
        yield Finding("bad", f"No worker takes work: {why or 'there is none'}.{waiting}")


def _breaker(upstream: UpstreamFacts) -> Iterator[Finding]:
    if upstream.breaker == OPEN:
        yield Finding("bad", "Its breaker is open, so its requests are refused.")
    elif upstream.breaker != CLOSED:
        yield Finding("warn", "Its breaker opened, and no request has succeeded since.")


def _models(upstream: UpstreamFacts) -> Iterator[Finding]:
    menus = {one.models for one in upstream.taking}
    if not menus or None in menus:
        return
    # A worker that has left on purpose takes its models with it.
    staying = {one.models for one in upstream.workers if one.drained or one.state != "draining"}
    served = frozenset().union(*filter(None, menus))
    lost = set(frozenset().union(*filter(None, staying)) - served)
    for wanted in upstream.demand.models:
        if not any(menu.issuperset(wanted) for menu in filter(None, menus)):
            lost.add(" with ".join(wanted))
    if lost:
        more = f" and {len(lost) - NAMED} more" if len(lost) > NAMED else ""
        yield Finding("bad", f"No worker takes work for {', '.join(sorted(lost)[:NAMED])}{more}.")


def _workers(upstream: UpstreamFacts) -> Iterator[Finding]:
    for level in LEVELS[:2]:
        out = [one for one in upstream.workers if one.level == level]
        out = [one for one in out if one.drained or one.condition != "draining"]
        for one in out[:NAMED]:
            why = (
                (one.reason or "")
                .removeprefix("drained by an operator")
                .removeprefix(", and down: ")
            )
            text = f"{one.url} is {one.condition}{f': {why}' if why else ''}."
            yield Finding(level, text, worker=one.url)
        if rest := out[NAMED:]:
            conditions = " or ".join(sorted({one.condition for one in rest}))
            yield Finding(
                level, f"{len(rest):,} more {'is' if len(rest) == 1 else 'are'} {conditions}."
            )


def _failures(upstream: UpstreamFacts) -> Iterator[Finding]:
    minute = upstream.minute
    failed = sum(minute.failures.values())
    if failed and failed >= SOME_FAIL * minute.ended:
        text = f"{failed:,} of {counted(minute.ended, 'request')} failed in the last minute"
        latest = f" The latest: {minute.latest_failure}." if minute.latest_failure else ""
        level: Level = "bad" if latest and failed >= MOST_FAIL * minute.ended else "warn"
        yield Finding(level, f"{text}: {_list(minute.failures)}.{latest}")


def _capacity(upstream: UpstreamFacts) -> Iterator[Finding]:
    demand, slots, window = upstream.demand, upstream.slots, upstream.window
    if not upstream.capped or not slots:
        return
    job, clear = upstream.job_seconds or 0, upstream.seconds_to_clear(slots)
    queue = f"{demand.ready:,} waiting, the oldest for {duration(demand.oldest_seconds)}"
    queue += f", and about {duration(clear)} of work" if clear else ""
    # Out of the whole window, so that a burst just after a start counts as it would later.
    busy = sum(window.gpu_seconds.values()) - window.gpu_seconds.get("idle", 0)
    load, wait = min(busy / (WINDOW_SECONDS * slots), 1), window.mean_wait or 0
    if demand.ready and (clear or 0) > max(upstream.queue_wait_seconds, job):
        yield Finding("warn", f"Too few GPUs for the queue: {queue}.")
    elif (demand.ready > slots and (clear is None or clear > BRIEF_SECONDS)) or (
        demand.oldest_seconds > max(2 * job, BRIEF_SECONDS) and job
    ):
        yield Finding("warn", f"Work is queueing: {queue}.")
    elif load > FULL_LOAD and wait > job / 2:
        figures = f"{load:.0%} busy and a mean wait of {duration(wait)} in the last 5 minutes"
        yield Finding("warn", f"Another GPU is needed: {figures}.")


def _well(upstream: UpstreamFacts) -> Finding:
    demand, window = upstream.demand, upstream.window
    held = f" {demand.held:,} held back, not for want of a worker." if demand.held else ""
    if not upstream.taking:
        return Finding("good", f"Scaled to zero, and nothing waits for a worker.{held}")
    running = sum(one.running for one in upstream.workers)
    if not upstream.probed and not window.ended and not running:
        return Finding("unknown", f"No health check, and no request in the last 5 minutes.{held}")
    if not upstream.capped:
        served = window.ended - sum(window.failures.values())
        text = (
            f"{served:,} of {counted(window.ended, 'request')} answered"
            if window.ended
            else "No request"
        )
        return Finding("good", f"{text} in the last 5 minutes.{held}")
    waiting = f"{demand.ready:,} waiting" if demand.ready else "nothing waiting"
    busy = f"{running} of {counted(upstream.slots, 'slot')} busy"
    return Finding("good", f"Keeping up: {busy}, {waiting}.{held}")


def _list(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{math.floor(seconds / 60)} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
