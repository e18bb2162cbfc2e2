"""Calls through treq: ordinary ones for small documents, and relayed ones that keep their bytes.

Left to itself treq would re-quote the target, change the method's case, ask for gzip and inflate
it, keep one caller's cookies for the next, follow redirects and buffer the reply.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

import treq
from hyperlink import EncodedURL
from treq.client import HTTPClient
from treq.cookies import IndexableCookieJar
from twisted.internet.defer import CancelledError, Deferred
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgent, IBodyProducer, IResponse
from zope.interface import implementer

from hairproxy.config.values import Url
from hairproxy.headers import Header
from hairproxy.http.agent import Agent
from hairproxy.http.body import ReplyBody
from hairproxy.http.call import not_connected
from hairproxy.http.failures import CallFailed, TimedOut
from hairproxy.streams import TooLong, read_all

MAX_FETCH_BYTES = 4 << 20
_ASCII = bytes(range(0x21, 0x7F))


class _WrittenUrl(EncodedURL):
    """A URL that stays as it is written. hyperlink would re-quote it, refuse hosts such as gpu_1
    and [::1], and take longer than the rest of a small request.
    """

    def __init__(self, text: str) -> None:
        self._written = text

    def to_uri(self) -> "_WrittenUrl":
        return self

    def to_text(self, with_password: bool = False) -> str:
        return self._written


async def fetch(
    agent: Agent, url: str, timeout: float, headers: Iterable[Header] = ()
) -> tuple[int, bytes]:
    """GET a small document over a new connection, all within `timeout`."""
    clock = agent.reactor
    finish_by = clock.seconds() + timeout
    given = {b"User-Agent": b"hairproxy", b"Connection": b"close", **dict(headers)}
    try:
        response = await treq.get(
            _WrittenUrl(url),
            Headers({name: [value] for name, value in given.items()}),
            agent=agent,
            allow_redirects=False,
            unbuffered=True,
            timeout=timeout,
            reactor=clock,
        )
        body = ReplyBody(clock, response, timeout)
        body.finish_by = finish_by
        return response.code, await read_all(body, MAX_FETCH_BYTES)
    except CancelledError:
        raise TimedOut(f"no answer within {timeout:g} s") from None
    except TooLong as error:
        raise CallFailed(str(error)) from None


async def touch(agent: Agent, url: Url, timeout: float) -> None:
    """Only connect, and hang up."""
    try:
        connection = await agent.origin(url).connect(timeout)
    except Exception as error:
        raise not_connected(error) from None
    connection.close()


class Relay:
    def __init__(self, agent: Agent) -> None:
        self._reactor = agent.reactor
        self._treq = HTTPClient(_Restoring(agent), _NO_COOKIES)

    def request(
        self, method: bytes, url: bytes, headers: list[Header], body: IBodyProducer | None
    ) -> Deferred[Any]:
        """Fire with treq's response, whose `original` is the agent's."""
        if not (method.isupper() and url.isascii()):
            # treq cannot carry these, so they ride in the fragment, which is never sent.
            exact = quote_from_bytes(method + b" " + url)
            url = f"{quote_from_bytes(url, _ASCII)}#{exact}".encode()
        return self._treq.request(
            method.decode(),
            _WrittenUrl(url.decode()),
            headers=_HeaderList(headers),
            data=body,
            cookies=_NO_COOKIES,
            allow_redirects=False,
            unbuffered=True,
            reactor=self._reactor,
        )


class _HeaderList(Headers):
    """Headers that keep their spelling and their order, with just what treq and the agent call.

    Twisted's respell each name, and keep the first 10,000 for good however long a client makes
    them. These have been through the parser already.
    """

    def __init__(self, pairs: list[Header]) -> None:
        self.pairs = pairs
        self._names = [name.lower() for name, _ in pairs]

    def copy(self) -> "_HeaderList":
        return self  # Each is made for one request.

    def hasHeader(self, name: Any) -> bool:
        return name.lower() in self._names

    def getRawHeaders(self, name: Any, default: Any = None) -> Any:
        if (name := name.lower()) not in self._names:
            return default
        return [value for one, value in self.pairs if one.lower() == name]

    def addRawHeader(self, name: Any, value: Any) -> None:
        self.pairs.append((name, value))

    def setRawHeaders(self, name: Any, values: Any) -> None:
        """treq only ever sets a response's empty Content-Encoding."""

    def getAllRawHeaders(self) -> Iterator[tuple[bytes, list[bytes]]]:
        return iter([(name, [value]) for name, value in self.pairs])


class _NoCookies(IndexableCookieJar):
    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def add_cookie_header(self, request: Any) -> None:
        pass

    def extract_cookies(self, response: Any, request: Any) -> None:
        pass


_NO_COOKIES = _NoCookies()
_NO_HEADERS = _HeaderList([])


@implementer(IAgent)
class _Restoring:
    """Sits under treq, and undoes what it does to every request and would do to the response."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def request(
        self, method: bytes, uri: bytes, headers: Any = None, bodyProducer: Any = None
    ) -> Deferred[IResponse]:
        if exact := uri.partition(b"#")[2]:
            method, _, uri = unquote_to_bytes(exact).partition(b" ")
        del headers.pairs[-1]  # Accept-Encoding: gzip
        return self._agent.request(method, uri, headers, bodyProducer).addCallback(_hide_headers)


def _hide_headers(response: Any) -> Any:
    """treq then finds no encoding to undo. The relay's caller reads `raw_headers`."""
    response.headers = _NO_HEADERS
    return response
