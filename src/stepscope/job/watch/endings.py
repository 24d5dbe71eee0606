"""How the job's own code has ended. `sys.exit` and the job's hooks are left alone.

Python leaves an uncaught exception in `sys.last_value`, and the monitor sees the exit code.
"""

import faulthandler
import functools
import os
import re
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from traceback import walk_tb
from typing import Any

from stepscope.job.native import signals
from stepscope.job.patching import Patch, patch
from stepscope.job.sampling import heap_scan, workers
from stepscope.job.sampling.stacks import describe
from stepscope.job.step_counter import counter
from stepscope.job.watch import launchers, out_of_memory
from stepscope.protocol import notes
from stepscope.store.trouble import NO_DESCRIPTORS, Crash, exit_with, shortened_stack
from stepscope.util.guard import guarded

_IPYTHON = "IPython.core.interactiveshell"
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|^\w*MemoryError", re.IGNORECASE)


class ExitWatch:
    def __init__(self) -> None:
        self._uncaught: Crash | None = None
        # With the step at which it came, since the job may catch SystemExit and go on.
        self._exit: tuple[Crash, float] | None = None
        # Likewise for a notebook's last cell, with that cell's number.
        self._of_a_cell: tuple[Crash, float] | None = None
        self._cell: object = None
        self._undo: ExitStack | None = None
        self.on_exit_at_once: Callable[[int], None] = lambda code: None

    def watch_exits(self, *, on: bool) -> None:
        if on and self._undo is None:
            self._undo = ExitStack()
            for module in filter(None, map(sys.modules.get, launchers.LAUNCHERS)):
                launchers.watch_launcher_exits(self._undo, module, self.note_exit)
            patch(self._undo, os, "_exit", self._exit_that_tells)
        elif not on and self._undo is not None:
            undo, self._undo = self._undo, None
            undo.close()

    def crash(self, *, exiting: bool) -> Crash | None:
        error = vars(sys).get("last_value")
        if self._uncaught is None and error is not None and _has_ended_the_script(error):
            self._uncaught = _crash_of(error)
        caught = (self._exit if exiting else None) or self._of_a_cell
        return self._uncaught or (caught[0] if caught and caught[1] == counter.ticked_at else None)

    def note_the_exception_in_flight(self) -> None:
        """Notes the exception at the exit of a child of multiprocessing, which may run as it
        unwinds.
        """
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit):
            self.note_exit(error.code, error.__context__)
        elif error is not None:
            self._uncaught = self._uncaught or _crash_of(error)

    def note_the_last_cell(self) -> None:
        """Notes how a notebook's last cell has failed, while none runs.

        To interrupt one is no failure.
        """
        shells = getattr(sys.modules.get(_IPYTHON), "InteractiveShell", None)
        result = getattr(getattr(shells, "_instance", None), "last_execution_result", None)
        error = getattr(result, "error_in_exec", None)
        if not isinstance(error, Exception):
            self._of_a_cell = None
        elif (
            cell := getattr(result, "execution_count", None)
        ) != self._cell or not self._of_a_cell:
            self._cell, self._of_a_cell = cell, (_crash_of(error), counter.ticked_at)

    def _exit_that_tells(self, applied: Patch) -> Callable[..., Any]:
        pid = os.getpid()

        @functools.wraps(applied.original)
        def exit_at_once(status: Any) -> None:
            if not isinstance(status, int) or not applied.on or os.getpid() != pid:
                applied.original(status)
            try:
                self.on_exit_at_once(status)
            finally:
                applied.original(status)

        return exit_at_once

    def note_exit(self, status: object, handling: BaseException | None) -> None:
        if status is None or (isinstance(status, int) and status == 0):
            self._exit = None
        elif handling is not None and not isinstance(handling, SystemExit):
            self._exit = _crash_of(handling), counter.ticked_at
        else:
            code = int(status) if isinstance(status, int) else 1
            self._exit = exit_with(code, time.time()), counter.ticked_at


def _has_ended_the_script(error: BaseException) -> bool:
    # A notebook also sets `sys.last_value`, and goes on.
    if _IPYTHON in sys.modules and threading.main_thread().is_alive():
        return False
    return notes.has_ended_the_script(error)


def _requested(message: str) -> int | None:
    found = re.search(r"tried to allocate (\d+) bytes", message)
    return int(found[1]) if found else None


def _crash_of(error: BaseException) -> Crash:
    frames, entry = [], error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        frames.append(describe(frame.f_code, entry.tb_lasti, frame.f_globals.get("__name__")))
        entry = entry.tb_next
    crash = Crash(time.time(), type(error).__name__, "", shortened_stack(frames))
    with guarded(lambda why: None):
        crash.message = text = notes.message_of(error)
        calls = [frame for frame, _ in walk_tb(error.__traceback__)][::-1]
        if workers.is_a_workers(text) and not NO_DESCRIPTORS.search(text):
            crash.fetch = workers.failed_fetch(error, text)
        elif (
            _NO_MEMORY.search(crash.kind) or _NO_MEMORY.search(text) or "OutOfMemory" in crash.kind
        ):
            crash.memory = out_of_memory.memory_use_now(None, _requested(text), calls)
        elif NO_DESCRIPTORS.search(text):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            crash.holder = heap_scan.largest_of_about(limit, calls)
        else:
            crash.fetch = workers.failed_fetch(error, text)
    return crash


_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


def write_fatal_stacks_to(descriptor: int, undo: ExitStack) -> None:
    """Has faulthandler write the stack at a fatal signal, unless the job has a handler of its own.

    To the job, faulthandler looks off until it turns it on, and it is then the job's.
    """
    if faulthandler.is_enabled() or any(map(signals.handler_of, _FATAL)):
        return
    is_ours, disable = [True], faulthandler.disable
    # Other threads' stacks move meanwhile, and to read them could end the job with another signal.
    faulthandler.enable(descriptor, all_threads=False)
    ours = list(map(signals.handler_of, _FATAL))

    def give_up() -> None:
        # Under a handler that came later, to take ours away would remove that one.
        if is_ours and list(map(signals.handler_of, _FATAL)) == ours:
            disable()
        is_ours.clear()

    def taking_over(applied: Patch) -> Callable[..., Any]:
        @functools.wraps(applied.original)
        def call(*args: Any, **kwargs: Any) -> Any:
            give_up()
            return applied.original(*args, **kwargs)

        return call

    def hiding_ours(applied: Patch) -> Callable[[], bool]:
        return functools.wraps(applied.original)(lambda: not is_ours and applied.original())

    undo.callback(give_up)
    patch(undo, faulthandler, "enable", taking_over)
    patch(undo, faulthandler, "disable", taking_over)
    patch(undo, faulthandler, "is_enabled", hiding_ours)
