"""A child process that makes variants, one at a time. Its methods block.

In a thread of the gateway, libvips could be given no limit on memory or time, and a decoder's
crash would take every running job with it.
"""

import json
import socket
import subprocess
import sys

import msgspec

from hairproxy.config.schema import MIB, Variant
from hairproxy.storage.store import Stored

COMMAND = (sys.executable, "-P", "-m", "hairproxy.images.converting")
MAX_FILE_BYTES = 128 * MIB
READ_BYTES = 4 * MIB
SILENCE_SECONDS = 120


class Unconvertible(Exception):
    """The picture's fault. The message is for the client, and goes on from "the image"."""


class Unavailable(Exception):
    """No fault of the picture's."""


class Converter:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Does nothing if the process is running."""
        if self._process is not None and self._process.poll() is None:
            return
        self.close()
        try:
            self._socket, theirs = socket.socketpair()
            self._socket.settimeout(SILENCE_SECONDS)
            self._answers = self._socket.makefile("rb")
            with theirs:
                self._process = subprocess.Popen(
                    COMMAND,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                )
            self._receive()
        except OSError as error:
            self.close()
            raise Unavailable(
                f"a converter did not start ({error}); try: {sys.executable} -c 'import pyvips'"
            ) from None

    def convert(self, original: Stored, variant: Variant) -> bytes:
        """Raises OSError if the original cannot be read."""
        if original.size > MAX_FILE_BYTES:
            raise Unconvertible(f"has {original.size} bytes; the limit is {MAX_FILE_BYTES}")
        self.start()
        try:
            self._send(original, variant)
            return self._receive()
        except (OSError, Unconvertible) as error:
            self.close()  # A decoder that has failed may hold on to its memory.
            if isinstance(error, ConnectionError):
                raise Unconvertible("needs too much time or memory to decode") from None
            if isinstance(error, TimeoutError):
                raise Unavailable(f"a converter was silent for {SILENCE_SECONDS} s") from None
            raise

    def _send(self, original: Stored, variant: Variant) -> None:
        asked = msgspec.json.encode({"size": original.size, "variant": variant})
        self._socket.sendall(asked + b"\n")
        for offset in range(0, original.size, READ_BYTES):
            count = min(READ_BYTES, original.size - offset)
            piece = original.read(offset, count)
            if len(piece) != count:
                raise OSError("a file is shorter than it was")
            self._socket.sendall(piece)

    def _receive(self) -> bytes:
        if line := self._answers.readline():
            answer = json.loads(line)
            if answer["unfit"]:
                raise Unconvertible(answer["unfit"])
            if answer["size"] > MAX_FILE_BYTES:
                raise Unconvertible(f"would give a variant of over {MAX_FILE_BYTES} bytes")
            if len(content := self._answers.read(answer["size"])) == answer["size"]:
                return content
        raise ConnectionError("its process ended")

    def interrupt(self) -> None:
        """End the work in hand. This alone may be called from any thread, and does not block."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            self._answers.close()
            self._socket.close()
