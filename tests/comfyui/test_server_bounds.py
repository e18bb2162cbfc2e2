"""How much one caller can leave with the pooled server."""

import hashlib
import itertools
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

from twisted.internet import reactor
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import TestCase

from hairproxy.comfyui.pooled import files, prompts, submitting
from hairproxy.comfyui.pooled.owner import Owner
from hairproxy.config.schema import Jobs
from hairproxy.errors import GatewayError
from hairproxy.forms import Part
from hairproxy.runtime import Event, Threads, gather
from hairproxy.spool import Spool
from hairproxy.storage.asyncstore import AsyncStore
from hairproxy.storage.folder import Folder
from hairproxy.storage.index import SqliteIndex
from hairproxy.streams import Whole

ANN, BOB = Owner("comfy", "ann"), Owner("comfy", "bob")


class Bounds(TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hairproxy-"))
        self.addCleanup(shutil.rmtree, self.folder)
        index, threads = SqliteIndex(reactor, self.folder / "i.sqlite3"), Threads(reactor, "t", 1)
        self.addCleanup(index.close)
        store, self.statuses = AsyncStore(reactor, Folder(self.folder, False), "jobs"), {}

        async def get(job_id):
            return SimpleNamespace(status=self.statuses[job_id])

        runner = SimpleNamespace(
            files=SimpleNamespace(store=store),
            ledger=SimpleNamespace(get=get, changed=Event()),
            settings=Jobs(),
            open={},
            clock=reactor,
            wall_clock=itertools.count(0.0).__next__,
            obstacle=lambda: None,
        )
        self.spool = Spool("uploads", threads)
        self.spool.set_limits(1000, 1000)
        self.files = files.Files(index, runner, store, threads)
        self.prompts = prompts.Prompts(index, runner)

    async def upload(self, owner, name, content=b"x", overwrite=False):
        part = Part("image", name, "", 0, len(content), hashlib.sha256(content).hexdigest(), b"")
        body = await self.spool.collect(Whole(content))
        return await self.files.add(owner, files.Place("input", name), part, body, overwrite)

    async def assertUploads(self, names, stored):
        self.assertEqual([one.place.path for one in await self.files.uploads(ANN)], names)
        self.assertEqual(len(list(self.folder.glob("*.input"))), stored)

    async def submit(self, name, status):
        self.statuses[name] = status
        listing = await self.prompts.listing(ANN)
        listing.require_room()
        prompt = prompts.Prompt(name, name, None, listing.next_number, float(len(self.statuses)))
        await self.prompts.add(ANN, prompt, b"[]", listing)

    async def test_too_many_uploads_cost_the_caller_its_oldest(self):
        self.patch(files, "MAX_UPLOADS", 2)
        await self.upload(BOB, "a")
        for name in "abc":
            await self.upload(ANN, name)
        await self.assertUploads(["b", "c"], stored=3)

    async def test_so_do_too_many_bytes(self):
        self.patch(files, "MAX_UPLOAD_BYTES", 10)
        for name in "abc":
            await self.upload(ANN, name, b"1234")
        await self.assertUploads(["b", "c"], stored=2)

    async def test_an_upload_that_is_replaced_leaves_no_file(self):
        await self.upload(ANN, "a")
        await self.upload(ANN, "a")
        await self.upload(ANN, "a", b"y", overwrite=True)
        await self.assertUploads(["a"], stored=1)

    async def test_uploads_that_race_for_a_name_each_get_their_own(self):
        places = await gather(*(self.upload(ANN, "a", b"%d" % n) for n in range(40)))
        self.assertEqual(len(set(places)), 40)

    async def test_history_loses_its_oldest_and_the_queue_nothing(self):
        self.patch(prompts, "MAX_HISTORY", 2)
        await self.submit("a", "queued")
        for name in "bcd":
            await self.submit(name, "done")
        listing = await self.prompts.listing(ANN)
        self.assertEqual([one.id for one in listing.open + listing.ended], ["a", "c", "d"])
        self.assertEqual(sorted(one.stem for one in self.folder.glob("*.prompt")), ["a", "c", "d"])

    async def test_a_callers_queue_is_bounded(self):
        self.patch(prompts, "MAX_OPEN", 1)
        await self.submit("a", "running")
        with self.assertRaises(GatewayError):
            await self.submit("b", "queued")


class PromptsInHand(TestCase):
    def setUp(self):
        self.clock = Clock()
        self.room, self.inside = submitting.Room(self.clock), []

    def enter(self):
        async def enter():
            async with self.room.taken(submitting.IN_HAND_BYTES + 1):
                self.inside.append(done := Deferred())
                await done

        return Deferred.fromCoroutine(enter())

    def test_large_ones_take_turns(self):
        for _ in range(3):
            self.enter()
        self.inside.pop().callback(None)
        self.assertEqual(len(self.inside), 1)

    def test_the_wait_has_an_end(self):
        self.enter()
        waiting = self.enter()
        self.clock.advance(submitting.ROOM_SECONDS)
        self.failureResultOf(waiting, GatewayError)
