"""What changes in the headers on the way to a worker, and on the way back."""

import re
from collections.abc import Iterable

from hairproxy.config.values import DEFAULT_PORTS
from hairproxy.exchange import Exchange, Header, tokens
from hairproxy.scheduling.worker import Worker

HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"content-length",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
# The gateway sets these, so a client's own never pass.
_OURS = HOP_BY_HOP | {
    b"expect",
    b"host",
    b"traceparent",
    b"tracestate",
    b"x-data-scope",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-proto",
    b"x-internal-token",
    b"x-request-id",
    b"x-user-id",
    b"x-user-roles",
}
_OURS_WHEN_REWRITING = _OURS | {b"accept-encoding"}
_NOT_FOR_CLIENTS = HOP_BY_HOP | {b"x-internal-token", b"x-request-id"}
FORWARDING_PREFIXES = (b"x-forwarded", b"forwarded", b"x-real-ip")
# CGI-style servers read x_user_id as x-user-id.
_CANONICAL = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_", b"abcdefghijklmnopqrstuvwxyz-")
_BODY_EXPECTED = (b"POST", b"PUT", b"PATCH")
_ABSOLUTE = re.compile(rb"(?:(https?):)?//([^/?#]+)(.*)", re.IGNORECASE | re.DOTALL)
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


def for_worker(exchange: Exchange, rewriting: bool) -> list[Header]:
    """All but the headers that depend on the worker or the attempt."""
    fields = exchange.fields
    dropped = _OURS_WHEN_REWRITING if rewriting else _OURS
    if named := fields.get(b"connection"):
        dropped = dropped.union(tokens(named.translate(_CANONICAL)))
    untrusted = () if exchange.trusted else FORWARDING_PREFIXES
    headers = [
        header
        for header in exchange.headers
        if (name := header[0].translate(_CANONICAL)) not in dropped
        and not name.startswith(untrusted)
    ]
    chain = fields.get(b"x-forwarded-for") if exchange.trusted else None
    peer = exchange.peer.encode()
    headers += (
        (b"X-Forwarded-For", b"%b, %b" % (chain, peer) if chain else peer),
        (b"X-Forwarded-Proto", exchange.scheme),
        (b"X-Forwarded-Host", exchange.host),
        (b"X-Request-Id", exchange.id.encode()),
        *exchange.identity,
    )
    if exchange.upload is not None:
        headers.append((b"Content-Length", b"%d" % exchange.upload.length))
    elif exchange.method in _BODY_EXPECTED or b"content-length" in fields:
        headers.append((b"Content-Length", b"0"))
    if rewriting:
        headers.append((b"Accept-Encoding", b"identity"))
    if exchange.websocket:
        headers += _UPGRADE
    return headers


def for_client(headers: list[Header], fields: dict[bytes, bytes], status: int) -> list[Header]:
    dropped = _NOT_FOR_CLIENTS
    if fields.get(b"connection", b"close") not in (b"close", b"keep-alive"):
        named = (tokens(value) for name, value in headers if name.lower() == b"connection")
        dropped = dropped.union(*named)
    kept = [header for header in headers if header[0].lower() not in dropped]
    return kept + _UPGRADE if status == 101 else kept


def relocate(
    headers: list[Header],
    workers: Iterable[Worker],
    public_origin: bytes,
    stripped: bytes,
    exchange: Exchange,
) -> list[Header]:
    """Point a Location that names one of the workers at the gateway."""
    sent = exchange.path[len(stripped) :]

    def names(worker: Worker, absolute: re.Match[bytes]) -> bool:
        port = DEFAULT_PORTS[(absolute[1] or worker.origin.url.scheme.encode()).decode().lower()]
        if absolute[2].lower().removesuffix(b":%d" % port) == worker.origin.authority:
            return True
        # Under `preserve_host`, only a redirect that adds or drops a slash is surely its own.
        path = absolute[3].partition(b"?")[0].rstrip(b"/")
        same_path = bool(path) and path == (worker.base_path + sent).rstrip(b"/")
        return bool(stripped) and absolute[2] == exchange.host and same_path

    def has_prefix(rest: bytes, followed: bool) -> bool:
        """Whether the worker has put the prefix back itself, as one that is told of it does."""
        loops = followed and rest == exchange.target
        return not loops and _repeats(stripped, rest) > _repeats(stripped, sent)

    def public(location: bytes, followed: bool) -> bytes:
        absolute = _ABSOLUTE.fullmatch(location.strip())
        origin, rest = (public_origin, absolute[3]) if absolute else (b"", location)
        for worker in workers:
            if not (names(worker, absolute) if absolute else rest.startswith(b"/")):
                continue
            if _repeats(worker.base_path, rest):
                rest = b"/" + rest[len(worker.base_path) :].removeprefix(b"/")
            elif has_prefix(rest, followed):
                return origin + rest
            return origin + stripped + rest
        return location

    followed = {b"location": exchange.method in (b"GET", b"HEAD"), b"content-location": False}
    return [
        (name, public(value, followed[name.lower()]) if name.lower() in followed else value)
        for name, value in headers
    ]


def _repeats(prefix: bytes, target: bytes) -> int:
    """How many times over the target starts with the prefix, in whole segments."""
    found = re.match(rb"(?:%b(?![^/?#]))*" % re.escape(prefix), target)
    return found.end() // len(prefix) if found and prefix else 0
