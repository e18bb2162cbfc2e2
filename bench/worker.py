"""A worker that costs as little as it can: it drops the upload and sends a canned reply."""

import contextlib
import json
import socket
import threading
import time

from tests.support.processes import free_port
from tests.support.workers import b64, envelope

LANDMARKS = [[n / 7, n / 3] for n in range(468)]


def images_reply(image, count=1):
    results = [{"image_base64": b64(image)}] * count
    return json.dumps(envelope({"landmarks": LANDMARKS, "results": results})).encode()


class CannedWorker:
    """It also times how long it stands idle between jobs. Any 127.x address reaches it."""

    def __init__(self, tls=None, addresses=1):
        self.port, self._tls = free_port(), tls
        scheme = "https" if tls else "http"
        self.urls = [f"{scheme}://127.0.0.{n + 1}:{self.port}" for n in range(addresses)]
        self.url = self.urls[0]
        self.load(b"{}")
        for n in range(addresses):
            listener = socket.create_server((f"127.0.0.{n + 1}", self.port), backlog=1024)
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def load(self, body, job_seconds=0, headers=b"Content-Type: application/json"):
        head = b"HTTP/1.1 200 OK\r\n%b\r\nContent-Length: %d\r\n\r\n" % (headers, len(body))
        self.writes, self.jobs_done = [head + body], 0
        self.job_seconds, self.gaps, self._idle_since = job_seconds, [], None

    def _accept(self, listener):
        while True:
            connection = listener.accept()[0]
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sink = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            connection = self._tls.wrap_socket(connection, True) if self._tls else connection
            with connection, connection.makefile("rb") as stream:
                while first := stream.readline():
                    left = 0
                    while (line := stream.readline()).strip():
                        if line.lower().startswith(b"content-length:"):
                            left = int(line[15:])
                    start = stream.peek()[:64] if 0 < left <= 64 else b""
                    while left and (got := stream.readinto(sink[: min(left, len(sink))])):
                        left -= got
                    if first.startswith(b"GET") and b"/health" in first:
                        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
                    else:
                        self.finish_job(connection, start)

    def finish_job(self, connection, body):
        """`body` is empty unless it is tiny."""
        if self.job_seconds:
            if self._idle_since:
                self.gaps.append(time.perf_counter() - self._idle_since)
            time.sleep(self.job_seconds)
            self._idle_since = time.perf_counter()
        for data in self.writes:
            connection.sendall(data)
        self.jobs_done += 1
