"""Reads a process's stacks through Austin, which copies its memory and never pauses it.

Austin only samples at a fixed rate, which would fall into step with a training loop. So it stays
stopped, and is let run for one round of the threads whenever a sample is due. It writes to a
terminal, since only there does it flush each line. That is also its controlling terminal, so the
kernel ends it when the monitor dies.
"""

import os
import re
import select
import signal
import subprocess
import tty
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from time import monotonic

from stepscope.base import processes
from stepscope.errors import StepscopeError
from stepscope.host.frames import Call

_INTERVAL_US = 2000
STARTS_WITHIN_S, _ANSWERS_WITHIN_S = 2.0, 0.2
# The thread, its calls from the outermost on, and the microseconds since the round before.
_LINE = re.compile(rb"P\d+;T\d+:(\d+);?(.*) (\d+)")


@cache
def _program() -> str:
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("austin-dist") or ():
            if file.name == "austin" and os.access(path := str(file.locate()), os.X_OK):
                return path
    raise StepscopeError("the package austin-dist is not installed")


class Austin:
    def __init__(self, pid: int) -> None:
        self._pid, program = pid, _program()
        if processes.is_free_threaded(pid):
            raise StepscopeError("Austin cannot read a free-threaded Python")
        self._terminal, theirs = os.openpty()
        try:
            tty.setraw(theirs)
            terminal = os.ttyname(theirs)
            options = [f"--interval={_INTERVAL_US}", f"--output={terminal}", f"--pid={pid}"]
            self._process = subprocess.Popen(
                # A session gets its controlling terminal only by opening one for reading too.
                ["/bin/sh", "-c", 'exec "$@" <>"$0"', terminal, program, *options],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"AUSTIN_NO_LOGGING": "1"},
                start_new_session=True,
            )
        except OSError:
            os.close(self._terminal)
            raise
        finally:
            os.close(theirs)
        self._output = select.poll()
        self._output.register(self._terminal, select.POLLIN)
        self._stopped_at, self._has_begun = monotonic(), False

    @property
    def is_starting(self) -> bool:
        """To ask it for a round would then mean to wait."""
        self._has_begun = self._has_begun or bool(self._output.poll(0))
        return not self._has_begun and monotonic() < self._stopped_at + STARTS_WITHIN_S

    def rounds(self) -> Iterator[dict[int, list[Call]]]:
        """Each has the stacks that were read whole, by thread. It stops when this is closed."""
        stopped_us = 1e6 * (monotonic() - self._stopped_at)
        if self.is_starting:
            stopped_us, self._has_begun = 0, bool(self._output.poll(1000 * STARTS_WITHIN_S))
        if not self._has_begun:
            raise StepscopeError("Austin does not answer")
        while stopped_us and self._output.poll(0):
            self._read()
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            for number, (since_us, lines) in enumerate(self._rounds()):
                # The first may be the rest of one that the last stop has interrupted.
                if number or since_us >= min(stopped_us / 2, 5 * _INTERVAL_US):
                    parsed = {thread: _calls(line) for thread, line in lines.items()}
                    yield {thread: calls for thread, calls in parsed.items() if calls is not None}
        finally:
            os.kill(self._process.pid, signal.SIGSTOP)
            self._stopped_at = monotonic()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._terminal)

    def _rounds(self) -> Iterator[tuple[int, dict[int, bytes]]]:
        """A round ends with the main thread. If that has no line, a thread comes a second time."""
        lines: dict[int, bytes] = {}
        rest, since_us, deadline = b"", 0, monotonic() + _ANSWERS_WITHIN_S
        while self._output.poll(max(deadline - monotonic(), 0) * 1000) and monotonic() < deadline:
            *whole, rest = (rest + self._read()).split(b"\n")
            for match in filter(None, map(_LINE.fullmatch, whole)):
                if (thread := int(match[1])) in lines:
                    yield since_us, lines
                    lines = {}
                lines[thread], since_us = match[2], int(match[3])
                if thread == self._pid:
                    yield since_us, lines
                    lines = {}

    def _read(self) -> bytes:
        with suppress(OSError):
            if content := os.read(self._terminal, 1 << 16):
                return content
        raise StepscopeError("Austin cannot read this process")


def _calls(line: bytes) -> list[Call] | None:
    """None for a stack that moved while it was read, or has a name that is not ASCII."""
    try:
        return list(map(_call, line.split(b";"))) if line else []
    except ValueError:
        return None


@lru_cache(10_000)
def _call(text: bytes) -> Call:
    file, name, line = text.decode("ascii").rsplit(":", 2)
    return Call(name, file, int(line))
