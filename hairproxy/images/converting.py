"""The program that a converter runs. It ends when its input does, so it never outlives a gateway.

Each message is a line of JSON, followed by as many bytes as its `size` says.
"""

import contextlib
import json
import os
import resource
import signal
import sys
from pathlib import Path

NICENESS = 10
MEMORY_BYTES = 1 << 30
CPU_SECONDS = 30


def _confine() -> None:
    os.nice(NICENESS)
    for kind, limit in ((resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # It is lower already.
            resource.setrlimit(kind, (limit, limit))
    # If the machine runs out of memory, this is the process to end.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # A terminal and systemd signal us along with the gateway, which first finishes its requests.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _answer(content: bytes = b"", unfit: str | None = None) -> None:
    head = json.dumps({"size": len(content), "unfit": unfit}).encode() + b"\n"
    sys.stdout.buffer.writelines((head, content))
    sys.stdout.buffer.flush()


def main() -> None:
    _confine()  # First, so that the threads of libvips inherit it.
    from hairproxy.images import picture

    _answer()
    while line := sys.stdin.buffer.readline():
        asked = json.loads(line)
        # Its signal ends the process. It counts CPU time, so a busy machine fails no picture.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            _answer(picture.convert(sys.stdin.buffer.read(asked["size"]), **asked["variant"]))
        except picture.Unfit as error:
            _answer(unfit=str(error))


if __name__ == "__main__":
    main()
