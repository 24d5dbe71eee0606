"""How long each of the user's import statements takes, until a monitor samples the process.

Python asks our finder about every module. The time between two such calls below one statement is
that statement's.
"""

import sys
from _thread import get_ident
from posix import getpid
from time import monotonic

from stepscope.base.signal_errors import ignoring

_LOOK_EVERY_S, _MOST_LINES = 0.02, 200
_OURS = __file__.rpartition("/base/")[0] + "/"
_NOT_THE_USERS = ("-packages/", "/lib/python", "/lib64/python", "<", _OURS)
# A function, a file and a line.
Line = tuple[str, str, int]


class ImportTimes:
    def __init__(self) -> None:
        self._pid = getpid()
        self._seconds: dict[Line, float] = {}
        self._is_on = True
        self._thread, self._looked_at, self._seen_at = get_ident(), 0.0, 0.0
        self._line: Line | None = None

    def note(self) -> None:
        if not self._is_on or get_ident() != self._thread:
            return
        now, line = monotonic(), self._line
        if now - self._looked_at > _LOOK_EVERY_S:
            self._looked_at, line = now, None
            with ignoring(Exception):  # An audit hook may forbid frames.
                self._forget_a_parents()
                line = _statement()
        if line is not None and line == self._line:
            self._seconds[line] = self._seconds.get(line, 0) + now - self._seen_at
        self._line, self._seen_at = line, now
        self._is_on = len(self._seconds) < _MOST_LINES

    def finish(self) -> dict[Line, float]:
        self._forget_a_parents()
        self._is_on = False
        return self._seconds

    def _forget_a_parents(self) -> None:
        if self._pid != getpid():
            self._pid, self._seconds, self._line = getpid(), {}, None


def _statement() -> Line | None:
    """Gives None where a library imports as it works, since the call is then no import."""
    callee = sys._getframe()
    while (frame := callee.f_back) is not None:
        file = frame.f_code.co_filename
        if not any(map(file.__contains__, _NOT_THE_USERS)):
            imports = "importlib" in callee.f_code.co_filename
            return (frame.f_code.co_name, file, frame.f_lineno) if imports else None
        callee = frame
    return None


import_times = ImportTimes()
