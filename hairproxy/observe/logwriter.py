"""twistd's log, written by a thread of its own, so that a stalled reader holds up nothing else.

It stands in for twistd's own observer, and goes where twistd's options say.
"""

import os
import select
import signal
import stat
import sys
import syslog
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from twisted.logger import (
    ILogObserver,
    LogEvent,
    LogLevel,
    eventAsText,
    formatEventAsClassicLogText,
)
from twisted.python.logfile import LogFile
from zope.interface import implementer

from hairproxy.config.schema import MIB
from hairproxy.config.values import ConfigError
from hairproxy.runtime import Reactor, log

BACKLOG_BYTES = 2 * MIB
# What an entry counts for however short it is.
ENTRY_COST_BYTES = 128
# At exit, how long to wait for the next entry to go out, and for all of them.
STALL_SECONDS, FLUSH_SECONDS = 2, 10


class Outlet(ABC):
    """Where the lines go. Only the writer's thread may call `write`, which blocks."""

    def format(self, event: LogEvent) -> str | None:
        return formatEventAsClassicLogText(event)

    @abstractmethod
    def write(self, lines: bytes, is_error: bool) -> None: ...


class _Stdout(Outlet):
    """Not through sys.stdout: Python aborts at exit if a stalled thread holds that file's lock."""

    def __init__(self) -> None:
        self._descriptor = sys.stdout.fileno()
        self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
        self._room = select.poll()
        self._room.register(self._descriptor, select.POLLOUT)

    def write(self, lines: bytes, is_error: bool) -> None:
        done = 0
        while done < len(lines):
            end = len(lines)
            if not self._is_file:
                # A pipe takes this much whole or not at all, so an exit leaves no half line.
                end = lines.rfind(b"\n", done, done + select.PIPE_BUF) + 1 or end
            try:
                done += os.write(self._descriptor, lines[done:end])
            except BlockingIOError:
                self._room.poll()


class _File(Outlet):
    def __init__(self, path: str) -> None:
        self._file = LogFile.fromFullPath(path)
        self._rotation_wanted = False

    def rotate_soon(self) -> None:
        self._rotation_wanted = True
        log.info("starting a new log file")

    def write(self, lines: bytes, is_error: bool) -> None:
        if self._rotation_wanted:
            self._rotation_wanted = False
            self._file.rotate()
        self._file.write(lines)


class _Syslog(Outlet):
    def __init__(self, prefix: str) -> None:
        syslog.openlog(prefix, 0, syslog.LOG_USER)

    def format(self, event: LogEvent) -> str | None:
        text = eventAsText(event, includeTimestamp=False)
        return text and text.replace("\0", "\\0").replace("\n", "\n\t") + "\n"

    def write(self, lines: bytes, is_error: bool) -> None:
        for line in lines.splitlines():
            syslog.syslog(syslog.LOG_ALERT if is_error else syslog.LOG_INFO, line.decode())


def outlet_for(twistd_options: Mapping[str, Any]) -> Outlet:
    path, foreground = twistd_options["logfile"], twistd_options["nodaemon"]
    if twistd_options["syslog"]:
        return _Syslog(twistd_options["prefix"])
    if foreground and (not path or path == "-"):
        return _Stdout()
    if path == "-":
        raise ConfigError("a daemon cannot log to stdout; add -n, or name a file")
    try:
        return _File(path or "twistd.log")
    except OSError as error:
        raise ConfigError(f"cannot log to {path or 'twistd.log'}: {error.strerror}") from None


@dataclass(slots=True)
class _Entry:
    lines: bytes
    is_error: bool
    # How many lines found the backlog full, just after this entry.
    dropped_after: int = 0


@implementer(ILogObserver)
class LogWriter:
    def __init__(self, outlet: Outlet) -> None:
        self.dropped = 0
        self._outlet = outlet
        # Its lock is reentrant, as it must be: the garbage collector logs too.
        self._changed = threading.Condition()
        # An entry stays in the backlog until it is written.
        self._backlog: deque[_Entry] = deque()
        self._backlog_bytes = 0
        self._unreported = 0
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._flush_by: float | None = None

    def start(self, reactor: Reactor) -> None:
        """Call it after twistd has forked, since a thread does not survive that."""
        self._thread.start()
        # After a signal that it handles itself, twistd ends the process without running atexit.
        reactor.addSystemEventTrigger("after", "shutdown", self.flush)
        if isinstance(file := self._outlet, _File):
            signal.signal(signal.SIGUSR1, lambda *_: reactor.callFromThread(file.rotate_soon))

    def __call__(self, event: LogEvent) -> None:
        if sys.is_finalizing():
            return  # The thread is gone, and may have taken the lock with it.
        entry = self._entry(event)
        with self._changed:
            if self._backlog_bytes < BACKLOG_BYTES:
                self._backlog.append(entry)
                self._backlog_bytes += len(entry.lines) + ENTRY_COST_BYTES
                self._changed.notify_all()
            else:
                count = entry.lines.count(b"\n")
                self._backlog[-1].dropped_after += count
                self.dropped += count
        if self._flush_by is not None:
            self.flush()

    def _entry(self, event: LogEvent) -> _Entry:
        # Requests' lines get no prefix or indentation, so that each is a JSON document.
        lines = event.get("request_lines")
        text = f"{lines}\n" if lines else self._outlet.format(event) or ""
        is_error = event.get("log_level") in (LogLevel.error, LogLevel.critical)
        return _Entry(text.encode(errors="backslashreplace"), is_error)

    def flush(self) -> None:
        """For the process's end. Blocks, for a bounded time, and so does each later event."""
        if self._thread.ident is None:
            while self._backlog:
                self._write_next()
        if self._flush_by is None:
            self._flush_by = time.monotonic() + FLUSH_SECONDS
        with self._changed:
            while self._backlog and (left := self._flush_by - time.monotonic()) > 0:
                if not self._changed.wait(min(left, STALL_SECONDS)):
                    self._flush_by = 0

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            self._write_next()

    def _write_next(self) -> None:
        entry = self._backlog[0]
        written = self._report_gap() and self._write(entry)
        lost = 0 if written else entry.lines.count(b"\n")
        with self._changed:
            self._backlog_bytes -= len(entry.lines) + ENTRY_COST_BYTES
            self._backlog.popleft()
            self.dropped += lost
            self._unreported += lost + entry.dropped_after
            if written and entry.dropped_after:
                # An empty entry, so that the gap is reported even if nothing else is logged.
                self._backlog.appendleft(_Entry(b"", False))
                self._backlog_bytes += ENTRY_COST_BYTES
            self._changed.notify_all()

    def _report_gap(self) -> bool:
        """Return whether none is left to report."""
        if self._unreported:
            event = {
                "log_format": f"dropped {self._unreported} lines here: the log did not take them",
                "log_namespace": "hairproxy",
                "log_level": LogLevel.warn,
                "log_time": time.time(),
            }
            if self._write(self._entry(event)):
                self._unreported = 0
        return not self._unreported

    def _write(self, entry: _Entry) -> bool:
        try:
            self._outlet.write(entry.lines, entry.is_error)
        except Exception:  # There is nowhere to say why.
            return False
        return True
