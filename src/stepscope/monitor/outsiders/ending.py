"""How a process with no agent has ended: by its own note, or else by its exit code."""

import ast
import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepscope.base import notes, processes
from stepscope.store.local import make_private
from stepscope.store.samples import Frame
from stepscope.store.trouble import Crash, exit_with, shortened_stack

# Linux tells the exit status of a process that has been reaped from 6.15 on: `struct pidfd_info`.
_PIDFD_GET_INFO, _HAS_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")
_EXIT_STATUS_IN_STAT = 49


class Ending(NamedTuple):
    state: str
    crash: Crash | None = None
    is_known: bool = True
    signal: int | None = None


class EndingWatch:
    """It raises BlockingIOError if another monitor has that process."""

    def __init__(self, pid: int) -> None:
        self._pid, self._path = pid, notes.path_of(pid) + notes.ENDING
        make_private(folder := Path(notes.folder()), folder)
        self._note = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._note, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._note)
            raise
        # It becomes readable as the process ends. Linux has it from 5.3 on.
        self.handle: int | None = None
        with suppress(AttributeError, OSError):
            self.handle = os.pidfd_open(pid)

    def crash(self) -> Crash | None:
        if size := os.fstat(self._note).st_size:
            with suppress(SyntaxError, TypeError, ValueError):
                text = os.pread(self._note, size, 0).decode()
                time, kind, message, frames = ast.literal_eval(text)
                return Crash(time, kind, message, shortened_stack([Frame(*f) for f in frames]))
        return None

    def read(self, moment: float) -> Ending:
        """Once it has ended, at that moment or a little later."""
        if (crash := self.crash()) is not None:
            return Ending("exited", crash)
        if (code := self._exit_code()) is None:
            has_ended_well = os.fstat(self._note).st_size > 0
            return Ending("exited") if has_ended_well else Ending("dead", is_known=False)
        if code < 0:
            return Ending("dead", signal=-code)
        return Ending("exited", exit_with(code, moment) if code else None)

    def close(self) -> None:
        Path(self._path).unlink(missing_ok=True)
        for file in filter(None, (self._note, self.handle)):
            os.close(file)

    def _exit_code(self) -> int | None:
        with suppress(OSError, IndexError):
            if (fields := processes.stat(self._pid))[0] == "Z":
                return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS_IN_STAT]))
        if self.handle is not None:
            with suppress(OSError):
                asked = _INFO.pack(_HAS_EXIT, 0)
                mask, status = _INFO.unpack(fcntl.ioctl(self.handle, _PIDFD_GET_INFO, asked))
                return os.waitstatus_to_exitcode(status) if mask & _HAS_EXIT else None
        return None
