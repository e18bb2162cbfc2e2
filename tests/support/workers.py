"""A scriptable worker on a real socket, which can misbehave in ways that frameworks prevent."""

import base64
import contextlib
import http.client
import json
import os
import socket
import threading

from tests.support.processes import free_port

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def picture(size=3000):
    return PNG + os.urandom(size)


def b64(data):
    return base64.b64encode(data).decode()


def envelope(data=None, code=0):
    return {"code": code, "message": "ok", "request_id": "w", "data": data}


class Call:
    """One request as the worker got it. Its body is read when first asked for."""

    def __init__(self, connection, stream, line):
        self.connection, self.stream = connection, stream
        self.method, self.target, _ = line.decode("latin-1").split(" ")
        self.headers = http.client.parse_headers(stream)
        self.keep_open = True
        self._body = None

    @property
    def body(self):
        if self._body is None:
            self._body = self.stream.read(int(self.headers.get("content-length", 0)))
        return self._body

    def send(self, data):
        self.connection.sendall(data)

    def start(self, status=200, headers=(), kind="application/json"):
        headers = [*([("Content-Type", kind)] if kind else []), *headers]
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        self.send(f"HTTP/1.1 {status} Reason\r\n{lines}\r\n".encode("latin-1"))

    def reply(self, body=None, status=200, headers=(), kind="application/json"):
        if not isinstance(body, bytes):
            body = json.dumps(envelope() if body is None else body).encode()
        self.start(status, [*headers, ("Content-Length", len(body))], kind)
        if self.method != "HEAD":
            self.send(body)

    def chunk(self, data):
        self.send(b"%x\r\n%b\r\n" % (len(data), data))

    def hang_up(self):
        self.keep_open = False

    def wait_for_close(self, seconds=10):
        """Return whether the gateway closed the connection in time."""
        self.keep_open = False
        self.connection.settimeout(seconds)
        try:
            return self.connection.recv(1) == b""
        except OSError as error:
            return not isinstance(error, TimeoutError)


class Worker:
    def __init__(self, handler=Call.reply, tls=None, eager=False, port=None):
        """An `eager` handler is called before the body has been read."""
        self.handler, self.on_probe = handler, lambda call: call.reply({})
        self.calls, self.probes = [], []
        self.running = self.peak = 0
        self.port = port or free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._tls, self._eager = tls, eager
        self._lock = threading.Lock()
        self._sockets = set()
        self.start()

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
        self._sockets.add(listener)
        self._acceptor = threading.Thread(target=self._accept, args=(listener,), daemon=True)
        self._acceptor.start()

    def stop(self):
        while self._sockets:
            with contextlib.suppress(OSError, KeyError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)
        self._acceptor.join()

    def _accept(self, listener):
        with listener, contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.enter_context(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                connection = stack.enter_context(self._tls.wrap_socket(connection, True))
            self._sockets.add(connection)
            stack.callback(self._sockets.discard, connection)
            stream = stack.enter_context(connection.makefile("rb"))
            while line := stream.readline():
                call = Call(connection, stream, line)
                self._handle(call)
                if not call.keep_open:
                    break

    def _handle(self, call):
        if call.target in ("/health", "/healthz"):
            self.probes.append(call)
            return self.on_probe(call)
        send, running = call.send, [True]

        def done():
            with self._lock:
                self.running -= running.pop() if running else 0

        def answer(data):
            # The job is over once its answer starts, which is before the gateway can know.
            done()
            send(data)

        call.send = answer
        with self._lock:
            self.running += 1
            self.peak = max(self.peak, self.running)
        try:
            if not self._eager:
                assert call.body is not None
            self.calls.append(call)
            self.handler(call)
        finally:
            done()


class Gate:
    """A handler that holds each job until it is let through."""

    def __init__(self, then=Call.reply):
        self._passes, self._then = threading.Semaphore(0), then

    def __call__(self, call):
        self._passes.acquire(timeout=60)
        self._then(call)

    def open(self, count=100_000):
        self._passes.release(count)
