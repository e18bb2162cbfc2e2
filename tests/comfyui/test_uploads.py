"""A worker's uploads are emptied once no prompt wants them."""

import contextlib
from unittest import mock

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from hairproxy.comfyui import uploads
from hairproxy.comfyui.bundle import File, Manifest
from hairproxy.comfyui.uploads import KEEP_SECONDS, SWEEP_SECONDS, Uploads
from hairproxy.comfyui.workerapi import Queued
from hairproxy.http.failures import CallFailed
from hairproxy.streams import Whole
from tests.comfyui.driver_case import LOAD, DriverCase
from tests.comfyui.workflows import WorkflowCase
from tests.support.comfyui_case import node
from tests.support.processes import until


def manifest_of(content):
    return Manifest({"1": LOAD}, [File([("1", "image")], ".png", len(content), content.hex())])


class Emptying(WorkflowCase):
    """The test stands in for the worker's API."""

    def setUp(self):
        super().setUp()
        self.clock, self.sizes, self.queued, self.calls = Clock(), {}, {}, 0
        self.delay, self.down = None, False
        self.uploads = Uploads(self)

    async def upload(self, path, content):
        self.calls += 1
        if self.down:
            raise CallFailed("down")
        if delay := self.delay:
            self.delay = None
            await delay
        self.sizes[path] = 0 if content == b"" else content.length

    async def queue(self):
        return self.queued

    async def putting(self, content, held=None):
        bundle = await self.spool.collect(Whole(content))
        with contextlib.ExitStack() as own:
            names = await self.uploads.put("ann", bundle, manifest_of(content), held or own)
        return names["1", "image"]

    def put(self, content=b"photo", held=None):
        return self.result(self.putting(content, held))

    def wait(self, seconds=KEEP_SECONDS + SWEEP_SECONDS):
        self.clock.pump([1] * seconds)

    def test_a_file_is_reused_until_it_has_long_been_unused(self):
        for _ in range(3):
            name = self.put()
            self.wait(KEEP_SECONDS - 1)
        self.assertEqual((self.calls, self.sizes), (1, {name: 5}))
        self.wait()
        self.assertEqual((self.sizes, self.clock.getDelayedCalls()), ({name: 0}, []))

    def test_an_emptied_file_comes_back_under_its_name(self):
        name = self.put()
        self.wait()
        self.assertEqual((self.put(), self.sizes), (name, {name: 5}))

    def test_one_that_is_wanted_while_it_is_emptied_is_sent_afterwards(self):
        name = self.put()
        self.delay = delay = Deferred()
        self.wait()
        again = Deferred.fromCoroutine(self.putting(b"photo"))
        delay.callback(None)
        self.assertEqual((self.successResultOf(again), self.sizes), (name, {name: 5}))
        self.wait()
        self.assertEqual(self.sizes, {name: 0})

    def test_a_run_or_a_prompt_on_the_worker_keeps_its_files(self):
        self.put(b"run", held := contextlib.ExitStack())
        self.addCleanup(held.close)
        self.queued["p"] = Queued({"1": node("LoadImage", image=self.put(b"left"))}, {})
        self.put(b"other")
        self.result(self.uploads.close())
        self.assertEqual(list(self.sizes.values()), [3, 4, 0])

    def test_a_worker_that_was_away_is_tried_again(self):
        name, self.down = self.put(), True
        self.wait()
        self.down = False
        self.wait(SWEEP_SECONDS)
        self.assertEqual(self.sizes, {name: 0})

    def test_a_worker_that_is_abandoned_is_not_called_again(self):
        self.put()
        self.uploads.abandon()
        self.wait()
        self.assertEqual(self.calls, 1)

    @mock.patch.object(uploads, "MOST_KEPT", 2)
    def test_the_oldest_of_too_many_go_sooner(self):
        for content in (b"a", b"b", b"c"):
            self.put(content)
            self.wait(SWEEP_SECONDS)
        self.assertEqual(list(self.sizes.values()), [0, 1, 1])

    def test_whoever_picks_up_a_prompt_empties_its_files_and_no_later_ones(self):
        name = self.put()
        self.uploads.hand_over()
        later, heir = self.put(), Uploads(self)
        heir.adopt({"1": node("LoadImage", image=name)}, manifest_of(b"photo"))
        self.result(heir.close())
        self.assertEqual(self.sizes, {name: 0, later: 5})


class Leaving(DriverCase):
    def test_a_worker_that_leaves_the_pool_keeps_no_upload(self):
        server = self.stand_in()
        self.begin([server])
        self.assertEqual(self.colors(self.invert(0)), [0xFFFFFF])
        (file,) = (server.folder / "input").rglob("*.png")
        self.assertTrue(file.read_bytes())
        self.begin([self.stand_in()])
        until(lambda: not file.read_bytes(), what="an empty file")
