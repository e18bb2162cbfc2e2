"""Finds a request's route, and refuses a path that an upstream could read as another route's."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import quote, unquote_to_bytes

from hairproxy.config.schema import Config, Route, as_list
from hairproxy.errors import Cause, GatewayError

T = TypeVar("T")

MAX_READINGS = 48
MAX_ODD_PATH_BYTES = 8192

_ODD = re.compile(rb"[%;\\]|//|/\.")
_DOT_SEGMENT = re.compile(rb"/\.\.?(?:/|$)")
_PARAMETERS = re.compile(rb";[^/]*")
_SLASHES = re.compile(rb"//+")
_CUT = re.compile(rb"[\0?#].*", re.DOTALL)
# What some server or framework does to a path before it routes by it.
_REREADINGS: tuple[Callable[[bytes], bytes], ...] = (
    unquote_to_bytes,
    lambda path: path.replace(b"\\", b"/"),
    lambda path: _PARAMETERS.sub(b"", path),
    lambda path: _SLASHES.sub(b"/", path),
    lambda path: _CUT.sub(b"", path),
)


class Guard(NamedTuple):
    """What stands between a client and a resource."""

    token: bool
    roles: frozenset[str] | None
    own_rate_limit: str | None
    capped_upstream: str | None

    def asks_as_much(self, other: "Guard") -> bool:
        """Whether everyone whom this guard admits has the token and role that the other needs."""
        return (self.token or not other.token) and (
            other.roles is None or (self.roles is not None and self.roles <= other.roles)
        )

    def covers(self, other: "Guard") -> bool:
        """Whether passing this guard is at least as hard as passing the other."""
        return (
            self.asks_as_much(other)
            and other.own_rate_limit in (None, self.own_rate_limit)
            and other.capped_upstream in (None, self.capped_upstream)
        )


class Match(NamedTuple, Generic[T]):
    name: str
    route: Route
    handler: T
    guard: Guard
    stripped: bytes


def _spellings(path: str) -> list[bytes]:
    """A path of the config, percent-encoded and not."""
    encoded = quote(path, "/%:@!$&'()*+,;=").encode()
    return list(dict.fromkeys((encoded, unquote_to_bytes(encoded))))


def route_name(route: Route) -> str:
    return as_list(route.path or route.prefix)[0]


def fold(path: bytes) -> bytes:
    """Ignore letter case, and a slash at the end."""
    if not path.isascii():
        path = path.decode("utf-8", "replace").upper().lower().encode()
    return path.lower().rstrip(b"/")


class _Index(Generic[T]):
    def __init__(self) -> None:
        self.exact: dict[bytes, list[T]] = {}
        self.prefixes: dict[bytes, list[T]] = {}
        self._longest = 0

    def add(self, path: bytes, exact: bool, value: T) -> None:
        (self.exact if exact else self.prefixes).setdefault(path, []).append(value)
        self._longest = max(self._longest, len(path))

    def find(self, path: bytes) -> list[T]:
        found = self.exact.get(path) or self.prefixes.get(path)
        end = self._longest + 1
        while not found and (end := path.rfind(b"/", 0, end)) >= 0:
            found = self.prefixes.get(path[:end])
        return found or []


class RouteTable(Generic[T]):
    def __init__(self, config: Config, handler_for: Callable[[Route, bytes], T]) -> None:
        """`handler_for` is given a route, and the prefix that it strips."""
        self.entries: list[tuple[bytes, bool, Match[T]]] = []
        self._routes: _Index[Match[T]] = _Index()
        self._folded: _Index[Match[T]] = _Index()
        self._unstripped: dict[str, _Index[Match[T]]] = defaultdict(_Index)
        self._guarded = False
        public = []
        for route in config.routes:
            name = route_name(route)
            token = config.guarded and route.public is not True
            guard = Guard(
                token,
                frozenset(as_list(route.roles)) or None,
                None if isinstance(route.rate_limit, bool) else name,
                route.upstream if config.upstreams[route.upstream].capped else None,
            )
            self._guarded |= any(guard)
            for written in as_list(route.path or route.prefix):
                for path in _spellings(written if route.path else written.rstrip("/")):
                    stripped = path if route.strip_prefix else b""
                    match = Match(written, route, handler_for(route, stripped), guard, stripped)
                    self._add(path, route.path is not None, match)
                    for tail in as_list(route.public) if isinstance(route.public, list) else ():
                        public += [(path + spelling, match) for spelling in _spellings(tail)]
        for path, match in public:
            # A more specific route keeps its own guard.
            if self._routes.find(path)[0] is match:
                opened = match.guard._replace(token=False, roles=None)
                self._add(path, True, match._replace(guard=opened))

    def _add(self, path: bytes, exact: bool, match: Match[T]) -> None:
        self.entries.append((path, exact, match))
        self._routes.add(path, exact, match)
        self._folded.add(fold(path), exact, match)
        # A table in which a stripped prefix gets past the guard of / is refused when it is loaded.
        if not match.stripped and match.name != "/":
            self._unstripped[match.route.upstream].add(fold(path), exact, match)

    def find(self, path: bytes) -> Match[T] | None:
        found = self._routes.find(path)
        return found[0] if found else None

    def resolve(self, path: bytes) -> Match[T]:
        others = list(readings(path)) if _ODD.search(path) else [path]
        match = self.find(path)
        if match is None:
            raise GatewayError(Cause.NOT_FOUND, "no route matches this path")
        if self._guarded:
            for other in self._rivals(path, others, match):
                if other is not match and not match.guard.covers(other.guard):
                    raise GatewayError(
                        Cause.BAD_REQUEST, "the path could be read as that of a guarded route"
                    )
        return match

    def _rivals(self, path: bytes, others: list[bytes], match: Match[T]) -> list[Match[T]]:
        """The routes whose resources an upstream might serve for this path."""
        rivals = []
        for reading in others:
            rivals += self._folded.find(fold(reading))
            if reading is not path:
                rivals += self._routes.find(reading)
        if match.stripped:
            # With its prefix gone, it may be what another route sends to the same upstream.
            index, prefix = self._unstripped[match.route.upstream], fold(match.stripped)
            for reading in map(fold, readings(path[len(match.stripped) :])):
                rivals += index.find(reading)
                # A server that is told its prefix, as by FastAPI's root_path, strips it too.
                if reading.startswith(prefix + b"/"):
                    rivals += index.find(reading[len(prefix) :])
        return rivals


def readings(path: bytes) -> Iterator[bytes]:
    """The path, and whatever any sequence of rereadings makes of it."""
    if len(path) > MAX_ODD_PATH_BYTES:
        raise GatewayError(Cause.BAD_REQUEST, f"the path is over {MAX_ODD_PATH_BYTES} bytes")
    seen, pending = {path}, [path]
    while pending:
        reading = pending.pop()
        if _DOT_SEGMENT.search(reading):
            raise GatewayError(Cause.BAD_REQUEST, "the path has a dot segment")
        yield reading
        for reread in _REREADINGS:
            if (other := reread(reading)) not in seen:
                seen.add(other)
                pending.append(other)
        if len(seen) > MAX_READINGS:
            raise GatewayError(Cause.BAD_REQUEST, "the path can be read in too many ways")
