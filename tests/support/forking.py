"""Runs Python scripts in forks of one process that has already imported the slow libraries.

Imports are most of what a gateway's start costs. hairproxy itself is still imported by each fork,
which also makes its own reactor, and ends as any Python process does.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time

LIBRARIES = """
    twisted.scripts.twistd twisted.trial.itrial twisted.web.static treq filetype httptools jwt
    msgspec prometheus_client pybase64 python_multipart sortedcontainers sqlite3 standardwebhooks
    wsproto
"""

_asking = threading.Lock()


class Fork:
    """What tests use of `subprocess.Popen`. The outputs are appended to the files named."""

    def __init__(self, command, cwd, stdout, stderr, env):
        self.args, self.returncode = command, None
        self.pid = _ask(start=[command, cwd, stdout, stderr, dict(env)])

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(command, cwd, timeout):
    """Like `subprocess.run`, with the outputs captured as text."""
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        fork = Fork(command, cwd, stdout.name, stderr.name, os.environ)
        try:
            status = fork.wait(timeout)
        finally:
            fork.kill()
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def _ask(**question):
    with _asking:
        parent = _parent()
        print(json.dumps(question, default=str), file=parent.stdin, flush=True)
        return json.loads(parent.stdout.readline())


@functools.cache
def _parent():
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, text=True)


@atexit.register  # At import, so that it runs after whatever stops a fork at exit.
def _end_parent():
    if _parent.cache_info().currsize:
        _parent().communicate()


def _serve():
    """Answer questions until the tests' process is gone. Only a fork returns, with its task."""
    statuses = {}
    try:
        for question in map(json.loads, sys.stdin):
            if "start" in question:
                if not (answer := os.fork()):
                    statuses.clear()
                    return question["start"]
                statuses[answer] = None
            else:
                pid = question["poll"]
                if statuses[pid] is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    statuses[pid] = os.waitstatus_to_exitcode(ended[1])
                answer = statuses[pid]
            print(json.dumps(answer), flush=True)
    finally:
        for pid in (pid for pid, status in statuses.items() if status is None):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    sys.exit()


def _become(command, cwd, stdout, stderr, env):
    for number, (path, mode) in enumerate([(os.devnull, "rb"), (stdout, "ab"), (stderr, "ab")]):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    for name in LIBRARIES.split():
        importlib.import_module(name)
    assert "twisted.internet.reactor" not in sys.modules, "every fork would share this reactor"
    # Klein installs one too, but uses it only in `Klein.run`. So it can be forgotten.
    importlib.import_module("klein")
    del sys.modules["twisted.internet.reactor"], sys.modules["twisted.internet"].reactor
    # A collection would touch every object, and so copy every page into every fork.
    gc.freeze()
    _become(*_serve())
