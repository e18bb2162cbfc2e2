"""Both indexes, held to the same behaviour."""

import shutil
import tempfile
from pathlib import Path

from twisted.internet import reactor
from twisted.internet.task import deferLater
from twisted.trial.unittest import TestCase

from hairproxy.config.schema import Config
from hairproxy.config.values import Secret
from hairproxy.errors import Cause, GatewayError
from hairproxy.fleet.index import RedisIndex
from hairproxy.fleet.link import RedisLink
from hairproxy.storage.index import SqliteIndex
from tests.support.servers import Redis


class IndexTests:
    def make_folder(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hairproxy-"))
        self.addCleanup(shutil.rmtree, self.folder)

    async def test_put_returns_what_it_replaced(self):
        self.assertIsNone(await self.index.put("s", "é a", b"\0\xff", 60))
        self.assertEqual(await self.index.put("s", "é a", b"007", 60), b"\0\xff")
        self.assertEqual(await self.index.get("s", "é a"), b"007")

    async def test_a_taken_name_can_be_left_alone(self):
        await self.index.put("s", "a", b"first", 60, replace=False)
        self.assertEqual(await self.index.put("s", "a", b"second", 60, replace=False), b"first")
        self.assertEqual(await self.index.get("s", "a"), b"first")

    async def test_shelves_are_apart(self):
        for shelf, name in ("sa", "sb", "ta"):
            await self.index.put(shelf, name, (shelf + name).encode(), 60)
        self.assertEqual(sorted(await self.index.values("s")), [b"sa", b"sb"])
        self.assertIsNone(await self.index.get("t", "b"))

    async def test_removal_spares_a_record_that_was_replaced(self):
        await self.index.put("s", "a", b"old", 60)
        await self.index.put("s", "b", b"new", 60)
        await self.index.remove("s", [("a", b"old"), ("b", b"old")])
        self.assertEqual(await self.index.values("s"), [b"new"])

    async def test_each_record_expires_at_its_own_time(self):
        await self.index.put("s", "long", b"long", 60)
        await self.index.put("s", "short", b"short", 0.01)
        await deferLater(reactor, 0.03)
        self.assertEqual(await self.index.values("s"), [b"long"])

    async def test_what_has_expired_takes_no_space(self):
        await self.index.put("s", "a", b"a", 0.01)
        await deferLater(reactor, 0.03)
        await self.index.tidy()
        self.assertEqual(await self.stored(), [])


class InSqlite(IndexTests, TestCase):
    def setUp(self):
        self.make_folder()
        self.path = self.folder / "index.sqlite3"
        self.index = self.open()

    def open(self, **options):
        index = SqliteIndex(reactor, self.path, **options)
        self.addCleanup(index.close)
        return index

    def stored(self):
        return self.open(wall_clock=lambda: 0).values("s")

    async def test_only_a_put_makes_the_file_and_it_is_private(self):
        await self.index.values("s")
        await self.index.remove("s", [("a", b"a")])
        await self.index.tidy()
        self.assertFalse(self.path.exists())
        await self.index.put("s", "a", b"a", 60)
        self.assertEqual({one.stat().st_mode & 0o777 for one in self.folder.iterdir()}, {0o600})

    async def test_a_damaged_file_is_a_storage_error(self):
        self.path.write_bytes(b"not a database" * 100)
        with self.assertRaises(GatewayError) as raised:
            await self.index.get("s", "a")
        self.assertIs(raised.exception.cause, Cause.STORAGE)


class InRedis(IndexTests, TestCase):
    async def setUp(self):
        self.make_folder()
        self.redis = Redis(self.folder).start()
        self.addCleanup(self.redis.kill)
        config = Config(redis=Secret(self.redis.url), upstreams={}, unrouted_numeric=False)
        link = RedisLink(reactor, config)
        await link.connect()
        self.addCleanup(deferLater, reactor, 0.01)
        self.addCleanup(link.stop)
        self.index = RedisIndex(link)

    async def stored(self):
        return self.redis.ask("KEYS", "*shelf*").split()

    async def test_a_full_redis_takes_nothing_new_but_gives_and_removes(self):
        await self.index.put("s", "a", b"a", 60)
        self.redis.ask("CONFIG", "SET", "maxmemory", "1")
        with self.assertRaises(GatewayError) as raised:
            await self.index.put("s", "b", b"b", 60)
        self.assertIs(raised.exception.cause, Cause.STORAGE)
        self.assertEqual(await self.index.values("s"), [b"a"])
        await self.index.remove("s", [("a", b"a")])
        self.assertEqual(await self.stored(), [])
