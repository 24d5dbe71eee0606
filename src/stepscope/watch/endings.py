"""How the job's own code has ended. `sys.exit` and the job's hooks are left alone.

Python leaves an uncaught exception in `sys.last_value`, and the monitor sees the exit code. Two
launchers catch the exception and then call `sys.exit`, so they alone get a `sys` that tells us.
"""

import re
import resource
import sys
import threading
import time
from contextlib import ExitStack
from traceback import walk_tb
from typing import Any

from stepscope.base import notes
from stepscope.base.guard import guarded
from stepscope.base.patches import Patch, patch
from stepscope.sampling import heap_scan
from stepscope.sampling.stacks import describe
from stepscope.steps.counter import counter
from stepscope.store.trouble import NO_DESCRIPTORS, Crash, exit_with, shortened_stack
from stepscope.watch import memory_use

_LAUNCHERS = ("torch.multiprocessing.spawn", "hydra._internal.utils")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|^\w*MemoryError", re.IGNORECASE)


class Endings:
    def __init__(self) -> None:
        self._uncaught: Crash | None = None
        # With the step at which it came, since the job may catch SystemExit and go on.
        self._exit: tuple[Crash, float] | None = None
        self._undo: ExitStack | None = None

    def watch_launchers(self, *, on: bool) -> None:
        if on and self._undo is None:
            self._undo = ExitStack()
            for module in filter(None, map(sys.modules.get, _LAUNCHERS)):
                if vars(module).get("sys") is sys:
                    patch(self._undo, module, "sys", self._sys_that_tells)
        elif not on and self._undo is not None:
            undo, self._undo = self._undo, None
            undo.close()

    def crash(self, *, exiting: bool) -> Crash | None:
        error = vars(sys).get("last_value")
        if self._uncaught is None and error is not None and _has_ended_the_script(error):
            self._uncaught = _crash_of(error)
        if self._uncaught is None and exiting and self._exit is not None:
            return self._exit[0] if self._exit[1] == counter.ticked_at else None
        return self._uncaught

    def note_the_exception_in_flight(self) -> None:
        """At the exit of a child of multiprocessing, which Python may run while it unwinds."""
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit):
            self._note_exit(error.code, error.__context__)
        elif error is not None:
            self._uncaught = self._uncaught or _crash_of(error)

    def _sys_that_tells(self, applied: Patch) -> Any:
        note = self._note_exit

        class Sys:
            def __getattr__(self, name: str) -> Any:
                return getattr(sys, name)

            def exit(self, status: Any = None) -> None:
                with guarded(lambda why: None):
                    note(status, sys.exc_info()[1])
                sys.exit(status)

        return Sys()

    def _note_exit(self, status: object, handling: BaseException | None) -> None:
        if status is None or (isinstance(status, int) and status == 0):
            self._exit = None
        elif handling is not None and not isinstance(handling, SystemExit):
            self._exit = _crash_of(handling), counter.ticked_at
        else:
            code = int(status) if isinstance(status, int) else 1
            self._exit = exit_with(code, time.time()), counter.ticked_at


def _has_ended_the_script(error: BaseException) -> bool:
    """A notebook also sets `sys.last_value`, and goes on."""
    if "IPython.core.interactiveshell" in sys.modules and threading.main_thread().is_alive():
        return False
    return notes.has_ended_the_script(error)


def _crash_of(error: BaseException) -> Crash:
    frames, entry = [], error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        frames.append(describe(frame.f_code, entry.tb_lasti, frame.f_globals.get("__name__")))
        entry = entry.tb_next
    crash = Crash(time.time(), type(error).__name__, "", shortened_stack(frames))
    with guarded(lambda why: None):
        crash.message = text = notes.message_of(error)
        if _NO_MEMORY.search(crash.kind) or _NO_MEMORY.search(text) or "OutOfMemory" in crash.kind:
            crash.memory = memory_use.now()
        elif NO_DESCRIPTORS.search(text):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            calls = [frame for frame, _ in walk_tb(error.__traceback__)]
            crash.holder = heap_scan.largest_of_about(limit, calls[::-1])
    return crash
