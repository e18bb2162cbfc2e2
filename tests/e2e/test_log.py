"""The log, wherever twistd is told to put it, and whatever its reader does."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys

import psutil

from tests.support.case import GatewayCase, read_reply
from tests.support.processes import BIN, Gateway, listening, until

# Its line is as long as a request's can be, and a thousand fill the backlog.
LONG_PATH = "/" + "é" * 250
FLOOD = 1200
DROPPED = re.compile(r"dropped (\d+) lines")
# Sends to stdout what would go to the system's log.
SYSLOG_TO_STDOUT = """
import os, runpy, sys, syslog
syslog.openlog = lambda *_: None
syslog.syslog = lambda priority, line: os.write(1, f"{line}\\n".encode())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def request_ids(text):
    """Raises unless each of our requests' lines is one bare JSON document."""
    return [json.loads(line)["request_id"] for line in text.splitlines() if '"request-' in line]


class LogCase(GatewayCase):
    def launch(self, *options, prefix=(), stdout=subprocess.DEVNULL, **config):
        config = {"workers": [self.worker().url], "metrics": True, **config}
        self.gateway = Gateway(config, self.folder)
        command = [*prefix, BIN / "twistd", *options, "hairproxy", "--config", self.gateway.path]
        self.child = subprocess.Popen(command, cwd=self.folder, stdout=stdout, stderr=stdout)
        self.addCleanup(self.child.wait)
        self.addCleanup(self.child.kill)
        self.sent = []

    def serve(self, *options, **more):
        self.launch(*options, **more)
        until(lambda: listening(self.gateway.port))

    def request(self, count=1, path="/none"):
        with self.connect() as connection:
            for _ in range(count):
                self.sent.append(name := f"request-{len(self.sent)}")
                head = f"GET {path} HTTP/1.1\r\nHost: h\r\nX-Request-Id: {name}\r\n\r\n"
                connection.sendall(head.encode())
                self.assertIn(read_reply(connection).status_code, (400, 404))

    def dropped(self):
        metrics = self.raw("/metrics").text
        return float(re.search(r"^hairproxy_log_lines_dropped_total (.*)", metrics, re.M)[1])

    def stop(self, number=signal.SIGTERM):
        self.child.send_signal(number)
        return self.child.wait(20)


class InAPipe:
    options, prefix = (), ()

    def setUp(self):
        super().setUp()
        reader, writer = os.pipe()
        self.reader, self.writer = os.fdopen(reader, "rb", 0), os.fdopen(writer, "wb", 0)
        self.addCleanup(self.reader.close)
        self.addCleanup(self.writer.close)
        self.read = bytearray()

    def begin(self):
        self.serve("-n", "--pidfile=", *self.options, prefix=self.prefix, stdout=self.writer)

    def start_reading(self):
        """The future is done once the gateway has exited."""

        def read():
            while data := self.reader.read(1 << 16):
                self.read += data
            return self.read.decode()

        self.writer.close()
        return self.threads.submit(read)

    def test_what_a_stall_drops_is_counted_and_reported(self):
        self.begin()
        self.request(FLOOD, LONG_PATH)
        until(self.dropped)
        reading = self.start_reading()
        until(lambda: b"dropped" in self.read)
        dropped = self.dropped()
        self.request()
        self.stop()
        log = reading.result(20)
        self.assertEqual(sum(map(int, DROPPED.findall(log))), dropped)
        kept = request_ids(log)
        self.assertEqual(kept, sorted({*kept, self.sent[-1]}, key=self.sent.index))
        self.assertGreaterEqual(len(kept) + dropped, FLOOD)


class InStdout(InAPipe, LogCase):
    def test_sigterm_ends_a_stalled_process_and_leaves_whole_lines(self):
        self.begin()
        self.request(200, LONG_PATH)
        self.assertEqual(self.stop(), 0)
        self.assertLess(len(request_ids(self.start_reading().result(20))), 200)

    def test_it_starts_on_a_pipe_that_is_already_full(self):
        self.writer.write(bytes(fcntl.fcntl(self.writer, fcntl.F_GETPIPE_SZ)))
        self.begin()
        self.request()

    def test_a_stop_flushes_the_backlog(self):
        # With this flag a full pipe refuses a write, and does not hold it up.
        os.set_blocking(self.writer.fileno(), False)
        self.begin()
        self.request(200, LONG_PATH)
        self.child.terminate()
        log = self.start_reading().result(20)
        self.assertEqual(request_ids(log), self.sent)
        self.assertRegex(log, "Server Shut Down.\n$")

    def test_ctrl_c_flushes_too(self):
        # A shell starts its background jobs with SIGINT ignored, and a child would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)
        self.begin()
        self.request(200, LONG_PATH)
        self.child.send_signal(signal.SIGINT)
        self.assertRegex(self.start_reading().result(20), "Server Shut Down.\n$")

    def test_a_reader_that_has_gone(self):
        self.begin()
        self.reader.close()
        self.request(10)
        until(lambda: self.dropped() >= 10)
        self.assertEqual(self.stop(), 0)


class InSyslog(InAPipe, LogCase):
    options, prefix = ("--syslog",), (sys.executable, "-c", SYSLOG_TO_STDOUT)


class InAFile(LogCase):
    def log(self):
        older = sorted(self.folder.glob("own.log.*"), reverse=True)
        return "".join(path.read_text() for path in [*older, self.folder / "own.log"])

    def test_a_daemon_loses_no_line_when_the_file_rotates(self):
        self.launch("--logfile", "own.log")
        self.assertEqual(self.child.wait(20), 0)
        pidfile = self.folder / "twistd.pid"
        daemon = psutil.Process(int(pidfile.read_text()))
        self.addCleanup(kill_if_alive, daemon)
        self.request(600, LONG_PATH)
        until((self.folder / "own.log.1").exists, what="a rotation by size")
        daemon.send_signal(signal.SIGUSR1)
        until((self.folder / "own.log.2").exists, what="a rotation on request")
        self.request()
        daemon.terminate()
        until(lambda: "Server Shut Down" in self.log())
        self.assertEqual(request_ids(self.log()), self.sent)

    def test_why_a_daemon_could_not_start(self):
        (self.folder / "file").touch()
        self.launch("--logfile", "own.log", static_dir="file/images")
        self.assertEqual(self.child.wait(20), 1)
        until(lambda: "hairproxy: cannot use" in self.log())

    def test_why_twistd_gave_up_before_the_gateway_started(self):
        self.launch("-n", "--logfile", "own.log", "--pidfile", "missing/pid")
        self.assertEqual(self.child.wait(20), 1)
        self.assertIn("FileNotFoundError", self.log())


def kill_if_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
