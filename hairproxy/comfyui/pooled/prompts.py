"""Each caller's prompts. The index says which job each one is, and the ledger how it stands."""

import contextlib
import math
import re
from collections import OrderedDict
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from hairproxy.comfyui.pooled.owner import Owner
from hairproxy.errors import Cause, GatewayError
from hairproxy.jobs.api import RECHECK_SECONDS
from hairproxy.jobs.lifecycle import Step
from hairproxy.jobs.record import ID_PATTERN, Job
from hairproxy.jobs.runner import Runner
from hairproxy.storage.index import Index
from hairproxy.streams import Whole, read_all

MAX_OPEN = 1000
MAX_HISTORY = 1000
STATUSES_KEPT = 50_000
# For this long, a prompt's end waits for a socket that was not there to hear it.
REPLAY_SECONDS = 120
PROMPT_FILES = re.compile(rf"{ID_PATTERN}\.prompt")
OPEN = ("queued", "running")


class Prompt(msgspec.Struct, frozen=True, gc=False):
    id: str
    job_id: str
    client_id: str | None
    number: int
    created: float
    # A later prompt has taken its id while it was open.
    displaced: bool = False

    @property
    def key(self) -> str:
        return f"job {self.job_id}" if self.displaced else f"id {self.id}"

    @property
    def file(self) -> str:
        return f"{self.job_id}.prompt"


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(Prompt).decode


class Listing(msgspec.Struct):
    """Each list is oldest first."""

    queued: list[Prompt] = []
    running: list[Prompt] = []
    ended: list[Prompt] = []

    @property
    def open(self) -> list[Prompt]:
        return self.running + self.queued

    @property
    def next_number(self) -> int:
        return max((one.number + 1 for one in self.open + self.ended), default=0)

    def require_room(self) -> None:
        if len(self.open) >= MAX_OPEN:
            raise GatewayError(Cause.QUEUE_FULL, f"you have {MAX_OPEN} prompts in the queue")


class Prompts:
    def __init__(self, index: Index, runner: Runner) -> None:
        self._index = index
        self._runner = runner
        self._store = runner.files.store
        # The status of each job that was asked about lately, and when it was learnt.
        self._statuses: OrderedDict[str, tuple[str, float]] = OrderedDict()
        runner.ledger.changed.listen(self._changed)

    def _changed(self, job_id: str, status: str) -> None:
        if job_id in self._statuses:
            self._note(job_id, status)

    def _note(self, job_id: str, status: str, learnt: float | None = None) -> None:
        self._statuses[job_id] = status, learnt or self._runner.clock.seconds()
        if len(self._statuses) > STATUSES_KEPT:
            self._statuses.popitem(last=False)

    def _known_status(self, job_id: str, now: float) -> str | None:
        status, learnt = self._statuses.get(job_id, (None, now))
        if status is not None and status not in OPEN:
            return status
        if opened := self._runner.open.get(job_id):
            if opened.lifecycle.step is Step.ENDING:
                return None
            self._note(job_id, opened.lifecycle.status)
            return opened.lifecycle.status
        return status if now - learnt < RECHECK_SECONDS else None

    async def _read_status(self, job_id: str) -> str:
        if job_id not in self._statuses:
            self._note(job_id, "queued", -math.inf)  # So that a change is heard from now on.
        job = await self._runner.ledger.get(job_id)
        if job is None:
            return "gone"  # It is not noted: its holder may yet store it again.
        # Word of its end may have overtaken the answer.
        if self._statuses.get(job_id, OPEN)[0] in OPEN:
            self._note(job_id, job.status)
        return self._statuses.get(job_id, (job.status,))[0]

    async def listing(self, owner: Owner) -> Listing:
        shelf, listing = owner.scope("prompts"), Listing()
        gone: list[Prompt] = []
        found = map(_decode, await self._index.values(shelf))
        now, kept = self._runner.clock.seconds(), self._runner.settings.keep_seconds
        lists = {"queued": listing.queued, "running": listing.running, "gone": gone}
        for prompt in sorted(found, key=lambda one: one.created):
            status = self._known_status(prompt.job_id, now)
            lists.get(status or await self._read_status(prompt.job_id), listing.ended).append(
                prompt
            )
        expired = self._runner.wall_clock() - kept
        await self.remove(owner, [one for one in gone if one.created < expired])
        return listing

    async def find(self, owner: Owner, prompt_id: str) -> Prompt | None:
        record = await self._index.get(owner.scope("prompts"), f"id {prompt_id}")
        return None if record is None else _decode(record)

    async def job(self, prompt: Prompt) -> Job | None:
        return await self._runner.ledger.get(prompt.job_id)

    async def add(self, owner: Owner, prompt: Prompt, shown: bytes, listing: Listing) -> None:
        """`shown` is a JSON list of its graph, its extra data and its output nodes."""
        await self._store.put(prompt.file, Whole(shown))
        if before := await self._put(owner, prompt):
            earlier = _decode(before)
            # As in ComfyUI both run, and the history keeps the later.
            if earlier.job_id != prompt.job_id and earlier not in listing.ended:
                await self._put(owner, replace(earlier, displaced=True))
            elif earlier.job_id != prompt.job_id:
                await self._store.remove(earlier.file)
        await self.remove(owner, listing.ended[: max(len(listing.ended) + 1 - MAX_HISTORY, 0)])

    async def _put(self, owner: Owner, prompt: Prompt) -> bytes | None:
        settings = self._runner.settings
        seconds = settings.wait_seconds + settings.keep_seconds
        return await self._index.put(owner.scope("prompts"), prompt.key, _encode(prompt), seconds)

    async def remove(self, owner: Owner, prompts: Sequence[Prompt]) -> None:
        if prompts:
            records = [(one.key, _encode(one)) for one in prompts]
            await self._index.remove(owner.scope("prompts"), records)
        for prompt in prompts:
            await self._store.remove(prompt.file)

    async def item(self, prompt: Prompt) -> msgspec.Raw:
        """The list of five that stands for a prompt in ComfyUI's queue and history."""
        stream = await self._store.open(prompt.file)
        shown = await read_all(stream, stream.stored.size) if stream else b"[{},{},[]]"
        start = msgspec.json.encode([prompt.number, prompt.id])
        return msgspec.Raw(b"%b,%b" % (start[:-1], shown[1:]))

    def ended_at(self, job: Job) -> float:
        return (job.expires or 0) - self._runner.settings.keep_seconds

    def ended_lately(self, job: Job) -> bool:
        return self._runner.wall_clock() - self.ended_at(job) < REPLAY_SECONDS

    async def mark_told(self, owner: Owner, prompt: Prompt) -> bool:
        """Note that the client knows of the prompt's end. Return whether that is news."""
        with contextlib.suppress(GatewayError):
            shelf = owner.scope("told")
            return await self._index.put(shelf, prompt.job_id, b"1", REPLAY_SECONDS, False) is None
        return True
