"""Jobs that an earlier release stored must keep opening."""

import sqlite3

from hairproxy.config.values import ConfigError
from hairproxy.jobs.sqlite import SqliteLedger
from tests.support.case import FolderCase
from tests.support.processes import ROOT


class Formats(FolderCase):
    def restore(self, script):
        database = sqlite3.connect(self.folder / "jobs.sqlite3")
        database.executescript(script)
        database.close()
        return SqliteLedger(None, self.folder)

    def test_format_1(self):
        ledger = self.restore((ROOT / "tests/jobs/format-1.sql").read_text())
        ledger.open()
        (job,) = self.successResultOf(ledger.adopt())
        self.assertEqual((job.status, job.runs, job.user), ("running", 1, "u1"))
        self.assertEqual((job.request.target, job.request.headers), (b"/a?b", [(b"A", b"1")]))
        (done,) = ledger._select("status = 'done'")
        self.assertEqual((done.result.body, done.result.links), (b'{"x_url":""}', [(10, "a.png")]))

    def test_a_newer_format_is_refused(self):
        error = self.assertRaises(ConfigError, self.restore("PRAGMA user_version = 99").open)
        self.assertIn("newer hairproxy", str(error))
