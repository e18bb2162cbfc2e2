"""Workers that are ComfyUI servers. Each request's upload is a bundle, which `Run` runs."""

import contextlib
import hashlib
import os
from collections.abc import Awaitable, Callable, Iterable
from weakref import WeakSet

from hairproxy.cancellation import Reason
from hairproxy.comfyui.run import Run, Services
from hairproxy.comfyui.workerapi import WorkerApi
from hairproxy.comfyui.workerlink import Found, WorkerLink
from hairproxy.config.schema import Config
from hairproxy.drivers.access import Access
from hairproxy.drivers.run import RunListener
from hairproxy.exchange import Answer, Exchange
from hairproxy.feed import Feed
from hairproxy.http.failures import CallFailed
from hairproxy.images.names import uuid_from
from hairproxy.images.store import ImageStore
from hairproxy.runtime import gather, spawn
from hairproxy.scheduling.pool import Pool
from hairproxy.scheduling.worker import Worker
from hairproxy.spool import Spool


def prompt_id_of(job_id: str | None) -> str:
    """A job's id opens its result, so workers get only a hash of it."""
    if job_id is None:
        return uuid_from(os.urandom(16), "4")
    return uuid_from(hashlib.sha256(b"prompt " + job_id.encode()).digest()[:16], "4")


class ComfyWorkers:
    """Lives as long as the gateway, so that sockets outlast a reload."""

    def __init__(
        self,
        config: Callable[[], Config],
        feed: Feed,
        images: ImageStore,
        replies: Spool,
    ) -> None:
        self.services = Services(config, feed, images, replies)
        # Adopted jobs whose prompt a worker has.
        self.located: WeakSet[Exchange] = WeakSet()
        self._links: dict[str, WorkerLink] = {}

    def configure(self, pools: Iterable[tuple[Access, Pool]]) -> None:
        apis = {
            worker.url: WorkerApi(access, worker.url)
            for access, pool in pools
            if access.settings.comfyui
            for worker in pool.workers
        }
        for url in self._links.keys() - apis.keys():
            link = self._links.pop(url)
            link.socket.retire()
            if any(str(one.url) == url for one in link.uploads.api.access.settings.workers):
                spawn(link.empty_uploads())
            else:
                # It had joined, and its name is no longer held to the address that was checked.
                link.uploads.abandon()
        for api in apis.values():
            link = self.link(api)
            link.socket.api = link.uploads.api = api

    def link(self, api: WorkerApi) -> WorkerLink:
        if api.url not in self._links:
            self._links[api.url] = WorkerLink(api)
        return self._links[api.url]

    def driver(self, access: Access) -> "ComfyDriver":
        return ComfyDriver(self, access)

    async def stop(self) -> None:
        for link in self._links.values():
            link.socket.close()
        await gather(*(link.empty_uploads() for link in self._links.values()))


class ComfyDriver:
    def __init__(self, workers: ComfyWorkers, access: Access) -> None:
        self._workers = workers
        self._access = access

    def send_ahead(self, exchange: Exchange, worker: Worker) -> None:
        """Each run uploads the next one's files itself."""

    async def locate(self, exchange: Exchange, workers: list[Worker]) -> Worker | None:
        prompt_id, adopted = prompt_id_of(exchange.job_id), exchange.record.started
        apis = [WorkerApi(self._access, worker.url) for worker in workers]
        found = await gather(*(self._workers.link(api).find(prompt_id, adopted) for api in apis))
        if not any(found):
            return None
        best = found.index(max(found))
        self._workers.located.add(exchange)
        if found[best] is Found.QUEUED:
            _stop_if_cancelled(exchange, apis[best], prompt_id)
        return workers[best]

    def run(
        self, exchange: Exchange, worker: Worker, listener: RunListener, stored: bool
    ) -> Awaitable[Answer]:
        workers, api = self._workers, WorkerApi(self._access, worker.url)
        prompt_id = prompt_id_of(exchange.job_id)
        again = exchange.job_id is not None and exchange.record.attempts > 1
        run = Run(workers.services, api, workers.link(api), exchange, prompt_id, listener)
        return run.answer(may_be_there=again or exchange in workers.located)


def _stop_if_cancelled(exchange: Exchange, api: WorkerApi, prompt_id: str) -> None:
    """An adopted job's prompt runs while the job still waits for the slot."""
    cancellation = exchange.cancellation

    async def stop() -> None:
        if cancellation.reason is Reason.JOB_CANCELLED:
            with contextlib.suppress(CallFailed):
                await api.stop(prompt_id)

    cancellation.listen(lambda: spawn(stop()))
    spawn(stop())
