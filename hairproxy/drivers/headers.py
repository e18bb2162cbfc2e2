"""What changes in the headers on the way to a worker, and on the way back."""

import re
from collections.abc import Iterable
from email.utils import mktime_tz, parsedate_tz

from hairproxy.config.schema import Upstream
from hairproxy.config.values import DEFAULT_PORTS, BaseUrl
from hairproxy.drivers.access import header_names, join
from hairproxy.exchange import Exchange, Reply, Request
from hairproxy.headers import Fields, Header, tokens
from hairproxy.http.call import Response
from hairproxy.scheduling.worker import Worker
from hairproxy.streams import Stream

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
_NOT_FOR_CLIENTS = HOP_BY_HOP | {b"x-internal-token", b"x-request-id"}
FORWARDING_PREFIXES = (b"x-forwarded", b"forwarded", b"x-real-ip")
# CGI-style servers read x_user_id as x-user-id.
_CANONICAL = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_", b"abcdefghijklmnopqrstuvwxyz-")
_SECONDS = re.compile(rb"\d{1,12}(?:\.\d+)?")
_ABSOLUTE = re.compile(rb"(?:(https?):)?//([^/?#]+)(.*)", re.IGNORECASE | re.DOTALL)
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_FRESH = [(b"Connection", b"keep-alive")]


class Translation:
    """Between what clients send and get on one route, and what its workers do."""

    def __init__(
        self, settings: Upstream, stripped: bytes, rewriting: bool, public_origin: bytes | None
    ) -> None:
        self._settings = settings
        self._stripped = stripped
        self._rewriting = rewriting
        self._public_origin = public_origin
        self._configured = {name.translate(_CANONICAL) for name in header_names(settings)}
        self._dropped = _OURS | self._configured | ({b"accept-encoding"} if rewriting else set())

    def url(self, request: Request, worker: Worker) -> bytes:
        target = request.target[len(self._stripped) :]
        return join(
            self._settings, worker.url, target if target.startswith(b"/") else b"/" + target
        )

    def for_worker(self, exchange: Exchange, configured: list[Header], fresh: bool) -> list[Header]:
        """`fresh` asks for a new connection."""
        request, fields, dropped = exchange.request, exchange.fields, self._dropped
        if named := fields.get(b"connection"):
            dropped = dropped.union(tokens(named.translate(_CANONICAL)))
        untrusted = () if request.trusted else FORWARDING_PREFIXES
        headers = [
            header
            for header in request.headers
            if (name := header[0].translate(_CANONICAL)) not in dropped
            and not name.startswith(untrusted)
        ]
        chain = fields.get(b"x-forwarded-for") if request.trusted else None
        peer, trace = request.peer.encode(), exchange.record.trace
        ours = [
            (b"X-Forwarded-For", b"%b, %b" % (chain, peer) if chain else peer),
            (b"X-Forwarded-Proto", request.scheme),
            (b"X-Forwarded-Host", request.host),
            (b"X-Request-Id", request.id.encode()),
            *request.identity,
            *(trace.headers() if trace else ()),
        ]
        if self._settings.preserve_host:
            ours.append((b"Host", request.host))
        if exchange.upload is None and b"content-length" in fields:
            ours.append((b"Content-Length", b"0"))
        if self._rewriting:
            ours.append((b"Accept-Encoding", b"identity"))
        if self._configured:
            ours = [one for one in ours if one[0].translate(_CANONICAL) not in self._configured]
        return headers + ours + configured + (_UPGRADE if exchange.websocket else _FRESH * fresh)

    def for_client(
        self, request: Request, worker: Worker, response: Response, body: Stream
    ) -> Reply:
        fields, dropped, headers = response.fields, _NOT_FOR_CLIENTS, response.raw_headers
        if fields.get(b"connection", b"close") not in (b"close", b"keep-alive"):
            named = (tokens(value) for name, value in headers if name.lower() == b"connection")
            dropped = dropped.union(*named)
        headers = [header for header in headers if header[0].lower() not in dropped]
        if b"location" in fields or b"content-location" in fields:
            workers = [worker.address, *self._settings.urls]
            origin = self._public_origin or request.origin
            headers = relocate(headers, workers, origin, self._stripped, request)
        reply = Reply(response.code, headers + _UPGRADE if response.code == 101 else headers, body)
        reply.reason, reply.source = response.phrase, body
        if body.length == 0:
            reply.length = int(fields[b"content-length"]) if b"content-length" in fields else None
            reply.body = b""
        return reply


def retry_after(fields: Fields, now: float) -> float | None:
    """The seconds that a reply asks for, as a number or as a date."""
    given = fields.get(b"retry-after", b"").strip()
    if _SECONDS.fullmatch(given):
        return float(given)
    date = parsedate_tz(given.decode("latin-1"))
    # Against the worker's own Date, its clock need not be right.
    sent = parsedate_tz(fields.get(b"date", b"").decode("latin-1"))
    try:
        return (
            None if date is None else max(mktime_tz(date) - (mktime_tz(sent) if sent else now), 0)
        )
    except (OverflowError, ValueError):
        return None


def relocate(
    headers: list[Header],
    workers: Iterable[BaseUrl],
    public_origin: bytes,
    stripped: bytes,
    request: Request,
) -> list[Header]:
    """Point a Location that names one of the workers at the gateway."""
    sent = request.path[len(stripped) :]

    def names(worker: BaseUrl, absolute: re.Match[bytes]) -> bool:
        port = DEFAULT_PORTS[(absolute[1] or worker.scheme.encode()).decode().lower()]
        if absolute[2].lower().removesuffix(b":%d" % port) == worker.authority.encode():
            return True
        # Under `preserve_host`, only a redirect that adds or drops a slash is surely its own.
        path = absolute[3].partition(b"?")[0].rstrip(b"/")
        same_path = bool(path) and path == (worker.path.encode() + sent).rstrip(b"/")
        return bool(stripped) and absolute[2] == request.host and same_path

    def has_prefix(rest: bytes, followed: bool) -> bool:
        """Whether the worker has put the prefix back itself, as one that is told of it does."""
        loops = followed and rest == request.target
        return not loops and _repeats(stripped, rest) > _repeats(stripped, sent)

    def public(location: bytes, followed: bool) -> bytes:
        absolute = _ABSOLUTE.fullmatch(location.strip())
        origin, rest = (public_origin, absolute[3]) if absolute else (b"", location)
        for worker in workers:
            if not (names(worker, absolute) if absolute else rest.startswith(b"/")):
                continue
            if _repeats(worker.path.encode(), rest):
                rest = b"/" + rest[len(worker.path.encode()) :].removeprefix(b"/")
            elif has_prefix(rest, followed):
                return origin + rest
            return origin + stripped + rest
        return location

    followed = {b"location": request.method in (b"GET", b"HEAD"), b"content-location": False}
    return [
        (name, public(value, followed[name.lower()]) if name.lower() in followed else value)
        for name, value in headers
    ]


def _repeats(prefix: bytes, target: bytes) -> int:
    """How many times over the target starts with the prefix, in whole segments."""
    found = re.match(rb"(?:%b(?![^/?#]))*" % re.escape(prefix), target)
    return found.end() // len(prefix) if found and prefix else 0
