"""Fails when a private name of Twisted's that we use changes, or when another module uses one."""

import inspect
import re

from twisted.internet import abstract, tcp
from twisted.protocols.tls import TLSMemoryBIOProtocol
from twisted.python.systemd import ListenFDs
from twisted.scripts._twistd_unix import UnixApplicationRunner
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.http import internals
from tests.support.processes import ROOT


class Internals(SynchronousTestCase):
    def test_endpoints(self):
        self.assertEqual(
            internals.split_endpoint(r"tcp:1:interface=\:\:1"), (["tcp", "1"], {"interface": "::1"})
        )
        self.assertIsInstance(internals.systemd_sockets(), ListenFDs)

    def test_a_transport_reads_and_closes_as_wire_expects(self):
        self.assertIn("recv(self.bufferSize)", inspect.getsource(tcp.Connection.doRead))
        self.assertIn("self.disconnecting", inspect.getsource(abstract.FileDescriptor.doWrite))

    def test_tls_receives_through_the_method_that_we_replace(self):
        self.assertIn(
            "self._flushReceiveBIO()", inspect.getsource(TLSMemoryBIOProtocol.dataReceived)
        )
        used = set(re.findall(r"self\.(_\w+)", inspect.getsource(internals.BulkTls)))
        original = inspect.getsource(TLSMemoryBIOProtocol._flushReceiveBIO)
        self.assertEqual(used, set(re.findall(r"self\.(_\w+)", original)))

    def test_a_daemon_reports_through_a_status_pipe(self):
        self.assertIn('self.config["statusPipe"]', inspect.getsource(UnixApplicationRunner))

    def test_no_other_module_imports_a_private_name(self):
        private = re.compile(r"^from (twisted|klein|treq)\S*(\._| import .*\b_)", re.MULTILINE)
        users = [
            path.name for path in ROOT.glob("hairproxy/**/*.py") if private.search(path.read_text())
        ]
        self.assertEqual(users, ["internals.py"])
