"""Sends calls through treq, over an agent that keeps their bytes.

Left to itself treq would re-quote the target, ask for gzip and inflate it, keep cookies from one
caller for the next, follow redirects and buffer the reply.
"""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from hyperlink import EncodedURL
from treq.client import HTTPClient
from treq.cookies import IndexableCookieJar
from twisted.internet.defer import Deferred
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgent
from zope.interface import implementer

from hairproxy.exchange import Header
from hairproxy.http.call import Call, CallFailed
from hairproxy.http.connection import Origin
from hairproxy.spool import Upload
from hairproxy.streams import TooLong, read_all

MAX_FETCH_BYTES = 4 << 20


class _NoCookies(IndexableCookieJar):
    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def add_cookie_header(self, request: Any) -> None:
        pass

    def extract_cookies(self, response: Any, request: Any) -> None:
        pass


class _Verbatim(EncodedURL):
    """Stands for the URL, which the call already has: parsing one costs more than a relay."""

    def to_uri(self) -> "_Verbatim":
        return self

    def to_text(self, with_password: bool = False) -> str:
        return "/"


_NO_COOKIES = _NoCookies()
_VERBATIM = _Verbatim()


@implementer(IAgent)
class _CallAgent:
    """The agent for one call. It is also the response that treq sees, with nothing to decode."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.headers = Headers()

    def request(
        self, method: bytes, uri: bytes, headers: Any = None, bodyProducer: Any = None
    ) -> Deferred[Any]:
        return self._call.start(bodyProducer).addCallback(lambda _: self)


def _replayable(upload: Upload) -> Any:
    return upload


def request_head(method: bytes, target: bytes, headers: Iterable[Header]) -> bytes:
    lines = b"\r\n".join(map(b": ".join, headers))
    return b"%b %b HTTP/1.1\r\n%b\r\n\r\n" % (method, target, lines)


def send(call: Call, method: bytes, upload: Upload | None = None) -> Deferred[Any]:
    """Fire once the head of the reply is in `call`."""
    client = HTTPClient(_CallAgent(call), _NO_COOKIES, _replayable)
    return client.request(
        method.decode(),
        _VERBATIM,
        data=cast(Any, upload),
        cookies=_NO_COOKIES,
        allow_redirects=False,
        unbuffered=True,
        reactor=call.origin.reactor,
    )


async def fetch(
    origin: Origin, target: str, timeout: float, headers: Iterable[Header] = ()
) -> tuple[int, bytes]:
    """GET a small document over a new connection, all within `timeout`."""
    own = [(b"Host", origin.authority), (b"User-Agent", b"hairproxy"), (b"Connection", b"close")]
    head = request_head(b"GET", target.encode(), [*own, *headers])
    call = Call(origin, head, timeout, reuse=False)
    call.keep_alive, call.finish_by = False, call.started + timeout
    try:
        await send(call, b"GET")
        return call.status, await read_all(call, MAX_FETCH_BYTES)
    except TooLong as error:
        raise CallFailed(str(error)) from None
    finally:
        call.close()
