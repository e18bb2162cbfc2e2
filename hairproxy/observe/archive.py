"""The latest lines of the request log, kept in memory so that an id can be looked up.

Lines are packed a block at a time, and searched as bytes, so there is no index to keep.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from hairproxy.observe.outcomes import OURS
from hairproxy.observe.requestlog import JOB_NAME_LENGTH, Line

BLOCK_LINES = 250
WORK_LINES, OTHER_LINES = 50_000, 10_000
# A block that is larger than this for each line has its texts cut.
USUAL_LINE_BYTES = 400
MAX_TEXT_LENGTH = 200
# A path in the log shows eight characters of it, and dots.
_JOB_ID = re.compile(r"([0-9a-f]{8,32})(?:\.\.\.)?")

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Any]).decode


def job_start(text: str) -> str | None:
    """What a job's name must start with, if the text is its id or the start of that."""
    match = _JOB_ID.fullmatch(text)
    return match[1][:JOB_NAME_LENGTH] if match else None


class _Shelf:
    def __init__(self, lines: int) -> None:
        self._blocks: deque[bytes] = deque(maxlen=lines // BLOCK_LINES)
        self._loose: list[Line] = []

    def add(self, line: Line) -> None:
        self._loose.append(line)
        if len(self._loose) == BLOCK_LINES:
            block = _pack(list(map(astuple, self._loose)))
            if len(block) > BLOCK_LINES * USUAL_LINE_BYTES:
                block = _pack([astuple(_cut(one)) for one in self._loose])
            self._blocks.append(block)
            self._loose = []

    def candidates(self, needle: bytes) -> Iterator[list[Line]]:
        """A block at a time, the latest first."""
        loose, blocks = list(self._loose), list(self._blocks)
        yield loose
        for block in reversed(blocks):
            yield [Line(*row) for row in _unpack(block)] if needle in block else []


def _cut(line: Line) -> Line:
    most = MAX_TEXT_LENGTH
    detail = line.detail and line.detail[:most]
    return replace(line, caller=line.caller[:most], path=line.path[:most], detail=detail)


class Archive:
    """A flood of one kind of request pushes out only its own kind."""

    def __init__(self) -> None:
        self._work = _Shelf(WORK_LINES)
        self._refusals = _Shelf(OTHER_LINES)
        # Unknown paths, probes, images and polls of jobs.
        self._rest = _Shelf(OTHER_LINES)

    def add(self, line: Line) -> None:
        outcome = line.outcome
        if line.job is None and (line.status == 404 or outcome == "not_found"):
            self._rest.add(line)
        elif line.upstream or line.job or line.worker or outcome == "accepted":
            self._work.add(line)
        elif outcome in ("ok", "preflight", "upstream_error"):
            self._rest.add(line)
        else:
            (self._work if outcome in OURS else self._refusals).add(line)

    def search(self, text: str) -> Iterator[list[Line]]:
        """The lines of a request or a job. Each step is short, and most find nothing."""
        start = job_start(text)
        needle = (start or text).encode(errors="replace")
        for shelf in (self._work, self._refusals, self._rest):
            for lines in shelf.candidates(needle):
                yield [
                    one
                    for one in reversed(lines)
                    if one.request_id == text or (start and (one.job_id or "").startswith(start))
                ]
