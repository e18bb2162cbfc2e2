from twisted.trial.unittest import SynchronousTestCase

from hairproxy.observe.archive import BLOCK_LINES, OTHER_LINES, WORK_LINES, Archive
from hairproxy.observe.requestlog import Line

JOB = "0123456789abcdef" * 2


class Archiving(SynchronousTestCase):
    def setUp(self):
        self.archive = Archive()

    def add(self, name, status=200, outcome="ok", upstream="gpu", path="/", **more):
        about = ("now", name, "127.0.0.1", "acme", "POST", path, "/", status, outcome, 1, 0, None)
        self.archive.add(Line(*about, upstream, **more))

    def found(self, text):
        return [line for block in self.archive.search(text) for line in block]

    def test_it_keeps_the_latest_50000(self):
        for number in range(50_000):
            self.add(f"r{number}")
        self.assertEqual([one.request_id for one in self.found("r0")], ["r0"])
        for _ in range(WORK_LINES - 50_000 + BLOCK_LINES):
            self.add("later")
        self.assertEqual(self.found("r0"), [])

    def test_strays_and_probes_push_out_only_their_own_kind(self):
        self.add("served")
        self.add("limited", 429, "rate_limited", None)
        self.add("first stray", 404, "not_found", None)
        for _ in range(OTHER_LINES):
            self.add("stray", 404, "not_found", None)
            self.add("the worker's stray", 404)
            self.add("probe", upstream=None)
        counts = [len(self.found(one)) for one in ("served", "limited", "first stray")]
        self.assertEqual(counts, [1, 1, 0])

    def test_a_job_is_found_by_its_id_or_the_start_of_that(self):
        self.add("r", job="done", job_id=JOB[:12])
        for _ in range(BLOCK_LINES):
            self.add("other")
        counts = [len(self.found(one)) for one in (JOB, JOB[:12], JOB[:8] + "...", JOB[:7], "r")]
        self.assertEqual(counts, [1, 1, 1, 0, 1])

    def test_long_texts_are_cut(self):
        for number in range(BLOCK_LINES):
            self.add(f"r{number}", path="/" * 2000, detail="x" * 5000)
        (line,) = self.found("r7")
        self.assertEqual((len(line.path), len(line.detail)), (200, 200))
