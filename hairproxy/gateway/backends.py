"""The one place that picks between the local and the shared form of each seam."""

from typing import TYPE_CHECKING

from hairproxy.config.schema import Config
from hairproxy.jobs.record import Ledger
from hairproxy.jobs.sqlite import SqliteLedger
from hairproxy.runtime import Reactor
from hairproxy.storage.folder import Folder
from hairproxy.storage.store import Store

if TYPE_CHECKING:
    from hairproxy.fleet.member import Member


def fleet_member(reactor: Reactor, config: Config) -> "Member | None":
    if config.redis is None:
        return None
    from hairproxy.fleet.member import Member

    return Member(reactor, config)


def image_store(config: Config) -> Store:
    return _bucket(config, "annotations", Folder(config.static_dir, config.images.fsync))


def job_store(config: Config) -> Store:
    assert config.jobs is not None
    folder = Folder(config.jobs.dir, fsync=True, private=True)
    # Only a fleet needs its jobs' files where others can read them.
    return _bucket(config, "jobs", folder) if config.redis else folder


def job_ledger(reactor: Reactor, config: Config, member: "Member | None") -> Ledger:
    assert config.jobs is not None
    return member.ledger if member else SqliteLedger(reactor, config.jobs.dir)


def _bucket(config: Config, prefix: str, folder: Folder) -> Store:
    if config.images.s3 is None:
        return folder
    from hairproxy.storage.bucket import Bucket

    return Bucket(config.images.s3, prefix, folder)
