"""Probes a pool's workers: on a timer, and at once after a failed attempt."""

import json
from typing import Any, NamedTuple

from twisted.internet.defer import Deferred

from hairproxy.config.schema import HealthCheck, Upstream
from hairproxy.http.call import Call, CallFailed, NoDescriptors, TimedOut
from hairproxy.http.client import fetch
from hairproxy.runtime import Reactor, Timer, log, spawn
from hairproxy.scheduling.health import State
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.worker import Worker, token_header

# Without a health check, only a worker that is out is probed, by connecting to it.
CONNECT_CHECK = HealthCheck(interval_seconds=1)
REFUSED_PASSWORD = (401, 403)


class Finding(NamedTuple):
    """`problem` is None for a pass, and otherwise reads on from "worker N"."""

    problem: str | None = None
    timed_out: bool = False
    our_fault: bool = False


async def probe(worker: Worker, settings: Upstream, check: HealthCheck | None) -> Finding:
    """Without a `check`, only connect."""
    try:
        if check is None:
            await Call(worker.origin, b"", CONNECT_CHECK.timeout_seconds).touch()
            return Finding()
        for password in worker.passwords(settings.shared_password):
            headers = token_header(password)
            target = worker.base_path.decode() + check.path
            status, body = await fetch(worker.origin, target, check.timeout_seconds, headers)
            if status not in REFUSED_PASSWORD:
                worker.accepted_password = password
                break
    except CallFailed as failure:
        timed_out, ours = isinstance(failure, TimedOut), isinstance(failure, NoDescriptors)
        return Finding(f"does not answer: {failure}", timed_out, ours)
    if status in REFUSED_PASSWORD:
        cause = "its password differs" if settings.shared_password else "it wants a password"
        return Finding(f"answers {status}: {cause}")
    if not 200 <= status < 300:
        return Finding(f"answers {status} on {check.path}")
    if check.expect_json is not None and not _body_matches(body, check.expect_json):
        return Finding(f"answers {status} on {check.path}, but its body differs from expect_json")
    return Finding()


def _body_matches(body: bytes, expected: dict[str, Any]) -> bool:
    try:
        return _contains(json.loads(body), expected)
    except (ValueError, RecursionError):
        return False


def _contains(found: Any, expected: Any) -> bool:
    """Objects may have further keys, and a list in `expected` offers alternatives."""
    if isinstance(expected, dict):
        return isinstance(found, dict) and all(
            key in found and _contains(found[key], value) for key, value in expected.items()
        )
    return bool(found == expected) or (isinstance(expected, list) and found in expected)


class Monitor:
    def __init__(self, reactor: Reactor, pool: Pool) -> None:
        self._reactor = reactor
        self._pool = pool
        self._timer = Timer(reactor, self._round)
        self._probing: set[Worker] = set()
        pool.probe = self._probe_now

    def start(self) -> None:
        """Probe now, and from then on at the interval that the pool has now."""
        self._timer.stop()
        self._timer = Timer(self._reactor, self._round)
        self._timer.start((self._pool.settings.health_check or CONNECT_CHECK).interval_seconds)

    def stop(self) -> None:
        self._timer.stop()

    def _round(self) -> None:
        checked = self._pool.settings.health_check is not None
        for worker in self._pool.workers:
            if checked or worker.health.state is not State.UP:
                self._probe_now(worker)

    def _probe_now(self, worker: Worker) -> None:
        if worker not in self._probing and self._timer.running:
            self._probing.add(worker)
            spawn(self._probe(worker))

    async def _probe(self, worker: Worker) -> None:
        try:
            # Probes start one per reactor turn, so that hundreds do not hold up requests.
            await self._own_turn()
            while self._timer.running and not await self._decide(worker):
                pass
        finally:
            self._probing.discard(worker)

    def _own_turn(self) -> Deferred[None]:
        turn: Deferred[None] = Deferred()
        self._reactor.callLater((len(self._probing) - 1) * 0.001, turn.callback, None)
        return turn

    async def _decide(self, worker: Worker) -> bool:
        """Return False if things changed during the probe, so that it must be made again."""
        pool, health, slots = self._pool, worker.health, worker.slots
        settings = pool.settings
        failed_attempts, taken, began = health.failed_attempts, slots.taken, pool.clock.seconds()
        was_busy = slots.running > 0
        finding = await probe(worker, settings, settings.health_check)
        if health.failed_attempts != failed_attempts:
            return False
        if finding.problem and pool.settings.shared_password != settings.shared_password:
            return False
        if finding.our_fault:
            return True
        if finding.timed_out and pool.capped:
            # Many workers answer nothing else while they compute.
            if was_busy or slots.taken != taken:
                return slots.running > 0 or not health.undecided
            if await pool.permits.busy_elsewhere(slots, pool.clock.seconds() - began):
                return not health.undecided
        before, check = health.state, settings.health_check or CONNECT_CHECK
        if finding.problem is None:
            health.probe_passed(check)
        else:
            health.probe_failed(check, finding.problem)
        if health.state is not before:
            if health.state is State.DOWN:
                log.warn("worker {url} is down: it {why}", url=worker.url, why=health.reason)
            elif before is not State.SUSPECT:
                log.info("worker {url} is up", url=worker.url)
            pool.review()
        return True
