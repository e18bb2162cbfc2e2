"""A worker process for the soak: python -m tests.soak.worker PORT SEED

It answers with the upload as an image, misbehaves now and then, and says so if its cap of one job
is ever exceeded.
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
