"""Small tools on the reactor: deadlines, timers, threads, and logging that cannot flood."""

import atexit
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from threading import Thread
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.internet.selectreactor import SelectReactor
from twisted.internet.task import LoopingCall
from twisted.internet.threads import deferToThreadPool
from twisted.logger import Logger
from twisted.python.failure import Failure
from twisted.python.threadpool import ThreadPool

T = TypeVar("T")
P = ParamSpec("P")

# Twisted has no type for "a reactor that provides all of its usual interfaces".
Reactor: TypeAlias = Any

QUIET_SECONDS = 300

log = Logger("hairproxy")
_last_warned: dict[str, float] = {}


def warn_once(topic: str, text: str) -> None:
    """Log a lasting trouble once, and again only after QUIET_SECONDS."""
    now = time.monotonic()
    if now - _last_warned.get(topic, -QUIET_SECONDS) >= QUIET_SECONDS:
        _last_warned[topic] = now
        log.warn("{text}", text=text)


def _log_failure(failure: Failure) -> None:
    log.failure("background task failed", failure)


def spawn(work: Coroutine[Any, Any, object]) -> None:
    """Run work that nobody waits for."""
    Deferred.fromCoroutine(work).addErrback(_log_failure)


def run_alone(work: Callable[[Reactor], Coroutine[Any, Any, T]]) -> T:
    """Run work to its end on a reactor of its own, before the real one has started."""
    own = SelectReactor()
    results: list[T | Failure] = []

    def begin() -> None:
        Deferred.fromCoroutine(work(own)).addBoth(results.append).addBoth(lambda _: own.stop())

    own.callWhenRunning(begin)
    own.run(installSignalHandlers=False)
    if isinstance(result := results[0], Failure):
        result.raiseException()
    return result


class Timer(LoopingCall):
    """A LoopingCall that survives an error in its work."""

    def __init__(self, clock: IReactorTime, work: Callable[[], object]) -> None:
        super().__init__(lambda: maybeDeferred(work).addErrback(_log_failure))
        self.clock = clock

    def stop(self) -> None:
        if self.running:
            super().stop()


def _nothing() -> None:
    pass


class Deadline:
    """A timeout that is cheap to move: the timer is touched only when it has to fire sooner."""

    def __init__(self, clock: IReactorTime, expired: Callable[[], None]) -> None:
        self._clock = clock
        self._expired = expired
        self._due: float | None = None
        self._timer: IDelayedCall | None = None
        self._fires = 0.0

    def after(self, seconds: float) -> None:
        self._due = due = self._clock.seconds() + seconds
        if self._timer is not None:
            if self._fires <= due:
                return
            self._timer.cancel()
        self._fires = due
        self._timer = self._clock.callLater(max(seconds, 0), self._fire)

    def clear(self) -> None:
        self._due = None

    def close(self) -> None:
        self._due = None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def discard(self) -> None:
        """Close it for good. Its callback would tie its owner in a cycle, for the collector."""
        self.close()
        self._expired = _nothing

    def _fire(self) -> None:
        self._timer = None
        if self._due is None:
            return
        if self._due > self._fires:
            self.after(self._due - self._clock.seconds())
        else:
            self._due = None
            self._expired()


class Signal:
    """Wakes everyone who waits on it."""

    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self._waiters: dict[Deferred[bool], IDelayedCall] = {}

    def wait(self, seconds: float) -> Deferred[bool]:
        """Fire with True when signalled, or with False once the time is up."""
        waiter: Deferred[bool] = Deferred()
        self._waiters[waiter] = self._clock.callLater(max(seconds, 0), self._wake, waiter, False)
        return waiter

    async def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Look at the condition now and at each signal. Return False once the time is up."""
        until = self._clock.seconds() + seconds
        while not condition():
            if not await self.wait(until - self._clock.seconds()):
                return False
        return True

    def fire(self) -> None:
        for waiter in list(self._waiters):
            self._wake(waiter, True)

    def _wake(self, waiter: Deferred[bool], signalled: bool) -> None:
        if (timer := self._waiters.pop(waiter, None)) is not None:
            if timer.active():
                timer.cancel()
            waiter.callback(signalled)


class Event(Generic[P]):
    """Something that happens again and again, and those who are told each time."""

    def __init__(self) -> None:
        self._listeners: list[Callable[P, object]] = []

    def listen(self, listener: Callable[P, object]) -> None:
        self._listeners.append(listener)

    def fire(self, *arguments: P.args, **options: P.kwargs) -> None:
        for listener in self._listeners:
            listener(*arguments, **options)


class Shared(Generic[T]):
    """Lets everyone who asks while some work is running share that one run."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._waiters: list[Deferred[T]] = []

    @property
    def running(self) -> bool:
        return bool(self._waiters)

    def __call__(self) -> Deferred[T]:
        waiter: Deferred[T] = Deferred()
        self._waiters.append(waiter)
        if len(self._waiters) == 1:
            Deferred.fromCoroutine(self._work()).addBoth(self._finish)
        return waiter

    def _finish(self, result: T | Failure) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.callback(result)


async def within(clock: IReactorTime, seconds: float, work: Deferred[T]) -> T:
    """Wait for work that cannot be cancelled. Raise TimeoutError, and leave it, if it is late."""
    outcome: list[T | Failure] = []
    done = Signal(clock)
    work.addBoth(outcome.append).addCallback(lambda _: done.fire())
    if not outcome and not await done.wait(seconds):
        raise TimeoutError(f"no answer in {seconds:g} s")
    if isinstance(result := outcome[0], Failure):
        result.raiseException()
    return result


async def gather(*works: Coroutine[Any, Any, T]) -> list[T]:
    """Run coroutines, which must not raise, side by side."""
    running: list[Awaitable[T]] = [Deferred.fromCoroutine(work) for work in works]
    return [await one for one in running]


class Threads:
    """A pool for one kind of blocking work, so that a slow disk delays nothing else."""

    def __init__(self, reactor: Reactor, name: str, count: int) -> None:
        self._reactor = reactor
        self._pool = ThreadPool(0, count, name)
        # Python waits for other threads before `atexit`, even if the reactor has never run.
        self._pool.threadFactory = partial(Thread, daemon=True)  # type: ignore[assignment]
        self._pool.start()
        atexit.register(self._pool.stop)

    def run(self, work: Callable[..., T], *arguments: object) -> Deferred[T]:
        return deferToThreadPool(self._reactor, self._pool, work, *arguments)
