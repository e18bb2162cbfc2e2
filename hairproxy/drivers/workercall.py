"""An HTTP call to a worker, followed until the worker is free.

Closing a connection does not stop most workers. So a call that nobody wants any more stays open,
as the only way to learn when the job ends: the worker answers, or the connection closes.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure
from twisted.web.iweb import UNKNOWN_LENGTH

from hairproxy.drivers.ahead import HeldRequest
from hairproxy.drivers.run import RunFailed, RunListener, Trouble
from hairproxy.headers import Header
from hairproxy.http.body import ReplyBody, UploadProducer
from hairproxy.http.call import Response
from hairproxy.http.client import Relay
from hairproxy.http.failures import CallFailed, NotConnected, TimedOut
from hairproxy.runtime import Deadline, Reactor
from hairproxy.scheduling.gputime import TIMED_BYTES
from hairproxy.spool import Spooled

LOOK_SECONDS = 0.002
# A peer may delay its acknowledgement of the last packets, which on loopback are this large.
UNACKNOWLEDGED_BYTES = 66 * 1024
STREAM_WORDS = (b"event-stream", b"ndjson", b"jsonl", b"json-seq", b"x-mixed-replace")


class Phase(Enum):
    ASKING = auto()  # The driver waits for the reply, or is reading it.
    RELAYING = auto()  # The client is reading it.
    ABANDONED = auto()
    ENDED = auto()


def as_run_failure(error: Exception) -> RunFailed:
    if isinstance(error, NotConnected):
        return RunFailed(Trouble.ABSENT, str(error))
    trouble = Trouble.TIMED_OUT if isinstance(error, TimedOut) else Trouble.FAILED
    return RunFailed(trouble, str(error))


class WorkerCall:
    body: ReplyBody | None = None
    # What the listener is told at the end.
    success: bool | None = None

    _phase = Phase.ASKING
    _computed = False
    _request: Deferred[Any] | None = None
    _waiter: Deferred[Response] | None = None
    _producer: UploadProducer | None = None

    def __init__(
        self,
        clock: Reactor,
        relay: Relay,
        timeout: float,
        runs_on: bool,
        timed: bool,
        listener: RunListener,
    ) -> None:
        """`runs_on` says that the worker would go on computing if its connection closed.

        The listener of a `timed` call is told where its transfers end and begin.
        """
        self._timed = timed
        self._clock = clock
        self._relay = relay
        self._timeout = timeout
        self._runs_on = runs_on
        self._listener = listener
        self._deadline = Deadline(clock, self._expired)
        self._deadline.after(timeout)

    def send(
        self,
        method: bytes,
        url: bytes,
        headers: list[Header],
        upload: Spooled | None,
        connected: Callable[[], None] | None,
    ) -> Deferred[Response]:
        """Until `open_body`, the request may be sent again, within the same timeout."""
        if upload is not None or self._runs_on or connected is not None:
            self._producer = UploadProducer(upload, connected)
        if upload is not None and upload.length >= TIMED_BYTES and self._timed:
            self._time_upload(self._clock.seconds())
        else:
            self._listener.uploaded(0, 0)
        return self._await_head(self._relay.request(method, url, headers, self._producer))

    def finish(self, held: HeldRequest, connected: Callable[[], None] | None) -> Deferred[Response]:
        """As `send`, for a request that was sent ahead."""
        self._producer, late = held.producer, held.late
        if held.producer.wire is None:
            held.producer.on_start = connected
        elif connected is not None:
            connected()
        if late:
            self._time_upload(held.began)
        head = self._await_head(held.finish())
        if not late:
            self._listener.uploaded(0, 0)
        return head

    def _await_head(self, request: Deferred[Any]) -> Deferred[Response]:
        waiter: Deferred[Response] = Deferred()
        self._waiter, self._request = waiter, request
        request.addBoth(self._head_came)
        return waiter

    def _time_upload(self, began: float) -> None:
        assert self._producer is not None
        self._producer.on_finish = partial(self._look_at_upload, self._producer, began)

    def _look_at_upload(self, producer: UploadProducer, began: float) -> None:
        """The kernel takes megabytes at once, so only the worker's acknowledgements tell."""
        if (wire := producer.wire) is not None and self.body is None:
            seconds = self._clock.seconds() - began
            if wire.undelivered < UNACKNOWLEDGED_BYTES:
                self._listener.uploaded(producer.length, seconds)
            else:
                pause = max(seconds / 50, LOOK_SECONDS)
                self._clock.callLater(pause, self._look_at_upload, producer, began)

    def vacate(self) -> None:
        """If the reply's head shows that the work is done, only its transfer is left."""
        if self._computed:
            self._runs_on = False
            self._listener.vacate()

    def open_body(self, response: Response) -> ReplyBody:
        if self._timed and response.length != UNKNOWN_LENGTH:
            kind = response.fields.get(b"content-type", b"").lower()
            self._computed = not any(word in kind for word in STREAM_WORDS)
            if self._computed:
                self._listener.computed()
        self.body = ReplyBody(self._clock, response, self._timeout, self._body_changed)
        if self._phase is Phase.ASKING:
            self._deadline.close()
        return self.body

    def hand_over(self) -> None:
        """What is left of the body is the client's to read or to close."""
        if self._phase is Phase.ASKING:
            self._phase = Phase.RELAYING
            self._body_changed()

    def interrupt(self, error: Exception) -> None:
        """Make the driver's wait fail now, unless the worker has to be waited for anyway."""
        if not self._may_be_computing:
            self._fail_waiter(error)
            if self.body is not None:
                self.body.fail(error)

    def abandon(self, failure: RunFailed | None, hang_up: bool = False) -> None:
        if failure is not None:
            self._listener.failed(failure)
        if self._phase in (Phase.ASKING, Phase.RELAYING):
            self._phase, self.success = Phase.ABANDONED, None
            unanswered = self._request is not None if self.body is None else not self.body.ended
            if hang_up or not (unanswered and self._may_be_computing):
                return self.abort()
            if self.body is not None:
                self.body.drain()
            if failure is not None and failure.trouble is Trouble.TIMED_OUT:
                self._expired()
            else:
                self._deadline.after(self._timeout)

    def abort(self) -> None:
        if self._request is not None:
            self._request.cancel()
        elif self.body is not None:
            self.body.abort()
        self.end()

    def end(self) -> None:
        self._deadline.discard()
        if self._phase is not Phase.ENDED:
            self._phase = Phase.ENDED
            if self._computed and self.body is not None and self.success:
                self._listener.downloaded(self.body.length or 0)
            self._listener.free(self.success)

    @property
    def _may_be_computing(self) -> bool:
        sent = self._producer is not None and self._producer.finished
        return self._runs_on and (sent or self.body is not None)

    def _head_came(self, result: Any) -> None:
        waiter, self._waiter, self._request = self._waiter, None, None
        if waiter is not None:
            waiter.callback(result if isinstance(result, Failure) else result.original)
        elif isinstance(result, Failure):
            self.end()
        else:
            self.open_body(result.original).drain()
            self._body_changed()

    def _body_changed(self) -> None:
        body = self.body
        assert body is not None
        if body.failure is not None and self._phase in (Phase.ASKING, Phase.RELAYING):
            failed = isinstance(body.failure, CallFailed)
            self.abandon(as_run_failure(body.failure) if failed else None)
        elif body.ended:
            self.end()
        elif body.closed and self._phase is Phase.RELAYING:
            self.abandon(None)
        elif body.closed and self._phase is Phase.ENDED:
            body.abort()

    def _fail_waiter(self, error: Exception) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            waiter.errback(error)

    def _expired(self) -> None:
        if self._phase is Phase.ASKING:
            return self._fail_waiter(TimedOut(f"no answer within {self._timeout:g} s"))
        if self._producer is not None and (wire := self._producer.wire) is not None:
            wire.keep_asking()
        return self._listener.stuck(f"its job has run for over {self._timeout:g} s", self.abort)
