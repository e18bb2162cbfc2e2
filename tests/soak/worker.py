"""A worker process for the soak: python -m tests.soak.worker PORT SEED

It answers with the upload as an image, misbehaves now and then, and says so if its cap of one job
is ever exceeded. On METERED it works for longer, and says for how long.
"""

import json
import random
import select
import socket
import sys
import threading
import time

from tests.support.workers import Worker, b64, envelope

OVER_CAP = "OVER CAP"
METERED = "/metered"


def still_connected(call):
    """A job counts until it is answered or its connection closes."""
    try:
        readable, _, _ = select.select([call.connection], [], [], 0)
        return not readable or call.connection.recv(1, socket.MSG_PEEK) != b""
    except (OSError, ValueError):
        return False


class Jobs:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._running = set()
        self._lock = threading.Lock()

    def __call__(self, call):
        if call.target == "/stream":
            return self._stream(call)
        if call.target == METERED:
            return self._metered(call)
        with self._lock:
            self._running.add(call)
            if sum(map(still_connected, self._running)) > 1:
                print(OVER_CAP, flush=True)
            seconds, fault = self._random.uniform(0, 0.04), self._random.randrange(150)
        body = json.dumps(envelope({"x_base64": b64(call.body)})).encode()
        time.sleep(seconds)
        with self._lock:
            self._running.remove(call)
        if fault == 0:
            call.start(headers=[("Content-Length", len(body))])
            call.send(body[: len(body) // 2])
            return call.hang_up()
        if fault == 1:
            return call.reply({"detail": "injected"}, 500)
        return call.reply(body[:-10] + b'!!"}}' if fault == 2 else body)

    def _metered(self, call):
        began = time.monotonic()
        cancelled, _, _ = select.select([call.connection], [], [], self._random.uniform(1.5, 2.5))
        fails = not cancelled and self._random.randrange(6) == 0
        seconds = 0 if fails else time.monotonic() - began
        line = f"RAN {call.headers['x-request-id']} {call.headers['x-user-id']} {seconds}\n"
        print(line, end="", flush=True)
        return call.hang_up() if cancelled else call.reply(status=500 if fails else 200)

    def _stream(self, call):
        call.start(headers=[("Transfer-Encoding", "chunked")], kind="application/octet-stream")
        for start in range(0, len(call.body), 100_000):
            call.chunk(call.body[start : start + 100_000])
        call.chunk(b"")


class Forgetful(list):
    def append(self, call):
        pass


if __name__ == "__main__":
    worker = Worker(Jobs(sys.argv[2]), port=int(sys.argv[1]))
    worker.calls = worker.probes = Forgetful()
    threading.Event().wait()
