"""Every use of what Twisted does not promise to keep. tests/http/test_internals.py pins each."""

import os
from collections.abc import Callable
from typing import Any

from OpenSSL import SSL
from twisted.internet.endpoints import _parse, _SystemdParser
from twisted.protocols.tls import TLSMemoryBIOProtocol
from twisted.python.failure import Failure
from twisted.python.systemd import ListenFDs

TLS_RECORD_BYTES = 16 * 1024


def split_endpoint(description: str) -> tuple[list[str], dict[str, str]]:
    """Split `kind:argument:key=value`, honouring Twisted's backslash escapes."""
    arguments, options = _parse(description)
    return arguments, options


def systemd_sockets() -> ListenFDs:
    """Twisted takes them out of the environment as soon as it is imported."""
    return _SystemdParser._sddaemon


def report_failed_start(twistd_options: Any, message: str) -> None:
    """The process that forked a daemon waits on a pipe, for ever, to hear how its start went."""
    if twistd_options and (pipe := twistd_options.get("statusPipe")) is not None:
        os.write(pipe, f"1 {message}".encode()[:100])


class BulkTls(TLSMemoryBIOProtocol):
    """Passes on the records of one read together.

    Twisted goes through the whole stack for each 16 KB record, and the subclass that it uses by
    default delays small writes by a reactor turn. This makes images over HTTPS 1.6 times as fast.
    """

    def _flushReceiveBIO(self: Any) -> None:
        records, ended, failure = [], False, None
        receive = self._tlsConnection.recv
        try:
            while not self._lostTLSConnection:
                records.append(receive(TLS_RECORD_BYTES))
        except SSL.WantReadError:
            pass
        except SSL.ZeroReturnError:
            ended = True
        except SSL.Error:
            ended, failure = True, Failure()
        if records and not self._aborted:
            self.wrappedProtocol.dataReceived(b"".join(records))
        if ended:
            if failure is None:
                self._shutdownTLS()
            self._tlsShutdownFinished(failure)
        self._flushSendBIO()


def take_over_writes(
    transport: Any, write: Callable[[bytes], None], writable: Callable[[], bool]
) -> None:
    """Route a TCP transport's output through our own buffer.

    Twisted's buffer copies every byte and waits a reactor turn before it sends. This makes
    streams 1.5 times as fast, and keeps the early answer of a server that stops reading an upload,
    which Twisted drops along with the connection at the first failed write.

    `writable` is called when the socket has room, and returns whether it has nothing more to send.
    """

    def do_write() -> Any:
        if writable():
            if transport.disconnecting:
                return type(transport).doWrite(transport)
            transport.stopWriting()
        return None

    transport.write = write
    transport.doWrite = do_write


def give_back_writes(transport: Any) -> None:
    """Break the reference cycle, so that a closed connection is freed at once."""
    vars(transport).pop("write", None)
    vars(transport).pop("doWrite", None)
