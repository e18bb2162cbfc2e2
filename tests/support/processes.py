"""Child processes on loopback: a real twistd, and the servers around it."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.forking import Fork

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent

# Below the range that the kernel hands out, so that no outgoing connection can take one.
LANES = range(12000, 32000, 500)


@functools.cache
def _own_ports():
    """A process owns a lane by holding its first port, so no other run on the machine uses it."""
    claim = socket.socket()
    atexit.register(claim.close)
    for first in reversed(LANES):
        with contextlib.suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return itertools.cycle(range(first + 1, first + LANES.step))
    raise AssertionError(f"all {len(LANES)} lanes of ports are taken by other test processes")


def free_port():
    for port in _own_ports():
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def until(condition, seconds=15, what=None):
    """Return the condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise AssertionError(f"gave up waiting for {what or condition}")
        time.sleep(min(0.01 + waited / 10, 0.05))
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    def __init__(self, command, folder, port=None, env=None, forked=False, **options):
        """A Python script starts much faster if `forked`, but shares its libraries' memory."""
        self.command, self.folder, self.port = [*map(str, command)], Path(folder), port
        self.log_path = self.folder / f"{Path(self.command[0]).name}-{port}.log"
        self._options = {"env": {**os.environ, **(env or {})}, **options}
        self._forked = forked
        self.child = None

    def start(self, wait=True):
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            if self._forked:
                self.child = Fork(self.command, self.folder, log.name, log.name, **self._options)
            else:
                self.child = subprocess.Popen(
                    self.command, cwd=self.folder, stdout=log, stderr=log, **self._options
                )
        if wait:
            try:
                until(lambda: self.child.poll() is not None or self.ready(), 60, self.command)
                assert self.child.poll() is None, self.log
            except BaseException:
                self.kill()
                raise
        return self

    def ready(self):
        return listening(self.port)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def info(self):
        return psutil.Process(self.child.pid)

    def peak_megabytes(self):
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def signal(self, number):
        self.child.send_signal(number)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def stop(self, seconds=20):
        self.child.terminate()
        try:
            return self.child.wait(seconds)
        finally:
            self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Gateway(Process):
    """`twistd -n hairproxy`, with a config that is given a free port unless it has `listen`."""

    def __init__(self, config, folder, port=None, prefix=(), **options):
        port = port or free_port()
        self.path = Path(folder) / f"config-{free_port()}.json"
        self.config = {"listen": f"tcp:{port}:interface=127.0.0.1", **config}
        self.save()
        twistd = [BIN / "twistd", "-n", "--pidfile=", "hairproxy", "--config", self.path]
        super().__init__([*prefix, *twistd], folder, port, **options)
        self.log_path = self.path.with_suffix(".log")
        self.images = Path(folder) / self.config.get("static_dir", "static/annotations")

    def save(self, **changes):
        self.config.update(changes)
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps(self.config))
        draft.rename(self.path)

    def ready(self):
        return b"listening on" in self.log_path.read_bytes()[self._log_start :]

    def lines(self):
        whole = self.log.rpartition("\n")[0]
        return [json.loads(line) for line in whole.splitlines() if line.startswith("{")]

    def line(self, request_id):
        def find():
            return next((one for one in self.lines() if one["request_id"] == request_id), None)

        return until(find, what=f"the log line of {request_id}")

    def stored(self):
        return sorted(path.name for path in self.images.iterdir())


def uvicorn(app, folder, *arguments, port=None, env=None):
    port = port or free_port()
    command = [BIN / "uvicorn", app, "--app-dir", ROOT, "--port", port, "--no-access-log"]
    return Process([*command, *arguments], folder, port, env)
