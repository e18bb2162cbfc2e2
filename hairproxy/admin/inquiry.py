"""A question that every instance answers for itself, carried by the feed."""

import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from hairproxy.feed import Feed
from hairproxy.runtime import Signal, spawn

T = TypeVar("T")


class Inquiry(Generic[T]):
    def __init__(
        self,
        clock: IReactorTime,
        feed: Feed,
        topic: str,
        kind: type[T],
        answer: Callable[[str], Coroutine[Any, Any, T]],
    ) -> None:
        self._clock = clock
        self._feed = feed
        self._topic = topic
        self._decode = msgspec.json.Decoder(kind).decode
        self._answer = answer
        # The topics on which this instance awaits answers.
        self._open: set[str] = set()
        feed.listen(topic, self._asked)

    async def ask(self, question: str, others: int, seconds: float) -> tuple[list[T], int]:
        """Return the answers, this instance's first, and how many did not come in time."""
        if not others:
            return [await self._answer(question)], 0
        topic, complete = f"{self._topic}:{secrets.token_hex(8)}", Signal(self._clock)
        answers: list[T] = []

        def heard(message: bytes) -> None:
            answers.append(self._decode(message))
            if len(answers) == others:
                complete.fire()

        self._open.add(topic)
        self._feed.listen(topic, heard)
        try:
            self._feed.publish(self._topic, msgspec.json.encode((topic, question)))
            own = await self._answer(question)
            if len(answers) < others:
                await complete.wait(seconds)
        finally:
            self._feed.ignore(topic, heard)
            self._open.remove(topic)
        return [own, *answers], max(others - len(answers), 0)

    def _asked(self, message: bytes) -> None:
        topic, question = msgspec.json.decode(message, type=tuple[str, str])
        if topic not in self._open:
            spawn(self._reply(topic, question))

    async def _reply(self, topic: str, question: str) -> None:
        self._feed.publish(topic, msgspec.json.encode(await self._answer(question)))


async def paced(clock: IReactorTime, items: Iterable[T], size: int) -> AsyncIterator[list[T]]:
    """So many at a time, with the reactor free in between."""
    rest = iter(items)
    while part := list(islice(rest, size)):
        yield part
        if len(part) == size:
            await deferLater(clock, 0)
