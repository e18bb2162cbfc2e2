"""The connections to Redis: one for scripts and one for news. No call on them can hang."""

import contextlib
import hashlib
import re
import secrets
from importlib import resources
from typing import Any
from urllib.parse import unquote, urlsplit

import txredisapi
from twisted.internet.defer import Deferred, fail
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure

from hairproxy.config.schema import Config
from hairproxy.errors import Cause, GatewayError
from hairproxy.http.connect import connect, describe
from hairproxy.http.tls import ClientTls
from hairproxy.http.wire import Wire
from hairproxy.runtime import Deadline, Event, Reactor, log, spawn, warn_once

ANSWER_SECONDS = 1
RECONNECT_SECONDS = 0.2
# Redis cuts off a subscriber that has over 32 MB waiting.
MAX_BROADCAST_BYTES = 16 << 20


def _load_scripts() -> dict[str, str]:
    folder = resources.files(__package__) / "scripts"
    texts = {file.name.removesuffix(".lua"): file.read_text("utf-8") for file in folder.iterdir()}
    common = texts.pop("common")
    return {name: common + text for name, text in texts.items()}


_SCRIPTS = _load_scripts()
_DIGESTS = {name: hashlib.sha1(text.encode()).hexdigest() for name, text in _SCRIPTS.items()}


def _script_commands() -> list[str]:
    """Read out of the scripts, so that no list has to be kept in step with them."""
    choices = re.findall(r"redis\.call\(([^,)]*)", "".join(_SCRIPTS.values()))
    return sorted(set(re.findall(r"'([A-Z]+)'", "".join(choices))))


def unreachable() -> GatewayError:
    return GatewayError(Cause.REDIS_DOWN, "the gateway's shared state is unavailable")


class _Connection(txredisapi.RedisProtocol):  # type: ignore[misc]
    """Gives up on the whole connection when Redis is silent while it owes an answer."""

    def __init__(self, link: "RedisLink") -> None:
        super().__init__(charset=None, convertNumbers=False)
        self._link = link
        self._owed = 0
        self._silence = Deadline(link.reactor, self.drop)
        self.loss: str | None = None

    def connectionMade(self) -> None:
        self._wire = Wire(self.transport, self._link.reactor, ANSWER_SECONDS)

    def ask(self, *command: object) -> Deferred[Any]:
        if not self.connected:
            return fail(txredisapi.ConnectionError())
        if not self._owed:
            self._silence.after(ANSWER_SECONDS)
        self._owed += 1
        answer: Deferred[Any] = self.execute_command(*command)
        return answer

    def replyReceived(self, reply: Any) -> None:
        if self._link.news_connection is self and isinstance(reply, list):
            return self._link.heard(reply[2])
        self._owed -= 1
        if self._owed > 0 and self.connected:
            self._silence.after(ANSWER_SECONDS)
        else:
            self._silence.clear()
        super().replyReceived(reply)
        return None

    def drop(self) -> None:
        self.loss = "no answer in time"
        self._wire.abort()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._silence.close()
        self._wire.lost()
        self._link.lost(self, self.loss or describe(reason.value))
        super().connectionLost(reason)


class RedisLink:
    def __init__(self, reactor: Reactor, config: Config) -> None:
        assert config.redis is not None
        self.reactor = reactor
        self.instance = secrets.token_hex(8)
        self.up = False
        self.trouble: str | None = None
        # The words of each announcement; and that the link has gone up or down.
        self.news: Event[[list[str]]] = Event()
        self.changed: Event[[]] = Event()
        # The topic and the message of what another instance has broadcast.
        self.broadcasts: Event[str, bytes] = Event()
        self.news_connection: _Connection | None = None
        self._url = urlsplit(config.redis.value)
        self._prefix = config.redis_prefix
        self._trust = ClientTls(config.redis_tls) if self._url.scheme == "rediss" else None
        self._connections: list[_Connection] = []
        self._retry = Deadline(reactor, lambda: spawn(self.connect()))
        self._stopped = False
        # Scripts are told which connection a call came on, to know one that is overtaken.
        self._connections_made = 0

    def __str__(self) -> str:
        return f"Redis at {self._url.netloc.rpartition('@')[2]}"

    def stop(self) -> None:
        self._stopped = True
        self._retry.close()
        self._go_down("stopped")

    def run(self, script: str, *arguments: object) -> Deferred[Any]:
        if not self.up:
            return fail(unreachable())
        return self._evaluate(self._connections[0], script, *arguments).addErrback(self._failed)

    def _evaluate(self, connection: _Connection, script: str, *arguments: object) -> Deferred[Any]:
        caller = f"{self.instance} {self._connections_made}"
        return connection.ask("EVALSHA", _DIGESTS[script], 0, self._prefix, caller, *arguments)

    def broadcast(self, topic: str, message: bytes) -> None:
        if self.up and len(message) <= MAX_BROADCAST_BYTES:
            text = b"feed %b %b %b" % (self.instance.encode(), topic.encode(), message)
            asked = self._connections[0].ask("PUBLISH", f"{self._prefix}news", text)
            asked.addErrback(lambda _: None)

    def heard(self, news: bytes) -> None:
        if not news.startswith(b"feed "):
            return self.news.fire(news.decode().split(" "))
        _, instance, topic, message = news.split(b" ", 3)
        if instance.decode() != self.instance:
            self.broadcasts.fire(topic.decode(), message)

    async def take_token(self, key: str, per_second: float, burst: int) -> float | None:
        """From the fleet's bucket. Return the wait, or None if Redis cannot say."""
        if self.up:
            with contextlib.suppress(GatewayError):
                return int(await self.run("bucket", key, repr(per_second), burst)) / 1e6
        return None

    async def examine(self) -> str | None:
        """Connect, and return what would keep the gateway from working with this Redis."""
        await self.connect()
        with contextlib.suppress(GatewayError):
            if refused := await self.run("check", *_script_commands()):
                return f"it refuses {b', '.join(refused).decode()} in a script"
            try:
                await self._connections[0].ask("SET", f"{self._prefix}write-check", 1, "PX", 1000)
            except txredisapi.RedisError as error:
                return str(error)
            # A cluster may take the keys above and refuse others. Not every user may ask this.
            with contextlib.suppress(txredisapi.RedisError):
                if b"cluster_enabled:1" in await self._connections[0].ask("INFO", "cluster"):
                    return "it is a cluster; use a single server"
        return self.trouble

    def _failed(self, failure: Failure) -> None:
        if failure.check(txredisapi.ResponseError):
            if "OOM " in failure.getErrorMessage():
                warn_once("redis full", f"{self} has reached maxmemory, and takes no new jobs")
                raise GatewayError(Cause.STORAGE, "the gateway cannot store jobs at present")
            # Read-only, or scripts flushed: connecting afresh finds out which.
            self._go_down(failure.getErrorMessage())
        raise unreachable()

    async def connect(self) -> None:
        try:
            commands = await self._open()
            for text in _SCRIPTS.values():
                await commands.ask("SCRIPT", "LOAD", text)
            self._connections_made += 1
            await self._evaluate(commands, "check")
            # A replica refuses this write, and a Redis that is full does not.
            await commands.ask("DEL", f"{self._prefix}write-check")
            news = await self._open()
            await news.ask("SUBSCRIBE", f"{self._prefix}news")
        except txredisapi.ConnectionError:
            return self._go_down(self.trouble or "the connection closed")
        except Exception as error:
            return self._go_down(describe(error))
        if self._stopped or not commands.connected:
            return self._go_down("the connection closed")
        self.news_connection, self.up, self.trouble = news, True, None
        log.info("connected to {redis}", redis=str(self))
        return self.changed.fire()

    async def _open(self) -> _Connection:
        url = self._url
        connection = _Connection(self)
        host, port = url.hostname or "", url.port or 6379
        connecting = connect(self.reactor, host, port, self._trust, connection, ANSWER_SECONDS)
        await connecting.addTimeout(ANSWER_SECONDS, self.reactor)
        self._connections.append(connection)
        if url.password is not None:
            user = [unquote(url.username)] if url.username else []
            await connection.ask("AUTH", *user, unquote(url.password))
        if database := url.path.strip("/"):
            await connection.ask("SELECT", database)
        return connection

    def lost(self, connection: _Connection, why: str) -> None:
        if connection in self._connections:
            self.trouble = why
            if self.up:
                self._go_down(why)

    def _go_down(self, trouble: str) -> None:
        connections, self._connections = self._connections, []
        self.up, self.trouble, self.news_connection = False, trouble, None
        for connection in connections:
            connection.drop()
        if not self._stopped:
            warn_once("redis", f"cannot use {self}: {trouble}")
            self._retry.after(RECONNECT_SECONDS)
            self.changed.fire()
