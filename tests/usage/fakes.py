"""Accounts on a fake clock, whose time is also the time of day."""

from types import SimpleNamespace

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from hairproxy.config.load import parse
from hairproxy.errors import Cause, GatewayError
from hairproxy.usage.accounts import Accounts


class Store:
    away = False

    def __init__(self):
        self.sent, self.rows = [], []

    async def add(self, batch):
        self.sent.append(batch)
        if self.away:
            raise GatewayError(Cause.STORAGE, "away")
        self.rows += batch.rows

    async def read(self, day, caller):
        return self.rows


def accounts_with(usual=None, **settings):
    config = parse({"workers": ["http://127.0.0.1:1"], **settings})
    pool = SimpleNamespace(settings=config.upstreams["default"], usual_seconds=lambda _: usual)
    clock, destination = Clock(), SimpleNamespace(pool=pool, slot=True)
    accounts = Accounts(clock, lambda _: destination, Store(), None, clock.seconds)
    accounts.configure(config)
    return accounts, pool


def finished(coroutine):
    results = []
    Deferred.fromCoroutine(coroutine).addBoth(results.append)
    return results[0]
