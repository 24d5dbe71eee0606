"""How a process with no agent has ended: by its own note, or else by its exit code."""

import ast
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepscope.base import notes
from stepscope.host.exit_code import ExitCode
from stepscope.store.local import make_private
from stepscope.store.samples import Frame
from stepscope.store.trouble import Crash, exit_with, shortened_stack


class Ending(NamedTuple):
    state: str
    crash: Crash | None = None
    is_known: bool = True
    # As the kernel has told it, for a process that has noted no exception.
    code: int | None = None

    @property
    def signal(self) -> int | None:
        return -self.code if self.code is not None and self.code < 0 else None


class EndingWatch:
    """It raises BlockingIOError if another monitor has that process."""

    def __init__(self, pid: int) -> None:
        self._path = notes.path_of(pid) + notes.ENDING
        make_private(folder := Path(notes.folder()), folder)
        self._note = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._note, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._note)
            raise
        self._exit_code = ExitCode(pid)
        self.handle = self._exit_code.handle

    def crash(self) -> Crash | None:
        if size := os.fstat(self._note).st_size:
            with suppress(SyntaxError, TypeError, ValueError):
                text = os.pread(self._note, size, 0).decode()
                time, kind, message, frames = ast.literal_eval(text)
                stack = shortened_stack([Frame(*f) for f in frames])
                return Crash(time, kind, message, stack).without_secrets()
        return None

    def read(self, moment: float) -> Ending:
        """Once it has ended, at that moment or a little later."""
        if (crash := self.crash()) is not None:
            return Ending("exited", crash)
        if (code := self._exit_code.read()) is None:
            has_ended_well = os.fstat(self._note).st_size > 0
            return Ending("exited") if has_ended_well else Ending("dead", is_known=False)
        if code < 0:
            return Ending("dead", code=code)
        return Ending("exited", exit_with(code, moment) if code else None, code=code)

    def close(self) -> None:
        Path(self._path).unlink(missing_ok=True)
        os.close(self._note)
        self._exit_code.close()
