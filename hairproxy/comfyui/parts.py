"""All that a gateway needs for ComfyUI. Only one with such an upstream loads it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from hairproxy.comfyui.driver import ComfyWorkers
from hairproxy.comfyui.endpoint import fill_workflow
from hairproxy.comfyui.server import PooledServer
from hairproxy.comfyui.workflow import SavedWorkflow, load_workflows
from hairproxy.config.schema import Config
from hairproxy.exchange import Handler
from hairproxy.feed import Feed
from hairproxy.images.store import ImageStore
from hairproxy.jobs.api import JobApi
from hairproxy.runtime import Reactor, Threads
from hairproxy.spool import Spool

if TYPE_CHECKING:
    from hairproxy.fleet.link import RedisLink

__all__ = ["ComfyParts", "SavedWorkflow", "load_workflows"]


class ComfyParts:
    def __init__(
        self,
        reactor: Reactor,
        config: Callable[[], Config],
        jobs: JobApi | None,
        feed: Feed,
        images: ImageStore,
        uploads: Spool,
        replies: Spool,
        threads: Threads,
        redis_link: "RedisLink | None",
    ) -> None:
        self._uploads = uploads
        self._threads = threads
        self.workers = ComfyWorkers(config, feed, images, replies)
        self.server: PooledServer | None = None
        if jobs is not None:
            self.server = PooledServer(
                reactor, config, jobs, feed, images, uploads, threads, redis_link
            )

    def start(self) -> None:
        if self.server is not None:
            self.server.start()

    def endpoint(self, workflow: SavedWorkflow, following: Handler) -> Handler:
        return fill_workflow(workflow, self._uploads, self._threads, following)

    async def stop(self) -> None:
        await self.workers.stop()
        if self.server is not None:
            await self.server.stop()
