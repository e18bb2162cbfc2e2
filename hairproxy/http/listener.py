"""Accepts connections on one socket.

Twisted's own port logs a line for every connection while descriptors are short, and drops them.
Here they wait in the kernel's backlog instead.
"""

import socket
from typing import Any

from OpenSSL import SSL
from twisted.internet.interfaces import IProtocolFactory, IReadDescriptor
from twisted.python.failure import Failure
from zope.interface import implementer

from hairproxy.http import tls
from hairproxy.http.connect import is_shortage
from hairproxy.runtime import Deadline, Reactor

ACCEPTS_PER_TURN = 64
PAUSE_SECONDS = 0.1


@implementer(IReadDescriptor)
class Listener:
    def __init__(
        self, reactor: Reactor, bound: socket.socket, site: Any, context: SSL.Context | None
    ) -> None:
        bound.setblocking(False)
        self.tls = None if context is None else tls.ServerTls(context)
        self._reactor = reactor
        self._socket = bound
        self._factory: IProtocolFactory = (
            site if self.tls is None else tls.wrap(reactor, self.tls, False, site)
        )
        self._pause = Deadline(reactor, self.start)

    def start(self) -> None:
        self._reactor.addReader(self)

    def stop(self) -> None:
        # Closing would reset the connections that the kernel has already completed.
        for _ in range(ACCEPTS_PER_TURN):
            self.doRead()
        self._pause.close()
        self._reactor.removeReader(self)
        self._socket.close()

    def doRead(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                # Adopting needs a second descriptor for a moment; have one before accepting.
                with self._socket.dup():
                    client, _ = self._socket.accept()
                with client:
                    self._reactor.adoptStreamConnection(
                        client.fileno(), client.family, self._factory
                    )
            except BlockingIOError:
                return
            except OSError as error:
                if is_shortage(error):
                    self._reactor.removeReader(self)
                    self._pause.after(PAUSE_SECONDS)
                    return

    def fileno(self) -> int:
        return self._socket.fileno()

    def connectionLost(self, reason: Failure) -> None:
        self._socket.close()

    def logPrefix(self) -> str:
        return "hairproxy"
