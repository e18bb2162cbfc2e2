"""The queue of variants, their settings, and their clean-up."""

import os
import time
from unittest import mock

from twisted.internet import reactor
from twisted.internet.defer import Deferred, DeferredList
from twisted.trial.unittest import SynchronousTestCase, TestCase

from hairproxy.config import checks
from hairproxy.config.load import parse
from hairproxy.config.schema import Variant
from hairproxy.config.values import ConfigError
from hairproxy.errors import Cause, GatewayError
from hairproxy.images import names, variants
from hairproxy.images.converter import Converter
from hairproxy.storage.asyncstore import AsyncStore
from hairproxy.storage.cleanup import sweep
from hairproxy.storage.folder import Folder
from hairproxy.storage.store import unique_partial_name
from tests.support.case import FolderCase
from tests.support.pictures import noise, saved
from tests.support.workers import PNG

SUFFIX = names.variant_suffix("0" * 64, "webp")


class Settings(SynchronousTestCase):
    def parse(self, name):
        return parse({"workers": ["http://127.0.0.1:1"], "images": {"variants": {name: {}}}})

    def test_a_name_must_fit_in_a_url(self):
        self.parse("thumb_1.5-x")
        for name in ("", "a b", "a&b", "é", "a\n", "a" * 65):
            self.assertIn("goes in URLs", str(self.assertRaises(ConfigError, self.parse, name)))

    def test_the_missing_extra_is_named(self):
        self.patch(checks, "find_spec", lambda _: None)
        error = self.assertRaises(ConfigError, self.parse, "thumb")
        self.assertIn("pip install 'hairproxy[variants]'", str(error))


class Remembering(SynchronousTestCase):
    def test_a_failure_is_forgotten_in_time(self):
        (failures := variants.Failures()).add("a", "why", 0)
        self.assertEqual(failures.reason("a", variants.FAILURE_SECONDS - 1), "why")
        self.assertIsNone(failures.reason("a", variants.FAILURE_SECONDS))

    def test_the_oldest_makes_room(self):
        failures = variants.Failures()
        for number in range(variants.FAILURES_KEPT + 1):
            failures.add(str(number), "why", 0)
        self.assertEqual([failures.reason(name, 0) for name in "01"], [None, "why"])


class Making(FolderCase, TestCase):
    def setUp(self):
        super().setUp()
        self.store, self.sizes = Folder(self.folder, fsync=True), []
        self.variants = variants.Variants(
            reactor, AsyncStore(reactor, self.store, "images"), self.sizes.append
        )
        self.variants.start()
        self.addCleanup(lambda: [one.close() for one in self.variants._converters])
        self.variants.configure({"thumb": Variant(width=16)})
        self.convert = mock.create_autospec(Converter.convert, side_effect=Converter.convert)
        self.patch(Converter, "convert", self.convert)

    def image(self, content=None):
        (self.folder / (name := names.new_name(PNG))).write_bytes(content or saved(noise()))
        return name

    async def ask(self, *originals):
        """All at once. Return the size of each variant, or the cause of its error."""

        async def one(original):
            try:
                _, body = await self.variants.open(original, "thumb")
            except GatewayError as error:
                return error.cause
            body.close()
            return body.length

        asked = [Deferred.fromCoroutine(one(original)) for original in originals]
        return [result for _, result in await DeferredList(asked, fireOnOneErrback=True)]

    async def test_it_is_made_once_however_many_ask(self):
        sizes = await self.ask(*[self.image()] * 200)
        self.assertEqual((self.convert.call_count, self.sizes), (1, list(set(sizes))))

    async def test_a_broken_picture_is_tried_once(self):
        broken = self.image(PNG)
        for _ in range(2):
            self.assertEqual(await self.ask(broken, broken), [Cause.BAD_REQUEST] * 2)
        self.assertEqual(self.convert.call_count, 1)

    async def test_the_queue_has_a_bound(self):
        self.patch(variants, "MAX_WAITING", 2)
        images = [self.image() for _ in range(5)]
        self.assertEqual((await self.ask(*images)).count(Cause.OVERLOADED), 3)
        self.assertNotIn(Cause.OVERLOADED, [(await self.ask(one))[0] for one in images])

    async def test_what_has_waited_too_long_is_not_made(self):
        self.patch(variants, "WAIT_SECONDS", 0)
        self.assertEqual(await self.ask(self.image()), [Cause.OVERLOADED])
        await self.variants._threads.run(time.sleep, 0)
        self.assertEqual(self.convert.call_count, 0)

    async def test_a_failed_write_leaves_nothing_and_is_tried_again(self):
        name = self.image()
        with mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left on device")):
            self.assertEqual(await self.ask(name), [Cause.STORAGE])
        self.assertEqual(os.listdir(self.folder), [name])
        self.assertEqual(await self.ask(name), self.sizes)


class CleanUp(FolderCase):
    def make(self, name, age):
        (self.folder / name).write_bytes(bytes(10))
        os.utime(self.folder / name, (0, 1e6 - age))
        return name

    def pair(self, age):
        """An image, and a variant of it that has just been made."""
        return {name := self.make(names.new_name(PNG), age), self.make(name + SUFFIX, 0)}

    def assertKept(self, kept, max_bytes=None):
        store = Folder(self.folder, fsync=False)
        usage = sweep(store, names.OURS, 1e6, 9000, max_bytes, derived=names.VARIANT)
        self.assertEqual((set(os.listdir(self.folder)), usage.bytes), (kept, len(kept) * 10))

    def test_a_variant_is_as_old_as_its_original(self):
        for _ in range(20):  # A folder lists them in any order.
            self.pair(9001)
        self.assertKept(self.pair(8999))

    def test_the_size_limit_counts_them_and_takes_both(self):
        for age in range(5000, 7000, 100):
            self.pair(age)
        kept = self.pair(2001) | self.pair(0)
        self.pair(2002)
        self.assertKept(kept, 40)

    def test_the_size_limit_takes_a_variant_before_its_original(self):
        self.assertKept({min(self.pair(2000))}, 10)

    def test_one_whose_original_is_gone(self):
        self.make(names.new_name(PNG) + SUFFIX, 0)
        self.assertKept(set())

    def test_those_of_another_gateways_file_have_their_own_age(self):
        name = self.make(names.uuid_from(os.urandom(16), "4") + ".png", 99_999)
        self.make(name + SUFFIX, 9001)
        young = self.make(name + names.variant_suffix("1" * 64, "png"), 0)
        sweep(Folder(self.folder, fsync=False), names.OURS, 1e6, 9000, derived=names.VARIANT)
        self.assertEqual(set(os.listdir(self.folder)), {name, young})

    def test_one_that_a_crash_left_half_written(self):
        self.make(unique_partial_name(names.new_name(PNG) + SUFFIX), 4000)
        self.assertKept(set())
