"""POST /prompt: vets a prompt, packs it with its caller's files, and makes it a job."""

import contextlib
import hashlib
import posixpath
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec
from twisted.internet.interfaces import IReactorTime

from hairproxy.comfyui import bundle
from hairproxy.comfyui.news import verdict_topic
from hairproxy.comfyui.pooled import vetting
from hairproxy.comfyui.pooled.audience import announce_change, holding
from hairproxy.comfyui.pooled.calls import Call
from hairproxy.comfyui.pooled.catalog import Catalog
from hairproxy.comfyui.pooled.endings import read_ending
from hairproxy.comfyui.pooled.files import Files, Place
from hairproxy.comfyui.pooled.owner import Owner
from hairproxy.comfyui.pooled.prompts import Prompt, Prompts
from hairproxy.comfyui.pooled.vetting import Refused, Submission, Vetted
from hairproxy.comfyui.workerapi import Json
from hairproxy.config.schema import MIB
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.feed import Feed
from hairproxy.headers import is_credential
from hairproxy.images.names import uuid_from
from hairproxy.jobs.api import JobApi
from hairproxy.jobs.idempotency import fingerprint, scoped_key
from hairproxy.jobs.lifecycle import Step
from hairproxy.jobs.record import Job
from hairproxy.runtime import Signal, Threads
from hairproxy.spool import Spool
from hairproxy.streams import Stream, read_all

MAX_FILES = 256
IN_HAND_BYTES, ROOM_SECONDS = 32 * MIB, 30
# How old the list of nodes may be: as a rule, and before a prompt is refused by it.
NODES_AGE_SECONDS, REFUSAL_AGE_SECONDS = 600, 30
# How long the answer waits to learn whether a worker is free, and then what the worker says.
SLOT_SECONDS, VERDICT_SECONDS = 0.05, 1


class Room:
    """Bounds the bodies that are in memory as parsed JSON. The others wait in the spool."""

    def __init__(self, clock: IReactorTime) -> None:
        self._used = 0
        self._freed = Signal(clock)

    @contextlib.asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[None]:
        def fits() -> bool:
            return not self._used or self._used + size <= IN_HAND_BYTES

        if not await self._freed.wait_until(fits, ROOM_SECONDS):
            raise GatewayError(Cause.OVERLOADED, "too many large prompts are arriving")
        self._used += size
        try:
            yield
        finally:
            self._used -= size
            self._freed.fire()


@dataclass(frozen=True)
class Submitter:
    jobs: JobApi
    prompts: Prompts
    files: Files
    feed: Feed
    uploads: Spool
    threads: Threads
    room: Room

    async def submit(self, call: Call) -> Reply:
        exchange = call.exchange
        try:
            async with self.room.taken(exchange.upload.length if exchange.upload else 0):
                prompt, faults = await self._submit(exchange, call.owner, call.catalog)
        except Refused as refused:
            exchange.record.outcome = Cause.PROMPT_REFUSED.label
            return Reply.json(refused.body, 400)
        exchange.record.outcome = "accepted"
        return Reply.json({"prompt_id": prompt.id, "number": prompt.number, "node_errors": faults})

    async def _submit(
        self, exchange: Exchange, owner: Owner, catalog: Catalog
    ) -> tuple[Prompt, Json]:
        """Also return the `node_errors` of the outputs that will not run."""
        runner, upload = self.jobs.runner, exchange.upload
        body = await read_all(upload.open(), upload.length) if upload else b""
        given = await self.threads.run(vetting.parse, body)
        content = None
        made_up = str(uuid.uuid4())
        if key := prompt_key(exchange, owner.upstream):
            made_up = uuid_from(bytes.fromhex(key)[:16], "4")
            content = await fingerprint(exchange, self.threads)
        prompt_id = made_up if given.prompt_id in (None, "") else str(given.prompt_id)
        client_id = None if given.client_id is None else str(given.client_id)
        topic = owner.client_topic(client_id)

        listing = await self.prompts.listing(owner)
        listing.require_room()
        vetted = await self._vet(given, catalog)
        manifest = bundle.Manifest(
            vetted.graph, extra=_extra(given), topic=topic, shown_id=prompt_id
        )
        await self._pack(exchange, owner, vetted, manifest)
        shown = await self.threads.run(_shown, given, vetted.outputs)
        exchange.cancellation.check()

        verdict = _Verdict(self.jobs, prompt_id)
        self.feed.listen(verdict_topic(topic), verdict.hear)
        with contextlib.ExitStack() as stack:
            stack.callback(self.feed.ignore, verdict_topic(topic), verdict.hear)
            stack.enter_context(holding(self.feed, topic, runner.clock))
            job, known = await runner.accept(exchange, key, content, True)
            if job.fingerprint != content:
                message = "the Idempotency-Key was used for another request"
                raise GatewayError(Cause.KEY_REUSED, message)
            prompt = Prompt(prompt_id, job.id, client_id, listing.next_number, job.created)
            try:
                if known and (earlier := await self.prompts.find(owner, prompt_id)):
                    return earlier, vetted.node_errors
                if failed := await verdict.failure(job, first_in_line=catalog.pool.waiting <= 1):
                    if refusal := (await read_ending(runner.files, failed)).refusal:
                        raise Refused(refusal["error"], refusal["node_errors"])
                await self.prompts.add(owner, prompt, shown, listing)
            except GatewayError:
                # The client gets an error, and could neither find nor stop the job.
                if key is None:
                    await runner.cancel(job)
                raise
            announce_change(self.feed, owner)
        return prompt, verdict.node_errors or vetted.node_errors

    async def _vet(self, given: Submission, catalog: Catalog) -> Vetted:
        types = await catalog.nodes.get(NODES_AGE_SECONDS, waits=False)
        try:
            return await self.threads.run(Vetted, given, types)
        except Refused:
            # Nodes may have been installed or updated since.
            if (newer := await catalog.nodes.get(REFUSAL_AGE_SECONDS)) is types:
                raise
            return await self.threads.run(Vetted, given, newer)

    async def _pack(
        self, exchange: Exchange, owner: Owner, vetted: Vetted, manifest: bundle.Manifest
    ) -> None:
        wanted: dict[Place | None, list[vetting.Named]] = {}
        for named in vetted.named:
            place = Place.annotated("input", "", named.file) if named.file else None
            wanted.setdefault(None if named.idle else place, []).append(named)
        missing = wanted.pop(None, [])
        if len(wanted) > MAX_FILES:
            message = f"A prompt may name {MAX_FILES} files at most"
            raise Refused(vetting.problem("invalid_prompt", message))
        streams: list[Stream] = []
        with contextlib.ExitStack() as stack:
            for place, inputs in wanted.items():
                assert place is not None
                if (found := await self.files.open_hashed(owner, place)) is None:
                    missing += inputs
                    continue
                stream, sha256 = found
                streams.append(stack.enter_context(contextlib.closing(stream)))
                extension = posixpath.splitext(place.path)[1].lower()
                places = [(one.node_id, one.name) for one in inputs]
                manifest.files.append(bundle.File(places, extension, stream.stored.size, sha256))
            vetted.do_without(missing)
            await bundle.pack(exchange, self.uploads, manifest, vetted.models, streams)


def prompt_key(exchange: Exchange, upstream: str) -> str | None:
    """The idempotency key of its job. A prompt is its owner's alone, so the key is too."""
    if (sent := scoped_key(exchange)) is None:
        return None
    scope = Owner(upstream, exchange.request.caller).scope("key", sent)
    return hashlib.sha256(scope.encode()).hexdigest()


def _extra(given: Submission) -> dict[str, object]:
    # The worker would send its messages to whichever socket this names.
    data = {key: value for key, value in (given.extra_data or {}).items() if key != "client_id"}
    extra = {"extra_data": data, "partial_execution_targets": given.partial_execution_targets}
    return {key: value for key, value in extra.items() if value}


def _shown(given: Submission, outputs: list[str]) -> bytes:
    data = given.extra_data or {}
    data = {key: value for key, value in data.items() if not is_credential(key.encode())}
    if given.client_id is not None:
        data["client_id"] = given.client_id
    return msgspec.json.encode([given.prompt, data, outputs])


class _Verdict:
    """A worker that is free says within moments whether it takes a prompt."""

    def __init__(self, jobs: JobApi, prompt_id: str) -> None:
        self._jobs = jobs
        self._id = prompt_id
        self.node_errors: Json = {}
        self._news = Signal(jobs.runner.clock)
        self._running = False

    def hear(self, message: bytes) -> None:
        prompt_id, node_errors = msgspec.json.decode(message)
        if prompt_id == self._id:
            self._running, self.node_errors = True, node_errors
            self._news.fire()

    async def failure(self, job: Job, first_in_line: bool) -> Job | None:
        """The job, if it has failed before it began."""
        runner = self._jobs.runner
        opened = runner.open.get(job.id)
        if opened and opened.lifecycle.step is Step.QUEUED:
            if not (first_in_line and await opened.changed.wait(SLOT_SECONDS)):
                return None
        if job.id in runner.open and not self._running:
            with self._jobs.watching(job.id, self._news):
                await self._news.wait(VERDICT_SECONDS)
        ended = None if self._running else await runner.ledger.get(job.id)
        return ended if ended and ended.status == "failed" else None
