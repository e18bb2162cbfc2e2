"""Opens outgoing connections."""

import errno
import os
from typing import Any, TypeVar

from OpenSSL import SSL
from twisted.internet.abstract import isIPAddress, isIPv6Address
from twisted.internet.defer import CancelledError, Deferred, TimeoutError
from twisted.internet.endpoints import HostnameEndpoint, TCP4ClientEndpoint, TCP6ClientEndpoint
from twisted.internet.error import ConnectingCancelledError
from twisted.internet.protocol import Factory, Protocol

from hairproxy.http import tls
from hairproxy.runtime import Reactor, warn_once

P = TypeVar("P", bound=Protocol)


def connect(
    reactor: Reactor,
    host: str,
    port: int,
    trust: tls.ClientTls | None,
    protocol: P,
    timeout: float,
    address: str | None = None,
) -> Deferred[P]:
    """Fire when TCP is connected; with `trust`, the TLS handshake has then only begun."""
    endpoint: Any
    address = address or host
    if isIPAddress(address):
        endpoint = TCP4ClientEndpoint(reactor, address, port, timeout)
    elif isIPv6Address(address):
        endpoint = TCP6ClientEndpoint(reactor, address, port, timeout)
    else:
        endpoint = HostnameEndpoint(reactor, address, port, timeout)
    factory: Any = Factory.forProtocol(lambda: protocol)
    factory.noisy = False
    if trust is not None:
        factory = tls.wrap(reactor, trust.verifying(host), True, factory)
    connecting: Deferred[Any] = endpoint.connect(factory)
    return connecting.addCallback(lambda _: protocol)


def describe(error: BaseException | None) -> str:
    """Why a connection failed, in an operator's words."""
    if isinstance(error, (CancelledError, ConnectingCancelledError, TimeoutError)):
        return "timed out"
    if isinstance(error, SSL.Error) and error.args and isinstance(error.args[0], list):
        return "TLS: " + ", ".join(reason for _, _, reason in error.args[0])
    if isinstance(error, tls.WrongCertificate):
        return f"TLS: {error}"
    return str(error).strip(" .") or type(error).__name__


def out_of_descriptors() -> bool:
    """Whether the fault is ours: a connection that fails for this reason blames no worker."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return is_shortage(error)
    return False


def is_shortage(error: OSError) -> bool:
    short = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
    if short:
        warn_once("descriptors", f"out of file descriptors ({error.strerror}); raise LimitNOFILE")
    return short
