"""A later release's jobs are left alone. tests/e2e/test_released_data.py has earlier ones."""

import sqlite3

from hairproxy.config.values import ConfigError
from hairproxy.jobs.sqlite import SqliteLedger
from tests.support.case import FolderCase


class Formats(FolderCase):
    def restore(self, script):
        database = sqlite3.connect(self.folder / "jobs.sqlite3")
        database.executescript(script)
        database.close()
        return SqliteLedger(None, self.folder)

    def test_a_newer_format_is_refused(self):
        error = self.assertRaises(ConfigError, self.restore("PRAGMA user_version = 99").open)
        self.assertIn("newer hairproxy", str(error))
