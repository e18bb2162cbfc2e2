"""Our IAgent. `treq.get(url, agent=Agent(reactor))` works on it as on Twisted's own.

Unlike that one it sends a target's bytes as they are, delivers a 101, lets idle connections go
before servers do, never sends a request twice, and parses with httptools. A request that has a
`Connection` header gets a new connection, which only `keep-alive` leaves open for others.
"""

import re
from functools import lru_cache

from twisted.internet.defer import Deferred, fail
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgent, IBodyProducer, IResponse
from zope.interface import implementer

from hairproxy.config.schema import Tls
from hairproxy.config.values import Url
from hairproxy.http.call import Call
from hairproxy.http.connection import Origin, Pins
from hairproxy.http.parsing import TOKEN
from hairproxy.http.tls import ClientTls
from hairproxy.runtime import Reactor

CONNECT_SECONDS = 5
ORIGINS_KEPT = 4096

_URI = re.compile(rb"(https?://[^/?#\0- ]+)([^#\0- \x7f]*)(?:#.*)?")
_METHOD = re.compile(TOKEN + b"+")


@implementer(IAgent)
class Agent:
    def __init__(
        self,
        reactor: Reactor,
        trust: ClientTls | None = None,
        connect_seconds: float = CONNECT_SECONDS,
        pins: Pins | None = None,
        silence_seconds: float | None = None,
    ) -> None:
        """Without `trust`, the system's roots are read when they are first needed.

        A connection whose other machine is silent for `silence_seconds` counts as broken.
        """
        self._pins = {} if pins is None else pins
        self._silence_seconds = silence_seconds
        self.reactor = reactor
        self.connect_seconds = connect_seconds
        self._trust = trust
        self._origin = lru_cache(ORIGINS_KEPT)(self._new_origin)

    def origin(self, url: Url) -> Origin:
        return self._origin(url.origin.encode())

    def _new_origin(self, written: bytes) -> Origin:
        url = Url.parse(written.decode())
        if url.scheme == "https":
            self._trust = self._trust or ClientTls(Tls())
        return Origin(self.reactor, url, self._trust, self._pins, self._silence_seconds)

    def request(
        self,
        method: bytes,
        uri: bytes,
        headers: Headers | None = None,
        bodyProducer: IBodyProducer | None = None,
    ) -> Deferred[IResponse]:
        found = _URI.fullmatch(uri)
        if found is None or not _METHOD.fullmatch(method):
            return fail(ValueError("expected a method, and an http:// or https:// URL"))
        target = found[2] if found[2].startswith(b"/") else b"/" + found[2]
        call = Call(method, uri, Headers() if headers is None else headers, bodyProducer)
        return call.start(self._origin(found[1]), target, self.connect_seconds)
