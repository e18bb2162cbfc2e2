"""A pool of workers as one ComfyUI, which each caller seems to have to itself.

No request is forwarded. Prompts become jobs, and the rest is answered from the gateway's records.
"""

import contextlib
import posixpath
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec

from hairproxy import forms
from hairproxy.comfyui.pooled.audience import Audience
from hairproxy.comfyui.pooled.calls import Call, paths_meant
from hairproxy.comfyui.pooled.catalog import Catalog
from hairproxy.comfyui.pooled.files import UPLOAD_FILES, Files, Place
from hairproxy.comfyui.pooled.nodes import by_role
from hairproxy.comfyui.pooled.owner import Owner
from hairproxy.comfyui.pooled.prompts import PROMPT_FILES, Prompts
from hairproxy.comfyui.pooled.queue import Queue
from hairproxy.comfyui.pooled.socket import Backlogs, Socket, switch_protocols
from hairproxy.comfyui.pooled.submitting import Room, Submitter
from hairproxy.config.schema import Config, Route
from hairproxy.drivers.access import Access
from hairproxy.errors import Cause, GatewayError, wrong_method
from hairproxy.exchange import Exchange, Handler, Reply
from hairproxy.feed import Feed
from hairproxy.images.media import CONTENT_TYPES
from hairproxy.images.store import ImageStore
from hairproxy.jobs.api import JobApi
from hairproxy.longjson import long_json
from hairproxy.runtime import Reactor, Threads, Timer
from hairproxy.scheduling.pool import Pool
from hairproxy.spool import Spool
from hairproxy.storage.cleanup import sweep
from hairproxy.storage.index import Index, SqliteIndex
from hairproxy.storage.ranges import narrow

if TYPE_CHECKING:
    from hairproxy.fleet.link import RedisLink

SWEEP_SECONDS = 600
# How old a worker's answer may be.
NODES_SECONDS, STATS_SECONDS = 30, 1

_PATH = re.compile(r"(/(?:history|object_info)/)([^/]+)|(.*)", re.DOTALL)

Answer = Callable[[Call], Awaitable[Reply]]


class PooledServer:
    """Lives as long as the gateway, whenever jobs are on."""

    def __init__(
        self,
        reactor: Reactor,
        config: Callable[[], Config],
        jobs: JobApi,
        feed: Feed,
        images: ImageStore,
        uploads: Spool,
        threads: Threads,
        redis_link: "RedisLink | None",
    ) -> None:
        self._reactor = reactor
        self._config = config
        self._jobs = jobs
        self._feed = feed
        self._threads = threads
        # The gateway's threads also sweep and reload, which no prompt should wait for.
        self._parsers = parsers = Threads(reactor, "comfyui-server", 3)
        self._index = _index(reactor, jobs, redis_link)
        self._prompts = prompts = Prompts(self._index, jobs.runner)
        self._files = Files(self._index, jobs.runner, images.files, parsers)
        self._catalogs: dict[str, Catalog] = {}
        self._audiences: dict[Owner, Audience] = {}
        self._backlogs = Backlogs()
        self._sweeper = Timer(reactor, self._sweep)
        submitter = Submitter(jobs, prompts, self._files, feed, uploads, parsers, Room(reactor))
        queue = Queue(jobs, prompts, feed)
        self._paths: dict[str, dict[bytes, Answer]] = {
            "/prompt": {b"GET": queue.length, b"POST": submitter.submit},
            "/queue": {b"GET": queue.show, b"POST": queue.delete},
            "/history": {b"GET": queue.history, b"POST": queue.delete_history},
            "/history/": {b"GET": queue.history_of_one},
            "/interrupt": {b"POST": queue.interrupt},
            "/ws": {b"GET": self._connect},
            "/view": {b"GET": self._view},
            "/upload/image": {b"POST": self._upload},
            "/object_info": {b"GET": self._object_info},
            "/object_info/": {b"GET": self._object_info},
            "/system_stats": {b"GET": self._system_stats},
        }
        jobs.runner.ledger.reconnected.listen(self._reconnected)

    def start(self) -> None:
        if not self._sweeper.running:
            self._sweeper.start(SWEEP_SECONDS)

    async def stop(self) -> None:
        self._sweeper.stop()
        await self._index.close()

    def handler(self, route: Route, stripped: bytes, pool: Pool, access: Access) -> Handler:
        """The end of the route's chain."""
        catalog = self._catalogs.get(pool.name)
        if catalog is None or catalog.access.settings.workers != access.settings.workers:
            catalog = self._catalogs[pool.name] = Catalog(pool, access, self._parsers)
        catalog.pool, catalog.access = pool, access

        def handle(exchange: Exchange) -> Awaitable[Reply]:
            request = exchange.request
            exchange.record.upstream = pool.name
            for path in paths_meant(request.path, request.route, bool(stripped)):
                found = _PATH.fullmatch(path)
                if found and (answers := self._paths.get(found[1] or found[3])):
                    answer = answers.get(b"GET" if request.method == b"HEAD" else request.method)
                    if answer is None:
                        raise wrong_method(answers)
                    return answer(Call(exchange, catalog, found[2] or ""))
            raise GatewayError(Cause.NOT_FOUND, "this part of ComfyUI's API is not served")

        return handle

    async def _connect(self, call: Call) -> Reply:
        owner, client_id = call.owner, call.query.get("clientId") or uuid.uuid4().hex
        listing = await self._prompts.listing(owner)

        def connect() -> Socket:
            if owner not in self._audiences:
                self._audiences[owner] = Audience(
                    owner, self._prompts, self._jobs, self._feed, lambda: self._audiences.pop(owner)
                )
            idle_seconds = self._config().limits.tunnel_idle_seconds
            socket = Socket(self._reactor, self._backlogs, idle_seconds)
            self._audiences[owner].join(socket, client_id, listing)
            return socket

        return switch_protocols(call.exchange, connect)

    def _reconnected(self) -> None:
        for audience in list(self._audiences.values()):
            audience.look_again()

    async def _view(self, call: Call) -> Reply:
        query = {"type": "output", "subfolder": "", "filename": "", "channel": "rgba"} | call.query
        if query["channel"] != "rgba":
            raise GatewayError(Cause.BAD_REQUEST, "files are served whole, with all their channels")
        place = Place.annotated(query["type"], query["subfolder"], query["filename"])
        body = await self._files.open(call.owner, place) if place else None
        if place is None or body is None:
            raise GatewayError(Cause.NOT_FOUND, "you have no such file")
        name = posixpath.basename(place.path)
        kind = CONTENT_TYPES.get(name.rpartition(".")[2].lower(), "application/octet-stream")
        headers = [
            (b"Content-Type", kind.encode()),
            (b"Content-Disposition", b'filename="%b"' % quote(name, " ()").encode()),
            (b"X-Content-Type-Options", b"nosniff"),
            # One URL is another file for each caller, and after each upload.
            (b"Cache-Control", b"no-store"),
            (b"Accept-Ranges", b"bytes"),
        ]
        fields = call.exchange.fields
        if b"if-range" not in fields and (part := narrow(body, fields.get(b"range", b""))):
            return Reply(206, [*headers, (b"Content-Range", part)], body)
        return Reply(200, headers, body)

    async def _upload(self, call: Call) -> Reply:
        body, kind = call.exchange.upload, call.exchange.fields.get(b"content-type", b"")
        found = await forms.read_parts(body, kind, self._parsers) if body else []
        parts = {part.name: part for part in reversed(found)}
        image = parts.get("image")
        if body is None or image is None or not image.filename:
            raise forms.bad_field("image", "must be a file with a name")
        folder, subfolder, overwrite = [
            await parts[name].text(body) if name in parts else ""
            for name in ("type", "subfolder", "overwrite")
        ]
        place = Place.of(folder or "input", subfolder, image.filename)
        if place is None:
            raise GatewayError(Cause.BAD_REQUEST, "the file's name, subfolder or type is unusable")
        place = await self._files.add(call.owner, place, image, body, overwrite in ("true", "1"))
        subfolder, name = posixpath.split(place.path)
        return Reply.json({"name": name, "subfolder": subfolder, "type": place.folder})

    async def _object_info(self, call: Call) -> Reply:
        types = await call.catalog.nodes.get(NODES_SECONDS, waits=False)
        places = [upload.place for upload in await self._files.uploads(call.owner)]
        own = by_role([place.path for place in places if place.folder == "input"])
        names = [name for name in types if call.argument in ("", name)]

        async def pieces() -> AsyncIterator[bytes]:
            yield b"{"
            for number, name in enumerate(names):
                yield b"," * bool(number) + msgspec.json.encode(name) + b":"
                for piece in types[name].text(own):
                    yield piece
            yield b"}"

        return long_json(pieces())

    async def _system_stats(self, call: Call) -> Reply:
        return Reply.json(await call.catalog.stats.get(STATS_SECONDS))

    async def _sweep(self) -> None:
        """Remove what has expired, and the files of records that were never written."""
        if not self._catalogs:
            return
        store, settings = self._jobs.runner.files.store, self._jobs.runner.settings
        for names, age in (
            (UPLOAD_FILES, settings.keep_seconds),
            (PROMPT_FILES, settings.wait_seconds + settings.keep_seconds),
        ):
            most = self._config().limits.upload_total_bytes
            try:
                await self._threads.run(
                    sweep, store.store, names, time.time(), age, most, self._stopping
                )
            except OSError as error:
                store.error(error)
        with contextlib.suppress(GatewayError):
            await self._index.tidy()

    def _stopping(self) -> bool:
        return self._jobs.runner.stopping


def submits(exchange: Exchange, stripped: bytes) -> bool:
    """Whether it asks for GPU work, which no other call does."""
    request = exchange.request
    if request.method != b"POST":
        return False
    return "/prompt" in paths_meant(request.path, request.route, bool(stripped))


def _index(reactor: Reactor, jobs: JobApi, link: "RedisLink | None") -> Index:
    if link is None:
        return SqliteIndex(reactor, jobs.runner.settings.dir / "comfyui.sqlite3")
    from hairproxy.fleet.index import RedisIndex

    return RedisIndex(link)
