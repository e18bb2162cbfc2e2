"""The last step of every route: wait for a worker, have the driver run the request, and repeat."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from hairproxy import envelopes
from hairproxy.cancellation import Reason
from hairproxy.config.schema import Upstream
from hairproxy.drivers.run import Driver, Rejected, RunFailed, SentAhead, Trouble, Unsuited
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Answer, Exchange, Reply, Request
from hairproxy.forwarding.accounts import Accounts
from hairproxy.forwarding.attempt import Attempt, Follower
from hairproxy.forwarding.retries import Fault, Retries
from hairproxy.scheduling.balancer import Balancer
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.roster import Roster
from hairproxy.scheduling.ticket import Ticket
from hairproxy.scheduling.waiting import Grant, WaitQueue
from hairproxy.scheduling.worker import Worker

Obstacle = Callable[[], GatewayError | None]

# A caller that gives work up pays for what it has used.
_CALLERS_OWN = (Reason.CLIENT_LEFT, Reason.JOB_CANCELLED)


class Destination(NamedTuple):
    """Where a route's requests go, by the config that is in force."""

    pool: Pool
    driver: Driver
    priority: int
    # Why not even a free worker could serve a request now; and a job, which passes no breaker.
    obstacle: Obstacle
    job_obstacle: Obstacle
    # False for control calls, which are no work for a GPU.
    slot: bool = True


class JobHooks(Follower, Protocol):
    """The say that a job has in its own forwarding."""

    @property
    def wait_until(self) -> float | None:
        """None if a client waits for it on a connection, so that a request's rules apply."""

    @property
    def interrupted(self) -> bool:
        """Whether it has had its turn, before a restart."""

    @property
    def running_at(self) -> str | None:
        """The URL of a worker that has had it since before the restart."""

    def obstacle(self) -> GatewayError | None: ...

    async def offered(self) -> None:
        """It has a slot. This may raise, but must not wait for long."""

    def returned(self) -> None:
        """It waits for a worker again."""


class Observer(Protocol):
    def waited(self, pool: Pool, exchange: Exchange, began: float) -> None: ...

    def attempted(self, pool: Pool, exchange: Exchange, began: float, failed: bool) -> None: ...


class Forwarder:
    def __init__(
        self,
        clock: IReactorTime,
        find: Callable[[Request], Destination | None],
        observer: Observer,
        accounts: Accounts,
    ) -> None:
        self.accounts = accounts
        self.clock = clock
        self.find = find
        self.observer = observer
        self.waiting: dict[Delivery, None] = {}
        # Jobs whose route has left the config wait here, since that may be a slip.
        self.nowhere = Balancer(clock, Roster(Upstream([])))

    def forward(self, exchange: Exchange) -> Awaitable[Reply]:
        return Delivery(self, exchange, None).run()

    def reroute(self) -> None:
        """After a reload, move whatever waits to the queue that its route has now."""
        # All leave before any arrives, because an arrival can start work from the old queues.
        moved = [granted for one in list(self.waiting) if (granted := one.leave_if_moved())]
        for granted in moved:
            granted.callback(None)

    def refuse_waiting(self) -> None:
        for delivery in list(self.waiting):
            delivery.exchange.cancellation.cancel(Reason.STOPPING)


class Delivery:
    """One request on its way, over however many attempts."""

    _retries: Retries | None = None
    # The latest failure of a worker's, and the latest answer that came with one.
    _failure: RunFailed | None = None
    _fallback: Answer | None = None
    _sent_ahead: SentAhead | None = None

    def __init__(self, forwarder: Forwarder, exchange: Exchange, job: JobHooks | None) -> None:
        request, until = exchange.request, job.wait_until if job else None
        self.exchange = exchange
        self._forwarder = forwarder
        self._job = job
        ticket = Ticket(request.id, request.route, request.caller, bool(until), self._obstacle)
        self._ticket, ticket.exchange, ticket.models = ticket, exchange, request.models
        self._destination = forwarder.find(request)
        self._queue = self._queue_at(self._destination)
        if job is not None:
            ticket.admitted, ticket.ahead = True, job.interrupted
            ticket.running_at = job.running_at
        if until:
            ticket.until = until
        elif self._destination is not None:
            wait = self._destination.pool.settings.dispatch.queue_wait_seconds
            ticket.until = forwarder.clock.seconds() + wait

    @property
    def position(self) -> int | None:
        return self._queue.position(self._ticket)

    async def run(self) -> Reply:
        try:
            if not self._ticket.is_job and (error := self._upstream_obstacle()):
                raise error
            while True:
                grant = self._take_now() or await self._wait()
                if grant is not None and (reply := await self._try(grant)) is not None:
                    return reply
        except GatewayError as error:
            return await self._last_word(error)
        finally:
            self._keep(None)
            self.abort_ahead()
            del self._ticket.obstacle  # It refers back, and would leave both to the collector.

    # Getting a worker.

    def _queue_at(self, destination: Destination | None) -> WaitQueue:
        if destination is None:
            return self._forwarder.nowhere
        pool = destination.pool
        return pool.scheduler if pool.capped and self._is_work(destination) else pool.balancer

    def _is_work(self, destination: Destination) -> bool:
        return destination.pool.has_gpus and destination.slot and not self.exchange.websocket

    def _obstacle(self) -> GatewayError | None:
        if self._destination is not None and self._is_work(self._destination):
            if error := self._forwarder.accounts.obstacle(self.exchange.request):
                return error
        return self._upstream_obstacle()

    def _upstream_obstacle(self) -> GatewayError | None:
        if self._destination is None:
            return _route_gone()
        if self._job is None:
            return self._destination.obstacle()
        return self._destination.job_obstacle() or self._job.obstacle()

    def _take_now(self) -> Grant | None:
        exchange, destination = self.exchange, self._destination
        exchange.cancellation.check()
        if destination is None:
            return None
        exchange.record.upstream = destination.pool.name
        self._ticket.priority = destination.priority
        self._ticket.needs_slot = destination.slot and not exchange.websocket
        grant = self._queue.take_now(self._ticket)
        if grant is not None and destination.pool.capped:
            self._forwarder.observer.waited(destination.pool, exchange, grant.lease.started)
        return grant

    async def _wait(self) -> Grant | None:
        """None means that its route has moved."""
        forwarder, cancellation = self._forwarder, self.exchange.cancellation
        began, destination = forwarder.clock.seconds(), self._destination
        if destination is None and not self._ticket.is_job:
            raise _route_gone()
        ticket, upload = self._ticket, self.exchange.upload
        ticket.weight = forwarder.accounts.weight(self.exchange.request)
        ticket.sender, ticket.upload_bytes = self, upload.length if upload else 0
        forwarder.waiting[self] = None
        cancellation.listen(self._leave)
        try:
            return await self._queue.wait(ticket)
        finally:
            cancellation.ignore(self._leave)
            del forwarder.waiting[self], ticket.sender
            if destination is not None:
                forwarder.observer.waited(destination.pool, self.exchange, began)

    def _leave(self) -> None:
        reason = self.exchange.cancellation.reason
        assert reason is not None
        self._queue.refuse(self._ticket, reason.error())

    def leave_if_moved(self) -> Deferred[Grant | None] | None:
        queue, priority = self._queue, self._ticket.priority
        self._look_up()
        moved = self._queue is not queue or (
            self._destination is not None and self._destination.priority != priority
        )
        if not moved:
            return None
        self.abort_ahead()
        return queue.withdraw(self._ticket)

    def _look_up(self) -> None:
        self._destination = self._forwarder.find(self.exchange.request)
        self._queue = self._queue_at(self._destination)

    def send_ahead(self, worker: Worker) -> None:
        assert self._destination is not None
        self._sent_ahead = self._destination.driver.send_ahead(self.exchange, worker)

    def abort_ahead(self) -> None:
        if self._sent_ahead is not None:
            self._sent_ahead.abort()
            self._sent_ahead = None

    # Using it.

    async def _try(self, grant: Grant) -> Reply | None:
        """Return the reply, or None to wait for a worker again. Raise if there will be neither."""
        destination = self._destination
        assert destination is not None
        request, pool = self.exchange.request, destination.pool
        attempt, billed = Attempt(pool, grant, self._ticket, self._job), False
        if self._is_work(destination):
            attempt.bill = self._forwarder.accounts.started(request, pool.usual_seconds(request))
        try:
            answer = await self._run(destination, grant, attempt)
            if self._retries is not None and destination.pool.capped:
                for worker in self._retries.to_blame(served_by=grant.worker):
                    destination.pool.blame(worker)
            reply = await self._accept(answer)
            billed = reply.status < 500
            return reply
        except (RunFailed, GatewayError) as failure:
            billed = self.exchange.cancellation.reason in _CALLERS_OWN
            self._after_failure(failure, destination.pool, grant)
        finally:
            attempt.settle(billed)
        self._look_up()
        if self._job is not None:
            self._job.returned()
        return None

    async def _run(self, destination: Destination, grant: Grant, attempt: Attempt) -> Answer:
        exchange, job, pool = self.exchange, self._job, destination.pool
        if job is not None:
            try:
                await job.offered()
            except BaseException:
                self.abort_ahead()
                attempt.never_began()
                raise
        exchange.record.begin_attempt(grant.worker.url)
        failed, stored = True, job is not None
        sent, self._sent_ahead = self._sent_ahead, None
        try:
            if sent is None:
                answer = await destination.driver.run(exchange, grant.worker, attempt, stored)
            else:
                answer = await sent.run(attempt, stored)
            failed = False
            return answer
        finally:
            self._forwarder.observer.attempted(pool, exchange, grant.lease.started, failed)

    async def _accept(self, answer: Answer) -> Reply:
        if (reason := self.exchange.cancellation.reason) is not None:
            answer.discard()
            raise reason.error()
        return await answer.accept()

    def _after_failure(self, failure: RunFailed | GatewayError, pool: Pool, grant: Grant) -> None:
        """Raise unless it is to be tried again."""
        if isinstance(failure, RunFailed) and failure.trouble is not Trouble.BUSY:
            self._failure, self.exchange.record.detail = failure, f"{grant.worker.url}: {failure}"
            if failure.trouble is not Trouble.ABSENT:
                self._keep(failure.answer)
        self.exchange.cancellation.check()
        self._retries = retries = self._retries or Retries(self._ticket)
        now = pool.clock.seconds()
        if isinstance(failure, Unsuited) and retries.pass_over(grant.worker, pool.roster, now):
            return
        if isinstance(failure, Rejected):
            self._keep(None)
            raise failure
        fault = retries.judge(failure, grant.worker, pool.roster, now)
        if fault is Fault.REQUEST:
            raise GatewayError(Cause.RETRIES_SPENT, "the upstream is unavailable")
        if fault is Fault.OURS and not self._ticket.is_job:
            raise failure
        pool.retries += failure is self._failure

    def _keep(self, answer: Answer | None) -> None:
        if self._fallback is not None:
            self._fallback.discard()
        self._fallback = answer

    async def _last_word(self, error: GatewayError) -> Reply:
        """No worker will serve it. A worker's own reason is better than ours."""
        answer, self._fallback = self._fallback, None
        if answer is not None:
            reply = await self._accept(answer)
            unavailable = envelopes.is_unavailable(reply.code)
            self.exchange.record.outcome = "worker_unavailable" if unavailable else "upstream_error"
            return reply
        timed_out = self._failure is not None and self._failure.trouble is Trouble.TIMED_OUT
        if error.cause is Cause.RETRIES_SPENT and timed_out:
            raise GatewayError(Cause.UPSTREAM_TIMEOUT, "the upstream did not answer in time")
        raise error


def _route_gone() -> GatewayError:
    return GatewayError(Cause.NOT_FOUND, "the request's route has left the config")
