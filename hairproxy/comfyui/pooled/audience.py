"""One caller's sockets on this instance, and what they are told.

A worker's messages come straight from the feed. The end of a prompt is read from the ledger, so it
is told only once /history and /view know of it, and is told even if word of it is lost.
"""

import contextlib
from collections.abc import Callable, Iterator

from twisted.internet.interfaces import IReactorTime
from wsproto.frame_protocol import CloseReason, Opcode

from hairproxy.comfyui.pooled.endings import LOST, read_ending
from hairproxy.comfyui.pooled.owner import Owner
from hairproxy.comfyui.pooled.prompts import Listing, Prompt, Prompts
from hairproxy.comfyui.pooled.socket import Socket
from hairproxy.errors import GatewayError
from hairproxy.feed import Feed
from hairproxy.jobs.api import RECHECK_SECONDS, JobApi
from hairproxy.jobs.record import new_id
from hairproxy.runtime import Signal, spawn

IDLE_RECHECK_SECONDS = 30
MAX_REPLAYS = 100

# The first byte of a message on a client's topic. The driver sends the first two.
TEXT, BINARY, HOLD, RELEASE = b"t", b"b", b"h", b"r"


def queue_info(listing: Listing) -> dict[str, object]:
    return {"exec_info": {"queue_remaining": len(listing.open)}}


def announce_change(feed: Feed, owner: Owner) -> None:
    feed.publish(owner.topic, b"changed")


@contextlib.contextmanager
def holding(feed: Feed, topic: str, clock: IReactorTime) -> Iterator[None]:
    """Clients expect to have a prompt's id before they hear of it, so sockets wait meanwhile."""
    name = new_id().encode()
    feed.publish(topic, HOLD + name)
    try:
        yield
    finally:
        clock.callLater(0, feed.publish, topic, RELEASE + name)  # After the answer has left.


class Audience:
    def __init__(
        self, owner: Owner, prompts: Prompts, jobs: JobApi, feed: Feed, left: Callable[[], object]
    ) -> None:
        """`left` is called when the last socket has gone, after which no other may join."""
        self._owner = owner
        self._prompts = prompts
        self._jobs = jobs
        self._feed = feed
        self._left = left
        self._news = Signal(jobs.runner.clock)
        # Each socket's client id, and the jobs whose end it need not be told.
        self._sockets: dict[Socket, tuple[str, set[str]]] = {}
        # Jobs that had ended before their socket came.
        self._missed: dict[Socket, set[str]] = {}
        self._listing = Listing()
        feed.listen(owner.topic, self.look_again)

    def look_again(self, _: bytes = b"") -> None:
        self._news.fire()

    def join(self, socket: Socket, client_id: str, listing: Listing) -> None:
        topic, first = self._owner.client_topic(client_id), not self._sockets

        def relay(message: bytes) -> None:
            kind, rest = message[:1], memoryview(message)[1:]
            if kind in (HOLD, RELEASE):
                (socket.hold if kind == HOLD else socket.release)(bytes(rest).decode())
            else:
                socket.send_frame(Opcode.TEXT if kind == TEXT else Opcode.BINARY, rest)

        def leave() -> None:
            self._feed.ignore(topic, relay)
            del self._sockets[socket], self._missed[socket]
            if not self._sockets:
                self._feed.ignore(self._owner.topic, self.look_again)
                self._left()
                self.look_again()

        ended = [one.job_id for one in listing.ended if one.client_id == client_id]
        self._sockets[socket] = client_id, set(ended[:-MAX_REPLAYS])
        self._missed[socket] = set(ended[-MAX_REPLAYS:])
        self._feed.listen(topic, relay)
        socket.closed.listen(leave)
        socket.send("status", {"status": queue_info(listing), "sid": client_id})
        if first:
            self._listing = listing
            spawn(self._follow())
        else:
            self.look_again()

    async def _follow(self) -> None:
        try:
            while self._sockets:
                await self._look_and_wait()
        finally:
            # After a failure, a client that connects again is better off than one left waiting.
            for socket in list(self._sockets):
                socket.say_goodbye(CloseReason.INTERNAL_ERROR)

    async def _look_and_wait(self) -> None:
        watched = {one.job_id for one in self._listing.open}
        with contextlib.ExitStack() as stack:
            for job_id in watched:
                stack.enter_context(self._jobs.watching(job_id, self._news))
            stack.callback(self._news.fire)
            news = self._news.wait(RECHECK_SECONDS if watched else IDLE_RECHECK_SECONDS)
            try:
                await self._look()
            except GatewayError:
                await self._news.wait(RECHECK_SECONDS if self._sockets else 0)
                return
            # One that was not watched may have ended since it was looked at.
            if all(one.job_id in watched for one in self._listing.open):
                await news

    async def _look(self) -> None:
        before, listing = self._listing, await self._prompts.listing(self._owner)
        by_client: dict[str | None, list[Prompt]] = {}
        for prompt in listing.ended:
            by_client.setdefault(prompt.client_id, []).append(prompt)
        listed = {one.job_id for one in listing.open + listing.ended}
        status, told = {"status": queue_info(listing)}, set()
        for socket, (client_id, settled) in list(self._sockets.items()):
            settled &= listed
            for prompt in by_client.get(client_id, ()):
                if prompt.job_id not in settled and socket.open:
                    if await self._tell(socket, prompt, status):
                        told.add(socket)
                    settled.add(prompt.job_id)
        self._listing = listing
        if len(before.open) != len(listing.open):
            for socket in self._sockets.keys() - told:
                socket.send("status", status)

    async def _tell(self, socket: Socket, prompt: Prompt, status: object) -> bool:
        prompts, missed = self._prompts, prompt.job_id in self._missed[socket]
        job = await prompts.job(prompt)
        if missed and not (job and prompts.ended_lately(job)):
            return False
        ending = await read_ending(self._jobs.runner.files, job) if job else LOST
        if not socket.open:
            return False
        if not missed:
            spawn(prompts.mark_told(self._owner, prompt))
        elif not await prompts.mark_told(self._owner, prompt):
            return False
        for message in ending.messages(prompt, prompts.ended_at(job) if job else prompt.created):
            socket.send(*message)
        socket.send("status", status)
        socket.send("executing", {"node": None, "prompt_id": prompt.id})
        return True
