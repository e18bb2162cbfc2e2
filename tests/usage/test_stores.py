"""What SQLite and Redis must both do with usage."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from twisted.internet import reactor
from twisted.internet.task import deferLater
from twisted.trial.unittest import TestCase

from hairproxy.config.load import parse
from hairproxy.errors import GatewayError
from hairproxy.fleet import usage as shared
from hairproxy.fleet.link import RedisLink
from hairproxy.gateway import backends
from hairproxy.usage import sqlite
from hairproxy.usage.rows import KEPT_DAYS, Batch, Row, day_of
from hairproxy.usage.tab import Load
from hairproxy.usage.tabs import Statement
from tests.support.servers import Redis

TODAY = day_of(time.time())


def row(caller, times=1):
    return Row(caller, "/r", times, 0.25 * times, 2 * times)


class Rules:
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hairproxy-"))
        self.addCleanup(shutil.rmtree, self.folder)

    async def test_a_batch_counts_once_however_often_it_is_sent(self):
        store, odd = await self.store(), 'a",\0\n\U0001f600]'
        for number in (0, 0, 1, 0):
            await store.add(Batch(number, TODAY, [row(odd), row("a")], {}))
        self.assertEqual(await store.read(TODAY, None), [row("a", 2), row(odd, 2)])
        self.assertEqual(await store.read(TODAY, "a"), [row("a", 2)])

    async def test_a_full_day_sums_new_users_but_no_client(self):
        self.patch(self.module, "MAX_DAY_ROWS", 2)
        store = await self.store()
        names = ["user:1", "user:2", "user:3", "user:4", "user:1", "acme"]
        await store.add(Batch(0, TODAY, list(map(row, names)), {}))
        expected = [row("acme"), row("other users", 2), row("user:1", 2), row("user:2")]
        self.assertEqual(await store.read(TODAY, None), expected)

    async def test_old_days_go(self):
        store, days = await self.store(), [TODAY - KEPT_DAYS - 2, TODAY - KEPT_DAYS + 1, TODAY]
        for number, day in enumerate(days):
            await store.add(Batch(number, day, [row("a")], {}))
        self.assertEqual([len(await store.read(day, None)) for day in days], [0, 1, 1])

    async def test_two_processes_add_up(self):
        for store in (await self.store(), await self.store()):
            await store.add(Batch(0, TODAY, [row("a")], {}))
        self.assertEqual(await store.read(TODAY, None), [row("a", 2)])


class OnSqlite(Rules, TestCase):
    module = sqlite

    async def store(self, *names):
        places = [self.folder / name for name in names or ["usage"]]
        store = sqlite.SqliteUsage(reactor, lambda: places)
        self.addCleanup(store.close)
        return store

    async def test_a_file_in_an_earlier_place_is_still_used(self):
        await (await self.store("old")).add(Batch(0, TODAY, [], {"127.0.0.1": 2}))
        self.assertEqual((await self.store("new", "old")).spent(TODAY), {"127.0.0.1": 2})

    async def test_gateways_in_one_directory_keep_apart_even_if_it_is_read_only(self):
        self.patch(os, "access", lambda *_: False)
        with contextlib.chdir(self.folder):
            for name in ("a", "b"):
                config = parse({"workers": ["http://127.0.0.1:1"], "static_dir": name})
                store = backends.accounts(reactor, config, None, None).meter.store
                self.addCleanup(store.close)
                await store.add(Batch(0, TODAY, [row(name)], {}))
                self.assertEqual(await store.read(TODAY, None), [row(name)])
        self.assertEqual(sorted(one.name for one in self.folder.iterdir()), ["a", "b"])

    async def test_a_damaged_file_is_an_error_and_is_left_alone(self):
        (self.folder / "usage").write_text("not a database" * 100)
        store = await self.store()
        self.assertEqual(store.spent(TODAY), {})
        with self.assertRaises(GatewayError):
            await store.add(Batch(0, TODAY, [row("a")], {}))


class OnRedis(Rules, TestCase):
    module, redis = shared, None

    async def store(self):
        if self.redis is None:
            self.redis = Redis(self.folder).start()
            self.addCleanup(self.redis.kill)
        self.link = RedisLink(
            reactor, parse({"workers": ["http://127.0.0.1:1"], "redis": self.redis.url})
        )
        self.addCleanup(deferLater, reactor, 0.01)
        self.addCleanup(self.link.stop)
        await self.link.connect()
        return shared.RedisUsage(self.link)

    async def test_a_tab_is_billed_once_and_only_the_living_have_work_open(self):
        other, its_name = await self.store(), self.link.instance
        for tab, billed in ((0, 1), (0, 1), (0, 3), (1, 2)):
            await other.share(TODAY, [Statement("a", tab, billed, Load(2, 1.5, 1))])
        store, asking = await self.store(), [Statement("a", 0, 0, Load(1))]
        self.assertEqual(await store.share(TODAY, asking), [(5, Load())])
        self.redis.ask("SET", f"hairproxy:alive:{its_name}", "1")
        self.assertEqual(await store.share(TODAY, asking), [(5, Load(2, 1.5, 1))])
