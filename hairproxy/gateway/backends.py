"""The one place that picks between the local and the shared form of each seam."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hairproxy.config.schema import Config
from hairproxy.exchange import Request
from hairproxy.feed import Feed
from hairproxy.forwarding.forwarder import Destination
from hairproxy.gateway.drainfile import DrainFile
from hairproxy.gateway.slotfile import FOLDER, SlotFile, own_folder
from hairproxy.jobs.record import Ledger
from hairproxy.jobs.sqlite import SqliteLedger
from hairproxy.runtime import Reactor, Threads
from hairproxy.scheduling.journal import LocalPermits
from hairproxy.scheduling.monitor import Probe
from hairproxy.scheduling.registry import Registry
from hairproxy.scheduling.slots import BY_OPERATOR
from hairproxy.scheduling.times import JobTimes
from hairproxy.scheduling.view import FleetView
from hairproxy.storage.folder import Folder
from hairproxy.storage.index import Index, SqliteIndex
from hairproxy.storage.store import Store
from hairproxy.usage.accounts import Accounts
from hairproxy.usage.sqlite import SqliteUsage

if TYPE_CHECKING:
    from hairproxy.fleet.link import RedisLink


class Deployment(Protocol):
    """What differs between a single instance and a member of a fleet."""

    registry: Registry
    feed: Feed

    @property
    def link(self) -> "RedisLink | None": ...

    @property
    def view(self) -> FleetView: ...

    @property
    def index(self) -> Index:
        """For what the gateway keeps about its workers."""

    def ledger(self) -> Ledger: ...

    def prepare(self) -> None:
        """Called once the config has been applied, and before any work is."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def refresh_view(self) -> None: ...

    async def set_drained(self, url: str, drained: bool) -> None: ...

    async def free_stuck(self, url: str) -> int: ...


class SingleInstance:
    link = None

    def __init__(self, reactor: Reactor, config: Config, probe: Probe) -> None:
        self.view = FleetView()
        self.feed = Feed()
        name = f"workers-{_apart(config)}.sqlite3"
        self.index = SqliteIndex(reactor, own_folder(config.static_dir) / name)
        self._reactor = reactor
        self._config = config
        self._times = JobTimes()
        self._file = SlotFile(Threads(reactor, "slots", 1), config.static_dir)
        drains = own_folder(config.static_dir) / f"drained-{_apart(config)}.json"
        self._drains = DrainFile(Threads(reactor, "drains", 1), drains)
        self._permits = LocalPermits(reactor, self._times, self._file.save)
        self.registry = Registry(reactor, self._permits, self._times, probe)

    def ledger(self) -> Ledger:
        assert self._config.jobs is not None
        return SqliteLedger(self._reactor, self._config.jobs.dir)

    def prepare(self) -> None:
        self.registry.set_drained(self._drains.read())
        self._permits.inherit(self._file.inherit(), self.registry.slots_at)
        if any(pool.capped for pool in self.registry.pools.values()):
            self._permits.save()

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        self._permits.stop()
        await self._file.flush()
        await self.index.close()

    async def refresh_view(self) -> None:
        pass

    async def set_drained(self, url: str, drained: bool) -> None:
        others = self.registry.drained - {url}
        self.registry.set_drained(others | {url} if drained else others)
        await self._drains.save(self.registry.drained)

    async def free_stuck(self, url: str) -> int:
        return self.registry.slots_at(url).free_stuck(BY_OPERATOR)


def deployment(reactor: Reactor, config: Config, probe: Probe) -> Deployment:
    if config.redis is None:
        return SingleInstance(reactor, config, probe)
    from hairproxy.fleet.member import Member

    return Member(reactor, config, probe)


def accounts(
    reactor: Reactor,
    config: Config,
    link: "RedisLink | None",
    find: Callable[[Request], Destination | None],
) -> Accounts:
    if link is None:
        return Accounts(reactor, find, SqliteUsage(reactor, lambda: _usage_places(config)), None)
    from hairproxy.fleet.usage import RedisUsage

    store = RedisUsage(link)
    shared = Accounts(reactor, find, store, store.share)
    link.changed.listen(lambda: shared.tabs.tell_again() if link.up else None)
    return shared


def _apart(config: Config) -> str:
    """Gateways in one working directory keep images apart, and the directory may be moved whole."""
    return hashlib.sha256(os.fsencode(os.path.relpath(config.static_dir))).hexdigest()[:12]


def _usage_places(config: Config) -> list[Path]:
    """Several, so that the usage is still found once the config has gained `jobs`."""
    folders = own_folder(config.static_dir), Path.cwd() / FOLDER, config.static_dir / FOLDER
    places = [folder / f"usage-{_apart(config)}.sqlite3" for folder in folders]
    return [config.jobs.dir / "usage.sqlite3", *places] if config.jobs else places


def image_store(config: Config) -> Store:
    return _bucket(config, "annotations", Folder(config.static_dir, config.images.fsync))


def job_store(config: Config) -> Store:
    assert config.jobs is not None
    folder = Folder(config.jobs.dir, fsync=True, private=True)
    # Only a fleet needs its jobs' files where others can read them.
    return _bucket(config, "jobs", folder) if config.redis else folder


def _bucket(config: Config, prefix: str, folder: Folder) -> Store:
    if config.images.s3 is None:
        return folder
    from hairproxy.storage.bucket import Bucket

    return Bucket(config.images.s3, prefix, folder)
