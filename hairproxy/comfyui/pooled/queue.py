"""/queue, /history and /interrupt, each of which sees only its caller's prompts."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec

from hairproxy.comfyui.pooled.audience import announce_change, queue_info
from hairproxy.comfyui.pooled.calls import Call
from hairproxy.comfyui.pooled.endings import read_ending
from hairproxy.comfyui.pooled.prompts import Prompt, Prompts
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Reply
from hairproxy.feed import Feed
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.record import Job
from hairproxy.longjson import long_json
from hairproxy.runtime import spawn

_encode = msgspec.json.encode


class Removal(msgspec.Struct):
    clear: bool | int | None = False
    delete: list[str | int] = []

    def among(self, prompts: list[Prompt]) -> list[Prompt]:
        named = set(map(str, self.delete))
        return [one for one in prompts if self.clear or one.id in named]


class Interruption(msgspec.Struct):
    prompt_id: str | int | None = None


@dataclass(frozen=True)
class Queue:
    jobs: JobApi
    prompts: Prompts
    feed: Feed

    async def length(self, call: Call) -> Reply:
        return Reply.json(queue_info(await self.prompts.listing(call.owner)))

    async def show(self, call: Call) -> Reply:
        listing = await self.prompts.listing(call.owner)

        async def pieces() -> AsyncIterator[bytes]:
            for start, prompts in (
                (b'{"queue_running":[', listing.running),
                (b'],"queue_pending":[', listing.queued),
            ):
                yield start
                for place, prompt in enumerate(prompts):
                    yield b"," * bool(place) + bytes(await self.prompts.item(prompt))
            yield b"]}"

        return long_json(pieces())

    async def delete(self, call: Call) -> Reply:
        removal = await call.order(Removal)
        # From the back, so that none starts in the place of one that goes.
        for prompt in removal.among((await self.prompts.listing(call.owner)).queued)[::-1]:
            job = await self.prompts.job(prompt)
            if job is not None and job.status == "queued":
                # It leaves no history, so it goes before anyone can see it end.
                await self.prompts.remove(call.owner, [prompt])
                await self._cancel(call, job)
        announce_change(self.feed, call.owner)
        return Reply(200, [])

    async def interrupt(self, call: Call) -> Reply:
        wanted = (await call.order(Interruption)).prompt_id
        for prompt in (await self.prompts.listing(call.owner)).running:
            if not wanted or str(wanted) == prompt.id:
                if job := await self.prompts.job(prompt):
                    await self._cancel(call, job)
        return Reply(200, [])

    async def _cancel(self, call: Call, job: Job) -> None:
        try:
            await self.jobs.cancel(call.exchange, job)
        except GatewayError as error:
            if error.cause not in (Cause.CONFLICT, Cause.NOT_FOUND):  # It has ended by itself.
                raise

    async def history(self, call: Call) -> Reply:
        most, offset = call.number("max_items"), call.number("offset")
        listing = await self.prompts.listing(call.owner)
        ended = [one for one in listing.ended if not one.displaced]
        if offset is None or offset < 0:
            offset = 0 if most is None else max(len(ended) - most, 0)

        async def pieces() -> AsyncIterator[bytes]:
            yield b"{"
            comma = b""
            for prompt in ended[offset:][:most]:
                if (job := await self.prompts.job(prompt)) and job.finished:
                    yield comma + _encode({prompt.id: await self._entry(prompt, job)})[1:-1]
                    comma = b","
            yield b"}"

        return long_json(pieces())

    async def history_of_one(self, call: Call) -> Reply:
        prompt = await self.prompts.find(call.owner, call.argument)
        job = await self.prompts.job(prompt) if prompt else None
        if prompt is None or job is None or not job.finished:
            return Reply.json({})
        if prompt.client_id is not None and self.prompts.ended_lately(job):
            spawn(self.prompts.mark_told(call.owner, prompt))
        return Reply.json({prompt.id: await self._entry(prompt, job)})

    async def _entry(self, prompt: Prompt, job: Job) -> dict[str, Any]:
        ending = await read_ending(self.jobs.runner.files, job)
        return ending.entry(prompt, await self.prompts.item(prompt), self.prompts.ended_at(job))

    async def delete_history(self, call: Call) -> Reply:
        removal = await call.order(Removal)
        listing = await self.prompts.listing(call.owner)
        await self.prompts.remove(call.owner, removal.among(listing.ended))
        return Reply(200, [])
