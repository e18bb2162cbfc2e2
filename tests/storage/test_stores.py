"""One contract, for the folder and for the bucket; and the clean-up."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from hairproxy.config.load import parse
from hairproxy.gateway.backends import image_store
from hairproxy.images.names import OURS, new_name
from hairproxy.storage.cleanup import sweep
from hairproxy.storage.folder import Folder
from tests.support.case import FolderCase
from tests.support.servers import S3


class StoreContract:
    def store(self, settings):
        config = {"workers": ["http://127.0.0.1:1"], "static_dir": str(self.folder / "images")}
        store = image_store(parse({**config, "images": settings}))
        store.prepare()
        return store

    def test_a_file_from_its_first_write_to_its_removal(self):
        store = self.store(self.settings())
        # Sizes on both sides of a block, of the direct-write threshold and of its buffer.
        sizes = ([1], [7, 200_001, 5], [4096 * 50], [100], [3_000_000, 2_500_001], [131_072])
        writes = [[os.urandom(size) for size in pieces] for pieces in sizes]
        whole, name = b"".join(map(b"".join, writes)), new_name(b"")
        mark = None
        for pieces in writes:
            mark = store.write(name, pieces, last=False, after=mark)
            self.assertIsNone(store.open(name))
        store.write(name, [], last=True, after=mark)
        stored = store.open(name)
        self.addCleanup(stored.close)
        self.assertTrue((stored.size, stored.read(0, stored.size)) == (len(whole), whole))
        self.assertEqual([(one.name, one.size) for one in store.entries()], [(name, len(whole))])
        store.write(partial := new_name(b""), [b"x"], last=False)
        store.remove(partial)
        self.assertEqual(sweep(store, OURS, time.time(), 60).files, 1)
        self.assertEqual(sweep(store, OURS, time.time() + 100, 60).removed, 1)
        store.remove(name)
        self.assertEqual((list(store.entries()), store.open(name)), ([], None))


class InAFolder(StoreContract, FolderCase):
    def settings(self):
        return {}


class InABucket(StoreContract, FolderCase):
    def settings(self):
        return {"s3": self.run_process(S3(self.folder)).settings}

    def test_a_wrong_secret_is_reported_by_its_code(self):
        store = self.store({"s3": {**self.settings()["s3"], "secret_key": "wrong"}})
        error = self.assertRaises(OSError, store.write, new_name(b""), [b"x"], True)
        self.assertRegex(str(error), ": PUT got 403 SignatureDoesNotMatch$")


class CleanUp(FolderCase):
    def make(self, *ages):
        names = [new_name(b"") for _ in ages]
        for name, age in zip(names, ages, strict=True):
            (self.folder / name).write_bytes(bytes(10))
            os.utime(self.folder / name, (0, 1e6 - age))
        return names

    def sweep(self, max_bytes=None):
        return sweep(Folder(self.folder, fsync=False), OURS, 1e6, 9000, max_bytes)

    def test_the_size_limit_takes_the_oldest_and_spares_the_young(self):
        names = self.make(9001, 5000, 2003, 2002, 2001, 700, 599, 0)
        for max_bytes, kept in ((None, 7), (70, 7), (45, 4), (1, 2)):
            self.assertEqual(self.sweep(max_bytes)[:2], (kept, kept * 10))
            self.assertEqual(set(os.listdir(self.folder)), set(names[-kept:]))

    def test_a_file_that_cannot_be_removed_does_not_save_the_others(self):
        self.make(*[10_000] * 3)
        store = Folder(self.folder, fsync=False)
        stuck, remove = next(store.entries()).name, store.remove
        store.remove = lambda name: os.rmdir(self.folder) if name == stuck else remove(name)
        self.assertEqual(sweep(store, OURS, 1e6, 9000), (1, 10, 2))
        self.assertEqual(os.listdir(self.folder), [stuck])

    def test_several_cleaners_at_once(self):
        self.make(*[10_000] * 2000)
        kept = self.make(*[100] * 10)
        with ThreadPoolExecutor(4) as threads:
            self.assertEqual({usage.files for usage in threads.map(self.sweep, [None] * 4)}, {10})
        self.assertEqual(set(os.listdir(self.folder)), set(kept))
