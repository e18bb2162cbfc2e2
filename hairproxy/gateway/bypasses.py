"""Finds routes that reach a worker's resource under a laxer guard than another route gives it.

Stripped prefixes and base paths give one resource several public paths. Each pair of routes is
tried with a request for a resource that both cover, so whatever the route table itself refuses
or sends elsewhere is no fault.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from hairproxy.config.schema import Config
from hairproxy.errors import GatewayError
from hairproxy.routing import Match, RouteTable, fold

# No route can name this segment, so it stands for all that lies under a prefix.
ANYTHING = b"*"
_LOOPBACK = {"localhost": "127.0.0.1", "::1": "127.0.0.1"}


class Door(NamedTuple):
    """A path or prefix of the table, and the segments of the path that it is on the worker."""

    path: bytes
    exact: bool
    match: Match[None]
    base: str
    segments: list[bytes]

    def __str__(self) -> str:
        if self.exact and self.match.route.prefix:
            return f"the public path {_shown(self.path)}"
        return f"{'path' if self.exact else 'prefix'} {self.match.name}"

    @property
    def extent(self) -> tuple[int, bool]:
        """Of two doors that overlap, the narrower has the greater."""
        return len(self.segments), self.exact

    def holds(self, other: "Door") -> bool:
        if self.extent > other.extent or (self.exact and self.extent != other.extent):
            return False
        return all(
            fold(unquote_to_bytes(mine)) == fold(unquote_to_bytes(theirs))
            for mine, theirs in zip(self.segments, other.segments, strict=False)
        )

    def way_to(self, inner: "Door", slash: bytes = b"/") -> bytes:
        """The public path, through this door, of a resource behind one that it holds."""
        rest = inner.segments[len(self.segments) :]
        if not inner.exact:
            rest.append(ANYTHING)
        elif inner.path.endswith(b"/"):
            rest.append(b"")
        return self.path if self.exact else self.path + slash + b"/".join(rest)


def bypasses(config: Config) -> list[str]:
    table = RouteTable(config, lambda route, stripped: None)
    faults: dict[tuple[str, str], str] = {}
    for doors in _doors_by_server(config, table):
        for lax, guarded in _pairs(doors):
            if inner := _exposed(lax, guarded, doors, table):
                faults.setdefault(
                    (str(lax), str(guarded)),
                    f"routes: {lax} reaches what {guarded} guards: {_shown(lax.way_to(inner))} and "
                    f"{_shown(guarded.way_to(inner))} are one resource of the same worker. Give "
                    "both routes the same `public` and `roles`, or route only the worker's open "
                    "paths, without strip_prefix or a base path",
                )
    return list(faults.values())


def _doors_by_server(config: Config, table: RouteTable[None]) -> Iterator[list[Door]]:
    servers: dict[tuple[str, int], set[tuple[str, str]]] = defaultdict(set)
    for name, upstream in config.upstreams.items():
        for url in upstream.urls:
            servers[_LOOPBACK.get(url.host, url.host), url.port].add((name, url.path))
    # The workers of one pool are all alike.
    for bases in sorted({tuple(sorted(one)) for one in servers.values()}):
        yield [
            Door(path, exact, match, base, _segments(base.encode() + path[len(match.stripped) :]))
            for name, base in bases
            for path, exact, match in table.entries
            if match.route.upstream == name
        ]


def _pairs(doors: list[Door]) -> Iterator[tuple[Door, Door]]:
    """Between doors that send a path on in the same way, the table's own order decides."""
    ways: dict[tuple[bytes, str], list[Door]] = defaultdict(list)
    for door in doors:
        ways[door.match.stripped, door.base].append(door)
    for some in ways.values():
        for others in ways.values():
            if some is not others:
                yield from ((one, other) for one in some for other in others)


def _exposed(lax: Door, guarded: Door, doors: list[Door], table: RouteTable[None]) -> Door | None:
    """The narrower of the two, if what is behind it can be had without the guard."""
    if lax.match.guard.asks_as_much(guarded.match.guard):
        return None
    inner = guarded if lax.holds(guarded) else lax if guarded.holds(lax) else None
    if inner is None or table.find(guarded.way_to(inner)) is not guarded.match:
        return None
    if any(_opens(door, lax, guarded) for door in doors):
        return None
    try:
        # A doubled slash gets past any narrower route that has no guard to defend.
        table.resolve(lax.way_to(inner, b"//"))
    except GatewayError:
        return None
    return inner


def _opens(door: Door, lax: Door, guarded: Door) -> bool:
    """A narrower route that names the worker's own path is an exception made on purpose."""
    return (
        not door.match.stripped
        and door.extent > guarded.extent
        and door.holds(lax)
        and lax.match.guard.asks_as_much(door.match.guard)
    )


def _segments(path: bytes) -> list[bytes]:
    return [segment for segment in path.split(b"/") if segment]


def _shown(path: bytes) -> str:
    return path.decode(errors="replace")
