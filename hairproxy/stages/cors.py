"""Cross-origin rules. They wrap every answer of the public listener, not only a route's."""

from hairproxy.config.schema import Cors
from hairproxy.errors import Cause, GatewayError
from hairproxy.exchange import Exchange, Reply
from hairproxy.headers import tokens

PREFLIGHT_SECONDS = b"600"
EXPOSED = b"X-Request-Id, Retry-After, Location, Preference-Applied, Idempotent-Replayed, ETag"
_EXPOSE = b"Access-Control-Expose-Headers"
# These need no further mention: scripts can read them anyway, or like a cookie never.
_UNLISTED = frozenset(tokens(EXPOSED + b", Content-Type, Cache-Control, Set-Cookie"))


def _as_browsers_write_it(origin: str) -> bytes:
    origin = origin.strip().rstrip("/").lower()
    default_port = ":443" if origin.startswith("https:") else ":80"
    return origin.removesuffix(default_port).encode()


class CorsPolicy:
    def __init__(self, settings: Cors) -> None:
        self._origins = frozenset(map(_as_browsers_write_it, settings.origins))
        self._credentials = settings.credentials

    def _allowed(self, exchange: Exchange) -> bytes | None:
        origin = exchange.fields.get(b"origin")
        return b"*" if b"*" in self._origins else origin if origin in self._origins else None

    def preflight(self, exchange: Exchange) -> Reply | None:
        """Answer the request if it is a preflight."""
        method = exchange.fields.get(b"access-control-request-method")
        if (
            exchange.request.method != b"OPTIONS"
            or method is None
            or b"origin" not in exchange.fields
        ):
            return None
        if self._allowed(exchange) is None:
            raise GatewayError(Cause.FORBIDDEN, "this origin is not allowed")
        exchange.record.outcome = "preflight"
        headers = [
            (b"Access-Control-Allow-Methods", method),
            (b"Access-Control-Max-Age", PREFLIGHT_SECONDS),
            (b"Vary", b"Access-Control-Request-Method, Access-Control-Request-Headers"),
        ]
        if asked := exchange.fields.get(b"access-control-request-headers"):
            headers.append((b"Access-Control-Allow-Headers", asked))
        return Reply(204, headers)

    def decorate(self, exchange: Exchange, reply: Reply) -> None:
        """Replace an upstream's own CORS headers, keeping what it exposes and varies by."""
        headers, vary, exposed = [], [], [EXPOSED]
        for name, value in reply.headers:
            lower = name.lower()
            if lower == b"vary":
                vary.append(value)
                exposed.append(name)
            elif lower == b"access-control-expose-headers":
                exposed.append(value)
            elif not lower.startswith(b"access-control-"):
                headers.append((name, value))
                # Each is named, because a browser takes * literally when it sends credentials.
                if lower not in _UNLISTED:
                    exposed.append(name)
            elif exchange.record.outcome == "preflight":
                headers.append((name, value))
        if not any(b"origin" in tokens(value) for value in vary):
            vary.append(b"Origin")
        headers.append((b"Vary", b", ".join(vary)))
        if origin := self._allowed(exchange):
            headers.append((b"Access-Control-Allow-Origin", origin))
            if self._credentials:
                headers.append((b"Access-Control-Allow-Credentials", b"true"))
            # A 304's list replaces that of the cached reply, which may have more headers.
            if reply.status != 304:
                headers.append((_EXPOSE, b", ".join(dict.fromkeys(exposed))))
            elif not self._credentials:
                headers.append((_EXPOSE, b", ".join([*exposed, b"*"])))
        reply.headers = headers
