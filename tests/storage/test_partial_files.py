"""A write fails if anything else has touched the file since its first byte."""

import os
import shutil
import time
from unittest import mock

from hairproxy.images.names import OURS, new_name
from hairproxy.storage.cleanup import sweep
from hairproxy.storage.folder import Folder
from hairproxy.storage.store import partial_name
from tests.storage.test_bucket import BucketCase
from tests.support.case import FolderCase

PIECE = os.urandom(300_001)


def replace_folder(path):
    shutil.rmtree(path.parent)
    path.parent.mkdir()


def replace_file(path):
    path.with_name("other").write_bytes(bytes(path.stat().st_size))
    path.with_name("other").rename(path)


def overwrite(path):
    time.sleep(0.02)  # A file's times move in ticks.
    path.write_bytes(bytes(path.stat().st_size))


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


MISHAPS = [
    os.unlink,
    replace_folder,
    replace_file,
    replace_with_pipe,
    overwrite,
    lambda path: os.truncate(path, 0),
    lambda path: os.truncate(path, 4096),
    lambda path: os.truncate(path, 10_000_000),
    lambda path: sweep(Folder(path.parent, False), OURS, time.time() + 9000, 0),
]


class Mishaps:
    def test_between_two_writes(self):
        for mishap in MISHAPS:
            store, name = self.store(), new_name(b"")
            mark = store.write(name, [PIECE], False)
            mishap(self.folder / partial_name(name))
            self.assertRaises(OSError, store.write, name, [PIECE], True, mark)
            self.assertIsNone(store.open(name))

    def test_shortened_in_the_middle_of_a_write(self):
        store, name, write = self.store(), new_name(b""), os.write
        mark = store.write(name, [PIECE], False)

        def shorten_first(descriptor, data):
            os.ftruncate(descriptor, 4096)
            return write(descriptor, data)

        with mock.patch.object(os, "write", shorten_first):
            self.assertRaises(OSError, store.write, name, [PIECE], True, mark)


class InAFolder(Mishaps, FolderCase):
    def store(self):
        return Folder(self.folder, fsync=True)

    def test_during_the_last_sync(self):
        for mishap in MISHAPS:
            store, name = self.store(), new_name(b"")
            with (
                mock.patch.object(store, "_sync_folder_soon"),
                mock.patch.object(os, "fsync", lambda _: mishap(self.folder / name)),  # noqa: B023
            ):
                self.assertRaises(OSError, store.write, name, [PIECE], True)


class InABucket(Mishaps, BucketCase):
    def store(self):
        return self.bucket()

    def test_shortened_during_the_upload(self):
        name = new_name(b"")
        self.s3.on_put = lambda: os.truncate(self.folder / partial_name(name), 6_000_000)
        self.assertRaises(OSError, self.store().write, name, [PIECE] * 60, True)
