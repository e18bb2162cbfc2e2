"""Follows one prompt on one worker until it is over: by the socket, and by polling.

Polling alone is enough, and goes on slowly beside a socket. It asks for the queue before the
history, because a prompt moves from one to the other: if it is in neither, it is gone.
"""

from enum import Enum, auto

from hairproxy.comfyui.news import News
from hairproxy.comfyui.workerapi import Json, WorkerApi, as_object
from hairproxy.comfyui.workersocket import State, WorkerSocket
from hairproxy.http.failures import CallFailed, NoDescriptors, NotListening
from hairproxy.runtime import Signal, spawn

POLL_BESIDE_SOCKET_SECONDS = 2
# Without a socket the pause is a tenth of the prompt's age, within these.
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.02, 0.5
# How long a prompt whose answer was lost may take to show up.
ARRIVAL_SECONDS = 1
# How far a socket may lag behind the history, before it is taken to be deaf.
LAG_SECONDS = 2
# How long polls may fail, from the first failure, before the worker is given up.
UNREACHABLE_SECONDS = 10


class Step(Enum):
    SENT = auto()  # The worker may or may not have it.
    TAKEN = auto()
    ENDED = auto()
    NEVER_ARRIVED = auto()
    LOST = auto()  # It has vanished, or its worker has; or nobody follows it any more.


class Following:
    step = Step.SENT
    # Why it is lost.
    loss = "the prompt was given up"
    # Its entry in the history, if that is how its end became known.
    entry: Json | None = None

    _polling = _stopping = _succeeded = False
    _unreachable_since: float | None = None

    def __init__(self, api: WorkerApi, socket: WorkerSocket, prompt_id: str, news: News) -> None:
        self._api = api
        self._socket = socket
        self._id = prompt_id
        self._news = news
        self._clock = api.clock
        self._began = self._clock.seconds()
        self._changed, self._nudged = Signal(api.clock), Signal(api.clock)
        # What the nodes have given, or None if the socket may have missed some of it.
        self._outputs: Json | None = {} if socket.state is State.OPEN else None
        socket.followers[prompt_id] = self

    @property
    def on_worker(self) -> bool:
        return self.step in (Step.SENT, Step.TAKEN)

    @property
    def heard_outputs(self) -> Json | None:
        """If the socket has told all of a success."""
        return self._outputs if self._succeeded else None

    def taken(self) -> None:
        if self.step is Step.SENT:
            self.step = Step.TAKEN
            self._news.started()

    def picked_up(self) -> None:
        self._outputs = None
        self.taken()

    async def over(self) -> None:
        if not self._polling:
            self._polling, self._began = True, self._clock.seconds()
            spawn(self._poll())
        while self.on_worker:
            await self._changed.wait(POLL_BESIDE_SOCKET_SECONDS)

    async def lasts(self, seconds: float) -> bool:
        """Whether it is still on the worker after so long."""
        return self.on_worker and not await self._changed.wait(seconds)

    def stop(self) -> None:
        """Each poll asks again, since ComfyUI forgets an interrupt as a prompt starts."""
        self._stopping, self._began = True, self._clock.seconds()
        self._news.silence()
        self._nudged.fire()

    def close(self) -> None:
        self._end(Step.LOST)

    def _end(self, step: Step) -> None:
        if self.on_worker:
            self.step = step
            self._socket.unfollow(self._id, self)
            self._changed.fire()
            self._nudged.fire()

    def _lose(self, why: str) -> None:
        self.loss = why
        self._end(Step.LOST)

    # The socket.

    def heard(self, kind: str, data: Json, text: str) -> None:
        self.taken()
        if kind == "executing" and data.get("node") is None:
            # Not before this is the prompt in the history, and out of the queue.
            self._end(Step.ENDED)
        elif kind == "execution_success":
            self._succeeded = True
        elif kind == "executed" and self._outputs is not None:
            self._outputs[str(data.get("node"))] = as_object(data.get("output"))
        else:
            self._news.heard(kind, data, text)

    def heard_binary(self, frame: bytes) -> None:
        self._news.heard_binary(frame)

    def socket_changed(self) -> None:
        self._outputs = None
        self._nudged.fire()

    # Polling.

    def _pause(self) -> float:
        if self._outputs is not None and self.step is Step.TAKEN and not self._stopping:
            return POLL_BESIDE_SOCKET_SECONDS
        age: float = self._clock.seconds() - self._began
        return min(max(age / 10, SHORTEST_POLL_SECONDS), LONGEST_POLL_SECONDS)

    async def _poll(self) -> None:
        try:
            while self.on_worker:
                await self._nudged.wait(self._pause())
                try:
                    await self._look()
                    self._unreachable_since = None
                except NoDescriptors:
                    pass
                except CallFailed as failure:
                    self._unreachable(failure)
        finally:
            self.close()

    async def _look(self) -> None:
        if self.on_worker and self._stopping:
            await self._api.stop(self._id)
        if not self.on_worker:
            return
        if self._id in await self._api.queue():
            self.taken()
        elif (entry := await self._api.history(self._id)) is not None:
            self.taken()
            await self._let_socket_catch_up()
            self.entry = entry
            self._end(Step.ENDED)
        elif self.step is Step.TAKEN:
            self._lose("no longer has the prompt: it has restarted, or its queue was cleared")
        elif self._clock.seconds() - self._began > ARRIVAL_SECONDS:
            self._end(Step.NEVER_ARRIVED)

    async def _let_socket_catch_up(self) -> None:
        """Pictures may still be on their way. If nothing comes, ComfyUI has unlisted the socket,
        as it does when another with the same id opens or closes.
        """
        if self.on_worker and self._outputs is not None:
            if not await self._nudged.wait(LAG_SECONDS):
                self._socket.renew()

    def _unreachable(self, failure: CallFailed) -> None:
        now = self._clock.seconds()
        since = self._unreachable_since = self._unreachable_since or now
        if isinstance(failure, NotListening) or now - since > UNREACHABLE_SECONDS:
            self._lose(str(failure))
